"""Runs blocking work off the event loop, exactly once, even when no thread can be had."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_Result = TypeVar("_Result")


async def in_thread(work: Callable[[], _Result], *, finish: bool = False) -> _Result:
    """Like `asyncio.to_thread`, but at the limit on processes it blocks the loop rather than fail.

    With `finish`, a cancellation waits for work that has begun.
    """
    result: Future[_Result] = Future()

    def attempt() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(work())
            except BaseException as error:
                result.set_exception(error)

    try:
        asyncio.get_running_loop().run_in_executor(None, attempt)
    except RuntimeError:
        # The executor has queued the attempt all the same, and an older thread may take it, or already has.
        if result.cancel():
            return work()
    try:
        return await asyncio.wrap_future(result)
    except asyncio.CancelledError:
        if finish and not result.cancel():
            await asyncio.gather(asyncio.wrap_future(result), return_exceptions=True)
        raise
