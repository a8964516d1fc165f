"""The lines in which jobs wait for room. Each line is one demand entry."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from evenhand.model import Constraint, ConstraintTest, Demand, Resources, Waiting
from evenhand.model.constraints import MAX_VALUES
from evenhand.model.demand import MAX_CONSTRAINTS, MAX_COUNT, MAX_PATTERNS, patterns_in

# One request is one step for the master, so it must stay short.
MAX_ENTRIES = 1000


@dataclass(frozen=True, slots=True)
class Want:
    """Room of one kind. Jobs that want the same share a line. In a role, a lower `rank` is served first."""

    label: str
    role: str
    rank: int
    shape: Resources
    ports: int
    constraints: tuple[Constraint, ...]
    # It is only what a new version needs beyond the old one, on that one's agent.
    is_growth: bool = False
    preemptible: bool = False
    # Agent ids. They change with each launch, and the line stays the same.
    avoided: tuple[str, ...] = field(default=(), compare=False)


@dataclass(slots=True, eq=False)
class Line:
    id: str
    want: Want
    # By job serial, first come first, how many tasks it would launch now.
    counts: OrderedDict[int, int] = field(default_factory=OrderedDict)
    total: int = 0
    # The master's reasons, until it makes an offer.
    waiting: Waiting | None = None
    # It did not fit in the last request.
    left_out: bool = False

    def worded(self, waiting: Waiting, serial: int) -> Waiting:
        """For one job of the line. Its count is 0 here while it only waits for its launch rate."""
        if waiting.demand is not None and (count := self.counts.get(serial)):
            waiting = replace(waiting, demand=replace(waiting.demand, count=count))
        return replace(waiting, summary=f"To grow where it is: {waiting.summary}") if self.want.is_growth else waiting

    def tasks_ahead_of(self, serial: int) -> int:
        return sum(count for _, count in itertools.takewhile(lambda each: each[0] != serial, self.counts.items()))


class Lines:
    def __init__(self) -> None:
        self.by_id: dict[str, Line] = {}
        self.by_role: dict[str, dict[Want, Line]] = {}
        self.changed_roles: dict[str, None] = {}
        self._of_job: dict[int, list[Line]] = {}
        self._numbers = itertools.count(1)

    def of_job(self, serial: int) -> list[Line]:
        """Those for whole tasks first, since their reasons say more."""
        return self._of_job.get(serial, [])

    def reasons_of(self, serial: int) -> list[Waiting]:
        return [line.worded(line.waiting, serial) for line in self.of_job(serial) if line.waiting]

    def find(self, want: Want) -> Line | None:
        return self.by_role.get(want.role, {}).get(want)

    def set_wants(self, serial: int, wants: Mapping[Want, int]) -> None:
        """Replaces what a job waits for. It keeps its place in the lines that it stays in, even with a count of 0."""
        for line in self._of_job.pop(serial, ()):
            if line.want not in wants:
                self._leave(line, serial)
        if wants:
            lines = [self._join(want, serial, count) for want, count in wants.items()]
            self._of_job[serial] = sorted(lines, key=lambda line: line.want.is_growth)

    def entries(self, role: str, to_ask_for: Callable[[int], int]) -> list[Demand]:
        entries: list[Demand] = []
        patterns: set[str] = set()
        for line in sorted(self.by_role.get(role, {}).values(), key=_place):
            line.left_out = len(entries) >= MAX_ENTRIES
            if not line.left_out:
                want, count = line.want, to_ask_for(min(line.total, MAX_COUNT))
                entry = Demand(line.id, want.shape, count, want.ports, tuple(_constraints(want)), want.preemptible)
                line.left_out = len(patterns.union(patterns_in(entry))) > MAX_PATTERNS
                if not line.left_out:
                    patterns.update(patterns_in(entry))
                    entries.append(entry)
        return entries

    def _join(self, want: Want, serial: int, count: int) -> Line:
        line = self.find(want)
        if line is None:
            line = Line(f"{want.label}#{next(self._numbers)}", want)
            self.by_role.setdefault(want.role, {})[want] = self.by_id[line.id] = line
        if line.counts.get(serial) != count or line.want.avoided != want.avoided:
            line.total += count - line.counts.get(serial, 0)
            line.counts[serial], line.want = count, want
            self.changed_roles[want.role] = None
        return line

    def _leave(self, line: Line, serial: int) -> None:
        role = line.want.role
        line.total -= line.counts.pop(serial)
        self.changed_roles[role] = None
        if not line.counts:
            del self.by_id[line.id], self.by_role[role][line.want]
            if not self.by_role[role]:
                del self.by_role[role]


def _place(line: Line) -> tuple[int, int]:
    return line.want.rank, next(iter(line.counts))


def _constraints(want: Want) -> Iterator[Constraint]:
    yield from want.constraints
    starts = range(0, len(want.avoided), MAX_VALUES)
    for start in starts[: MAX_CONSTRAINTS - len(want.constraints)]:
        yield Constraint("id", ConstraintTest.ONE_OF, want.avoided[start : start + MAX_VALUES], negated=True)
