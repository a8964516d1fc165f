"""Long work as a generator that yields between short steps, so that its caller can do other things meanwhile."""

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import TypeVar, cast

_Item = TypeVar("_Item")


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
