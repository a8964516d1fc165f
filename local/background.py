"""Holds an async context manager open on a thread of its own, for callers without an event loop."""

import asyncio
import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future

from evenhand.local.loop import run_loop


@contextlib.contextmanager
def in_background(manager: contextlib.AbstractAsyncContextManager[object]) -> Iterator[None]:
    entered: Future[None] = Future()
    leave: Future[None] = Future()
    left: Future[None] = Future()

    async def hold() -> None:
        async with manager:
            entered.set_result(None)
            await asyncio.wrap_future(leave)

    def work() -> None:
        try:
            run_loop(hold())
        except BaseException as error:
            (left if entered.done() else entered).set_exception(error)

    thread = threading.Thread(target=work, name="evenhand-local-cluster", daemon=True)
    thread.start()
    try:
        entered.result()
        yield
    finally:
        leave.set_result(None)
        thread.join()
    if left.done():
        left.result()
