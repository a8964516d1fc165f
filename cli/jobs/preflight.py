"""The warnings about a new job that can never start. It stands all the same, so a call that fails is no error."""

import asyncio
import contextlib

from evenhand.cli.jobs.calling import Poller
from evenhand.cli.jobs.output import argument
from evenhand.cli.output.text import warn
from evenhand.cli.output.why_text import sentence
from evenhand.client import ClientConfig, Operator
from evenhand.frameworks.jobs import Jobs, JobSpec, JobState, JobStatus
from evenhand.model import EvenhandError, Reason, ReasonKind
from evenhand.model.durations import format_duration
from evenhand.model.roles import is_within

_ANSWER_SECONDS = 3.0


async def warn_if_too_long(config: ClientConfig, spec: JobSpec) -> None:
    if not spec.time_limit_seconds:
        return
    with contextlib.suppress(EvenhandError):
        async with Operator(config) as operator:
            own = spec.role or spec.with_role_for(await operator.authenticate()).charged_role
            roles = [role for role in await operator.list_roles() if is_within(own, role.name)]
        maxima = [(most, role.name) for role in roles if (most := role.policy.max_time_limit_seconds)]
        if maxima and spec.time_limit_seconds > min(maxima)[0]:
            asked, (most, name) = format_duration(spec.time_limit_seconds), min(maxima)
            cause = f"its time limit of {asked} is above the {format_duration(most)} that role {name} allows"
            warn(f"the job can start no task, since {cause}: give it a shorter one, or ask an admin for more time")


async def warn_if_gang_never_fits(jobs: Jobs, job: JobStatus) -> None:
    """The master can tell only once it has been asked for the gang, which follows the job's acceptance."""
    poller = Poller(jobs, job.id)
    with contextlib.suppress(EvenhandError, TimeoutError):
        async with asyncio.timeout(_ANSWER_SECONDS):
            while True:
                job = (await jobs.get(job.id, max_instances=0, explain=True)).status
                if job.waiting or job.blocked or job.state is not JobState.PENDING:
                    break
                await poller.pause()
    reasons = [reason for waiting in job.waiting for reason in waiting.reasons]
    causes = reasons if job.fits_nowhere else [each for each in reasons if _is_beyond_limit(each)]
    if causes:
        name = argument(job)
        hint = f"See `evenhand why {name}`, or end it with `evenhand job kill {name}`."
        warn(f"the gang waits until the cluster or its limits change. {sentence(causes[0])} {hint}")


def _is_beyond_limit(reason: Reason) -> bool:
    return reason.kind in (ReasonKind.LIMIT, ReasonKind.MEMBER_LIMIT) and reason.needed > reason.bound
