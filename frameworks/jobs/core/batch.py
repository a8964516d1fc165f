"""A batch job: an array of instances, each of which runs until it succeeds or has no retry left.

An instance has no record until its first launch, so a queue of any length costs nothing.
"""

import dataclasses
import heapq
import itertools
from collections import Counter, deque

from evenhand.frameworks.evictions import eviction_in_words
from evenhand.frameworks.jobs.core.job import MAX_LOSSES, RETRIES, Ending, Job, Shared, how_it_ended
from evenhand.frameworks.jobs.core.lines import Want
from evenhand.frameworks.jobs.core.records import Attempt, Instance, JobRecord
from evenhand.frameworks.jobs.spec import JobSpec
from evenhand.frameworks.jobs.status import InstanceState, JobState
from evenhand.model import Offer, TaskReason, TaskSpec, TaskUpdate

# How long retries wait for another agent than those that they failed on, and how long while the job has tasks on one:
# that room is sure to come free.
PATIENCE_SECONDS = 10.0
LONG_PATIENCE_SECONDS = 300.0
# How far down the retries an offer is tried.
_MOST_PASSED_OVER = 100


class Batch(Job):
    def __init__(
        self, shared: Shared, record: JobRecord, specs: dict[int, JobSpec], instances: dict[int, Instance]
    ) -> None:
        super().__init__(shared, record, specs, instances)
        self.outcomes: Counter[InstanceState] = Counter()
        self.active: dict[int, Instance] = {}
        self.latest_failure: Instance | None = None
        # Heaps of instances that are to run again: by when they may, and by index once they may.
        self.delayed: list[tuple[float, int]] = []
        self._ready: list[int] = []
        # Before they are ready for any agent, they wait here for another, each with since when.
        self._choosy: deque[tuple[float, Instance]] = deque()
        # When one of them last got room, or a task gave back room that the first could use.
        self._room_elsewhere_at = 0.0
        # A heap of when each running task passes the time limit.
        self._limits: list[tuple[float, str]] = []
        for instance in instances.values():
            self._file(instance)
            for attempt in instance.attempts:
                self._watch_time(attempt)

    @property
    def queued(self) -> int:
        return len(self._ready) + self.spec.instances - len(self.instances)

    def reprioritise(self, spec: JobSpec) -> None:
        self.specs[self.record.version] = self.shared.effects.specs[self.record.serial, self.record.version] = spec
        self.set_version(self.record.version)

    def place(self, want: Want, offer: Offer, units: int, *, is_first: bool) -> list[TaskSpec]:
        units = min(units, self.launches_allowed)
        instances = self._take_choosy(offer.agent_id, units) if want.serial else self._take_queued(units)
        self.active.update((instance.index, instance) for instance in instances)
        return [self.launch(instance, offer)[1] for instance in instances]

    def _take_queued(self, units: int) -> list[Instance]:
        instances = []
        for _ in range(min(units, self.queued)):
            index = heapq.heappop(self._ready) if self._ready else len(self.instances)
            instances.append(self.instances.setdefault(index, Instance(index, self.record.version)))
        return instances

    def _take_choosy(self, agent_id: str, units: int) -> list[Instance]:
        first = itertools.islice(self._choosy, units + _MOST_PASSED_OVER)
        taken = [each for each in first if agent_id not in each[1].failed_on][:units]
        for each in taken:
            self._choosy.remove(each)
            self._room_elsewhere_at = self.shared.now
        return [instance for _, instance in taken]

    def take_update(self, instance: Instance, attempt: Attempt, update: TaskUpdate) -> None:
        had_started = attempt.started_at is not None
        super().take_update(instance, attempt, update)
        if not had_started:
            self._watch_time(attempt)

    def _advance(self) -> dict[Want, int]:
        if self.record.killed:
            for instance in self.active.values():
                self.give_up_if_unreachable(instance.attempts[0])
            if not self.active:
                self.end(JobState.KILLED)
            return {}
        self._end_delays()
        self._enforce_time_limit()
        spec = self.spec
        if self.outcomes.total() == spec.instances:
            self.end(JobState.FINISHED if self.outcomes[InstanceState.FINISHED] == spec.instances else JobState.FAILED)
        if self.refusal(self.record.version):
            return {}
        where = self.constraints(self.record.version)
        want = Want(
            "batch", spec.charged_role, -spec.priority, spec.resources, spec.ports, where, preemptible=spec.preemptible
        )
        return self._want_elsewhere(want) | ({want: self.queued} if self.queued else {})

    def _want_elsewhere(self, anywhere: Want) -> dict[Want, int]:
        """One entry serves all retries. It leaves out the agents on which the first of them failed."""
        while self._choosy:
            since, instance = self._choosy[0]
            avoided = tuple(sorted(instance.failed_on))
            want = dataclasses.replace(anywhere, label="retry", serial=self.record.serial, avoided=avoided)
            runs_elsewhere = any(each.attempts[0].agent_id not in avoided for each in self.active.values())
            until = max(since, self._room_elsewhere_at) + (
                LONG_PATIENCE_SECONDS if runs_elsewhere else PATIENCE_SECONDS
            )
            if self.shared.now < until and not self.shared.lines.fits_nowhere(want):
                self.wake_by(until)
                return {want: len(self._choosy)}
            heapq.heappush(self._ready, self._choosy.popleft()[1].index)
        return {}

    def _end_delays(self) -> None:
        while self.delayed and self.delayed[0][0] <= self.shared.now:
            instance = self.instances[heapq.heappop(self.delayed)[1]]
            if instance.failed_on:
                self._choosy.append((self.shared.now, instance))
            else:
                heapq.heappush(self._ready, instance.index)
        if self.delayed:
            self.wake_by(self.delayed[0][0])

    def _watch_time(self, attempt: Attempt) -> None:
        if self.spec.time_limit_seconds and attempt.started_at is not None:
            heapq.heappush(self._limits, (attempt.started_at + self.spec.time_limit_seconds, attempt.task_id))

    def _enforce_time_limit(self) -> None:
        while self._limits:
            time, task_id = self._limits[0]
            if found := self.shared.tasks.get(task_id):
                if time > self.shared.now:
                    self.wake_by(time)
                    return
                _, instance, attempt = found
                attempt.at_fault = True
                self.stop(instance, attempt)
            heapq.heappop(self._limits)

    def _task_ended(self, instance: Instance, attempt: Attempt, ending: Ending, reason: TaskReason) -> None:
        self.forget(instance, attempt)
        del self.active[instance.index]
        if self._choosy and attempt.agent_id not in self._choosy[0][1].failed_on:
            self._room_elsewhere_at = self.shared.now
        if ending is Ending.NEVER_STARTED:
            instance.launches -= 1
            if reason is TaskReason.AGENT_FAULT:
                instance.message = how_it_ended(attempt)
                instance.avoid(attempt.agent_id)
        elif ending is Ending.SUCCEEDED:
            instance.outcome, instance.message = InstanceState.FINISHED, ""
        else:
            self._judge(instance, attempt, ending)
        self._file(instance)

    def _judge(self, instance: Instance, attempt: Attempt, ending: Ending) -> None:
        instance.message = how_it_ended(attempt)
        if self.record.killed or ending is Ending.KILLED_BY_HAND:
            instance.outcome = InstanceState.KILLED
        elif ending is Ending.EVICTED and not attempt.at_fault:
            instance.message = f"task {attempt.task_id} was {eviction_in_words(attempt.message)}"
        elif attempt.at_fault or ending is not Ending.LOST:
            if attempt.at_fault:
                limit = self.spec.time_limit_seconds
                instance.message = f"task {attempt.task_id} passed its time limit of {limit:g}s"
            instance.failures += 1
            instance.avoid(attempt.agent_id)
            instance.not_before = self.shared.now + RETRIES.after(instance.failures)
            if instance.failures > self.spec.retries or ending is Ending.REFUSED:
                instance.outcome = InstanceState.FAILED
        else:
            if attempt.started_at is None:
                # A moment's trouble with starting tasks must not take all its chances.
                instance.not_before = self.shared.now + RETRIES.after(instance.losses)
            instance.losses += 1
            instance.avoid(attempt.agent_id)
            if instance.losses >= MAX_LOSSES:
                instance.outcome = InstanceState.FAILED
                instance.message = f"it was lost {MAX_LOSSES} times; {instance.message}"

    def _file(self, instance: Instance) -> None:
        if instance.outcome is not None:
            self.outcomes[instance.outcome] += 1
            if instance.outcome is InstanceState.FAILED:
                self.latest_failure = instance
        elif instance.attempts:
            self.active[instance.index] = instance
        else:
            heapq.heappush(self.delayed, (instance.not_before, instance.index))


def differs_in_priority_only(spec: JobSpec, other: JobSpec) -> bool:
    return dataclasses.replace(spec, priority=other.priority, launch_rate=other.launch_rate) == other
