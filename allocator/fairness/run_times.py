"""Guesses how long an owner's tasks will run, from its last two.

It takes the shorter, since a guess that is too short only puts a hold off, and one too long leaves its room idle.
"""

import math

from evenhand.allocator.resources.vectors import Vector

_FIRST_GUESS_SECONDS = 3600.0
_MOST_KINDS = 256
_LONGEST_HALF_LIFE_SECONDS = 14 * 86400.0

# The last two of something. With only one so far, it is there twice.
_Pair = tuple[float, float]


class RunTimes:
    """Work is alike if it has the same size and time limit. A limit is infinity where there is none."""

    __slots__ = ("_by_kind", "_longest", "_longest_at", "_of_any", "_of_limit")

    def __init__(self) -> None:
        # The latest last.
        self._by_kind: dict[tuple[Vector, float], _Pair] = {}
        self._of_any: _Pair | None = None
        # As fractions of their time limits.
        self._of_limit: _Pair | None = None
        self._longest = self._longest_at = 0.0

    def record(self, size: Vector, limit: float, start: float, end: float) -> None:
        seconds, kind = end - start if end > start + 1 else 1.0, (size, limit)
        if seconds > _FIRST_GUESS_SECONDS and seconds > self.longest_lately(end):
            self._longest, self._longest_at = seconds, end
        like = self._by_kind.pop(kind, None)
        self._by_kind[kind] = like[1] if like else seconds, seconds
        if not like and len(self._by_kind) > _MOST_KINDS:
            del self._by_kind[next(iter(self._by_kind))]
        self._of_any = self._of_any[1] if self._of_any else seconds, seconds
        if limit < math.inf:
            self._of_limit = self._of_limit[1] if self._of_limit else seconds / limit, seconds / limit

    def longest_lately(self, now: float) -> float:
        """The run time of its longest task of over an hour, fading with age."""
        return self._longest * math.exp2(min(0.0, self._longest_at - now) / _LONGEST_HALF_LIFE_SECONDS)

    def guess(self, size: Vector, limit: float) -> float:
        """New work is expected to use as much of its limit as the owner's last did, so true limits are believed."""
        if like := self._by_kind.get((size, limit)):
            return min(limit, *like)
        if limit < math.inf:
            return limit * min(1.0, *self._of_limit) if self._of_limit else limit
        return min(self._of_any) if self._of_any else _FIRST_GUESS_SECONDS
