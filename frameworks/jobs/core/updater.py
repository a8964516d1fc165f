"""Moves a service from one version to another, by deciding when each instance is to run which.

It starts and stops nothing: the keeper makes each instance run what it is assigned, within the minimum. Every step has
a deadline, and so has a stall, so an update always ends unless it is paused or the master refuses its launches.
"""

from collections import Counter
from typing import NamedTuple

from evenhand.frameworks.jobs.core.records import NO_VERSION, Instance, Step, StepState, Update
from evenhand.frameworks.jobs.core.rollout import Rollout
from evenhand.frameworks.jobs.core.stepper import Stepper
from evenhand.frameworks.jobs.status import UpdateState
from evenhand.model import ErrorCode, EvenhandError
from evenhand.model.phrases import counted

_OPEN = (StepState.WAITING, StepState.WORKING)


class _Cause(NamedTuple):
    """Why an update changes course, and the task that is to blame if there is one."""

    message: str = ""
    failed_task: str = ""


class Updater:
    def __init__(self, service: Rollout) -> None:
        self._service = service
        self._stepper = Stepper(service)

    # What people ask for

    def begin(self, from_version: int) -> None:
        """Towards the service's present version."""
        service, record, size = self._service, self._service.record, self._service.spec.instances
        number = 1 if record.update is None else record.update.id + 1
        record.update = Update(number, from_version, record.version, service.shared.wall)
        service.save_record()
        self._resize(size)
        service.wake_all()
        for instance in service.instances.values():
            after = record.version if instance.index < size else NO_VERSION
            instance.step = Step(instance.version, after, instance.may_be_serving)
        in_use = {version for instance in service.instances.values() for version in instance.versions}
        service.keep_only_specs(in_use | {from_version, record.version})
        self._plan_steps()
        record.update.in_canary = self._has_canary()

    def pause(self) -> None:
        update = self._active_update("pause")
        if update.paused_at is None:
            update.paused_at = self._service.shared.now
            self._service.save_record()

    def resume(self) -> None:
        update = self._active_update("resume")
        if update.paused_at is not None:
            self._unpause()
            if not update.backward:
                update.message, update.failed_task = _Cause()

    def abort(self, message: str = "") -> None:
        update = self._active_update("abort")
        cause = _Cause(message)
        if update.backward and not message:
            cause = _Cause(f"it was rolling back, because {update.message}", update.failed_task)
        self._end(UpdateState.ABORTED, cause)

    def roll_back(self) -> None:
        update = self._service.update
        if update.outcome is UpdateState.ROLLED_BACK:
            raise EvenhandError(ErrorCode.CONFLICT, "its last update was rolled back already: apply the file you want")
        if update.outcome is None and update.backward:
            self.resume()
            return
        if update.outcome is not None:
            update.outcome = update.ended_at = None
            self._service.wake_all()
            for instance, step in self._service.steps():
                step.was_running = instance.may_be_serving
        self._turn_back(_Cause("it was asked to roll back"))

    # What time and events bring

    def advance(self) -> None:
        service = self._service
        if service.is_updating:
            self._follow_refusal()
        while service.is_updating and not service.is_paused:
            while (first := service.roster.first_deadline()) and service.is_overdue(first[0]):
                service.roster.wake(first[1])
            for instance, step in service.steps():
                if step.state is StepState.WORKING:
                    self._stepper.judge(instance, step)
                elif step.state is StepState.UNTOUCHED:
                    self._stepper.reopen_if_overtaken(instance, step)
            if not (self._has_failed() or self._start_steps() or self._conclude()):
                return

    def _follow_refusal(self) -> None:
        """The time for which the master refused its launches is held against no instance."""
        service, update = self._service, self._service.update
        if update.is_refused == bool(service.refusal(service.record.version)):
            return
        update.is_refused, update.stalled_since = not update.is_refused, None
        service.save_record()
        if not update.is_refused:
            service.wake_all()
            working = [(instance, step) for instance, step in service.steps() if step.state is StepState.WORKING]
            for ahead, (instance, step) in enumerate(working):
                self._stepper.excuse(instance, step, ahead)

    def _has_failed(self) -> bool:
        """A rollback goes on past failures, since every instance that returns is a gain."""
        service = self._service
        if service.update.backward or self._count_failures() <= service.policy.max_failures:
            return False
        self._fail(self._failures())
        return True

    def _start_steps(self) -> bool:
        service, policy = self._service, self._service.policy
        steps = [each for each in self._steps_in_play() if each[1].state in _OPEN]
        budget, used, started = service.budget(), Counter[str](), False
        is_replacing = any(service.target(step) != NO_VERSION for _, step, _ in steps)
        for instance, step, count in steps:
            if step.state is StepState.WORKING:
                used.update(batch=step.in_batch, surge=step.surges, unlaunched=0 if step.timed else count)
                if not step.surges:
                    budget.write_off(instance)
        for instance, step, _ in steps:
            if step.state is not StepState.WAITING:
                continue
            if instance.may_be_serving:
                stays = service.target(step) != NO_VERSION
                # Removals come last, so that a rollback finds those instances still running.
                if (used["batch"] >= policy.batch_size) if stays else is_replacing:
                    continue
                surges = stays and used["surge"] < policy.surge
                if not surges and not budget.can_spare(instance):
                    continue
                step.in_batch, step.surges = stays, surges
            if not step.surges:
                budget.write_off(instance)
            self._stepper.start(instance, step, launches_ahead=used["unlaunched"])
            used.update(batch=step.in_batch, surge=step.surges, unlaunched=True)
            started = True
        if started and service.update.stalled_since is not None:
            service.update.stalled_since = None
            service.save_record()
        return started

    def _conclude(self) -> bool:
        """Once nothing is under way, the update is through, at the end of its canary, or stalled."""
        update = self._service.update
        states = {step.state for _, step, _ in self._steps_in_play()}
        if StepState.WORKING in states:
            return False
        if StepState.WAITING in states:
            return self._watch_stall()
        failures = self._failures()
        if update.in_canary:
            update.in_canary = False
            parked = "part of it is parked, and proves nothing" if StepState.PARKED in states else ""
            doubt = failures.message or parked
            update.message = f"the canary is through{', but ' + doubt if doubt else ''}"
            update.failed_task = failures.failed_task
            self.pause()
        elif not update.backward:
            self._end(UpdateState.ROLLED_FORWARD, failures)
        elif failures.message:
            self._fail(failures)
        else:
            self._end(UpdateState.ROLLED_BACK, _Cause(update.message, update.failed_task))
        return True

    def _watch_stall(self) -> bool:
        service, update = self._service, self._service.update
        if update.stalled_since is None:
            update.stalled_since = self._service.clock
            service.save_record()
        if not self._service.is_overdue(update.stalled_since + service.policy.start_deadline_seconds):
            return False
        self._fail(_Cause(f"for {service.policy.start_deadline_seconds:g}s, {stall_in_words(service)}"))
        return True

    # Changes of course

    def _fail(self, cause: _Cause) -> None:
        update = self._service.update
        if update.backward:
            message = f"{update.message}; then the rollback failed too: {cause.message}"
            self._end(UpdateState.FAILED, _Cause(message, update.failed_task or cause.failed_task))
        elif self._service.policy.rollback:
            self._turn_back(cause)
        else:
            self._end(UpdateState.FAILED, cause)

    def _turn_back(self, cause: _Cause) -> None:
        service, update = self._service, self._service.update
        self._unpause()
        update.failed_forward += self._count_failures()
        update.backward, update.in_canary, update.stalled_since = True, False, None
        update.message, update.failed_task = cause
        service.set_version(update.from_version or update.to_version)
        for instance, step in service.steps():
            self._stepper.keep_what_serves(instance)
            instance.step = Step(step.before, step.after, step.was_running)
        self._plan_steps()

    def _end(self, outcome: UpdateState, cause: _Cause) -> None:
        service, update = self._service, self._service.update
        self._unpause()
        update.outcome, update.ended_at = outcome, service.shared.wall
        update.message, update.failed_task = cause
        for instance, step in service.steps():
            if step.state is StepState.WORKING:
                self._stepper.close(instance, step, StepState.DONE if step.passed else StepState.WAITING)

    def _plan_steps(self) -> None:
        service = self._service
        for instance, step in service.steps():
            if service.runs_the_same(instance.version, service.target(step)):
                service.assign(instance, service.target(step))
            else:
                step.state = StepState.WAITING
                service.save(instance)

    def _resize(self, size: int) -> None:
        """Removed instances were kept for their last task's sake."""
        service, instances = self._service, self._service.instances
        for index in range(len(instances), size):
            instances[index] = Instance(index, NO_VERSION)
        while len(instances) > size and not (last := instances[len(instances) - 1]).version and not last.attempts:
            del instances[last.index]
            service.shared.effects.instances[service.record.serial, last.index] = None

    def _unpause(self) -> None:
        update = self._service.update
        self._service.wake_all()
        if update.paused_at is not None:
            update.paused_for += self._service.shared.now - update.paused_at
            update.paused_at = None
        self._service.save_record()

    # Reading

    def _active_update(self, verb: str) -> Update:
        update = self._service.update
        if update.outcome is not None:
            state = update.outcome.value.replace("_", " ")
            raise EvenhandError(ErrorCode.CONFLICT, f"there is no update to {verb}: its last one ended as {state}")
        return update

    def _steps_in_play(self) -> list[tuple[Instance, Step, int]]:
        service, canary = self._service, self._service.canary
        return [each for each in service.tally() if not canary or each[0].index in canary]

    def _has_canary(self) -> bool:
        service, canary = self._service, set(self._service.policy.canary)
        waiting = [(each.index in canary, step) for each, step in service.steps() if step.state is StepState.WAITING]
        return any(step.before and step.after for _, step in waiting) and len({chosen for chosen, _ in waiting}) == 2

    def _count_failures(self) -> int:
        return sum(count for _, step, count in self._service.tally() if step.state is StepState.FAILED)

    def _failures(self) -> _Cause:
        count = self._count_failures()
        if not count:
            return _Cause()
        instance, step, _ = next(each for each in self._service.tally() if each[1].state is StepState.FAILED)
        others = f" (and {counted(count - 1, 'other')})" if count > 1 else ""
        return _Cause(f"instance {instance.index}{others} failed: {step.fault}", step.failed_task)


def stall_in_words(service: Rollout) -> str:
    budget = service.budget()
    return f"no instance can be stopped: {budget.counted} are available, and min_available is {budget.minimum}"
