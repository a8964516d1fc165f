"""Tests wait for conditions, never for a length of time."""

import asyncio
import inspect
import time

PATIENCE_SECONDS = 30
POLL_SECONDS = 0.01


async def eventually(condition, seconds=PATIENCE_SECONDS):
    """The first true value of `condition()`, which may be a coroutine function."""
    async with asyncio.timeout(seconds):
        while True:
            value = condition()
            if value := (await value if inspect.isawaitable(value) else value):
                return value
            await asyncio.sleep(POLL_SECONDS)


def wait_until(condition):
    """The first true value of `condition()`, for tests without an event loop."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(POLL_SECONDS)
    return value
