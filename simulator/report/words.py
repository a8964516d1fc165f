"""The sentences and table cells that the terminal and the HTML page share."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator

from evenhand.model import ReasonKind
from evenhand.model.amounts import display_order
from evenhand.model.phrases import amounts_in_words, many, percent, span
from evenhand.model.roles import parent_role
from evenhand.simulator.simulation.figures import Comparison, RunFigures, Tally
from evenhand.simulator.simulation.outcome import Cause

NONE = "-"
_MAIN_CAUSES = 6
_NAMES_SHOWN = 5
_WAITS = {"mean": "mean", "median": "p50", "90th percentile": "p90", "99th percentile": "p99", "longest": "max"}
_CAUSES = {
    ReasonKind.CLUSTER_FULL: "not enough {resource} free",
    ReasonKind.FRAGMENTED: "enough free, but not on one machine",
    ReasonKind.LIMIT: "limit of {role} on {resource}",
    ReasonKind.MEMBER_LIMIT: "member limit of {role} on {resource}",
    ReasonKind.TIME_LIMIT: "time limit above the maximum of {role}",
    ReasonKind.PAST_USE: "others go first for having used less",
    ReasonKind.GUARANTEE: "{resource} kept for the guarantee of {role}",
    ReasonKind.RESERVED: "machines reserved for {role}",
    ReasonKind.FITS_NO_AGENT: "more {resource} than any machine it may use has",
    ReasonKind.GANG_SHORT: "too few places free for the whole gang",
    ReasonKind.GANG_TOO_LARGE: "a gang larger than the machines it may use",
    ReasonKind.CONSTRAINT: "no machine meets its constraints",
    ReasonKind.HELD: "room held for another task",
    ReasonKind.HOLDING: "room being gathered for it",
    ReasonKind.EVICTING: "evictions under way for it",
    ReasonKind.IN_OFFER: "an offer being answered",
    ReasonKind.FILTERED: "what is free was declined",
    ReasonKind.BACKED_OFF: "back-off after declining",
}

Row = list[str]


def some(names: Collection[str]) -> str:
    rest = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(sorted(names)[:_NAMES_SHOWN]) + rest


def cause_in_words(cause: Cause) -> str:
    wording = _CAUSES.get(cause.kind, cause.kind.value.replace("_", " "))
    return wording.format(role=cause.role, resource=cause.resource or "room")


def main_cause(tally: Tally) -> str:
    """Why most tasks never started, or else waited. A wait that is only the answering of an offer has no cause."""
    causes = tally.never_started or (tally.causes if has_waited(tally) else {})
    return next(map(cause_in_words, causes), NONE)


def has_waited(tally: Tally) -> bool:
    return bool(tally.causes) and (tally.waits is None or tally.waits.max >= 1)


def heading(comparison: Comparison) -> str:
    workload = comparison.workload
    tasks, machines = many(workload.copies, "task"), len(workload.machines)
    cluster = f"{many(machines, 'machine')} with {amounts_in_words(comparison.workload.total)}"
    return f"{tasks} on {cluster}. Means cover the first {span(comparison.period_seconds)}."


def summary_rows(comparison: Comparison) -> Iterator[Row]:
    """The rows of the summary: a label, and a cell for each run."""

    def row(label: str, cell: Callable[[RunFigures], str]) -> Row:
        return [label, *map(cell, comparison.runs)]

    yield row("Tasks started", lambda run: f"{run.tally.started:,}")
    yield row("Tasks never started", lambda run: f"{sum(run.tally.never_started.values()):,}")
    if any(run.tally.timed_out for run in comparison.runs):
        yield row("Tasks stopped at a time limit", lambda run: f"{run.tally.timed_out:,}")
    for label, rank in _WAITS.items():
        yield [f"Wait, {label}", *(wait_cell(run.tally, rank) for run in comparison.runs)]
    yield row("Slowdown, mean", lambda run: _slowdown_cell(run.tally))
    for name in sorted(comparison.workload.total, key=display_order):
        yield [f"Use of {name}", *(f"{run.utilisation[name]:.1%}" for run in comparison.runs)]
    if "gpus" in comparison.workload.total:
        yield row("GPUs stranded", lambda run: f"{run.stranded_gpus:,.1f}")
    yield row("Evictions", lambda run: f"{run.tally.evictions:,}")
    if any(run.tally.evictions for run in comparison.runs):
        yield row("Running time lost to them", lambda run: span(run.tally.lost_seconds))
    yield row("Offers per launch", lambda run: f"{run.offers / run.launches:,.2f}" if run.launches else NONE)
    yield row("Last task ends after", lambda run: span(run.finished_after_seconds))


def wait_cell(tally: Tally, rank: str) -> str:
    return NONE if tally.waits is None else span(getattr(tally.waits, rank))


def _slowdown_cell(tally: Tally) -> str:
    return NONE if tally.bounded_slowdown is None else f"{tally.bounded_slowdown:,.1f}"


ROLE_HEADERS = (
    *("Role", "Run", "Started", "Never", "Share", "Entitled", "p50", "p90", "p99", "Slowdown"),
    *("Evicted", "Timed out", "Main reason"),
)


def role_rows(comparison: Comparison) -> Iterator[Row]:
    for role in comparison.workload.roles:
        for run in comparison.runs:
            figures, name = run.roles[role], run.policy.name if len(comparison.runs) > 1 else NONE
            tally = figures.tally
            shares = percent(figures.share), percent(figures.entitlement)
            waits = *(wait_cell(tally, rank) for rank in ("p50", "p90", "p99")), _slowdown_cell(tally)
            counts = sum(tally.never_started.values()), tally.evictions, tally.timed_out
            never, *stopped = (f"{count:,}" if count else NONE for count in counts)
            yield [role, name, f"{tally.started:,}", never, *shares, *waits, *stopped, main_cause(tally)]


def main_causes(comparison: Comparison) -> Iterator[tuple[str, list[float]]]:
    """The main causes, each with its part of all the waiting in each run."""
    parts = [run.tally.causes if has_waited(run.tally) else {} for run in comparison.runs]
    together = sum(map(Counter, parts), Counter[Cause]())
    for cause, _ in together.most_common(_MAIN_CAUSES * len(parts)):
        if max(each := [causes.get(cause, 0.0) for causes in parts]) >= 0.01:
            yield cause_in_words(cause), each


def never_started(comparison: Comparison) -> Iterator[str]:
    for run in comparison.runs:
        where = f" with {run.policy.name}" if len(comparison.runs) > 1 else ""
        for cause, tasks in run.tally.never_started.items():
            hurt = [role for role, each in run.roles.items() if cause in each.tally.never_started]
            roles = some(set(hurt) - set(map(parent_role, hurt)))
            yield f"{many(tasks, 'task')} in {roles} never started{where}: {cause_in_words(cause)}."


def skipped_rows(comparison: Comparison) -> Iterator[str]:
    for each in comparison.workload.skipped:
        lines = ", ".join(map(str, each.lines)) + (", ..." if each.rows > len(each.lines) else "")
        yield f"{many(each.rows, 'row')} of {each.file} left out: {each.cause} (line{'s' * (each.rows > 1)} {lines})."
