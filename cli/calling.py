"""Calls to the master from a command, and the diagnosis of a master that does not answer."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from evenhand.cli.signals import run_interruptibly
from evenhand.client import ClientConfig, Operator, find_config
from evenhand.model import ErrorCause, ErrorCode, EvenhandError
from evenhand.wire.channels import split_address
from evenhand.wire.tls import chain_shown_by

_Result = TypeVar("_Result")
_PROBE_SECONDS = 2.0


def read_client_config(master: str | ClientConfig | None) -> ClientConfig:
    try:
        return find_config(master)
    except EvenhandError as error:
        raise error.restated(error.message, "--master" if error.field == "master" else error.field) from None


def call_master(master: str | ClientConfig | None, call: Callable[[Operator], Awaitable[_Result]]) -> _Result:
    config = read_client_config(master)

    async def connected() -> _Result:
        async with detecting_tls_mismatch(config), Operator(config) as operator:
            return await call(operator)

    return run_interruptibly(connected())


async def check_tls_is_not_needed(config: ClientConfig, hint: str) -> None:
    """Refuses a config without TLS for a master that has it, which to such a client looks like no master at all."""
    if not config.uses_tls:
        answers = await asyncio.gather(*map(_speaks_tls, config.addresses))
        for address, speaks_tls in zip(config.addresses, answers, strict=True):
            if speaks_tls:
                raise EvenhandError(ErrorCode.UNAUTHENTICATED, f"the master at {address} needs TLS: {hint}") from None


@contextlib.asynccontextmanager
async def detecting_tls_mismatch(config: ClientConfig) -> AsyncIterator[None]:
    try:
        yield
    except EvenhandError as error:
        if error.cause is ErrorCause.NO_MASTER:
            await check_tls_is_not_needed(config, "take `insecure` out of the config file, and unset EVENHAND_INSECURE")
        raise


async def _speaks_tls(address: str) -> bool:
    try:
        async with asyncio.timeout(_PROBE_SECONDS):
            await chain_shown_by(*split_address(address))
    except (TimeoutError, EvenhandError):
        return False
    return True
