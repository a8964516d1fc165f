"""Routes the master's events to jobs, and gives each job its turn from the two-lane queue. It does no I/O either.

A changed job goes in the fast lane. After a restart all jobs go in the slow one.
"""

import dataclasses
import functools
import heapq
import logging
import math
from collections.abc import Callable, Iterable

from evenhand.client import Event
from evenhand.frameworks.jobs.core.catalogue import Catalogue, StoredJob
from evenhand.frameworks.jobs.core.effects import Accept, Acknowledge, Decline, Effects, Kill, Request
from evenhand.frameworks.jobs.core.job import Job, Shared
from evenhand.frameworks.jobs.core.lines import Line
from evenhand.frameworks.jobs.core.pace import Pace, Turns
from evenhand.frameworks.jobs.core.records import Counters
from evenhand.frameworks.jobs.spec import JobKind, JobSpec
from evenhand.frameworks.jobs.status import JobAction, JobPlan
from evenhand.model import DrainNotice, Offer, Principal, Rescinded, Resources, TaskSpec, TaskUpdate, Waiting
from evenhand.workqueue import Lane, WorkQueue

log = logging.getLogger("evenhand.jobs")

_GRACE_AFTER_OUTAGE_SECONDS = 5.0
# Keeps one ACCEPT below the limit on messages, however long the commands are.
_MOST_TASKS_PER_OFFER = 40
# Restating a role's demand costs in proportion to its lines, so many lines are restated less often.
_REST_SECONDS_PER_LINE = 0.0002
_LONGEST_REST_SECONDS = 1.0
_AFTER_FAULT_SECONDS = 5.0


class Scheduler:
    def __init__(
        self, counters: Counters, stored: Iterable[StoredJob], launch_rate: float, clock: Callable[[], float]
    ) -> None:
        self._clock = clock
        self.shared = Shared(counters, Pace(launch_rate), clock())
        self.catalogue = Catalogue(self.shared, stored)
        self.is_connected = False
        self._queue: WorkQueue[int] = WorkQueue(clock=clock)
        # Jobs that something has happened to since their last turn.
        self._stale: set[int] = set()
        self._offers: dict[str, Offer] = {}
        self._timers: list[tuple[float, int]] = []
        self._timer_of: dict[int, float] = {}
        self._restate_at = -math.inf
        self._turns = Turns(self.shared.pace)
        self.connection_lost()
        for job in sorted(self.catalogue.by_serial.values(), key=_urgency):
            if not job.has_ended:
                self._touch(job, Lane.SLOW)

    @property
    def wake_at(self) -> float:
        """When `work` has something to do, unless something happens before."""
        if not self.is_connected:
            return math.inf
        if len(self._queue) or self._offers:
            return -math.inf
        restate_at = max(self._restate_at, -math.inf if self.shared.lines.changed_roles else self._turns.round_ends_at)
        return min(restate_at, self._timers[0][0] if self._timers else math.inf)

    def take_effects(self) -> Effects:
        effects, self.shared.effects = self.shared.effects, Effects()
        return effects

    def known_tasks(self) -> list[TaskUpdate]:
        return [attempt.as_update() for _, _, attempt in self.shared.tasks.values() if attempt.is_live]

    def tick(self) -> float:
        now = self._clock()
        if now < self.shared.now:
            # A clock that is set back must not silence the demand for as long as the step.
            self._restate_at = self._turns.round_ends_at = now
        self.shared.now = now
        return now

    # Callers

    def apply(
        self, caller: Principal, spec: JobSpec, *, dry_run: bool = False, create_only: bool = False
    ) -> tuple[JobPlan, Job | None]:
        self.tick()
        plan, job = self.catalogue.apply(caller, spec, dry_run=dry_run, create_only=create_only)
        if job is not None:
            self._touch(job)
        return plan, job

    def control(self, caller: Principal, name: str, action: JobAction) -> Job:
        self.tick()
        job = self.catalogue.control(caller, name, action)
        self._touch(job)
        return job

    # The master

    def connection_lost(self) -> None:
        """Nothing is decided until `caught_up`, since any task may have ended meanwhile."""
        self.is_connected = False
        for line in self.shared.lines.by_id.values():
            line.waiting = None
        # The master repeats the drains that still stand.
        self._mark_draining(None, False)

    def caught_up(self) -> None:
        self.is_connected = True
        self.shared.judge_from = self.tick() + _GRACE_AFTER_OUTAGE_SECONDS

    def receive(self, event: Event) -> None:
        """Every update is answered with an Acknowledge, at once or when its room is no longer needed."""
        self.tick()
        match event:
            case TaskUpdate():
                self._take_update(event)
            case Offer():
                self._offers[event.id] = event
            case Rescinded():
                self._offers.pop(event.offer_id, None)
            case DrainNotice():
                self._mark_draining(event.agent_id, event.deadline is not None)
            case Waiting() if event.demand and (line := self.shared.lines.by_id.get(event.demand.id)):
                line.waiting = event
                # Only a service acts on a reason, and it is alone in its line.
                self._touch(self.catalogue.by_serial[next(iter(line.counts))])

    def booked(self, task_id: str, launch_id: str, resources: Resources) -> None:
        if found := self.shared.tasks.get(task_id):
            job, instance, attempt = found
            attempt.launch_id, attempt.ports = launch_id, list(resources.ports)
            job.save(instance)
            self._touch(job)

    def restate(self, role: str) -> None:
        self.shared.lines.changed_roles[role] = None

    # Work

    def work(self, *, turns: int) -> None:
        """Gives up to `turns` jobs their turn, answers the offers, and restates the demand."""
        if not self.is_connected:
            return
        now = self.tick()
        while self._timers and self._timers[0][0] <= now:
            time, serial = heapq.heappop(self._timers)
            if self._timer_of.get(serial) == time:
                del self._timer_of[serial]
                self._touch_serial(serial)
        for _ in range(turns):
            if (turn := self._queue.take()) is None:
                break
            self._sync_if_stale(turn)
            self._queue.done(turn)
        self._answer_offers()
        self._restate_demand()

    def _touch(self, job: Job, lane: Lane = Lane.FAST) -> None:
        self._touch_serial(job.record.serial, lane)

    def _touch_serial(self, serial: int, lane: Lane = Lane.FAST) -> None:
        self._stale.add(serial)
        self._queue.add(serial, lane)

    def _sync_if_stale(self, serial: int) -> None:
        if serial not in self._stale:
            return
        self._stale.remove(serial)
        if (job := self.catalogue.by_serial.get(serial)) is None:
            return
        try:
            job.sync()
        except Exception:
            log.exception("The job %r failed in an unforeseen way, and will be looked at again", job.spec.name)
            self.shared.lines.set_wants(serial, {})
            job.wake_at = self.shared.now + _AFTER_FAULT_SECONDS
        if job.has_ended:
            self._timer_of.pop(serial, None)
            self.catalogue.retire(job)
        elif job.wake_at < self._timer_of.get(serial, math.inf):
            self._set_timer(serial, job.wake_at)

    def _set_timer(self, serial: int, time: float) -> None:
        self._timer_of[serial] = time
        heapq.heappush(self._timers, (time, serial))
        # One that is no longer needed, such as for a time limit, may be far off.
        if len(self._timers) > 2 * len(self._timer_of) + 16:
            self._timers = sorted((time, serial) for serial, time in self._timer_of.items())

    def _take_update(self, update: TaskUpdate) -> None:
        if found := self.shared.tasks.get(update.task_id):
            job, instance, attempt = found
            job.take_update(instance, attempt, update)
            self._touch(job)
            return
        # It was given up, or the store is older than the task.
        if not update.state.is_terminal and update.launch_id:
            self.shared.effects.actions.append(Kill(update.task_id))
        self.shared.effects.actions.append(Acknowledge(update))

    def _mark_draining(self, agent_id: str | None, draining: bool) -> None:
        for job, _, attempt in self.shared.tasks.values():
            if agent_id in (None, attempt.agent_id) and attempt.draining != draining:
                attempt.draining = draining
                self._touch(job)

    def _answer_offers(self) -> None:
        offers, self._offers = self._offers, {}
        lines, launchers = self.shared.lines, dict[int, None]()
        for offer in offers.values():
            tasks: list[TaskSpec] = []
            offered = [lines.by_id[entry_id] for entry_id in offer.entries if entry_id in lines.by_id]
            for line in sorted(offered, key=lambda line: line.want.rank):
                units = min(offer.entries[line.id], _MOST_TASKS_PER_OFFER - len(tasks))
                tasks += self._fill(line, offer, units, launchers, is_first=not tasks)
                if tasks and tasks[0].replaces:
                    break
            self.shared.effects.actions.append(Accept(offer, tasks) if tasks else Decline(offer))
            self._turns.note_offer(offer.role, self.shared.now, was_used=bool(tasks))
            self.restate(offer.role)
        # At once, or the demand that follows would still count what has just been launched.
        for serial in launchers:
            self._stale.add(serial)
            self._sync_if_stale(serial)

    def _fill(
        self, line: Line, offer: Offer, units: int, launchers: dict[int, None], *, is_first: bool
    ) -> list[TaskSpec]:
        tasks: list[TaskSpec] = []
        line.waiting, passed = None, set[int]()
        while len(tasks) < units and self.shared.pace.allowed(self.shared.now):
            # Any number of jobs may be ahead that wait only for their launch rate.
            asking = (serial for serial, count in line.counts.items() if count and serial not in passed)
            if (serial := next(asking, None)) is None:
                break
            passed.add(serial)
            self._sync_if_stale(serial)
            if serial in line.counts:
                job = self.catalogue.by_serial[serial]
                tasks += job.place(line.want, offer, units - len(tasks), is_first=is_first)
                launchers[serial] = None
        return [dataclasses.replace(task, demand_id=line.id) for task in tasks]

    def _restate_demand(self) -> None:
        lines, now = self.shared.lines, self.shared.now
        if now < self._restate_at:
            return
        if self._turns.advance(now):
            lines.changed_roles.update(dict.fromkeys(lines.by_role))
        if not lines.changed_roles:
            return
        roles, lines.changed_roles = lines.changed_roles, {}
        for role in roles:
            entries = lines.entries(role, functools.partial(self._turns.to_ask_for, role, now))
            self.shared.effects.actions.append(Request(role, entries))
        work = sum(len(lines.by_role.get(role, ())) for role in roles)
        self._restate_at = now + min(_REST_SECONDS_PER_LINE * work, _LONGEST_REST_SECONDS)


def _urgency(job: Job) -> tuple[bool, int]:
    return job.spec.kind is JobKind.BATCH, -job.spec.priority
