"""Accepts connections, and bounds how many there are, how much each sends and how long each may make no progress."""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import Callable, Iterator
from typing import cast

from aiohttp import web

MOST_CONNECTIONS = 256
STALL_SECONDS = 30.0
_HANDSHAKE_SECONDS = 10.0
# aiohttp parses all that it is given in one go, however many requests that is.
_BYTES_PER_READ = 4096
_MOST_BYTES = 2**19
_ACCEPT_AGAIN_SECONDS = 0.5

# aiohttp logs a traceback for each malformed request, with which a stranger could fill the disk. The guard logs faults.
protocol_log = logging.getLogger("evenhand.master.http")
protocol_log.setLevel(logging.CRITICAL)


class Connection(asyncio.BufferedProtocol):
    """Stands between a transport and aiohttp's protocol."""

    def __init__(self, http: asyncio.Protocol, most_bytes: int | None = None) -> None:
        self._http = http
        self._most_bytes = most_bytes or _MOST_BYTES
        self._buffer = bytearray(_BYTES_PER_READ)
        self._received = 0
        self._transport: asyncio.Transport | None = None
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._ended = asyncio.Event()
        self.is_busy = False
        # Between requests, too, newcomers cannot push it out.
        self.is_kept = False

    @classmethod
    def of(cls, request: web.Request) -> "Connection":
        if request.transport is None or request.transport.is_closing():
            raise ConnectionResetError
        return cast(Connection, request.transport.get_protocol())

    @property
    def is_worn(self) -> bool:
        """Whether to close it after this response, well before it is cut off for having sent too much."""
        return self._received > self._most_bytes // 2

    def note_progress(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if not self._ended.is_set():
            self._timer = self._loop.call_later(STALL_SECONDS, self.abort)

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Marks it as serving a known caller's request, which newcomers cannot push out."""
        self.is_busy = True
        try:
            yield
        finally:
            self.is_busy = False

    def abort(self) -> None:
        if self._transport is not None:
            self._transport.abort()

    async def serve(self, accepted: socket.socket, tls: ssl.SSLContext | None) -> None:
        timeout = _HANDSHAKE_SECONDS if tls else None
        with contextlib.suppress(OSError):
            await self._loop.connect_accepted_socket(
                lambda: self, accepted, ssl=tls, ssl_handshake_timeout=timeout, ssl_shutdown_timeout=timeout
            )
            await self._ended.wait()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.note_progress()
        self._http.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._ended.set()
        self.note_progress()
        self._transport = None
        self._http.connection_lost(exc)

    def get_buffer(self, sizehint: int) -> memoryview:
        return memoryview(self._buffer)

    def buffer_updated(self, nbytes: int) -> None:
        self._received += nbytes
        if self._received > self._most_bytes:
            self.abort()
        else:
            self._http.data_received(bytes(self._buffer[:nbytes]))

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()


async def accept_forever(
    listener: socket.socket,
    new_protocol: Callable[[], asyncio.Protocol],
    tls: ssl.SSLContext | None,
    *,
    most_connections: int | None = None,
    most_bytes: int | None = None,
) -> None:
    """When all places are taken, the oldest connection that is not busy makes way."""
    loop = asyncio.get_running_loop()
    serving: dict[asyncio.Task[None], Connection] = {}

    def end(task: asyncio.Task[None]) -> None:
        serving.pop(task).abort()
        task.cancel()

    listener.setblocking(False)
    try:
        while True:
            try:
                accepted, _ = await loop.sock_accept(listener)
            except OSError:
                # Such as for want of file descriptors.
                await asyncio.sleep(_ACCEPT_AGAIN_SECONDS)
                continue
            connection = Connection(new_protocol(), most_bytes)
            task = asyncio.create_task(connection.serve(accepted, tls))
            serving[task] = connection
            task.add_done_callback(lambda done: serving.pop(done, None))
            # Accepting returns at once while more are queued, and would keep the loop to itself.
            await asyncio.sleep(0)
            if len(serving) > (most_connections or MOST_CONNECTIONS):
                end(next((each for each, held in serving.items() if not (held.is_busy or held.is_kept)), task))
    finally:
        tasks = list(serving)
        for each in tasks:
            end(each)
        await asyncio.gather(*tasks, return_exceptions=True)
