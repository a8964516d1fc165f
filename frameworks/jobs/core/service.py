"""A service: instances that are kept running, and what it means for them when a task ends or falls ill."""

from evenhand.frameworks.jobs.core.job import MACHINE_FAULTS, MAX_LOSSES, RETRIES, Ending, Shared, how_it_ended
from evenhand.frameworks.jobs.core.keeper import KEEP_ROOM_SECONDS, Keeper
from evenhand.frameworks.jobs.core.lines import Want
from evenhand.frameworks.jobs.core.records import NO_VERSION, Attempt, Instance, JobRecord
from evenhand.frameworks.jobs.core.rollout import Rollout
from evenhand.frameworks.jobs.core.stepper import Stepper
from evenhand.frameworks.jobs.core.updater import Updater
from evenhand.frameworks.jobs.spec import JobSpec
from evenhand.frameworks.jobs.status import JobState, UpdateState
from evenhand.model import Offer, TaskReason, TaskSpec, TaskState

# A task that ran for this long did not flap.
STEADY_SECONDS = 300.0
_NOT_A_SERVICE = ' (a service must keep running; work that ends needs kind = "batch")'
_REFUSED_REPLACEMENT_SECONDS = 1.0
# Each look covers all busy instances, so a large service handles deadlines that are close together in one.
_REST_SECONDS_PER_INSTANCE = 0.0002
_INSTANCES_PER_COST = 10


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
        if self.has_ended:
            self._rest()

    @property
    def updater(self) -> Updater:
        return Updater(self)

    @property
    def cost(self) -> int:
        return 1 + self.roster.busy_count // _INSTANCES_PER_COST

    def kill(self) -> None:
        if self.is_updating:
            self.updater.abort("the job was killed")
        super().kill()

    def place(self, want: Want, offer: Offer, units: int, *, is_first: bool) -> list[TaskSpec]:
        return [] if self._keeper is None else self._keeper.place(want, offer, units, is_first=is_first)

    def _advance(self) -> dict[Want, int]:
        wanting, self._keeper = self._keeper.wanting if self._keeper else {}, None
        self.wake_by(self.roster.end_delays(self.shared.now))
        for instance in self.roster.busy():
            for attempt in list(instance.attempts):
                self._look_at(instance, attempt)
        if not self.record.killed:
            self.updater.advance()
            self._keeper = Keeper(self, wanting)
            self._keeper.converge()
        was_undone = self.update.outcome is UpdateState.ROLLED_BACK and self.update.from_version == NO_VERSION
        if (self.record.killed or was_undone) and not any(each.attempts for each in self.roster.busy()):
            self.end(JobState.KILLED if self.record.killed else JobState.FAILED)
        wants = self._keeper.wants() if self._keeper else {}
        self._rest()
        self.wake_at = max(self.wake_at, self.shared.now + _REST_SECONDS_PER_INSTANCE * self.roster.busy_count)
        return wants

    def _rest(self) -> None:
        """Sets aside the instances that only wait."""
        canary, choosy = self.canary, self._keeper.choosy if self._keeper else ()
        for instance in self.roster.busy():
            if instance.index not in choosy:
                self.roster.rest(instance, self.shared.now, in_canary=instance.index in canary)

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
            is_refused = instance.version != NO_VERSION and self.refusal(instance.version)
            is_useful = not is_refused and max(self.shared.now, instance.not_before) < kept_until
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
        instance.launches -= ending is Ending.NEVER_STARTED
        if not (attempt.killed or attempt.replaced_by or attempt.at_fault):
            if reason in MACHINE_FAULTS:
                self._blame_machine(instance, attempt)
            elif ended_by_itself or ending is Ending.REFUSED:
                hint = _NOT_A_SERVICE if attempt.state is TaskState.FINISHED else ""
                self._blame(instance, attempt, how_it_ended(attempt) + hint)
            elif ending is not Ending.NEVER_STARTED:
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
                old.withheld += reason is TaskReason.NOTHING_TO_REPLACE
                if old.withheld > 1:
                    # It is more than a passing break: the agent is sick, say.
                    instance.avoid(old.agent_id)
                instance.message = how_it_ended(attempt)
                instance.not_before = max(instance.not_before, self.shared.now + _REFUSED_REPLACEMENT_SECONDS)
            elif attempt.launch_id or reason is TaskReason.NOTHING_TO_REPLACE:
                self.forget(instance, old)

    def _blame(self, instance: Instance, attempt: Attempt, fault: str) -> None:
        now = self.shared.now
        self.save(instance)
        if attempt.version != instance.version:
            return
        instance.failures = 0 if self._end_streak(instance, attempt) else instance.failures + 1
        instance.losses, instance.not_before, instance.message = 0, now + RETRIES.after(instance.failures), fault
        instance.avoid(attempt.agent_id)
        if step := instance.working_step:
            step.blame(fault, attempt.task_id)

    def _blame_machine(self, instance: Instance, attempt: Attempt) -> None:
        """It counts against the version only if that takes one machine after another down with it."""
        instance.message = how_it_ended(attempt)
        if attempt.version != instance.version:
            return
        self._end_streak(instance, attempt)
        instance.not_before = max(instance.not_before, self.shared.now + RETRIES.after(instance.losses))
        instance.losses += 1
        instance.avoid(attempt.agent_id)
        if step := instance.working_step:
            if instance.losses >= MAX_LOSSES:
                step.blame(f"it was lost {MAX_LOSSES} times; {instance.message}", attempt.task_id)
            Stepper(self).excuse(instance, step)

    def _end_streak(self, instance: Instance, attempt: Attempt) -> bool:
        """Whether the task had run steadily, which clears the instance's earlier setbacks."""
        ran_long = attempt.started_at is not None and self.shared.now - attempt.started_at >= STEADY_SECONDS
        was_steady = ran_long and (attempt.was_healthy or not attempt.is_checked)
        if was_steady:
            instance.failures, instance.losses, instance.failed_on = 0, 0, []
        return was_steady
