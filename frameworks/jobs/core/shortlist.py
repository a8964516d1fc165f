"""Chooses which of a role's lines are asked for, when they are more than one request should hold.

Each owner has an equal part of the request. It goes to the lines that are first in the role's order and may fit, but
half of it is for trials: a line that is left out is asked for briefly, when it is new and after room may have come. So
no number of lines that get nothing keeps another from room that it could use.
"""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Collection

from evenhand.frameworks.jobs.core.lines import Line
from evenhand.model import ConstraintTest
from evenhand.model.demand import MAX_PATTERNS

# One request is one step for the master, so it must stay short.
MAX_ENTRIES = 1000
MAX_ENTRIES_PER_OWNER = 200
# Nothing tells of the room that another framework's tasks give back.
UNPROMPTED_SWEEP_SECONDS = 300.0

_TRIAL_SECONDS = 0.1
_BETWEEN_SWEEPS_SECONDS = 5.0


class Shortlist:
    """One owner's lines in one role. In a sweep, each that is left out and may fit has a trial."""

    def __init__(self) -> None:
        # With how many of the owner's jobs are in each.
        self.lines: Counter[Line] = Counter()
        self.asked: set[Line] = set()
        self.picks: list[Line] = []
        self._last_trial_at = -math.inf
        # Newest last, with when its trial ends once that has begun.
        self._untried: dict[Line, float] = {}
        self._sweep_at = math.inf
        self._swept_at = -math.inf
        self._sweeps_misfits = False

    @property
    def is_crowded(self) -> bool:
        return len(self.asked) < len(self.lines)

    def note(self, line: Line, step: int) -> None:
        """The line has changed. `step` is how many of the owner's jobs have joined it."""
        self._untried.pop(line, None)
        self.lines[line] += step
        if self.lines[line]:
            self._untried[line] = math.inf
        else:
            del self.lines[line]
            self.asked.discard(line)

    def stir(self, *, agents_changed: bool) -> None:
        """Room may have come."""
        self._sweeps_misfits |= agents_changed
        if agents_changed or self._sweep_at < math.inf:
            self._sweep_at = self._swept_at + _BETWEEN_SWEEPS_SECONDS

    def due_at(self, now: float) -> float:
        """When to pick again, although no line has changed."""
        if not self.is_crowded:
            return math.inf
        return now + _TRIAL_SECONDS if self._untried else self._sweep_at

    def pick(self, now: float, most: int) -> None:
        self._end_trials(now)
        if not self._untried and now >= self._sweep_at:
            left_out = (line for line in self.lines if line not in self.asked)
            swept = [line for line in left_out if self._sweeps_misfits or not line.fits_nowhere]
            self._untried = dict.fromkeys(sorted(swept, key=lambda line: line.place, reverse=True), math.inf)
            self._sweep_at, self._swept_at, self._sweeps_misfits = math.inf, now, False
        under_way = [line for line in self.asked if self._untried.get(line, math.inf) < math.inf]
        trials = dict.fromkeys([*under_way, *itertools.islice(reversed(self._untried), most)])
        first = heapq.nsmallest(most, self.lines, key=lambda line: (not _is_hopeful(line), line.place))
        self.picks = list(dict.fromkeys([*itertools.islice(trials, (most + 1) // 2), *first]))[:most]

    def claims(self, now: float) -> list[tuple[tuple[int, int, float], Line]]:
        """Its picks, each with a key by which it competes with other owners' for the request's patterns."""
        self._end_trials(now)
        picks = [line for line in self.picks if line in self.lines]
        return [((self._urgency(line), turn, self._last_trial_at), line) for turn, line in enumerate(picks)]

    def settle(self, chosen: Collection[Line], now: float) -> None:
        """`chosen` is the request."""
        before, self.asked = self.asked, {line for line in chosen if line in self.lines}
        for line in self.asked:
            if self._untried.get(line) == math.inf:
                self._untried[line], self._last_trial_at = now + _TRIAL_SECONDS, now
        for line in before - self.asked:
            if line in self._untried:
                self._untried[line] = math.inf
            if not line.fits_nowhere:
                self._sweep_at = min(self._sweep_at, now + UNPROMPTED_SWEEP_SECONDS)

    def _end_trials(self, now: float) -> None:
        for line in self.asked:
            if self._untried.get(line, math.inf) <= now:
                del self._untried[line]

    def _urgency(self, line: Line) -> int:
        if line in self._untried:
            return 0 if self._untried[line] < math.inf else 1
        return 2 if _is_hopeful(line) else 3


def share_of(shortlists: Collection[Shortlist]) -> int:
    """How many entries each owner in a role may have."""
    return max(1, min(MAX_ENTRIES_PER_OWNER, MAX_ENTRIES // len(shortlists)))


def choose(shortlists: Collection[Shortlist], now: float) -> list[Line]:
    """The lines of a role's next request, in their order."""
    chosen: set[Line] = set()
    patterns: set[str] = set()
    for _, line in sorted((claim for each in shortlists for claim in each.claims(now)), key=lambda claim: claim[0]):
        rules = line.want.constraints
        more = patterns.union(rule.values[0] for rule in rules if rule.test is ConstraintTest.MATCHES)
        if len(chosen) < MAX_ENTRIES and len(more) <= MAX_PATTERNS:
            chosen.add(line)
            patterns = more
    for shortlist in shortlists:
        shortlist.settle(chosen, now)
    return sorted(chosen, key=lambda line: (line.place, line.id))


def _is_hopeful(line: Line) -> bool:
    return line.total > 0 and not line.fits_nowhere
