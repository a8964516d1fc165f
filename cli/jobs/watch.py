"""Watches a job for `--wait-until`. It only reads, so interrupting it changes nothing."""

from collections.abc import Callable
from typing import Literal

from evenhand.cli.jobs.calling import PAGE, Poller
from evenhand.cli.jobs.text import counts, ending, pause_advice, update_line
from evenhand.cli.why_text import sentence
from evenhand.frameworks.jobs import InstanceState, JobKind, JobPlan, Jobs, JobState, JobStatus, UpdateState
from evenhand.model import Ranges

Goal = Literal["accepted", "running", "finished"]

_SETBACKS = (UpdateState.ROLLED_BACK, UpdateState.ABORTED, UpdateState.FAILED)


class Watch:
    """`applied` is the job as its change left it. Afterwards, `job` is the job as it was last seen."""

    def __init__(self, jobs: Jobs, applied: JobStatus, plan: JobPlan | None, tell: Callable[[str], None]) -> None:
        self.job = self._applied = applied
        self._poller = Poller(jobs, applied.name)
        self._tell = tell
        self._told_progress = ""
        self._told_causes: set[object] = set()
        self._was_paused = False
        self._renewed = plan.add | plan.replace if plan else Ranges()
        # An update that had ended before is not this command's.
        has_work = plan is not None and plan.changed and bool(self._renewed | plan.remove)
        update = applied.update
        self._update_id = update.id if update and (has_work or not update.state.is_terminal) else None

    async def until(self, goal: Goal) -> str:
        """Why the goal will not be reached, or empty once it has been."""
        while True:
            self._report()
            if failure := self._failure():
                return failure + await self._first_fault()
            if await self._is_running() if goal == "running" else self._is_finished():
                return ""
            await self._poller.pause()
            self.job = (await self._poller.get()).status

    def _failure(self) -> str:
        job, update = self.job, self.job.update
        if job.submitted_at != self._applied.submitted_at:
            return f"job {job.name!r} has ended, and another has taken its name"
        if update and update.id == self._update_id and update.state in _SETBACKS:
            return f"update {update.id} of {job.name!r}: {update_line(update)}"
        if job.state in (JobState.FAILED, JobState.KILLED):
            return f"job {job.name!r} {ending(job)}: {counts(job)}"
        if update and self._update_id not in (None, update.id):
            return f"update {self._update_id} of {job.name!r} was overtaken by update {update.id}: {update.summary}"
        return ""

    async def _first_fault(self) -> str:
        if self.job.kind is JobKind.BATCH and self.job.failed:
            for first in range(0, self.job.instances, PAGE):
                for each in (await self._poller.get(first, PAGE)).instances:
                    if each.state is InstanceState.FAILED:
                        logs = f"evenhand job logs {self.job.name} --instance {each.index} --stderr"
                        return f"; instance {each.index}: {each.message or 'failed'} (see `{logs}`)"
        return ""

    def _is_finished(self) -> bool:
        if self.job.kind is JobKind.BATCH:
            return self.job.state is JobState.FINISHED
        return self._update_id is None or (self.job.update is not None and self.job.update.state.is_terminal)

    async def _is_running(self) -> bool:
        job = self.job
        if job.pending or job.state is JobState.KILLING:
            return False
        if job.kind is JobKind.BATCH:
            return True
        for first in range(0, job.instances, PAGE):
            details = await self._poller.get(first, PAGE)
            for each in details.instances:
                is_wanted = each.index < job.instances
                if is_wanted and (each.state is not InstanceState.RUNNING or each.version != self._applied.version):
                    return False
        return True

    def _report(self) -> None:
        job = self.job
        update = job.update if self._update_id is not None else None
        progress = f"{update_line(update)} ({counts(job)})" if update else counts(job)
        if progress != self._told_progress:
            self._tell(f"{job.name}: {progress}")
            self._told_progress = progress
        is_paused = update is not None and update.state is UpdateState.PAUSED
        if is_paused and not self._was_paused:
            self._tell(f"  {pause_advice(job.name)}")
        self._was_paused = is_paused
        for reason in (waiting.reasons[0] for waiting in job.waiting):
            # Figures change all the time, and causes seldom.
            if (cause := (reason.kind, reason.role, reason.constraint)) not in self._told_causes:
                self._told_causes.add(cause)
                self._tell(f"  Waiting for room. {sentence(reason)}")
