"""Calls the master from a command."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from evenhand.client import Operator

_Result = TypeVar("_Result")


def call_master(master: str | None, call: Callable[[Operator], Awaitable[_Result]]) -> _Result:
    async def connected() -> _Result:
        async with Operator(master) as operator:
            return await call(operator)

    return asyncio.run(connected())
