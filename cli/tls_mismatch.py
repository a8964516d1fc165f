"""To a client without TLS, a master that has it looks like no master at all. This tells the two apart."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from evenhand.client import ClientConfig
from evenhand.model import ErrorCause, ErrorCode, EvenhandError
from evenhand.wire.channels import split_address
from evenhand.wire.tls import chain_shown_by

_PROBE_SECONDS = 2.0


async def check_tls_is_not_needed(config: ClientConfig, cure: str) -> None:
    if not config.uses_tls:
        answers = await asyncio.gather(*map(_speaks_tls, config.addresses))
        for address, speaks_tls in zip(config.addresses, answers, strict=True):
            if speaks_tls:
                raise EvenhandError(ErrorCode.UNAUTHENTICATED, f"the master at {address} needs TLS: {cure}") from None


@contextlib.asynccontextmanager
async def explaining_silence(config: ClientConfig) -> AsyncIterator[None]:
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
