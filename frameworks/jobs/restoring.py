"""What it means for the jobs that a backup replaces their store."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from evenhand.frameworks.jobs import storage
from evenhand.frameworks.jobs.core.effects import Effects
from evenhand.model import EvenhandError


class RestoredJobs(NamedTuple):
    """`lost` are the jobs that the backup lacks, and `revived` those that have ended since it was taken."""

    records: Mapping[str, bytes]
    lost: list[str]
    revived: list[str]


def restored_jobs(backup: Mapping[str, bytes], replaced: Mapping[str, bytes]) -> RestoredJobs:
    """The numbers of jobs and launches go on from the higher, since events and logs still show the lost ones."""
    counters, saved = storage.decode(backup, "the backup")
    try:
        latest, present = storage.decode(replaced, "the store")
    except EvenhandError:
        return RestoredJobs(backup, [], [])
    outcomes = {(job.serial, job.submitted_at): job.outcome for job, _, _ in saved}
    lost, revived = [], []
    for job, specs, _ in sorted(present, key=lambda each: each[0].serial):
        key, name = (job.serial, job.submitted_at), f"{job.owner}/{specs[job.version].name}@{job.serial}"
        if key not in outcomes:
            lost.append(name)
        elif job.outcome and not outcomes[key]:
            revived.append(name)
    counters = dataclasses.replace(
        counters, jobs=max(counters.jobs, latest.jobs), launches=max(counters.launches, latest.launches)
    )
    change = storage.encode(Effects(counters))
    return RestoredJobs({**backup, **{key: record for key, record in change.items() if record}}, lost, revived)
