"""Answers the master's queries about tasks: reads their output, feeds their input, and finds those that have ended."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from evenhand.agent.core import AgentCore, is_launch_id
from evenhand.agent.runtime.process import MAX_WAIT_SECONDS, TaskProcess
from evenhand.agent.storage.sandboxes import Sandboxes
from evenhand.agent.storage.work_dir import WorkDir
from evenhand.agent.threads import in_thread
from evenhand.model.agent_messages import (
    Answer,
    FindLaunches,
    InputTaken,
    LaunchesFound,
    LogChunk,
    Query,
    ReadLog,
    WriteInput,
)
from evenhand.model.errors import ErrorCode, EvenhandError, quoted
from evenhand.model.tasks import LogStream

MAX_CHUNK_BYTES = 2**20
_CHUNKS_IN_MEMORY = 4

_Deliver = Callable[[Answer], Awaitable[None]]


class Queries:
    """The handler of the master's queries, which bounds the memory that reading output takes."""

    def __init__(
        self, work_dir: WorkDir, core: AgentCore, live: Mapping[str, TaskProcess], sandboxes: Sandboxes
    ) -> None:
        self._work_dir = work_dir
        self._core = core
        self._live = live
        self._sandboxes = sandboxes
        self._chunk_slots = asyncio.Semaphore(_CHUNKS_IN_MEMORY)
        self._open_reads = 0
        self._last_read = -math.inf

    @property
    def quiet_seconds(self) -> float:
        """For how long nobody has been reading output."""
        return 0.0 if self._open_reads else time.monotonic() - self._last_read

    async def answer(self, query: Query, deliver: _Deliver) -> None:
        try:
            if isinstance(query, WriteInput):
                process = self._live.get(query.launch_id)
                await deliver(await process.feed(query) if process else InputTaken(query.request_id, closed=True))
            elif isinstance(query, FindLaunches):
                await deliver(LaunchesFound(query.request_id, await self._sandboxes.find(query.name, query.reader)))
            else:
                await self._answer_read(query, deliver)
        except OSError as failure:
            message = f"the agent cannot read the task's files: {failure.strerror}"
            await deliver(refusal_of(query, EvenhandError(ErrorCode.INTERNAL, message)))

    async def _answer_read(self, query: ReadLog, deliver: _Deliver) -> None:
        """Waits for output and delivers it. It holds a slot until then, so a slow master costs no memory."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + (min(query.wait_seconds, MAX_WAIT_SECONDS) if query.wait_seconds > 0 else 0)
        self._open_reads += 1
        try:
            while True:
                async with self._chunk_slots:
                    # Both are settled before the read, so that no output can fall between the two.
                    process = self._live.get(query.launch_id)
                    next_output = process.next_output() if process and loop.time() < deadline else None
                    chunk = await self._read(query, process)
                    if chunk.data or chunk.error or chunk.held or next_output is None:
                        await deliver(chunk)
                        return
                query = replace(query, offset=chunk.offset) if query.offset < 0 else query
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(deadline):
                        await next_output.wait()
        finally:
            self._open_reads -= 1
            self._last_read = time.monotonic()

    async def _read(self, query: ReadLog, process: TaskProcess | None) -> LogChunk:
        launch_id, had_run = query.launch_id, self._core.has_run(query.launch_id)
        task = self._core.launch_of(launch_id) or await self._sandboxes.get(launch_id)
        # The same for another's launch as for none, so that it gives nothing away.
        if task is None or query.reader not in ("", task.owner, task.framework_owner):
            message = f"the agent has no output of launch {quoted(launch_id)}"
            return LogChunk(query.request_id, error=EvenhandError(ErrorCode.NOT_FOUND, message))
        if process is not None and query.released is not None:
            process.release(query.stream, query.released)
        held_at, unwritten = process.held.get(query.stream, (0, b"")) if process else (0, b"")
        if held_at <= query.offset < held_at + len(unwritten):
            return LogChunk(query.request_id, unwritten[query.offset - held_at :], query.offset)

        if not is_launch_id(launch_id):
            return LogChunk(query.request_id, complete=True)
        folder = self._work_dir.task_folder(launch_id)
        max_bytes = min(query.max_bytes or MAX_CHUNK_BYTES, MAX_CHUNK_BYTES)
        data, offset, size = await in_thread(lambda: folder.read_output(query.stream, query.offset, max_bytes))
        if size is None and had_run and self._core.has_run(launch_id):
            message = f"the output of launch {quoted(launch_id)} has been deleted from its agent's folder"
            return LogChunk(query.request_id, error=EvenhandError(ErrorCode.DATA_LOSS, message))
        # Only the archive knows of output whose files have gone. It has the size before any empty segment is deleted.
        ended = None if self._core.launch_of(launch_id) else await self._sandboxes.get(launch_id)
        archived = (
            0 if ended is None else (ended.stdout_bytes if query.stream is LogStream.STDOUT else ended.stderr_bytes)
        )
        size = max(size or 0, archived)
        offset = offset if data else max(offset, size)
        more = offset + len(data) < size
        held = not data and query.released is not None and query.released < held_at + len(unwritten) <= offset
        return LogChunk(query.request_id, data, offset, complete=process is None and not more, more=more, held=held)


def refusal_of(query: Query, error: EvenhandError) -> Answer:
    if isinstance(query, ReadLog):
        return LogChunk(query.request_id, error=error)
    return (InputTaken if isinstance(query, WriteInput) else LaunchesFound)(query.request_id, error=error)
