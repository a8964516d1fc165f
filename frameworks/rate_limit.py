"""A retry for calls that meet the master's limit on their rate."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from evenhand.model import ErrorCode, EvenhandError
from evenhand.wire.backoff import delays

_LONGEST_PAUSE_SECONDS = 0.5

_Result = TypeVar("_Result")


async def retry_if_overloaded(call: Callable[[], Awaitable[_Result]]) -> _Result:
    """A call past the limit changed nothing, and is no reason to give up running tasks."""
    pauses = delays(_LONGEST_PAUSE_SECONDS)
    while True:
        try:
            return await call()
        except EvenhandError as error:
            if error.code is not ErrorCode.OVERLOADED:
                raise
        await asyncio.sleep(next(pauses))
