"""Long work, in short steps in the slow lane."""

import time
from collections.abc import Generator, Iterable
from typing import TypeVar

from evenhand.master.engine import Engine
from evenhand.workqueue import Lane

_Result = TypeVar("_Result")

# It yields wherever it may be interrupted.
Work = Generator[None, None, _Result]

_STEP_SECONDS = 0.001


async def in_steps(engine: Engine, work: Work[_Result]) -> _Result:
    def step() -> list[_Result]:
        end = time.perf_counter() + _STEP_SECONDS
        try:
            while time.perf_counter() < end:
                next(work)
        except StopIteration as finished:
            return [finished.value]
        return []

    return (await engine.repeat(step, bool, Lane.SLOW))[0]


def listed(members: Iterable[_Result | None]) -> Work[list[_Result]]:
    found = []
    for member in members:
        if member is not None:
            found.append(member)
        yield
    return found
