"""Reads a task's output across outages of the master and of its agent."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable

from evenhand.client.leader import DEADLINE_SECONDS, Leader, Retries
from evenhand.model import ErrorCode, EvenhandError
from evenhand.model.errors import OUTAGES
from evenhand.v1.operator_pb2 import ReadLogRequest
from evenhand.v1.operator_pb2_grpc import OperatorServiceStub
from evenhand.wire.backoff import delays

_FOLLOW_PATIENCE_SECONDS = 60.0
# A restarted master does not know a task until its agent is back, hence NOT_FOUND.
_PASSING = (*OUTAGES, ErrorCode.NOT_FOUND)


class LogReader:
    """Moves the request's offset along, so that sending it again resumes."""

    def __init__(self, leader: Leader, request: ReadLogRequest, on_gap: Callable[[int], None] | None) -> None:
        self._leader = leader
        self._request = request
        self._on_gap = on_gap

    async def read(self, *, follow: bool, wait_while: Callable[[], bool] | None) -> AsyncGenerator[bytes, None]:
        request = self._request
        under_way = wait_while is not None
        retries = Retries(repeatable=True)
        outage: _Outage | None = None
        while True:
            try:
                async with contextlib.aclosing(self._pieces()) as pieces:
                    async for data in pieces:
                        under_way, outage = True, None
                        yield data
            except EvenhandError as error:
                if follow and under_way:
                    outage = outage or _Outage(wait_while)
                    await outage.pause_or_raise(error)
                else:
                    await retries.pause_or_raise(error)
                # A call past the rate limit says nothing about the task, and a plain read would use up the next turn.
                request.follow = request.follow and error.code is ErrorCode.OVERLOADED
                continue
            if request.follow or not follow:
                return
            # Each follow comes after a plain read, whose end shows that even a silent task can be reached.
            under_way, outage = True, None
            request.follow = True
            request.offset = max(request.offset, 0)

    async def _pieces(self) -> AsyncGenerator[bytes, None]:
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
                    if self._on_gap and 0 <= request.offset < reply.offset:
                        self._on_gap(reply.offset - request.offset)
                    request.offset = reply.offset + len(reply.data)
                    if reply.data:
                        yield reply.data
            finally:
                call.cancel()


class _Outage:
    def __init__(self, wait_while: Callable[[], bool] | None) -> None:
        self._wait_while = wait_while
        self._give_up_at = time.monotonic() + _FOLLOW_PATIENCE_SECONDS
        self._pauses = delays()

    async def pause_or_raise(self, error: EvenhandError) -> None:
        if error.code is ErrorCode.OVERLOADED or (self._wait_while and self._wait_while()):
            self._give_up_at = time.monotonic() + _FOLLOW_PATIENCE_SECONDS
        if error.code not in _PASSING or time.monotonic() > self._give_up_at:
            raise error
        await asyncio.sleep(next(self._pauses))
