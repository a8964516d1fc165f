"""What batch jobs and services have in common: launching, following and stopping their instances' tasks."""

from __future__ import annotations

import abc
import enum
import math
from dataclasses import dataclass, field

from evenhand.frameworks.jobs.core.effects import Abandon, Acknowledge, Effects, Kill
from evenhand.frameworks.jobs.core.lines import Lines, Want
from evenhand.frameworks.jobs.core.pace import Pace
from evenhand.frameworks.jobs.core.records import Attempt, Counters, Instance, JobRecord
from evenhand.frameworks.jobs.core.refusals import Refusals
from evenhand.frameworks.jobs.spec import JobKind, JobSpec, is_whole
from evenhand.frameworks.jobs.status import JobState
from evenhand.model import Constraint, Offer, OutputMode, Resources, TaskReason, TaskSpec, TaskState, TaskUpdate
from evenhand.model.backoff import Backoff
from evenhand.model.demand import avoiding

# A task that takes its machine down with it must not be tried on all of them.
MAX_LOSSES = 10
MACHINE_FAULTS = (TaskReason.AGENT_FAULT, TaskReason.SUPERVISOR_LOST, TaskReason.AGENT_LOST_TASK)
RETRIES = Backoff(1.0, 300.0)

_STAND_INS = (TaskState.UNKNOWN, TaskState.UNREACHABLE)


class Ending(enum.Enum):
    NEVER_STARTED = enum.auto()
    SUCCEEDED = enum.auto()
    FAILED = enum.auto()
    # The master would refuse it again.
    REFUSED = enum.auto()
    KILLED_BY_HAND = enum.auto()
    # It had borrowed room, and that was needed.
    EVICTED = enum.auto()
    # Through no fault of its own.
    LOST = enum.auto()


@dataclass(slots=True, eq=False)
class Shared:
    """What all jobs work with."""

    counters: Counters
    pace: Pace
    refusals: Refusals
    now: float = 0.0
    # The same moment by the wall clock, for times that are shown.
    wall: float = 0.0
    # After an outage, deadlines wait until then, so that what was held up has a chance.
    judge_from: float = 0.0
    lines: Lines = field(default_factory=Lines)
    effects: Effects = field(default_factory=Effects)
    tasks: dict[str, tuple[Job, Instance, Attempt]] = field(default_factory=dict)


class Job(abc.ABC):
    def __init__(
        self, shared: Shared, record: JobRecord, specs: dict[int, JobSpec], instances: dict[int, Instance]
    ) -> None:
        self.shared = shared
        self.record = record
        self.specs = specs
        self.instances = instances
        self.pace = Pace(self.spec.launch_rate)
        # When `sync` is next due even if nothing happens.
        self.wake_at = math.inf
        # By a size that lacks cpus or mem, what the master last made of it.
        self._whole_sizes: dict[Resources, Resources] = {}
        for instance in instances.values():
            for attempt in instance.attempts:
                shared.tasks[attempt.task_id] = (self, instance, attempt)
                if attempt.killed:
                    shared.effects.actions.append(Kill(attempt.task_id))

    @property
    def spec(self) -> JobSpec:
        return self.specs[self.record.version]

    @property
    def has_ended(self) -> bool:
        return self.record.outcome is not None

    @property
    def launches_allowed(self) -> int:
        return min(self.pace.allowed(self.shared.now), self.shared.pace.allowed(self.shared.now))

    @property
    def cost(self) -> int:
        """Of the next `sync`, in those of a small job."""
        return 1

    def refusal(self, version: int) -> str:
        """Why the master would refuse to launch this version, if that is known."""
        return self.shared.refusals.of(self.record.owner, self.specs[version].charged_role)

    def constraints(self, version: int) -> tuple[Constraint, ...]:
        """The version's own, and any that rule out agents which refuse the owner."""
        own = self.specs[version].constraints
        if (agents := self.shared.refusals.agents_of(self.record.owner, self.shared.now)) is None:
            return tuple(own)
        self.wake_by(agents.until)
        return avoiding(own, sorted(agents.ids))

    def whole_size(self, version: int) -> Resources | None:
        """What a new task would get, if the master has said."""
        asked = self.specs[version].resources
        if is_whole(asked):
            return asked
        for line in self.shared.lines.of_job(self.record.serial):
            if line.size is not None and line.want.shape == asked and not line.want.is_growth:
                self._whole_sizes[asked] = line.size
        return self._whole_sizes.get(asked)

    def booked_size(self, attempt: Attempt) -> Resources:
        """Without the ports that were assigned. The version of an instance's last task may be gone."""
        booked = Resources(scalars=attempt.size)
        spec = self.specs.get(attempt.version)
        return booked if spec is None else booked + (spec.resources - booked)

    def sync(self) -> None:
        """Does whatever is due, and states what room the job waits for. Repeating it is harmless."""
        now, self.wake_at = self.shared.now, math.inf
        wants = {} if self.has_ended else self._advance()
        if wants:
            self.wake_by(self.pace.changes_at(now))
        asked = {want: self.pace.to_ask_for(count, now) for want, count in wants.items()}
        self.shared.lines.set_wants(self.record.serial, self.record.owner, asked)

    @abc.abstractmethod
    def place(self, want: Want, offer: Offer, units: int, *, is_first: bool) -> list[TaskSpec]:
        """The tasks to launch on up to `units` of the offer. A replacing launch must have its offer to itself."""

    @abc.abstractmethod
    def _advance(self) -> dict[Want, int]: ...

    @abc.abstractmethod
    def _task_ended(self, instance: Instance, attempt: Attempt, ending: Ending, reason: TaskReason) -> None:
        """Must call `forget`, at once or later."""

    def take_update(self, instance: Instance, attempt: Attempt, update: TaskUpdate) -> None:
        if not attempt.is_live:
            return
        self.save(instance)
        attempt.launch_id = update.launch_id or attempt.launch_id
        attempt.stand_in = update.state if update.state in _STAND_INS else None
        if attempt.stand_in is None:
            attempt.state, attempt.message = update.state, update.message
        if update.state is TaskState.RUNNING:
            if attempt.started_at is None:
                attempt.started_at, attempt.shown_start = self.shared.now, self.shared.wall
            attempt.healthy = update.healthy
            attempt.was_healthy |= bool(update.healthy)
        if update.state.is_terminal:
            attempt.ended_at, attempt.exit_code, ending = self.shared.now, update.exit_code, _ending_of(update)
            if ending is Ending.LOST and update.reason is not TaskReason.NONE:
                attempt.message = f"{update.message} ({update.reason.value.replace('_', ' ')})".strip()
            self._task_ended(instance, attempt, ending, update.reason)
        else:
            self.shared.effects.actions.append(Acknowledge(update))

    def kill(self) -> None:
        self.record.killed = True
        self.save_record()
        for instance in self.instances.values():
            for attempt in list(instance.attempts):
                self.stop(instance, attempt)

    def launch(self, instance: Instance, where: Offer | Attempt) -> tuple[Attempt, TaskSpec]:
        shared, spec = self.shared, self.specs[instance.version]
        self.pace.spend(shared.now)
        shared.pace.spend(shared.now)
        shared.counters.launches += 1
        shared.effects.counters = shared.counters
        instance.launches += 1
        task_id = f"{spec.name}.{instance.index}.{shared.counters.launches}@{self.record.serial}"
        attempt = Attempt(task_id, instance.version, where.agent_id, where.hostname, is_checked=spec.health is not None)
        instance.attempts.append(attempt)
        shared.tasks[task_id] = (self, instance, attempt)
        self.save(instance)
        return attempt, spec.task(
            task_id,
            index=instance.index,
            attempt=instance.launches,
            count=spec.instances,
            owner=self.record.owner,
            output=OutputMode.NEWEST if spec.kind is JobKind.SERVICE else OutputMode.WHOLE,
        )

    def stop(self, instance: Instance, attempt: Attempt) -> None:
        if not attempt.is_live:
            self.forget(instance, attempt)
        elif not attempt.killed:
            attempt.killed = True
            self.save(instance)
            self.shared.effects.actions.append(Kill(attempt.task_id))

    def give_up_if_unreachable(self, attempt: Attempt) -> None:
        if attempt.is_live and attempt.stand_in is TaskState.UNREACHABLE:
            self.shared.effects.actions.append(Abandon(attempt.task_id))

    def forget(self, instance: Instance, attempt: Attempt) -> None:
        """Acknowledges an ended task, which frees any room that it kept."""
        instance.attempts.remove(attempt)
        del self.shared.tasks[attempt.task_id]
        if attempt.state is not TaskState.DROPPED:
            attempt.attributes, instance.last = {}, attempt
        self.save(instance)
        self.shared.effects.actions.append(Acknowledge(attempt.as_update()))

    def end(self, outcome: JobState) -> None:
        self.record.outcome, self.record.ended_at = outcome, self.shared.wall
        self.save_record()

    def adopt(self, spec: JobSpec) -> None:
        """Makes this description the job's newest version."""
        self.record.newest_version += 1
        version = self.record.newest_version
        self.specs[version] = self.shared.effects.specs[self.record.serial, version] = spec
        self.set_version(version)

    def set_version(self, version: int) -> None:
        self.record.version = version
        self._whole_sizes.clear()
        self.pace.rate = self.spec.launch_rate
        self.save_record()

    def keep_only_specs(self, versions: set[int]) -> None:
        for version in self.specs.keys() - versions:
            del self.specs[version]
            self.shared.effects.specs[self.record.serial, version] = None

    def wake_by(self, time: float) -> None:
        self.wake_at = min(self.wake_at, time)

    def save(self, instance: Instance) -> None:
        self.shared.effects.instances[self.record.serial, instance.index] = instance

    def save_record(self) -> None:
        self.shared.effects.jobs[self.record.serial] = self.record


def how_it_ended(attempt: Attempt) -> str:
    if attempt.state is TaskState.FAILED and attempt.message.startswith("exited"):
        return f"task {attempt.task_id} {attempt.message}"
    return f"task {attempt.task_id} {attempt.state.value}" + (f": {attempt.message}" if attempt.message else "")


def _ending_of(update: TaskUpdate) -> Ending:
    match update.state, update.reason:
        case TaskState.DROPPED, _:
            return Ending.NEVER_STARTED
        case TaskState.FINISHED, _:
            return Ending.SUCCEEDED
        case TaskState.ERROR, _:
            return Ending.REFUSED
        case TaskState.KILLED, TaskReason.KILLED_BY_OPERATOR:
            return Ending.KILLED_BY_HAND
        case TaskState.KILLED, TaskReason.EVICTED:
            return Ending.EVICTED
        case TaskState.FAILED, reason if reason not in MACHINE_FAULTS:
            return Ending.FAILED
    return Ending.LOST
