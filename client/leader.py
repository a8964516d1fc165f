"""An operator's connection to whichever master leads."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

import grpc

from evenhand.client.config import with_token_advice
from evenhand.model import ErrorCode, EvenhandError
from evenhand.model.errors import no_master
from evenhand.wire.backoff import delays
from evenhand.wire.channels import connects_within
from evenhand.wire.config import ClientConfig
from evenhand.wire.dialing import Connection, dial
from evenhand.wire.rpc_errors import ERROR_METADATA_KEY, read_status
from evenhand.wire.trust import UnprovedError

DEADLINE_SECONDS = 20.0

_RETRY_SECONDS = 5.0
_LONGEST_PAUSE_SECONDS = 0.5

_Result = TypeVar("_Result")


class UnansweredError(EvenhandError):
    """The call was sent, and no word of the master's came back."""

    timed_out = False


class Retries:
    """Paces the attempts of one call for a few seconds from its first failure."""

    def __init__(self, *, repeatable: bool) -> None:
        self._repeatable = repeatable
        self._give_up_at: float | None = None
        self._pauses = delays(_LONGEST_PAUSE_SECONDS)

    async def pause_or_raise(self, error: EvenhandError) -> None:
        if isinstance(error, UnansweredError) and not self._repeatable:
            doubt = "the change may or may not have been applied: check before you repeat it"
            raise error.restated(f"{error.message}, and {doubt}") from None
        broke = isinstance(error, UnansweredError) and not error.timed_out
        self._give_up_at = self._give_up_at or time.monotonic() + _RETRY_SECONDS
        if not (broke or error.code is ErrorCode.NOT_LEADER) or time.monotonic() > self._give_up_at:
            raise error
        await asyncio.sleep(next(self._pauses))


class Leader:
    """Dials the leader when a call needs it, and again when that connection fails or the leader changes."""

    def __init__(self, config: ClientConfig) -> None:
        self._config = config
        self._current: Connection | None = None
        self._dialing: asyncio.Task[Connection] | None = None
        # Closing a channel cancels its calls, so one that is given up stays open until the last has ended.
        self._calls: Counter[Connection] = Counter()

    async def close(self) -> None:
        if self._dialing is not None:
            self._dialing.cancel()
            await asyncio.wait([self._dialing])
        current, self._current = self._current, None
        for connection in {current, *self._calls}:
            if connection is not None:
                await connection.close()

    async def call(self, attempt: Callable[[Connection], Awaitable[_Result]], *, repeatable: bool) -> _Result:
        """Retries a call for a while. One that is not `repeatable` is retried only if it surely changed nothing."""
        retries = Retries(repeatable=repeatable)
        while True:
            try:
                async with self.connection() as connection:
                    return await attempt(connection)
            except EvenhandError as error:
                await retries.pause_or_raise(error)

    @contextlib.asynccontextmanager
    async def connection(self) -> AsyncIterator[Connection]:
        """Turns gRPC's failures into EvenhandError, and gives up a connection that no longer leads to the leader."""
        connection = await self._ready_connection()
        self._calls[connection] += 1
        try:
            yield connection
        except (grpc.aio.AioRpcError, TimeoutError) as failure:
            error = _read_failure(failure, connection.address)
            if self._current is connection and (
                isinstance(error, UnansweredError) or error.code is ErrorCode.NOT_LEADER
            ):
                self._current = None
            raise with_token_advice(error, self._config) from None
        finally:
            self._calls[connection] -= 1
            if not self._calls[connection]:
                del self._calls[connection]
                if connection is not self._current:
                    await connection.close()

    async def _ready_connection(self) -> Connection:
        """Connects before a call is sent, so that a call that never left is not taken for one that may have."""
        while self._current is None or self._current.channel.get_state() is not grpc.ChannelConnectivity.READY:
            if self._dialing is None:
                self._dialing = asyncio.create_task(self._dial())
                # Every caller may have been cancelled by the time it fails.
                self._dialing.add_done_callback(lambda task: task.cancelled() or task.exception())
            if await asyncio.shield(self._dialing) is self._current:
                break
        assert self._current is not None
        return self._current

    async def _dial(self) -> Connection:
        try:
            stale, self._current = self._current, None
            if stale is not None and stale not in self._calls:
                await stale.close()
            connection = await dial_as_client(self._config)
            try:
                await _wait_until_connected(connection)
            except BaseException:
                await connection.close()
                raise
            self._current = connection
            return connection
        finally:
            self._dialing = None


async def dial_as_client(config: ClientConfig) -> Connection:
    """Dials. A server that fails to prove itself is a refusal, which can happen only before the first contact."""
    try:
        return await dial(config)
    except UnprovedError as error:
        raise error.as_refusal() from None


async def _wait_until_connected(connection: Connection) -> None:
    if not await connects_within(connection.channel, DEADLINE_SECONDS):
        raise no_master(connection.address)


def _read_failure(failure: grpc.aio.AioRpcError | TimeoutError, address: str) -> EvenhandError:
    if isinstance(failure, TimeoutError) or failure.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
        silence = UnansweredError(ErrorCode.UNAVAILABLE, f"the master at {address} did not answer in time")
        silence.timed_out = True
        return silence
    error = read_status(failure, address)
    trailers = failure.trailing_metadata()
    if error.code is ErrorCode.UNAVAILABLE and not (trailers and trailers.get(ERROR_METADATA_KEY)):
        return UnansweredError(error.code, f"the connection to the master at {address} broke")
    return error
