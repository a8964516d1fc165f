"""Answers the master's queries for tasks' output."""

import asyncio
import errno
import math
import os
import re
import stat
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import NamedTuple

from evenhand.agent.core import is_launch_id
from evenhand.agent.owners import owners_of, read_owners
from evenhand.agent.process import TaskProcess
from evenhand.agent.supervisor.output import piece_name
from evenhand.agent.threads import in_thread
from evenhand.agent.work_dir import TaskFolder, WorkDir
from evenhand.model import ErrorCode, EvenhandError, LogStream
from evenhand.model.agent_messages import Launch, LogChunk, ReadLog
from evenhand.model.errors import quoted

MAX_CHUNK_BYTES = 2**20
MAX_WAIT_SECONDS = 300.0
_CHUNKS_IN_MEMORY = 4


class _Piece(NamedTuple):
    descriptor: int
    start: int
    end: int


class LogReader:
    def __init__(
        self,
        work_dir: WorkDir,
        live: Mapping[str, TaskProcess],
        is_known: Callable[[str], bool],
        launch_of: Callable[[str], Launch | None],
    ) -> None:
        self._work_dir = work_dir
        self._live = live
        self._is_known = is_known
        self._launch_of = launch_of
        self._chunk_slots = asyncio.Semaphore(_CHUNKS_IN_MEMORY)
        self._open_queries = 0
        self._last_answer = -math.inf

    @property
    def quiet_seconds(self) -> float:
        """For how long no query has been open."""
        return 0.0 if self._open_queries else time.monotonic() - self._last_answer

    async def answer(self, query: ReadLog, deliver: Callable[[LogChunk], Awaitable[None]]) -> None:
        """Delivers one chunk. It holds a slot until `deliver` returns, so a slow master costs no memory."""
        self._open_queries += 1
        try:
            if query.reader and query.reader not in await self._owners(query.launch_id):
                await deliver(_not_found(query))
            else:
                await self._answer(query, deliver)
        finally:
            self._open_queries -= 1
            self._last_answer = time.monotonic()

    async def _owners(self, launch_id: str) -> list[str]:
        if launch := self._launch_of(launch_id):
            return owners_of(launch)
        if not is_launch_id(launch_id):
            return []
        return await in_thread(lambda: read_owners(self._work_dir.task_folder(launch_id)))

    async def _answer(self, query: ReadLog, deliver: Callable[[LogChunk], Awaitable[None]]) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + (min(query.wait_seconds, MAX_WAIT_SECONDS) if query.wait_seconds > 0 else 0)
        while True:
            async with self._chunk_slots:
                # Both are settled before the read, so that no output can fall between the two.
                process = self._live.get(query.launch_id)
                next_output = process.next_output() if process and loop.time() < deadline else None
                chunk = await self._read(query, ended=process is None)
                if chunk.data or chunk.error or next_output is None:
                    await deliver(chunk)
                    return
            query = replace(query, offset=chunk.offset)
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await next_output.wait()

    async def _read(self, query: ReadLog, ended: bool) -> LogChunk:
        known = self._is_known(query.launch_id)
        try:
            folder = self._work_dir.task_folder(query.launch_id)
            return await in_thread(lambda: _read_chunk(folder, query, ended))
        except (EvenhandError, FileNotFoundError):
            if known:
                return LogChunk(query.request_id, offset=max(query.offset, 0), complete=ended)
            return _not_found(query)
        except OSError as failure:
            message = f"cannot read the {query.stream.value} of launch {quoted(query.launch_id)}: {failure.strerror}"
            return LogChunk(query.request_id, error=EvenhandError(ErrorCode.INTERNAL, message))


def _not_found(query: ReadLog) -> LogChunk:
    """The same for another's launch as for none, so that it gives nothing away."""
    message = f"the agent has no output of launch {quoted(query.launch_id)}"
    return LogChunk(query.request_id, error=EvenhandError(ErrorCode.NOT_FOUND, message))


def _read_chunk(folder: TaskFolder, query: ReadLog, ended: bool) -> LogChunk:
    """Reads from the offset, or from the first byte after it that has been kept."""
    with ExitStack() as cleanup:
        pieces = _open_pieces(folder, query.stream, cleanup)
        size = pieces[-1].end
        offset = query.offset if query.offset >= 0 else max(size + query.offset, 0)
        data = b""
        if piece := next((piece for piece in pieces if piece.end > max(offset, piece.start)), None):
            offset = max(offset, piece.start)
            wanted = min(query.max_bytes or MAX_CHUNK_BYTES, MAX_CHUNK_BYTES, piece.end - offset)
            data = os.pread(piece.descriptor, wanted, offset - piece.start)
        else:
            offset = max(offset, size)
    more = offset + len(data) < size
    return LogChunk(query.request_id, data, offset, complete=ended and not more, more=more)


def _open_pieces(folder: TaskFolder, stream: LogStream, cleanup: ExitStack) -> list[_Piece]:
    directory = os.open(folder.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    cleanup.callback(os.close, directory)
    pieces: list[_Piece] = []
    # A chatty task can replace every piece between the listing and the opening.
    while not pieces:
        found = (re.fullmatch(rf"{stream.value}(?:\.([1-9][0-9]*))?", name) for name in os.listdir(directory))
        if not (starts := sorted(int(match[1] or 0) for match in found if match)):
            raise FileNotFoundError(stream.value)
        for start in starts:
            with suppress(FileNotFoundError):
                pieces.append(_open_piece(directory, stream, start, cleanup))
    return pieces


def _open_piece(directory: int, stream: LogStream, start: int, cleanup: ExitStack) -> _Piece:
    """A task that runs as the agent's user may have put a link or a FIFO in its place."""
    name = piece_name(stream.value, start)
    log = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=directory)
    cleanup.callback(os.close, log)
    details = os.fstat(log)
    if not stat.S_ISREG(details.st_mode) or details.st_nlink > 1:
        raise OSError(errno.EINVAL, "it is no longer a plain file with one name")
    return _Piece(log, start, start + details.st_size)
