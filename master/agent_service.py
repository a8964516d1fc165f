"""The Agent service: one stream per agent, over which tasks' output is read too."""

import asyncio
from collections.abc import Sequence

import grpc

from evenhand.master.core.records import AgentLink
from evenhand.master.core.views import LogSource
from evenhand.master.engine import Engine
from evenhand.master.streams import GrpcStream
from evenhand.model.agent_messages import LogChunk, ReadLog, ToAgent
from evenhand.model.errors import ErrorCode, EvenhandError, invalid, quoted
from evenhand.model.tasks import LogStream
from evenhand.v1 import agent_pb2
from evenhand.wire.agent import read_report, write_orders
from evenhand.workqueue import Lane

_LOG_CHUNK_BYTES = 256 * 1024
_ANSWER_SECONDS = 30.0
# A quarter of what an agent takes, so that one reader leaves room for the others.
_QUERIES_PER_READER = 1024
_MAX_REGISTRATION_BYTES = 256 * 2**20


class AgentStream(GrpcStream[agent_pb2.AgentReport]):
    link: AgentLink

    def __init__(self, engine: Engine, context: grpc.aio.ServicerContext[bytes, bytes], token: str) -> None:
        super().__init__(engine, context)
        self.link = engine.core.open_agent_link(token, self)
        self._log_reads: dict[int, asyncio.Future[LogChunk]] = {}
        self._readers: dict[str, int] = {}
        self._last_request_id = 0
        self._registration_bytes = 0

    async def serve(self) -> None:
        try:
            await super().serve()
        finally:
            for request_id, answer in self._log_reads.items():
                if not answer.done():
                    answer.set_result(LogChunk(request_id, error=_unavailable("disconnected")))

    async def read_log(
        self, reader: str, source: LogSource, stream: LogStream, offset: int, wait_seconds: float
    ) -> LogChunk:
        if not self._writable:
            raise _unavailable("disconnected")
        if self._readers.get(reader, 0) >= _QUERIES_PER_READER:
            message = f"{quoted(reader)} is reading {_QUERIES_PER_READER} outputs on that agent already, the maximum"
            raise EvenhandError(ErrorCode.OVERLOADED, message)
        self._readers[reader] = self._readers.get(reader, 0) + 1
        self._last_request_id = request_id = self._last_request_id + 1
        answer: asyncio.Future[LogChunk] = asyncio.get_running_loop().create_future()
        self._log_reads[request_id] = answer
        query = ReadLog(request_id, source.launch_id, stream, offset, _LOG_CHUNK_BYTES, wait_seconds, source.reader)
        self.link.outbox.append(query)
        self.collect()
        try:
            async with asyncio.timeout(wait_seconds + _ANSWER_SECONDS):
                chunk = await answer
        except TimeoutError:
            raise _unavailable("did not answer") from None
        finally:
            del self._log_reads[request_id]
            self._readers[reader] -= 1
        if chunk.error is not None:
            raise chunk.error
        return chunk

    def _lane(self) -> Lane:
        """Registrations come by the thousand after a restart, so they wait behind live work."""
        return Lane.SLOW if self.link.agent is None else Lane.FAST

    def _parse(self, data: bytes) -> Sequence[agent_pb2.AgentReport]:
        if self.link.agent is None:
            self._registration_bytes += len(data)
            if self._registration_bytes > _MAX_REGISTRATION_BYTES:
                raise invalid("tasks", f"a registration may take a maximum of {_MAX_REGISTRATION_BYTES} bytes")
        return agent_pb2.AttachRequest.FromString(data).reports

    def _apply(self, item: agent_pb2.AgentReport) -> None:
        try:
            report = read_report(item)
        except EvenhandError as error:
            self._engine.core.drop(self.link, error.with_traceback(None))
            return
        if not isinstance(report, LogChunk):
            self._engine.core.report(self.link, report)
        elif (answer := self._log_reads.get(report.request_id)) and not answer.done():
            answer.set_result(report)

    def _encode(self, items: Sequence[ToAgent]) -> bytes:
        return write_orders(items).SerializeToString()


def _unavailable(what: str) -> EvenhandError:
    return EvenhandError(ErrorCode.UNAVAILABLE, f"the agent that has the task's output {what}")
