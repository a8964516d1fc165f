"""Long work, for `Engine.in_steps`."""

from collections.abc import Generator, Iterable
from typing import TypeVar

_Result = TypeVar("_Result")

# It yields wherever it may be interrupted.
Work = Generator[None, None, _Result]


def listed(members: Iterable[_Result | None]) -> Work[list[_Result]]:
    found = []
    for member in members:
        if member is not None:
            found.append(member)
        yield
    return found
