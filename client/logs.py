"""Reads a task's output across outages of the master and of its agent."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable

from evenhand.client.leader import DEADLINE_SECONDS, Leader, Retries
from evenhand.model import ErrorCode, EvenhandError
from evenhand.model.errors import OUTAGES
from evenhand.v1.operator_pb2 import ReadLogRequest, ReadLogResponse
from evenhand.v1.operator_pb2_grpc import OperatorServiceStub
from evenhand.wire.backoff import delays

_OUTAGE_SECONDS = 60.0
# A restarted master does not know a task until its agent is back, hence NOT_FOUND.
_TRANSIENT = (*OUTAGES, ErrorCode.NOT_FOUND)


class LogReader:
    """One reading of a log. It moves the request along, so that sending it again resumes at the same place."""

    def __init__(self, leader: Leader, request: ReadLogRequest, on_gap: Callable[[int], None] | None) -> None:
        self._leader = leader
        self._request = request
        self._on_gap = on_gap
        self._missing_bytes = 0

    async def read(self, wait_while: Callable[[], bool] | None) -> AsyncGenerator[bytes, None]:
        under_way, goes_on = wait_while is not None, True
        retries = Retries(repeatable=True)
        outage: Outage | None = None
        while goes_on:
            goes_on = False
            try:
                async with contextlib.aclosing(self._replies()) as replies:
                    async for reply in replies:
                        under_way, outage, goes_on = True, None, reply.held
                        if reply.data:
                            yield reply.data
            except EvenhandError as error:
                goes_on = True
                if self._request.follow and under_way:
                    outage = outage or Outage(wait_while)
                    await outage.pause_or_raise(error)
                else:
                    await retries.pause_or_raise(error)
        if self._missing_bytes and self._on_gap is None:
            raise output_lost(self._missing_bytes)

    async def _replies(self) -> AsyncGenerator[ReadLogResponse, None]:
        request = self._request
        async with self._leader.connection() as connection:
            call = OperatorServiceStub(connection.channel).ReadLog(request, metadata=connection.metadata)
            replies = aiter(call)
            try:
                while True:
                    async with asyncio.timeout(None if request.follow else DEADLINE_SECONDS):
                        reply = await anext(replies, None)
                    if reply is None:
                        return
                    if 0 <= request.offset < reply.offset:
                        self._note_gap(reply.offset - request.offset)
                    request.task, request.agent = reply.launch_id, reply.agent_id
                    request.offset = reply.offset + len(reply.data)
                    yield reply
            finally:
                call.cancel()

    def _note_gap(self, byte_count: int) -> None:
        self._missing_bytes += byte_count
        if self._on_gap is not None:
            self._on_gap(byte_count)


def output_lost(byte_count: int) -> EvenhandError:
    cause = "its agent's disk had no room, or kept only the newest"
    return EvenhandError(ErrorCode.DATA_LOSS, f"{byte_count:,} bytes of the task's output are gone: {cause}")


class Outage:
    """Paces the attempts to reach a task, for as long as `wait_while` says and a minute more."""

    def __init__(self, wait_while: Callable[[], bool] | None) -> None:
        self._wait_while = wait_while
        self._give_up_at = time.monotonic() + _OUTAGE_SECONDS
        self._pauses = delays()

    async def pause_or_raise(self, error: EvenhandError) -> None:
        if error.code is ErrorCode.OVERLOADED or (self._wait_while and self._wait_while()):
            self._give_up_at = time.monotonic() + _OUTAGE_SECONDS
        if error.code not in _TRANSIENT or time.monotonic() > self._give_up_at:
            raise error
        await asyncio.sleep(next(self._pauses))
