"""A subscription: its events go out on one long response, and its calls come in on requests of their own.

The buffers, their bounds and the turns in the engine are those of a gRPC stream.
"""

import asyncio
import secrets
import socket
from collections.abc import Iterator, Sequence
from typing import Any

from aiohttp import web

from evenhand.master.core.tokens import Holder
from evenhand.master.engine import Engine
from evenhand.master.mesos.bodies import JSON
from evenhand.master.mesos.calls import MesosCall
from evenhand.master.mesos.events import HEARTBEAT_SECONDS, framed
from evenhand.master.mesos.framework_info import FrameworkInfo
from evenhand.master.mesos.resources import Json
from evenhand.master.mesos.session import SUBSCRIPTION, Session
from evenhand.master.streams import FrameworkStream
from evenhand.master.web.connections import Connection
from evenhand.model import calls
from evenhand.model.errors import ErrorCode, EvenhandError
from evenhand.model.events import Closed, Reply
from evenhand.wire.clock import now
from evenhand.wire.peers import is_own_address

STREAM_ID = "Mesos-Stream-Id"

# With this much accepted and not yet applied, further calls wait for their 202.
_MOST_QUEUED_BYTES = 2**21
_LEAST_BYTES_PER_CALL = 256
# A peer that vanishes is noticed when a heartbeat has gone unconfirmed for this long.
_SILENCE_MILLISECONDS = 60_000
_BEAT = object()


class MesosStream(FrameworkStream[tuple[MesosCall, int]]):
    """Its id is as secret as a token, since some clients send nothing else with their calls."""

    def __init__(
        self, engine: Engine, request: web.Request, holder: Holder, info: FrameworkInfo, master_info: Json
    ) -> None:
        super().__init__(engine)
        self.id = secrets.token_hex(24)
        self._request, self._connection = request, Connection.of(request)
        self._response = web.StreamResponse(headers={"Content-Type": JSON, STREAM_ID: self.id})
        self._response.enable_chunked_encoding()
        self._response.force_close()
        self._refusal: EvenhandError | None = None
        self._calling_on: Connection | None = None
        self._queued_bytes = 0
        self._has_room = asyncio.Event()
        if (raw := request.get_extra_info("socket")) is not None:
            raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _SILENCE_MILLISECONDS)
        self.link = engine.core.open_link_for(holder, now(), self, is_local=is_own_address(request.remote or ""))
        self.session = Session(engine.core, self.link, info, master_info)
        self._enqueue(calls.Subscribe(info.spec, info.id, info.suppressed_roles), 0)

    async def respond(self) -> web.StreamResponse:
        """Returns when the subscription ends. Raises if it was refused."""
        try:
            await self.serve()
        finally:
            self._has_room.set()
            self.keep(None)
        if not self._response.prepared:
            raise self._refusal or EvenhandError(ErrorCode.UNAVAILABLE, "the master stopped leading: try again")
        return self._response

    async def submit(self, call: MesosCall, size: int) -> None:
        """Does not wait for the call's turn: many clients stop reading events until they have their 202."""
        while self._queued_bytes > _MOST_QUEUED_BYTES and self._writable:
            self._has_room.clear()
            await self._has_room.wait()
        if self.link.closed or not self._writable:
            raise not_subscribed()
        self._enqueue(call, max(size, _LEAST_BYTES_PER_CALL))

    def keep(self, connection: Connection | None) -> None:
        """Holds open the one that the last call came on. A client may tear itself down on finding it closed."""
        if self._calling_on is not None:
            self._calling_on.is_kept = False
        self._calling_on = connection if self._writable else None
        if self._calling_on is not None:
            self._calling_on.is_kept = True

    def cut_off(self) -> None:
        self._connection.abort()
        super().cut_off()

    def _enqueue(self, call: MesosCall, size: int) -> None:
        self._queued_bytes += size
        self._inbox.append(iter([(call, size)]))
        self._engine.submit(self._take_turn, self._lane())

    async def _read(self) -> None:
        """Keeps time for the stream, since nothing arrives on this connection."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if self._calling_on is not None:
                self._calling_on.note_progress()
            if self._response.prepared and not self._unsent:
                self._unsent.append(_BEAT)
                self._wake_writer()

    def _apply(self, item: tuple[MesosCall, int]) -> None:
        call, size = item
        self._queued_bytes -= size
        self._has_room.set()
        self.session.apply(call)

    def _encode(self, items: Sequence[Any]) -> bytes:
        first = items[0]
        if isinstance(first, Reply | Closed) and first.error is not None and not self.session.framework_id:
            self._end_input()
            # As from Mesos, the news that an id is spent comes as an event.
            is_spent = isinstance(first, Reply) and first.call_id == SUBSCRIPTION
            if not (is_spent and first.error.code is ErrorCode.REMOVED):
                self._refusal = self._refusal or first.error
                return b""
        events = list(self.session.write([item for item in items if item is not _BEAT]))
        return framed(events) if events or first is _BEAT else b""

    def _messages(self, items: Sequence[Any]) -> Iterator[bytes]:
        """The events as one message: RecordIO has no size to stay under, and a session writes each event once."""
        return filter(None, [self._encode(items)])

    async def _send(self, data: bytes) -> None:
        await self._response.prepare(self._request)
        await self._response.write(data)
        self._connection.note_progress()


def not_subscribed() -> EvenhandError:
    return EvenhandError(ErrorCode.FORBIDDEN, "the framework is not subscribed: send SUBSCRIBE")
