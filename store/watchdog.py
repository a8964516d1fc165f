"""Gives up the lead for an event loop that is stuck. Threads renew the lease, and would keep standbys out for ever."""

import asyncio
import threading
import time

from evenhand.store.backend import Term
from evenhand.store.threads import start_thread

STUCK_SECONDS = 10.0


def release_when_stuck(term: Term, loop: asyncio.AbstractEventLoop) -> None:
    def watch() -> None:
        while term.is_held:
            answered = threading.Event()
            try:
                loop.call_soon_threadsafe(answered.set)
            except RuntimeError:
                return  # The loop has closed.
            if not answered.wait(STUCK_SECONDS):
                term.release()
            time.sleep(STUCK_SECONDS / 10)

    start_thread("watchdog", watch)
