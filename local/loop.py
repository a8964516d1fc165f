"""The event loop for a process or thread that is given over to a master or a cluster."""

import asyncio
from collections.abc import Coroutine
from typing import Any


def run_loop(main: Coroutine[Any, Any, None]) -> None:
    """Like `asyncio.run`, without the tracebacks that gRPC logs when nothing is wrong."""
    asyncio.run(_run_quietly(main))


async def _run_quietly(main: Coroutine[Any, Any, None]) -> None:
    asyncio.get_running_loop().set_exception_handler(_report_unless_from_poller)
    await main


def _report_unless_from_poller(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Hides the errors of gRPC's poller. All loops share it, so one may wake for another's event or a closed one's."""
    is_harmless = isinstance(context.get("exception"), BlockingIOError | RuntimeError)
    if not (is_harmless and "PollerCompletionQueue" in context["message"]):
        loop.default_exception_handler(context)
