"""A service: instances that are kept running, and what it means for them when a task ends or falls ill."""

from evenhand.frameworks.jobs.core.job import Ending, Shared, delay_after, how_it_ended
from evenhand.frameworks.jobs.core.keeper import KEEP_ROOM_SECONDS, Keeper
from evenhand.frameworks.jobs.core.lines import Want
from evenhand.frameworks.jobs.core.records import NO_VERSION, Attempt, Instance, JobRecord
from evenhand.frameworks.jobs.core.rollout import Rollout
from evenhand.frameworks.jobs.core.updater import Updater
from evenhand.frameworks.jobs.spec import JobSpec
from evenhand.frameworks.jobs.status import JobState, UpdateState
from evenhand.model import Offer, TaskReason, TaskSpec, TaskState

# A task that ran for this long did not flap.
STEADY_SECONDS = 300.0
_NOT_A_SERVICE = ' (a service must keep running; work that ends needs kind = "batch")'
_REFUSED_REPLACEMENT_SECONDS = 1.0
# Each look covers all instances, so a large service handles deadlines that are close together in one.
_REST_SECONDS_PER_INSTANCE = 0.0002


class Service(Rollout):
    def __init__(
        self, shared: Shared, record: JobRecord, specs: dict[int, JobSpec], instances: dict[int, Instance]
    ) -> None:
        if not record.killed:
            # A kill that never went out was within the minimum then, but may not be now. It is decided again.
            for attempt in (attempt for instance in instances.values() for attempt in instance.attempts):
                attempt.killed = False
        super().__init__(shared, record, specs, instances)
        self._keeper: Keeper | None = None

    @property
    def updater(self) -> Updater:
        return Updater(self)

    def kill(self) -> None:
        if self.is_updating:
            self.updater.abort("the job was killed")
        super().kill()

    def place(self, want: Want, offer: Offer, units: int, *, is_first: bool) -> list[TaskSpec]:
        return [] if self._keeper is None else self._keeper.place(want, offer, units, is_first=is_first)

    def _advance(self) -> dict[Want, int]:
        wanting, self._keeper = self._keeper.wanting if self._keeper else {}, None
        for instance in self.instances.values():
            for attempt in list(instance.attempts):
                self._look_at(instance, attempt)
        if not self.record.killed:
            self.updater.advance()
            self._keeper = Keeper(self, wanting)
            self._keeper.converge()
        was_undone = self.update.outcome is UpdateState.ROLLED_BACK and self.update.from_version == NO_VERSION
        if (self.record.killed or was_undone) and not any(each.attempts for each in self.instances.values()):
            self.end(JobState.KILLED if self.record.killed else JobState.FAILED)
        self.wake_at = max(self.wake_at, self.shared.now + _REST_SECONDS_PER_INSTANCE * len(self.instances))
        return self._keeper.wants() if self._keeper else {}

    def _look_at(self, instance: Instance, attempt: Attempt) -> None:
        if attempt.ended_at is not None:
            self._keep_room_if_useful(instance, attempt, attempt.ended_at + KEEP_ROOM_SECONDS)
        elif attempt.stand_in is not None:
            self.give_up_if_unreachable(attempt)
        elif attempt.is_checked and attempt.started_at is not None and not attempt.is_leaving:
            self._check_health(instance, attempt, attempt.started_at)

    def _keep_room_if_useful(self, instance: Instance, attempt: Attempt, kept_until: float) -> None:
        if attempt.replaced_by:
            is_useful = not self.shared.tasks[attempt.replaced_by][2].launch_id
        else:
            is_useful = max(self.shared.now, instance.not_before) < kept_until
            self.wake_by(kept_until if is_useful else self.wake_at)
        if not is_useful:
            self.forget(instance, attempt)

    def _check_health(self, instance: Instance, attempt: Attempt, started_at: float) -> None:
        """Until a task is first healthy only its deadline counts, which in an update is its step's."""
        if attempt.healthy:
            if attempt.at_fault:
                attempt.at_fault = False
                self.save(instance)
            return
        seconds = self.specs[attempt.version].update.start_deadline_seconds
        deadline = max(started_at + seconds, self.shared.judge_from)
        if attempt.at_fault or (instance.working_step and not attempt.was_healthy):
            return
        if not attempt.was_healthy and self.shared.now < deadline:
            self.wake_by(deadline)
            return
        what = "became unhealthy" if attempt.was_healthy else f"did not become healthy within {seconds:g}s"
        attempt.at_fault = True
        self._blame(instance, attempt, f"task {attempt.task_id} {what}: {attempt.message or 'no check passed'}")

    def _task_ended(self, instance: Instance, attempt: Attempt, ending: Ending, reason: TaskReason) -> None:
        self._restore_predecessor(instance, attempt, reason)
        ended_by_itself = attempt.state in (TaskState.FINISHED, TaskState.FAILED)
        if ending is Ending.NEVER_STARTED:
            instance.launches -= 1
        elif not (attempt.killed or attempt.replaced_by or attempt.at_fault):
            if ended_by_itself or ending is Ending.REFUSED:
                hint = _NOT_A_SERVICE if attempt.state is TaskState.FINISHED else ""
                self._blame(instance, attempt, how_it_ended(attempt) + hint)
            else:
                instance.message = how_it_ended(attempt)
        if attempt.killed or attempt.replaced_by or not ended_by_itself:
            self.forget(instance, attempt)

    def _restore_predecessor(self, instance: Instance, attempt: Attempt, reason: TaskReason) -> None:
        """A replacing launch that came to nothing has left the old task as it was."""
        for old in list(instance.attempts):
            if old.replaced_by != attempt.task_id:
                continue
            old.replaced_by = ""
            if old.is_live:
                instance.message = how_it_ended(attempt)
                instance.not_before = max(instance.not_before, self.shared.now + _REFUSED_REPLACEMENT_SECONDS)
            elif attempt.launch_id or reason is TaskReason.NOTHING_TO_REPLACE:
                self.forget(instance, old)

    def _blame(self, instance: Instance, attempt: Attempt, fault: str) -> None:
        now = self.shared.now
        self.save(instance)
        if attempt.version != instance.version:
            return
        was_steady = attempt.started_at is not None and now - attempt.started_at >= STEADY_SECONDS
        instance.failures = (
            0 if was_steady and (attempt.was_healthy or not attempt.is_checked) else instance.failures + 1
        )
        instance.not_before, instance.message = now + delay_after(instance.failures), fault
        if step := instance.working_step:
            step.fault = step.fault or fault
