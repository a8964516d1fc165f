"""Passing work between the event loop and threads."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

from evenhand.store.gil import PROMPTLY_SECONDS, share_gil

T = TypeVar("T")


def start_thread(name: str, work: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=work, name=f"store-{name}", daemon=True)
    thread.start()
    return thread


def in_thread(
    name: str, work: Callable[[], T], sharing_seconds: float | None = PROMPTLY_SECONDS
) -> "asyncio.Future[T]":
    """Like `asyncio.to_thread`, but work that waits for days takes no place in a pool and does not hold up exit."""
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    start_thread(name, run)
    done = asyncio.wrap_future(outcome)
    if sharing_seconds is not None:
        share_gil(done, sharing_seconds)
    return done


def call_in_loop(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    with contextlib.suppress(RuntimeError):  # The loop is closed, so nobody waits.
        loop.call_soon_threadsafe(callback)
