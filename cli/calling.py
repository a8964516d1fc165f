"""Calls the master from a command."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from evenhand.cli.foreground import run_interruptibly
from evenhand.cli.tls_mismatch import explaining_silence
from evenhand.client import ClientConfig, Operator, find_config
from evenhand.model import EvenhandError

_Result = TypeVar("_Result")


def read_client_config(master: str | ClientConfig | None) -> ClientConfig:
    try:
        return find_config(master)
    except EvenhandError as error:
        raise error.restated(error.message, "--master" if error.field == "master" else error.field) from None


def call_master(master: str | ClientConfig | None, call: Callable[[Operator], Awaitable[_Result]]) -> _Result:
    config = read_client_config(master)

    async def connected() -> _Result:
        async with explaining_silence(config), Operator(config) as operator:
            return await call(operator)

    return run_interruptibly(connected())
