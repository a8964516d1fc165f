"""The statistics of several runs of one workload, over one period, so that they can be compared."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from evenhand.model import RolePolicy
from evenhand.model.roles import lineage_of
from evenhand.simulator.simulation.outcome import Attempt, Cause, Outcome, Policy
from evenhand.simulator.simulation.timeline import Timeline, timeline_of
from evenhand.simulator.workload import Workload

_MIN_PERIOD_SECONDS = 1.0
_ENDED_IN_PERIOD = 90
# The usual bound, without which the shortest tasks would decide the mean slowdown.
_SHORTEST_RUN_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class Waits:
    """Waiting times in seconds: from arrival to start, and again after each eviction."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True, slots=True)
class Tally:
    """The task counts and waits of a subtree or the cluster. `causes` are parts of its waiting, the largest first.

    `bounded_slowdown` is a mean over the tasks that started, and `timed_out` counts those stopped at a time limit.
    """

    started: int
    never_started: Mapping[Cause, int]
    waits: Waits | None
    bounded_slowdown: float | None
    causes: Mapping[Cause, float]
    evictions: int
    lost_seconds: float
    timed_out: int


@dataclass(frozen=True, slots=True)
class RoleFigures:
    policy: RolePolicy
    tally: Tally
    share: float
    entitlement: float


@dataclass(frozen=True, slots=True)
class RunFigures:
    """The statistics of one run. `utilisation` and `stranded_gpus` are means over the period."""

    policy: Policy
    tally: Tally
    roles: Mapping[str, RoleFigures]
    utilisation: Mapping[str, float]
    stranded_gpus: float
    offers: int
    launches: int
    finished_after_seconds: float
    timeline: Timeline


@dataclass(frozen=True, slots=True)
class Comparison:
    workload: Workload
    seed: int
    period_seconds: float
    runs: Sequence[RunFigures]


def compare(workload: Workload, seed: int, outcomes: Sequence[Outcome], period_seconds: float = 0) -> Comparison:
    """The runs' statistics, over `period_seconds` from the first arrival, or by default the longest busy period."""
    seconds = period_seconds or max(map(_busy_period, outcomes))
    return Comparison(workload, seed, seconds, [_run_figures(outcome, workload, seconds) for outcome in outcomes])


def bounded_slowdown(wait: float, run: float) -> float:
    """How many times as long a task took, from its arrival to its end, as it ran."""
    return max(1.0, (wait + run) / max(run, _SHORTEST_RUN_SECONDS))


def _busy_period(outcome: Outcome) -> float:
    """The time until all tasks have started and most have ended. A few very long ones would flatten the rest."""
    started = _started(outcome)
    endings = sorted(attempt.ended_at for attempt in started) or [0.0]
    starts = (attempt.started_at for attempt in started)
    return max(_MIN_PERIOD_SECONDS, _percentile(endings, _ENDED_IN_PERIOD), *starts)


def _run_figures(outcome: Outcome, workload: Workload, seconds: float) -> RunFigures:
    roles, started = workload.roles, _started(outcome)
    timeline = timeline_of(outcome, workload.machines, roles, seconds)
    under: defaultdict[str, list[Attempt]] = defaultdict(list)
    subtrees: defaultdict[str, list[str]] = defaultdict(list)
    for role in roles:
        for above in lineage_of(role):
            subtrees[above].append(role)
    used: defaultdict[str, float] = defaultdict(float)
    for attempt in started:
        for role in lineage_of(attempt.kind.role):
            under[role].append(attempt)
        ran = min(attempt.ended_at, seconds) - min(attempt.started_at, seconds)
        for name, amount in attempt.kind.shape.scalars.items():
            used[name] += amount * attempt.kind.members * ran

    def of_role(role: str) -> RoleFigures:
        tally = _tally(outcome, under[role], subtrees[role])
        share, entitlement = fmean(timeline.shares[role]), fmean(timeline.entitlements[role])
        return RoleFigures(outcome.policy.roles.get(role, RolePolicy()), tally, share, entitlement)

    return RunFigures(
        policy=outcome.policy,
        tally=_tally(outcome, started, roles),
        roles={role: of_role(role) for role in roles},
        utilisation={name: used[name] / amount / seconds for name, amount in workload.total.items()},
        stranded_gpus=fmean(timeline.stranded_gpus),
        offers=outcome.offers,
        launches=len(started),
        finished_after_seconds=max((attempt.ended_at for attempt in started), default=0.0),
        timeline=timeline,
    )


def _tally(outcome: Outcome, attempts: Sequence[Attempt], roles: Iterable[str]) -> Tally:
    last = [attempt for attempt in attempts if not attempt.evicted]
    waits = sorted(attempt.waited for attempt in last)
    never_started, seconds = Counter[Cause](), defaultdict[Cause, float](float)
    for role in roles:
        never_started.update(outcome.never_started.get(role, {}))
        for cause, amount in outcome.wait_causes.get(role, {}).items():
            seconds[cause] += amount
    whole, lost = sum(seconds.values()), [each.ran for each in attempts if each.evicted]
    return Tally(
        started=len(waits),
        never_started=dict(never_started.most_common()),
        waits=Waits(fmean(waits), *(_percentile(waits, rank) for rank in (50, 90, 99, 100))) if waits else None,
        bounded_slowdown=fmean(bounded_slowdown(each.waited, each.ran) for each in last) if last else None,
        causes={cause: seconds[cause] / whole for cause in sorted(seconds, key=lambda cause: -seconds[cause])},
        evictions=len(lost),
        lost_seconds=sum(lost),
        timed_out=sum(each.timed_out for each in last),
    )


def _started(outcome: Outcome) -> list[Attempt]:
    return [attempt for attempt in outcome.attempts if attempt.started_at < math.inf]


def _percentile(ascending: Sequence[float], rank: int) -> float:
    return ascending[math.ceil(len(ascending) * rank / 100) - 1]
