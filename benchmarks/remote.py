"""An object that lives in a process of its own, and whose coroutine methods are called from this one."""

import asyncio
import contextlib
import multiprocessing
import os
import traceback
from collections.abc import AsyncIterator, Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from benchmarks.measure import WrongResult

# A load test must stop by itself.
_LONGEST_CALL_SECONDS = 600


class Remote:
    def __init__(self, process: BaseProcess, connection: Connection) -> None:
        self._process = process
        self._connection = connection
        self.was_killed = False

    def kill(self) -> None:
        self.was_killed = True
        self._process.kill()
        self._process.join()

    async def call(self, method: str, *arguments: object) -> Any:
        self._connection.send((method, arguments))
        async with asyncio.timeout(_LONGEST_CALL_SECONDS):
            succeeded, result = await _receive(self._connection)
        if not succeeded:
            raise WrongResult(f"{method} failed:\n{result}")
        return result


@contextlib.asynccontextmanager
async def remote(make: Callable[[], object]) -> AsyncIterator[Remote]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_main, args=(make, theirs), daemon=True)
    process.start()
    theirs.close()
    handle = Remote(process, ours)
    try:
        yield handle
    finally:
        handle.kill()
        ours.close()


def _main(make: Callable[[], object], connection: Connection) -> None:
    asyncio.run(_serve(make(), connection))


async def _serve(target: object, connection: Connection) -> None:
    calls = set()
    while True:
        try:
            method, arguments = await _receive(connection)
        except EOFError:
            os._exit(0)  # The benchmark has died, so its load stops too.
        calls.add(asyncio.create_task(_answer(getattr(target, method), arguments, connection)))


async def _answer(method: Callable[..., Any], arguments: tuple[object, ...], connection: Connection) -> None:
    try:
        connection.send((True, await method(*arguments)))
    except Exception:
        connection.send((False, traceback.format_exc()))


async def _receive(connection: Connection) -> Any:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection.fileno(), readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(connection.fileno())
    return connection.recv()
