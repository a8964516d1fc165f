"""The Scheduler service: one stream per framework."""

from collections.abc import Sequence

import grpc

from evenhand.master.engine import Engine
from evenhand.master.streams import FrameworkStream, GrpcStream
from evenhand.model.errors import EvenhandError
from evenhand.model.events import Event, Reply
from evenhand.v1 import scheduler_pb2
from evenhand.wire.clock import now
from evenhand.wire.peers import is_local_peer
from evenhand.wire.scheduler import read_call, write_events


class SchedulerStream(GrpcStream[scheduler_pb2.Call], FrameworkStream[scheduler_pb2.Call]):
    def __init__(self, engine: Engine, context: grpc.aio.ServicerContext[bytes, bytes], token: str) -> None:
        super().__init__(engine, context)
        self.link = engine.core.open_framework_link(token, now(), self, is_local=is_local_peer(context.peer()))

    def _parse(self, data: bytes) -> Sequence[scheduler_pb2.Call]:
        return scheduler_pb2.ScheduleRequest.FromString(data).calls

    def _apply(self, item: scheduler_pb2.Call) -> None:
        core = self._engine.core
        try:
            self.link.holder.admit(core.cluster.now)
            call = read_call(item)
        except EvenhandError as error:
            core.cluster.links.tell_framework(self.link, Reply(item.id, error.with_traceback(None)))
        else:
            core.call(self.link, item.id, call)

    def _encode(self, items: Sequence[Event]) -> bytes:
        return write_events(items).SerializeToString()
