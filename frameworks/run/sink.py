"""Writes to a blocking stream from a thread, so that a slow reader never stalls the event loop."""

import asyncio
import contextlib
import io
import os
import queue
import select
import threading
from typing import BinaryIO, Self


class Sink:
    """Pieces are written whole and in order. After a failure, `failed` holds its error and the rest is discarded."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._descriptor = descriptor_of(stream)
        self._loop = asyncio.get_running_loop()
        self._pieces: queue.SimpleQueue[tuple[bytes, asyncio.Future[None]] | None] = queue.SimpleQueue()
        self.failed: asyncio.Future[Exception] = self._loop.create_future()

    def __enter__(self) -> Self:
        # A daemon, because a reader that never reads must not keep the process from exiting.
        threading.Thread(target=self._write_pieces, name="evenhand run output", daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._pieces.put(None)

    def write(self, data: bytes) -> asyncio.Future[None]:
        """The future is done once the data is out."""
        written = self._loop.create_future()
        self._pieces.put((data, written))
        return written

    def note(self, text: str) -> asyncio.Future[None]:
        """It may quote other users, so anything that a terminal might obey is spelled out."""
        line = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
        return self.write(f"evenhand run: {line}\n".encode())

    def _write_pieces(self) -> None:
        failure: Exception | None = None
        while piece := self._pieces.get():
            data, written = piece
            try:
                if failure is None and not written.cancelled():
                    self._write(data)
            except (OSError, ValueError) as error:
                failure = error
            # The loop may have closed during a long write.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._report, written, failure)

    def _write(self, data: bytes) -> None:
        if self._descriptor is None:
            self._stream.write(data)
            self._stream.flush()
            return
        # Past the stream's buffer: Python flushes that at exit, and would hang on its lock or report a broken pipe.
        self._stream.flush()
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(self._descriptor, rest) :]
            except BlockingIOError:
                writable = select.poll()
                writable.register(self._descriptor, select.POLLOUT)
                writable.poll()

    def _report(self, written: asyncio.Future[None], failure: Exception | None) -> None:
        if failure is not None and not self.failed.done():
            self.failed.set_result(failure)
        if not written.done():
            written.set_result(None)


def same_destination(first: BinaryIO, second: BinaryIO) -> bool:
    """As after `2>&1`, when two threads would tear each other's lines."""
    one, other = descriptor_of(first), descriptor_of(second)
    return first is second or (one is not None and other is not None and os.path.sameopenfile(one, other))


def descriptor_of(stream: BinaryIO) -> int | None:
    raw = getattr(stream, "raw", stream)
    return raw.fileno() if isinstance(raw, io.FileIO) and not raw.closed else None
