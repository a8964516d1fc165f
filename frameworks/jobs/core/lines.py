"""The lines in which jobs wait for room. Each line is one demand entry."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from evenhand.model import Constraint, Demand, ReasonKind, Resources, Waiting
from evenhand.model.demand import avoiding


@dataclass(frozen=True, slots=True)
class Want:
    """Room of one kind. Jobs that want the same share a line. In a role, a lower `rank` is served first.

    Everyone can read the `label` in the master's events, so it does not name the job.
    """

    label: str
    role: str
    rank: int
    shape: Resources
    ports: int
    constraints: tuple[Constraint, ...]
    # The job that has this line to itself, if one does.
    serial: int = 0
    # It is only what a new version needs beyond the old one, on that one's agent.
    is_growth: bool = False
    preemptible: bool = False
    # Agent ids. They change with each launch, and the line stays the same.
    avoided: tuple[str, ...] = field(default=(), compare=False)
    # The job acts on why it waits, and the master volunteers that for only so many entries.
    needs_reason: bool = field(default=False, compare=False)

    def demand(self, entry_id: str, count: int) -> Demand:
        constraints = avoiding(self.constraints, self.avoided)
        return Demand(entry_id, self.shape, count, self.ports, constraints, self.preemptible, self.is_growth)


@dataclass(slots=True, eq=False)
class Line:
    id: str
    want: Want
    # By job serial, first come first, how many tasks it would launch now.
    counts: OrderedDict[int, int] = field(default_factory=OrderedDict)
    total: int = 0
    # The master's reasons, until it makes an offer.
    waiting: Waiting | None = None
    # One task's size with the master's defaults, once the master has said.
    size: Resources | None = None
    # When it was last asked for, no agent could have taken it even if empty.
    fits_nowhere: bool = False

    @property
    def place(self) -> tuple[int, int, bool]:
        """A job's own line, which is for its retries, goes before one that it shares."""
        return self.want.rank, next(iter(self.counts)), not self.want.serial

    def learn(self, waiting: Waiting) -> None:
        self.size = waiting.demand.shape if waiting.demand else None
        if waiting.reasons[0].kind is not ReasonKind.READY:
            self.waiting = waiting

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
        self._of_job: dict[int, list[Line]] = {}
        self._numbers = itertools.count(1)
        self._changes: list[tuple[str, Line, int]] = []

    def of_job(self, serial: int) -> list[Line]:
        """Those for whole tasks first, since their reasons say more."""
        return self._of_job.get(serial, [])

    def reasons_of(self, serial: int) -> list[Waiting]:
        return [line.worded(line.waiting, serial) for line in self.of_job(serial) if line.waiting]

    def find(self, want: Want) -> Line | None:
        return self.by_role.get(want.role, {}).get(want)

    def fits_nowhere(self, want: Want) -> bool:
        line = self.find(want)
        return line is not None and line.fits_nowhere and line.want.avoided == want.avoided

    def take_changes(self) -> list[tuple[str, Line, int]]:
        """For each, an owner, a line, and whether a job of that owner joined it (1), left it (-1) or stays (0)."""
        changes, self._changes = self._changes, []
        return changes

    def set_wants(self, serial: int, owner: str, wants: Mapping[Want, int]) -> None:
        """Replaces what a job waits for. It keeps its place in the lines that it stays in, even with a count of 0."""
        for line in self._of_job.pop(serial, ()):
            if line.want not in wants:
                self._leave(line, serial, owner)
        if wants:
            lines = [self._join(want, serial, owner, count) for want, count in wants.items()]
            self._of_job[serial] = sorted(lines, key=lambda line: line.want.is_growth)

    def _join(self, want: Want, serial: int, owner: str, count: int) -> Line:
        line = self.find(want)
        if line is None:
            line = Line(f"{want.label}#{next(self._numbers)}", want)
            self.by_role.setdefault(want.role, {})[want] = self.by_id[line.id] = line
        is_alike = line.want.avoided == want.avoided
        if line.counts.get(serial) != count or not is_alike or line.want.needs_reason != want.needs_reason:
            self._changes.append((owner, line, int(serial not in line.counts)))
            line.total += count - line.counts.get(serial, 0)
            line.counts[serial], line.want = count, want
            line.fits_nowhere &= is_alike
        return line

    def _leave(self, line: Line, serial: int, owner: str) -> None:
        role = line.want.role
        line.total -= line.counts.pop(serial)
        self._changes.append((owner, line, -1))
        if not line.counts:
            del self.by_id[line.id], self.by_role[role][line.want]
            if not self.by_role[role]:
                del self.by_role[role]
