"""Runs blocking work off the event loop, exactly once, even when no thread can be had."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_Result = TypeVar("_Result")


async def in_thread(work: Callable[[], _Result], *, finish: bool = False) -> _Result:
    """Like `asyncio.to_thread`, but at the limit on processes it blocks the loop rather than fail.

    With `finish`, a cancellation waits for work that has begun.
    """
    result: Future[_Result] = Future()
    try:
        asyncio.get_running_loop().run_in_executor(None, lambda: _attempt(work, result))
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


async def in_daemon_thread(work: Callable[[], _Result]) -> _Result | None:
    """For work that may hang, since neither the loop's end nor the process's waits for it. None without a thread."""
    result: Future[_Result] = Future()
    try:
        threading.Thread(target=_attempt, args=(work, result), daemon=True).start()
    except RuntimeError:
        return None
    return await asyncio.wrap_future(result)


def _attempt(work: Callable[[], _Result], result: Future[_Result]) -> None:
    if result.set_running_or_notify_cancel():
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)
