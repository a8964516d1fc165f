"""Reads a run's standard input once, for copies that each read it from the start and at their own pace."""

import asyncio
import contextlib
import errno
import os
import select
import shutil
import stat
import tempfile
import threading
from collections import deque
from typing import BinaryIO, NamedTuple, Self

from evenhand.frameworks.run.sink import descriptor_of

_PIECE_BYTES = 2**19
# A pipe holds little, and each piece costs a round trip, so a writer gets this long to add to it.
_GATHER_MILLISECONDS = 5
_LEAST_SEGMENT_BYTES = 2**23
# A large spool leaves this much free for others, or a twentieth of a small disk.
_RESERVE_BYTES = 2**30


class _Segment(NamedTuple):
    start: int
    file: BinaryIO


class _File(NamedTuple):
    """What it held as the run began, so that all copies get the same."""

    descriptor: int
    start: int
    size: int

    def read(self, offset: int) -> bytes:
        return os.pread(self.descriptor, min(_PIECE_BYTES, self.size - offset), self.start + offset)


def _plain_file(stream: BinaryIO) -> _File | None:
    if (descriptor := descriptor_of(stream)) is None:
        return None
    details = os.fstat(descriptor)
    # Files under /proc claim to be empty.
    if not stat.S_ISREG(details.st_mode) or not details.st_size:
        return None
    start = os.lseek(descriptor, 0, os.SEEK_CUR)
    return _File(descriptor, start, max(0, os.lseek(descriptor, 0, os.SEEK_END) - start))


class Source:
    """It reads only as far as the fastest copy asks, and keeps in temporary files what another may still need.
    A plain file needs no such spool.

    After a failure, `failed` holds its error and readers wait for ever: no copy may take a part for the whole.
    """

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._file = _plain_file(stream)
        self._loop = asyncio.get_running_loop()
        self._segments: deque[_Segment] = deque()
        self._size = 0
        self._has_ended = False
        self._wanted = threading.Semaphore(0)
        self._arrival: asyncio.Event | None = None
        self._is_closed = False
        self.failed: asyncio.Future[Exception] = self._loop.create_future()

    @property
    def is_spooled(self) -> bool:
        return self._file is None

    def __enter__(self) -> Self:
        # A daemon, because a writer that never writes must not keep the process from exiting.
        threading.Thread(target=self._read_pieces, name="evenhand run input", daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_closed = True
        self._wanted.release()
        for segment in self._segments:
            segment.file.close()

    async def read(self, offset: int) -> bytes:
        """Empty at the end."""
        if (file := self._file) is not None:
            return await asyncio.to_thread(file.read, offset)
        while offset >= self._size and not self._has_ended:
            if self._arrival is None:
                self._arrival = asyncio.Event()
                self._wanted.release()
            await self._arrival.wait()
        if offset >= self._size:
            return b""
        segment = next(each for each in reversed(self._segments) if each.start <= offset)
        return os.pread(segment.file.fileno(), _PIECE_BYTES, offset - segment.start)

    def fail(self, error: Exception) -> None:
        if not self.failed.done():
            self.failed.set_result(error)

    def drop_before(self, offset: int) -> None:
        while len(self._segments) > 1 and self._segments[1].start <= offset:
            self._segments.popleft().file.close()

    def _read_pieces(self) -> None:
        while self._wanted.acquire() and not self._is_closed:
            try:
                piece: bytes | Exception = self._read_piece()
            except (OSError, ValueError) as error:
                piece = error
            # The loop may have closed during a long read.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._take, piece)

    def _read_piece(self) -> bytes:
        if (descriptor := descriptor_of(self._stream)) is None:
            return self._stream.read(_PIECE_BYTES)
        # Past the stream's buffer, on whose lock Python would hang at exit.
        readable, piece = select.poll(), b""
        readable.register(descriptor, select.POLLIN)
        while len(piece) < _PIECE_BYTES and readable.poll(_GATHER_MILLISECONDS if piece else None):
            if not (data := os.read(descriptor, _PIECE_BYTES - len(piece))):
                break
            piece += data
        return piece

    def _take(self, piece: bytes | Exception) -> None:
        if self._is_closed or self._arrival is None:
            return
        if isinstance(piece, Exception):
            self.fail(piece)
            return
        try:
            self._keep(piece)
        except OSError as error:
            cure = "redirect it from a file, or set TMPDIR"
            self.fail(OSError(f"it cannot be kept in {tempfile.gettempdir()} ({error.strerror}): {cure}"))
            return
        self._size, self._has_ended = self._size + len(piece), not piece
        self._arrival.set()
        self._arrival = None

    def _keep(self, piece: bytes) -> None:
        if not piece:
            return
        segments = self._segments
        # Segments grow with what is kept, so that there are never many.
        most_bytes = max(_LEAST_SEGMENT_BYTES, (self._size - segments[0].start) // 4) if segments else 0
        if not segments or self._size - segments[-1].start >= most_bytes:
            segments.append(_Segment(self._size, tempfile.TemporaryFile(buffering=0)))  # noqa: SIM115
        if self._size - segments[0].start > _LEAST_SEGMENT_BYTES * 2:
            disk = shutil.disk_usage(tempfile.gettempdir())
            if disk.free < min(disk.total // 20, _RESERVE_BYTES):
                raise OSError(errno.ENOSPC, "the disk is nearly full")
        rest = memoryview(piece)
        while rest:
            rest = rest[segments[-1].file.write(rest) :]
