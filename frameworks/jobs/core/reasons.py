"""The master's reasons for a queue, as they hold for one job in it.

The master knows only the queue, so its expected start and its remedies are for the queue's first tasks. Those may be
of earlier jobs.
"""

from dataclasses import replace

from evenhand.frameworks.jobs.core.demand.queues import DemandQueue
from evenhand.frameworks.jobs.core.job import Job
from evenhand.model import ExpectedStart, Reason, ReasonKind, StartBasis, Waiting
from evenhand.model.phrases import many
from evenhand.model.start_words import start_in_words

_CHANGES = {ReasonKind.GUARANTEE: "lowering the guarantee", ReasonKind.MEMBER_LIMIT: "raising the member limit"}


def reasons_of(job: Job) -> list[Waiting]:
    """As the master last gave them."""
    queues = job.shared.queues.of_job(job.record.serial)
    return [for_job(job, queue, queue.waiting) for queue in queues if queue.waiting]


def for_job(job: Job, queue: DemandQueue, waiting: Waiting) -> Waiting:
    # The count is 0 while the job only waits for its launch rate.
    ahead, count = queue.tasks_ahead_of(job.record.serial), queue.counts.get(job.record.serial, 0)
    reasons = [_reason_behind(reason, ahead, count) for reason in waiting.reasons]
    summary = waiting.summary
    for old, new in zip(waiting.reasons, reasons, strict=True):
        if old.remedy != new.remedy:
            summary = summary.replace(old.remedy, f"{_in_vain(old, ahead).capitalize()}.")
    return replace(
        waiting,
        demand=replace(waiting.demand, count=count) if waiting.demand and count else waiting.demand,
        reasons=reasons,
        since=waiting.since and max(waiting.since, job.record.submitted_at),
        summary=f"To grow where it is: {summary}" if queue.shape.demand.growth else summary,
        expected_start=waiting.expected_start and _start_behind(waiting.expected_start, ahead, job.shared.wall),
    )


def _reason_behind(reason: Reason, ahead: int, count: int) -> Reason:
    if reason.enough is None or not ahead:
        return replace(reason, tasks=count) if reason.tasks > count else reason
    if reason.tasks > ahead:
        return replace(reason, tasks=min(reason.tasks - ahead, count))
    return replace(reason, message=f"{reason.message}; {_in_vain(reason, ahead)}", remedy="", enough=None, tasks=0)


def _in_vain(reason: Reason, ahead: int) -> str:
    change = _CHANGES.get(reason.kind, "raising the limit")
    return f"{change} alone would not start this job, which is behind {many(ahead, 'task')} of earlier jobs"


def _start_behind(expected: ExpectedStart, ahead: int, now: float) -> ExpectedStart:
    if ahead:
        expected = replace(expected, basis=StartBasis.NOT_BEFORE, tasks_ahead=expected.tasks_ahead + ahead)
    return replace(expected, message=start_in_words(expected, now))
