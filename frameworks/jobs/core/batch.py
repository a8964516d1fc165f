"""A batch job: an array of instances, each of which runs until it succeeds or has no retry left.

An instance has no record until its first launch, so a queue of any length costs nothing.
"""

import dataclasses
import heapq
from collections import Counter

from evenhand.frameworks.evictions import eviction_in_words
from evenhand.frameworks.jobs.core.job import Ending, Job, Shared, delay_after, how_it_ended
from evenhand.frameworks.jobs.core.lines import Want
from evenhand.frameworks.jobs.core.records import Attempt, Instance, JobRecord
from evenhand.frameworks.jobs.spec import JobSpec
from evenhand.frameworks.jobs.status import InstanceState, JobState
from evenhand.model import Offer, TaskReason, TaskSpec, TaskUpdate

# A task that takes its machine down with it must not be tried on all of them.
MAX_LOSSES = 10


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
        tasks = []
        for _ in range(min(units, self.queued, self.launches_allowed)):
            index = heapq.heappop(self._ready) if self._ready else len(self.instances)
            instance = self.active[index] = self.instances.setdefault(index, Instance(index, self.record.version))
            tasks.append(self.launch(instance, offer)[1])
        return tasks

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
        where = tuple(spec.constraints)
        want = Want("batch", spec.role, -spec.priority, spec.resources, spec.ports, where, preemptible=spec.preemptible)
        return {want: self.queued} if self.queued else {}

    def _end_delays(self) -> None:
        while self.delayed and self.delayed[0][0] <= self.shared.now:
            heapq.heappush(self._ready, heapq.heappop(self.delayed)[1])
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
        if ending is Ending.NEVER_STARTED:
            instance.launches -= 1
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
            instance.not_before = self.shared.now + delay_after(instance.failures)
            if instance.failures > self.spec.retries or ending is Ending.REFUSED:
                instance.outcome = InstanceState.FAILED
        else:
            instance.losses += 1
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
