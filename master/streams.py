"""What scheduler and agent streams have in common: bounded buffers between the network and the engine."""

import abc
import asyncio
import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import DecodeError

from evenhand.master.core.links import FrameworkLink, Link
from evenhand.master.engine import Engine, log
from evenhand.model.errors import ErrorCode, EvenhandError, internal_error, invalid
from evenhand.workqueue import Lane

_Incoming = TypeVar("_Incoming")

_TURN_SECONDS = 0.001
_ITEMS_PER_MESSAGE = 256
# Well under the 4 MiB that a gRPC client takes by default.
_BYTES_PER_MESSAGE = 2**20
_BATCHES_READ_AHEAD = 4
# With this much unsent, the peer's own calls wait. With far more, or one message stuck for long, it has stopped
# reading and is dropped.
_UNSENT_TO_PAUSE = 4096
_UNSENT_TO_DROP = 500_000
_STUCK_SECONDS = 60.0


class Stream(abc.ABC, Generic[_Incoming]):
    """A peer's stream. Items wait in its own inbox and only the stream is queued, so none is merged or reordered."""

    link: Link

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._inbox: deque[Iterator[_Incoming]] = deque()
        self._unsent: deque[Any] = deque()
        self._input_ended = False
        self._writable = True
        self._paused = False
        # Where to go on once the store has answered.
        self._stalled_in: Lane | None = None
        self._writing_since = math.inf
        self._farewell: EvenhandError | None = None
        self._room_to_read: asyncio.Future[None] | None = None
        self._something_to_write: asyncio.Future[None] | None = None
        self._handler: asyncio.Task[Any] | None = None

    @abc.abstractmethod
    async def _read(self) -> None:
        """Fills the inbox for as long as the stream is served."""

    @abc.abstractmethod
    async def _send(self, data: bytes) -> None: ...

    @abc.abstractmethod
    def _apply(self, item: _Incoming) -> None: ...

    @abc.abstractmethod
    def _encode(self, items: Sequence[Any]) -> bytes: ...

    def _lane(self) -> Lane:
        return Lane.FAST

    def _has_backlog(self) -> bool:
        return False

    async def serve(self) -> None:
        self._handler = asyncio.current_task()
        self._engine.peers.add(self)
        reader = asyncio.create_task(self._read())
        try:
            await self._write()
        except (grpc.aio.BaseError, ConnectionError):
            pass  # The peer went away in the middle of a write.
        finally:
            reader.cancel()
            self._engine.peers.discard(self)
            self._handler = None
            self._writable = False
            self._unsent.clear()
            self._end_input()

    def collect(self) -> None:
        """Takes over what the core has left for this stream."""
        if self._writable:
            self._unsent += self.link.outbox
        self.link.outbox.clear()
        if self._stalled_in is not None and not self.link.busy:
            self._engine.submit(self._take_turn, self._stalled_in)
            self._stalled_in = None
        is_stuck = len(self._unsent) > _UNSENT_TO_DROP or time.monotonic() > self._writing_since + _STUCK_SECONDS
        if is_stuck and self._writable:
            self._unsent.clear()
            self._inbox.clear()
            self._writable = False
            self._end_input(EvenhandError(ErrorCode.OVERLOADED, "it had stopped reading"))
            self.cut_off()
        self._wake_writer()

    def hang_up(self) -> None:
        """Ends the stream once what it holds is sent, for a master that stops or steps down."""
        self.link.closed = True
        self.collect()

    def cut_off(self) -> None:
        if self._handler is not None:
            self._handler.cancel()

    def _wake_writer(self) -> None:
        _release(self._something_to_write)

    async def _write(self) -> None:
        unsent = self._unsent
        while unsent or self.link.outbox or not self.link.closed:
            if not unsent:
                self._something_to_write = asyncio.get_running_loop().create_future()
                await self._something_to_write
                continue
            items = [unsent.popleft() for _ in range(min(len(unsent), _ITEMS_PER_MESSAGE))]
            for data in self._messages(items):
                self._writing_since = time.monotonic()
                await self._send(data)
            self._writing_since = math.inf
            if self._paused and len(unsent) < _UNSENT_TO_PAUSE:
                self._resume()

    def _messages(self, items: Sequence[Any]) -> Iterator[bytes]:
        data = self._encode(items)
        if len(data) <= _BYTES_PER_MESSAGE or len(items) == 1:
            yield data
        else:
            yield from self._messages(items[: len(items) // 2])
            yield from self._messages(items[len(items) // 2 :])

    def _resume(self) -> None:
        self._paused = False
        self._engine.submit(self._take_turn, self._lane())

    def _must_pause(self) -> bool:
        """Whether too much is unsent. If so, the writer resumes the stream's work once it has caught up."""
        is_full = self._writable and len(self._unsent) + len(self.link.outbox) >= _UNSENT_TO_PAUSE
        self._paused = self._paused or is_full
        return is_full

    def _end_input(self, error: EvenhandError | None = None) -> None:
        """Stops reading. What has arrived is still applied, so a last call is not lost with its connection."""
        self._input_ended = True
        self._farewell = self._farewell or error
        self._engine.submit(self._take_turn, self._lane())

    def _take_turn(self) -> Lane | None:
        inbox, link = self._inbox, self.link
        end = time.monotonic() + _TURN_SECONDS
        while time.monotonic() < end:
            if link.busy and (inbox or self._input_ended):
                self._stalled_in = self._lane()
                return None
            if not inbox or link.closed or self._must_pause():
                break
            item = next(inbox[0], None)
            if item is None:
                inbox.popleft()
                _release(self._room_to_read)
                continue
            try:
                self._apply(item)
            except Exception:
                log.exception("a fault in the master; it drops the stream that met it")
                self._engine.core.drop(link, internal_error())
        else:
            return self._lane()
        # A client that has only closed its own side still gets the answers that it is owed.
        if self._input_ended and not inbox and not (self._writable and self._has_backlog()):
            self._engine.core.drop(link, self._farewell)
            self._farewell = None
        if link.closed and not self._writable:
            # Unties the cycle, as master/tuning.py needs.
            link.peer = None
        return None


class GrpcStream(Stream[_Incoming]):
    def __init__(self, engine: Engine, context: grpc.aio.ServicerContext[bytes, bytes]) -> None:
        super().__init__(engine)
        self._context = context

    @abc.abstractmethod
    def _parse(self, data: bytes) -> Sequence[_Incoming]: ...

    async def _send(self, data: bytes) -> None:
        await self._context.write(data)

    async def _read(self) -> None:
        try:
            while isinstance(data := await self._context.read(), bytes):
                self._inbox.append(iter(self._parse(data)))
                self._engine.submit(self._take_turn, self._lane())
                if len(self._inbox) >= _BATCHES_READ_AHEAD:
                    self._room_to_read = asyncio.get_running_loop().create_future()
                    await self._room_to_read
        except DecodeError:
            self._end_input(not_protobuf())
        except EvenhandError as error:
            self._end_input(error.with_traceback(None))
        except grpc.aio.BaseError:
            self._end_input()
        else:
            self._end_input()


class FrameworkStream(Stream[_Incoming]):
    """A scheduler's stream, which also works off long answers, such as a reconciliation, as fast as they are read."""

    link: FrameworkLink

    def collect(self) -> None:
        super().collect()
        if self.link.backlog:
            self._engine.submit(self._continue_backlog, Lane.SLOW)

    def _has_backlog(self) -> bool:
        return bool(self.link.backlog)

    def _resume(self) -> None:
        super()._resume()
        self._engine.submit(self._continue_backlog, Lane.SLOW)

    def _continue_backlog(self) -> Lane | None:
        if self._must_pause():
            return None
        self._engine.core.continue_backlog(self.link)
        if self.link.backlog:
            return Lane.SLOW
        if self._input_ended:
            self._end_input()
        return None


def not_protobuf() -> EvenhandError:
    return invalid("", "a message is not valid protobuf of the expected type")


def _release(waiter: asyncio.Future[None] | None) -> None:
    if waiter is not None and not waiter.done():
        waiter.set_result(None)
