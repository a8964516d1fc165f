"""Keeps a busy event loop from starving the store's threads.

A thread may demand the GIL only after waiting 5 ms in which it was never released. A busy loop releases it at every
poll, for a microsecond, and so keeps it for seconds: long enough to lose a lease. A real sleep hands it over.
"""

import asyncio
import time
from typing import Any

# How often a busy loop sleeps: for work that a caller awaits, and for renewing or watching a lease.
PROMPTLY_SECONDS = 0.001
NOW_AND_THEN_SECONDS = 0.01

_SLEEP_SECONDS = 0.00005
_IDLE_CHECK_FACTOR = 10
_BUSY_SHARE = 0.25


def share_gil(until: "asyncio.Future[Any]", interval_seconds: float) -> None:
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
