"""Takes one instance through its step of an update: room, start, watch, and the end of its old task."""

from evenhand.frameworks.jobs.core.records import NO_VERSION, Attempt, Instance, Step, StepState
from evenhand.frameworks.jobs.core.rollout import Rollout

# The deadline starts afresh when a task is launched and when it starts. This allows for three tasks.
_MOST_RENEWALS = 6


class Stepper:
    def __init__(self, service: Rollout) -> None:
        self._service = service

    def start(self, instance: Instance, step: Step, launches_ahead: int) -> None:
        service = self._service
        service.assign(instance, service.target(step))
        wait = self._time_to_start(launches_ahead) if instance.version else self._time_to_stop(instance)
        step.state, step.deadline = StepState.WORKING, self._service.clock + wait
        if service.update.backward and instance.version and not (step.was_running or instance.attempts):
            # It is back where it was, and a rollback has nothing to learn from waiting for its room.
            step.state = StepState.PARKED

    def excuse(self, instance: Instance, step: Step, launches_ahead: int = 0) -> None:
        """Gives it all its time again, after a setback that was not its version's doing."""
        delay = max(0.0, instance.not_before - self._service.shared.now)
        step.deadline = max(step.deadline, self._service.clock + delay + self._time_to_start(launches_ahead))
        step.renewals = 0
        self._service.save(instance)

    def reopen_if_overtaken(self, instance: Instance, step: Step) -> None:
        """The task that was spared has died, and left one of the other version as the only one that serves."""
        if len(instance.versions) > 1 and instance.may_be_serving and self._new_task(instance) is None:
            self.keep_what_serves(instance)
            step.state = StepState.WAITING

    def judge(self, instance: Instance, step: Step) -> None:
        clock, policy = self._service.clock, self._service.policy
        task = self._new_task(instance)
        self._renew_deadline(instance, step, task)
        is_healthy = task is not None and task.is_available
        if is_healthy != (step.healthy_since is not None) and not (task and task.stand_in):
            step.healthy_since = clock if is_healthy else None
            self._service.save(instance)
        if step.fault:
            self.close(instance, step, StepState.FAILED)
        elif step.passed or instance.version == NO_VERSION:
            self._await_old_tasks(instance, step)
        elif not is_healthy or step.healthy_since is None:
            if self._service.is_overdue(step.deadline):
                self._miss_deadline(instance, step, task)
        elif self._service.is_due(watched_at := step.healthy_since + policy.watch_seconds):
            step.passed, step.deadline = True, max(clock, watched_at) + self._time_to_stop(instance)
            self._service.save(instance)
            self._await_old_tasks(instance, step)
        else:
            # Should its agent fall silent near the end, the task is not at once past its deadline.
            step.deadline = max(step.deadline, watched_at + policy.start_deadline_seconds)

    def close(self, instance: Instance, step: Step, state: StepState) -> None:
        step.state = state
        if state in (StepState.FAILED, StepState.WAITING):
            self.keep_what_serves(instance)
        self._service.save(instance)

    def keep_what_serves(self, instance: Instance) -> None:
        """An old task that has not been stopped yet is spared."""
        for attempt in instance.attempts:
            if attempt.may_be_serving:
                self._service.assign(instance, attempt.version)
                return

    def _renew_deadline(self, instance: Instance, step: Step, task: Attempt | None) -> None:
        """Waiting for room, or for the old task to stop, takes nothing from the time to become healthy."""
        if task is None or step.passed or step.renewals >= _MOST_RENEWALS:
            return
        timed = f"{task.task_id} {'launched' if task.started_at is None else 'started'}"
        if timed != step.timed:
            wait = (
                self._time_to_stop(instance) if task.started_at is None else self._service.policy.start_deadline_seconds
            )
            step.timed, step.renewals, step.deadline = timed, step.renewals + 1, self._service.clock + wait
            self._service.save(instance)

    def _await_old_tasks(self, instance: Instance, step: Step) -> None:
        old = [attempt for attempt in instance.attempts if attempt.is_live and attempt.version != instance.version]
        if not old or self._service.is_overdue(step.deadline):
            if step.passed or all(attempt.is_leaving for attempt in old):
                self.close(instance, step, StepState.DONE)
            else:
                step.fault = "it could not be stopped without going below min_available"
                self.close(instance, step, StepState.FAILED)

    def _miss_deadline(self, instance: Instance, step: Step, task: Attempt | None) -> None:
        service = self._service
        within = f"within {service.policy.start_deadline_seconds:g}s"
        if task is not None:
            what = "did not start" if task.started_at is None else "did not become healthy"
            cause = f": {task.message}" if task.message else ""
            step.blame(f"task {task.task_id} {what} {within}{cause}", task.task_id)
        elif not step.was_running and (service.update.backward or not service.policy.fail_pending):
            self.close(instance, step, StepState.PARKED)
            if not (step.timed or service.shared.pace.is_tight(service.shared.now)):
                self._park_those_behind(instance)
            return
        else:
            reasons = (waiting.summary for waiting in service.shared.lines.reasons_of(service.record.serial))
            spared = ", so its old task was not stopped" if instance.may_be_serving else ""
            if (reason := next(reasons, "")) or not instance.message:
                step.fault = f"no room was found for it {within}{spared}. {reason}".strip()
            else:
                step.fault = f"it was not launched {within}{spared}: {instance.message}"
        self.close(instance, step, StepState.FAILED)

    def _park_those_behind(self, first: Instance) -> None:
        """Their deadlines are later only to allow for the launches ahead of theirs, and those have found no room."""
        for likeness, group in list(self._service.roster.groups.items()):
            is_behind = likeness.version == first.version and not (likeness.was_launched or likeness.was_running)
            for instance in list(group.values()) if is_behind and likeness.state is StepState.WORKING else ():
                assert instance.step is not None
                self.close(instance, instance.step, StepState.PARKED)

    def _new_task(self, instance: Instance) -> Attempt | None:
        """Of two, as while it moves off a draining agent, the one that is available."""
        tasks = [
            each
            for each in instance.attempts
            if each.version == instance.version and each.is_live and not each.is_leaving
        ]
        return max(tasks, key=lambda attempt: attempt.is_available, default=None)

    def _time_to_start(self, launches_ahead: int) -> float:
        service, now = self._service, self._service.shared.now
        queueing = service.pace.ready_at(now) - now + launches_ahead / min(service.pace.rate, service.shared.pace.rate)
        return queueing + service.policy.start_deadline_seconds

    def _time_to_stop(self, instance: Instance) -> float:
        graces = (self._service.specs[attempt.version].grace_seconds for attempt in instance.attempts)
        return max(graces, default=0.0) + self._service.policy.start_deadline_seconds
