"""The reconciler: it makes each instance of a service run its assigned version, without giving up its room first.

A new task takes over the old one's room in a replacing launch if it can, with an offer for any growth. Otherwise it is
launched elsewhere, and only then is the old one stopped.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from evenhand.frameworks.jobs.core.demand.queues import DemandQueue, ShapeClass
from evenhand.frameworks.jobs.core.effects import Replace
from evenhand.frameworks.jobs.core.records import NO_VERSION, Attempt, Instance
from evenhand.frameworks.jobs.core.service.roster import Group
from evenhand.frameworks.jobs.spec import MAX_PRIORITY
from evenhand.model import Constraint, ConstraintTest, Offer, ReasonKind, Resources, TaskSpec

if TYPE_CHECKING:
    from evenhand.frameworks.jobs.core.service.service import Service

# How long the best way to find room is tried alone.
_BEST_WAY_SECONDS = 1.0
_RANK = -MAX_PRIORITY - 1
_LIMITS = (ReasonKind.LIMIT, ReasonKind.MEMBER_LIMIT)


class Reconciler:
    """One pass over a service, good until its next event. `waiting_since` is by instance, for room."""

    def __init__(self, service: Service, waiting_since: dict[int, float]) -> None:
        self._service = service
        self._serial = service.record.serial
        self._budget = service.updater.budget()
        self._waited_before = waiting_since
        self.waiting_since: dict[int, float] = {}
        # The instances that wait for another agent than those that they failed on.
        self.trying_elsewhere: set[int] = set()
        self._busy = service.roster.busy()
        self._needs: dict[ShapeClass, list[Instance]] = {}
        self._idle: dict[ShapeClass, list[Group]] = {}
        self._to_explain: set[ShapeClass] = set()
        self._placed: set[int] = set()
        self._per_agent: Counter[str] = Counter()
        self._crowded: set[Attempt] = set()
        self._count_per_agent()
        self._fresh_shapes: dict[int, ShapeClass] = {}
        self._retry_shapes: dict[int, ShapeClass] = {}
        self._is_stopping = any(attempt.killed for each in self._busy for attempt in each.attempts)

    def converge(self) -> None:
        for key, group in self._service.roster.groups.items():
            if key.version != NO_VERSION and not (key.is_delayed or self._service.refusal(key.version)):
                self._idle.setdefault(self._fresh_shape(key.version), []).append(group)
        for instance in self._busy:
            if instance.version == NO_VERSION:
                for attempt in list(instance.attempts):
                    if not attempt.is_leaving and self._may_stop(instance, attempt):
                        self._stop(instance, attempt)
            elif fit := [attempt for attempt in instance.attempts if self._will_do(instance, attempt)]:
                if len(instance.attempts) > 1:
                    self._retire_others(instance, max(fit, key=lambda attempt: attempt.is_available))
            elif instance.not_before > self._service.shared.now:
                self._service.wake_by(instance.not_before)
            elif not self._service.refusal(instance.version):
                self._find_room(instance)

    def demand(self) -> dict[ShapeClass, int]:
        counts = Counter({shape: len(instances) for shape, instances in self._needs.items()})
        counts.update({shape: sum(map(len, groups)) for shape, groups in self._idle.items()})
        return {
            dataclasses.replace(shape, needs_reason=shape in self._to_explain): count for shape, count in counts.items()
        }

    def place(self, queue: DemandQueue, offer: Offer, units: int, *, is_first: bool) -> list[TaskSpec]:
        shape = queue.shape
        tasks: list[TaskSpec] = []
        idle = [each for group in self._idle.get(shape, ()) for each in itertools.islice(group.values(), units)]
        for instance in itertools.chain(self._needs.get(shape, ()), idle):
            if len(tasks) >= units or not self._service.launches_allowed:
                break
            if instance.index in self._placed or (
                instance.index in self.trying_elsewhere and offer.agent_id in instance.failed_on
            ):
                continue
            old = self._replaceable_task(instance)
            if old is not None and old.agent_id == offer.agent_id:
                if is_first and not tasks:
                    return [self._launch(instance, old, queue.id)]
            elif shape in (self._fresh_shapes.get(instance.version), self._retry_shapes.get(instance.version)):
                if self._is_full(offer.agent_id):
                    break
                tasks.append(self._launch(instance, offer, queue.id))
        return tasks

    def _will_do(self, instance: Instance, attempt: Attempt) -> bool:
        return (
            attempt.version == instance.version
            and attempt.is_live
            and not (attempt.is_leaving or attempt.at_fault or attempt.draining or attempt in self._crowded)
        )

    def _retire_others(self, instance: Instance, successor: Attempt) -> None:
        step = instance.working_step
        for attempt in list(instance.attempts):
            if attempt is successor or attempt.is_leaving or not successor.launch_id:
                continue
            if attempt.may_be_serving:
                is_moving = attempt.version == successor.version
                if (is_moving and not successor.is_available) or (
                    not is_moving and step and step.surges and not step.passed
                ):
                    continue
            if self._may_stop(instance, attempt):
                self._stop(instance, attempt)

    def _find_room(self, instance: Instance) -> None:
        service, step = self._service, instance.working_step
        if any(attempt.is_live and not attempt.launch_id for attempt in instance.attempts):
            return
        serving = next((attempt for attempt in instance.attempts if attempt.may_be_serving), None)
        is_moving = serving is not None and serving.version == instance.version
        if serving is not None and not is_moving:
            if service.updater.is_paused and not serving.draining:
                return
            if step and step.surges:
                if self._has_waited(instance) and self._budget.can_spare(instance):
                    service.updater.give_up_surge(instance, step)
            elif not serving.draining and not self._may_stop(instance, serving):
                return
        old = self._replaceable_task(instance)
        if self._tries_elsewhere(instance, old):
            return
        growth = None if old is None else self._growth(instance, old)
        if old is not None and growth is None:
            self._replace(instance, old)
            return
        if growth is not None:
            self._need(instance, growth)
        if growth is None or self._has_waited(instance):
            self._need(instance, fresh := self._fresh_shape(instance.version))
            if serving and serving.draining:
                self._to_explain.add(fresh)
                if self._only_limit_blocks(fresh) and self._may_stop(instance, serving):
                    # Its room must return to the role first. Waiting would have the drain kill all such tasks at once.
                    self._stop(instance, serving)

    def _tries_elsewhere(self, instance: Instance, old: Attempt | None) -> bool:
        """Briefly, and keeping its room. After a failure of its own, that room and its ports are worth more."""
        is_agent_unwell = old and old.agent_id in instance.failed_on and (instance.losses or old.withheld)
        if not instance.failed_on or (old and not is_agent_unwell):
            return False
        if instance.version not in self._retry_shapes:
            fresh = self._fresh_shape(instance.version)
            avoided = tuple(sorted({*fresh.avoided, *instance.failed_on}))
            self._retry_shapes[instance.version] = self._service.shape_class(
                "retry", instance.version, _RANK, serial=self._serial, avoided=avoided
            )
        shape = self._retry_shapes[instance.version]
        if self._service.shared.queues.fits_nowhere(shape) or self._has_waited(instance):
            self.waiting_since[instance.index] = self._waited_before[instance.index] = -math.inf
            return False
        self._need(instance, shape)
        self.trying_elsewhere.add(instance.index)
        return True

    def _replaceable_task(self, instance: Instance) -> Attempt | None:
        """The task whose room the next can take over; the least useful, if there are several."""
        spec, step = self._service.specs[instance.version], instance.working_step
        candidates = [
            attempt
            for attempt in instance.attempts
            if attempt.launch_id
            and not (attempt.is_leaving or attempt.stand_in or attempt.draining or attempt in self._crowded)
            and self._service.specs[attempt.version].charged_role == spec.charged_role
            and _suits(self._fresh_shape(instance.version).demand.constraints, attempt)
            and not (attempt.may_be_serving and step and step.surges)
            and self._may_stop(instance, attempt)
        ]
        return min(candidates, key=lambda attempt: attempt.may_be_serving, default=None)

    def _growth(self, instance: Instance, old: Attempt) -> ShapeClass | None:
        """What must be free beside the old task's room. None if that is enough."""
        service, spec = self._service, self._service.specs[instance.version]
        size = service.kept_size(instance, old) or service.whole_size(instance.version)
        ports = max(0, spec.ports - service.specs[old.version].ports)

        def beside_it(label: str, shape: Resources, *, growth: bool) -> ShapeClass:
            here = [Constraint("id", ConstraintTest.EQUALS, (old.agent_id,))]
            whole = self._fresh_shape(instance.version).demand
            demand = dataclasses.replace(whole, id=label, shape=shape, ports=ports, constraints=here, growth=growth)
            return ShapeClass(demand, spec.charged_role, _RANK - 1, self._serial)

        if size is None:
            # Asking for a whole task brings either room enough, or reasons that give its size.
            whole = beside_it("size", spec.resources, growth=False)
            self._to_explain.add(whole)
            return whole
        more = size - service.booked_size(old)
        if not more and not ports:
            return None
        if not more.scalars:
            # Demand must hold an amount. Memory is the least likely to be exactly at a limit.
            more += Resources(scalars={"mem" if "mem" in size.scalars else min(size.scalars): 1})
        return beside_it("growth", more, growth=True)

    def _fresh_shape(self, version: int) -> ShapeClass:
        if version not in self._fresh_shapes:
            full = tuple(sorted(filter(self._is_full, self._per_agent)))
            self._fresh_shapes[version] = self._service.shape_class(
                "service", version, _RANK, serial=self._serial, avoided=full
            )
        return self._fresh_shapes[version]

    def _need(self, instance: Instance, shape: ShapeClass) -> None:
        self._needs.setdefault(shape, []).append(instance)
        self.waiting_since[instance.index] = self._waited_before.get(instance.index, self._service.shared.now)

    def _has_waited(self, instance: Instance) -> bool:
        now = self._service.shared.now
        enough_at = self._waited_before.get(instance.index, now) + _BEST_WAY_SECONDS
        if now < enough_at:
            self._service.wake_by(enough_at)
        return now >= enough_at

    def _only_limit_blocks(self, shape: ShapeClass) -> bool:
        queue = self._service.shared.queues.find(shape)
        waiting = queue and queue.waiting
        if not waiting or self._is_stopping:
            return False
        return waiting.reasons[0].kind in _LIMITS and waiting.agents_with_room > 0

    def _replace(self, instance: Instance, old: Attempt) -> None:
        service = self._service
        if service.launches_allowed:
            task = self._launch(instance, old)
            service.shared.effects.actions.append(Replace(old.as_update(), task))
        else:
            service.wake_by(service.next_launch_at)

    def _launch(self, instance: Instance, where: Offer | Attempt, demand_id: str = "") -> TaskSpec:
        task = self._service.launch(instance, where, demand_id)
        self._placed.add(instance.index)
        if isinstance(where, Offer):
            self._per_agent[where.agent_id] += 1
        else:
            self._budget.recount(instance)
        return task

    def _may_stop(self, instance: Instance, attempt: Attempt) -> bool:
        is_held = self._service.updater.is_paused and attempt.version != instance.version and not attempt.draining
        return not (is_held and attempt.may_be_serving) and self._budget.may_stop(instance, attempt)

    def _stop(self, instance: Instance, attempt: Attempt) -> None:
        self._service.stop(instance, attempt)
        self._is_stopping |= attempt.killed
        self._budget.recount(instance)

    def _is_full(self, agent_id: str) -> bool:
        return 0 < self._service.spec.max_per_agent <= self._per_agent[agent_id]

    def _count_per_agent(self) -> None:
        """Tasks past the maximum, as after it was lowered, are to move."""
        if not self._service.spec.max_per_agent:
            return
        for instance in self._busy:
            for attempt in instance.attempts:
                if not attempt.replaced_by:
                    if self._is_full(attempt.agent_id):
                        self._crowded.add(attempt)
                    self._per_agent[attempt.agent_id] += 1


def _suits(constraints: Sequence[Constraint], attempt: Attempt) -> bool:
    values = {**attempt.attributes, "id": attempt.agent_id, "hostname": attempt.hostname}
    return all(rule.allows(values.get(rule.key)) for rule in constraints)
