"""Makes each instance of a service run the version that it is assigned, without ever giving up its room first.

A new task takes over the old one's room in a replacing launch if it can, with an offer for any growth. Otherwise it is
launched elsewhere, and only then is the old one stopped.
"""

import dataclasses
import itertools
import math
from collections import Counter

from evenhand.frameworks.jobs.core.effects import Replace
from evenhand.frameworks.jobs.core.lines import Want
from evenhand.frameworks.jobs.core.records import NO_VERSION, Attempt, Instance
from evenhand.frameworks.jobs.core.rollout import Rollout
from evenhand.frameworks.jobs.core.roster import Group
from evenhand.frameworks.jobs.spec import MAX_PRIORITY, is_whole
from evenhand.model import Constraint, ConstraintTest, Offer, ReasonKind, Resources, TaskSpec

# How long a task that ends keeps its room, for a restart or a rollback.
KEEP_ROOM_SECONDS = 60.0
# How long the best way to find room is tried alone.
_PATIENCE_SECONDS = 1.0
_RANK = -MAX_PRIORITY - 1


class Keeper:
    """One look at a service, good until its next event. `wanting` is since when each instance has waited for room."""

    def __init__(self, service: Rollout, wanting: dict[int, float]) -> None:
        self._service = service
        self._serial = service.record.serial
        self._budget = service.budget()
        self._wanting_before = wanting
        self.wanting: dict[int, float] = {}
        # The instances that wait for another agent than those that they failed on.
        self.choosy: set[int] = set()
        self._busy = service.roster.busy()
        self._needs: dict[Want, list[Instance]] = {}
        self._resting: dict[Want, list[Group]] = {}
        self._to_explain: set[Want] = set()
        self._placed: set[int] = set()
        self._per_agent: Counter[str] = Counter()
        self._crowded: set[Attempt] = set()
        self._count_per_agent()
        self._fresh_wants: dict[int, Want] = {}
        self._other_wants: dict[int, Want] = {}
        self._is_stopping = any(attempt.killed for each in self._busy for attempt in each.attempts)

    def converge(self) -> None:
        for likeness, group in self._service.roster.groups.items():
            if likeness.version != NO_VERSION and not (likeness.is_delayed or self._service.refusal(likeness.version)):
                self._resting.setdefault(self._fresh_want(likeness.version), []).append(group)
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

    def wants(self) -> dict[Want, int]:
        counts = Counter({want: len(instances) for want, instances in self._needs.items()})
        counts.update({want: sum(map(len, groups)) for want, groups in self._resting.items()})
        return {
            dataclasses.replace(want, needs_reason=want in self._to_explain): count for want, count in counts.items()
        }

    def place(self, want: Want, offer: Offer, units: int, *, is_first: bool) -> list[TaskSpec]:
        tasks: list[TaskSpec] = []
        resting = [each for group in self._resting.get(want, ()) for each in itertools.islice(group.values(), units)]
        for instance in itertools.chain(self._needs.get(want, ()), resting):
            if len(tasks) >= units or not self._service.launches_allowed:
                break
            if instance.index in self._placed or (
                instance.index in self.choosy and offer.agent_id in instance.failed_on
            ):
                continue
            room = self._own_room(instance)
            if room is not None and room.agent_id == offer.agent_id:
                if is_first and not tasks:
                    return [self._launch(instance, room, replaces=room)]
            elif want in (self._fresh_wants.get(instance.version), self._other_wants.get(instance.version)):
                if self._is_full(offer.agent_id):
                    break
                tasks.append(self._launch(instance, offer))
        return tasks

    def _will_do(self, instance: Instance, attempt: Attempt) -> bool:
        return (
            attempt.version == instance.version
            and attempt.is_live
            and not (attempt.is_leaving or attempt.at_fault or attempt.draining or attempt in self._crowded)
        )

    def _retire_others(self, instance: Instance, heir: Attempt) -> None:
        step = instance.working_step
        for attempt in list(instance.attempts):
            if attempt is heir or attempt.is_leaving or not heir.launch_id:
                continue
            if attempt.may_be_serving:
                is_moving = attempt.version == heir.version
                if (is_moving and not heir.is_available) or (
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
            if service.is_paused and not serving.draining:
                return
            if step and step.surges:
                if self._has_waited(instance) and self._budget.can_spare(instance):
                    step.surges = False
                    service.save(instance)
            elif not serving.draining and not self._may_stop(instance, serving):
                return
        room = self._own_room(instance)
        if self._tries_elsewhere(instance, room):
            return
        growth = None if room is None else self._growth(instance, room)
        if room is not None and growth is None:
            self._replace(instance, room)
            return
        if growth is not None:
            self._need(instance, growth)
        if growth is None or self._has_waited(instance):
            self._need(instance, fresh := self._fresh_want(instance.version))
            if serving and serving.draining:
                self._to_explain.add(fresh)
                if self._only_limit_blocks(fresh) and self._may_stop(instance, serving):
                    # Its room must return to the role first. Waiting would have the drain kill all such tasks at once.
                    self._stop(instance, serving)

    def _tries_elsewhere(self, instance: Instance, room: Attempt | None) -> bool:
        """Briefly, and keeping its room. After a failure of its own, that room and its ports are worth more."""
        is_agent_unwell = room and room.agent_id in instance.failed_on and (instance.losses or room.withheld)
        if not instance.failed_on or (room and not is_agent_unwell):
            return False
        if instance.version not in self._other_wants:
            fresh = self._fresh_want(instance.version)
            avoided = tuple(sorted({*fresh.avoided, *instance.failed_on}))
            self._other_wants[instance.version] = dataclasses.replace(fresh, label="retry", avoided=avoided)
        want = self._other_wants[instance.version]
        if self._service.shared.lines.fits_nowhere(want) or self._has_waited(instance):
            self.wanting[instance.index] = self._wanting_before[instance.index] = -math.inf
            return False
        self._need(instance, want)
        self.choosy.add(instance.index)
        return True

    def _own_room(self, instance: Instance) -> Attempt | None:
        """The task whose room the next can take over; the least useful, if there are several."""
        spec, step = self._service.specs[instance.version], instance.working_step
        rooms = [
            attempt
            for attempt in instance.attempts
            if attempt.launch_id
            and not (attempt.is_leaving or attempt.stand_in or attempt.draining or attempt in self._crowded)
            and self._service.specs[attempt.version].charged_role == spec.charged_role
            and _suits(self._service.constraints(instance.version), attempt)
            and not (attempt.may_be_serving and step and step.surges)
            and self._may_stop(instance, attempt)
        ]
        return min(rooms, key=lambda attempt: attempt.may_be_serving, default=None)

    def _growth(self, instance: Instance, room: Attempt) -> Want | None:
        """What must be free beside the room. None if that is enough."""
        service = self._service
        new, old = service.specs[instance.version], service.specs[room.version]
        size = self._kept_size(instance, room) or service.whole_size(instance.version)
        here, ports = (Constraint("id", ConstraintTest.EQUALS, (room.agent_id,)),), max(0, new.ports - old.ports)
        if size is None:
            # Asking for a whole task brings either room enough, or reasons that give its size.
            self._to_explain.add(
                want := Want("size", new.charged_role, _RANK - 1, new.resources, ports, here, self._serial)
            )
            return want
        shape = size - service.booked_size(room)
        if not shape and not ports:
            return None
        if not shape.scalars:
            # Demand must hold an amount. Memory is the least likely to be exactly at a limit.
            shape += Resources(scalars={"mem" if "mem" in size.scalars else min(size.scalars): 1})
        return Want("growth", new.charged_role, _RANK - 1, shape, ports, here, self._serial, is_growth=True)

    def _kept_size(self, instance: Instance, room: Attempt) -> Resources | None:
        """A task that asks for the same as the old one gets the same, wherever the master's default has moved."""
        specs, booked = self._service.specs, self._service.booked_size(room)
        return (
            booked if specs[instance.version].resources == specs[room.version].resources and is_whole(booked) else None
        )

    def _fresh_want(self, version: int) -> Want:
        if version not in self._fresh_wants:
            spec, full = self._service.specs[version], tuple(sorted(filter(self._is_full, self._per_agent)))
            where = self._service.constraints(version)
            want = Want(
                "service", spec.charged_role, _RANK, spec.resources, spec.ports, where, self._serial, avoided=full
            )
            self._fresh_wants[version] = want
        return self._fresh_wants[version]

    def _need(self, instance: Instance, want: Want) -> None:
        self._needs.setdefault(want, []).append(instance)
        self.wanting[instance.index] = self._wanting_before.get(instance.index, self._service.shared.now)

    def _has_waited(self, instance: Instance) -> bool:
        now = self._service.shared.now
        enough_at = self._wanting_before.get(instance.index, now) + _PATIENCE_SECONDS
        if now < enough_at:
            self._service.wake_by(enough_at)
        return now >= enough_at

    def _only_limit_blocks(self, want: Want) -> bool:
        line = self._service.shared.lines.find(want)
        waiting = line and line.waiting
        if not waiting or self._is_stopping:
            return False
        return waiting.reasons[0].kind is ReasonKind.LIMIT and waiting.agents_with_room > 0

    def _replace(self, instance: Instance, room: Attempt) -> None:
        service, now = self._service, self._service.shared.now
        if service.launches_allowed:
            task = self._launch(instance, room, replaces=room)
            service.shared.effects.actions.append(Replace(room.as_update(), task))
        else:
            service.wake_by(max(service.pace.ready_at(now), service.shared.pace.ready_at(now)))

    def _launch(self, instance: Instance, where: Offer | Attempt, replaces: Attempt | None = None) -> TaskSpec:
        attempt, task = self._service.launch(instance, where)
        attempt.attributes = dict(where.attributes)
        self._placed.add(instance.index)
        if replaces is None:
            self._per_agent[where.agent_id] += 1
        else:
            task = dataclasses.replace(task, resources=self._kept_size(instance, replaces) or task.resources)
            replaces.replaced_by = attempt.task_id
            self._budget.recount(instance)
        return dataclasses.replace(
            task, keep_room_seconds=KEEP_ROOM_SECONDS, replaces=replaces.launch_id if replaces else ""
        )

    def _may_stop(self, instance: Instance, attempt: Attempt) -> bool:
        is_held = self._service.is_paused and attempt.version != instance.version and not attempt.draining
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


def _suits(constraints: tuple[Constraint, ...], attempt: Attempt) -> bool:
    values = {**attempt.attributes, "id": attempt.agent_id, "hostname": attempt.hostname}
    return all(rule.allows(values.get(rule.key)) for rule in constraints)
