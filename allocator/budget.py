"""Keeps long work from stalling the caller: a budget for work that can stop early, and steps for work that cannot."""

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence, Sized
from typing import TypeVar, cast

_Item = TypeVar("_Item")
_Sized = TypeVar("_Sized", bound=Sized)

_STEPS = 25_000
_STEPS_PER_CHANGE = 10
_SECONDS_PER_STEP = 1e-6


class Budget:
    """Counts work in steps of about a microsecond, since a core reads no clock.

    A plan and a line count their own changes. Whatever else grows with the cluster is passed through `over` or `each`.
    """

    def __init__(self) -> None:
        self._steps = 0
        self._end: int | None = None
        self._parts: list[Budget] = []

    @property
    def steps(self) -> int:
        return self._steps + sum(part.steps for part in self._parts)

    def part(self) -> "Budget":
        """For a search that may be as long as a whole budget, and whose work counts here too."""
        self._steps, self._parts = self.steps, [Budget()]
        return self._parts[0]

    def over(self, items: _Sized) -> _Sized:
        """Counts a look at each."""
        self._steps += len(items)
        return items

    def each(self, items: Iterable[_Item]) -> Iterator[_Item]:
        """Counts a look at each, and stops when the budget is spent."""
        for item in items:
            self._steps += 1
            if not self.allows_more():
                return
            yield item

    def count_change(self, times: int = 1) -> None:
        self._steps += _STEPS_PER_CHANGE * times

    def allows_more(self) -> bool:
        """What was spent before the first call is not held against it, so every search makes some progress."""
        if self._end is None:
            self._end = self._steps + _STEPS
        return not self.is_spent

    @property
    def is_spent(self) -> bool:
        return self._end is not None and self._steps > self._end

    def pause_seconds(self, part_of_time: float) -> float:
        """How long to pause for the work to take no more than that."""
        return self.steps * _SECONDS_PER_STEP / part_of_time


def paced(work: Iterable[None], per_step: int) -> Iterator[None]:
    """Makes one step of so many pieces of work."""
    return itertools.islice(work, per_step - 1, None, per_step)


def parts_of(items: Sequence[_Item], size: int) -> Iterator[Sequence[_Item]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def finished(steps: Generator[None, None, _Item]) -> _Item:
    """Takes all the steps at once."""
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return cast(_Item, end.value)
