"""The signals that stop a command."""

import asyncio
import signal
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

_Result = TypeVar("_Result")


def run_interruptibly(main: Coroutine[Any, Any, _Result]) -> _Result:
    """Runs the coroutine as `asyncio.run` does, which misses a Ctrl-C that comes just as its loop goes to sleep."""

    async def listening() -> _Result:
        if threading.current_thread() is threading.main_thread():
            # A loop with a handler for one signal is woken by all. This one is ignored anyway.
            asyncio.get_running_loop().add_signal_handler(signal.SIGURG, lambda: None)
        return await main

    return asyncio.run(listening())


def on_stop_signals(handle: Callable[[signal.Signals], object]) -> None:
    """Has Ctrl-C, SIGTERM and a closing terminal call `handle`, so that the command can clean up."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    # Under nohup, a closing terminal is meant to change nothing.
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    for number in numbers:
        asyncio.get_running_loop().add_signal_handler(number, handle, number)


def stop_on_signals() -> asyncio.Event:
    stop = asyncio.Event()
    on_stop_signals(lambda _: stop.set())
    return stop


async def until_stopped(stop: asyncio.Event, work: Coroutine[Any, Any, None]) -> None:
    """Runs `work`, and cancels it once `stop` is set."""
    working, stopping = asyncio.create_task(work), asyncio.create_task(stop.wait())
    try:
        await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        stopping.cancel()
        await asyncio.wait([working])
    if not working.cancelled():
        working.result()
