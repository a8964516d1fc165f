"""Passes work, and the GIL, between the event loop and the store's threads."""

import asyncio
import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

# How often a busy loop sleeps: for work that a caller awaits, and for renewing or watching a lease.
PROMPTLY_SECONDS = 0.001
NOW_AND_THEN_SECONDS = 0.01

_SLEEP_SECONDS = 0.00005
_IDLE_CHECK_FACTOR = 10
_BUSY_SHARE = 0.25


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


def share_gil(until: "asyncio.Future[Any]", interval_seconds: float) -> None:
    """Keeps a busy event loop from starving the store's threads.

    A thread may demand the GIL only after waiting 5 ms in which it was never released. A busy loop releases it at every
    poll, for a microsecond, and so keeps it for seconds: long enough to lose a lease. A real sleep hands it over.
    """
    loop = until.get_loop()

    def check_after(delay_seconds: float) -> None:
        loop.call_later(delay_seconds, check, time.monotonic(), time.thread_time())

    def check(since: float, cpu_since: float) -> None:
        if until.done():
            return
        if time.thread_time() - cpu_since > _BUSY_SHARE * (time.monotonic() - since):
            time.sleep(_SLEEP_SECONDS)
            check_after(interval_seconds)
        else:
            check_after(interval_seconds * _IDLE_CHECK_FACTOR)

    check_after(interval_seconds)
