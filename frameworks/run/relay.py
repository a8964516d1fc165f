"""Carries one launch's output to the user."""

import asyncio
import contextlib
import time

from evenhand.client import Operator
from evenhand.frameworks.run.sink import Sink
from evenhand.model import ErrorCode, EvenhandError, LogStream

# Output without line ends must not fill the memory, so a longer line is passed on in pieces.
_LONGEST_LINE_BYTES = 4 * 2**20
_RETRY_SECONDS = 0.25
_PATIENCE_SECONDS = 60.0
_PASSING = (ErrorCode.UNAVAILABLE, ErrorCode.OVERLOADED, ErrorCode.NOT_FOUND)


class Relay:
    def __init__(self, operator: Operator, launch_id: str, out: Sink, err: Sink, *, whole_lines: bool) -> None:
        self._operator = operator
        self._launch_id = launch_id
        self._whole_lines = whole_lines
        self._give_up_at: float | None = None
        self._copies = [
            asyncio.create_task(self._copy(LogStream.STDOUT, out)),
            asyncio.create_task(self._copy(LogStream.STDERR, err)),
        ]

    async def finish(self, timeout: float | None) -> str:
        """Waits for the rest of an ended task's output. Returns why some may be missing, if it may."""
        self._give_up_at = time.monotonic() + _PATIENCE_SECONDS
        done, unfinished = await asyncio.wait(self._copies, timeout=timeout)
        faults = [copy.result() for copy in done]
        await self.close()
        return "its agent is gone" if unfinished else max(faults)

    async def close(self) -> None:
        for copy in self._copies:
            copy.cancel()
        await asyncio.wait(self._copies)

    async def _copy(self, stream: LogStream, sink: Sink) -> str:
        offset = 0
        unwritten = bytearray()
        try:
            while True:
                pieces = self._operator.read_log(self._launch_id, stream=stream, offset=offset, follow=True)
                try:
                    async with contextlib.aclosing(pieces):
                        async for data in pieces:
                            offset += len(data)
                            unwritten += data
                            if ready := self._take_ready(unwritten):
                                await sink.write(ready)
                    return ""
                except EvenhandError as error:
                    if error.code not in _PASSING or (self._give_up_at and time.monotonic() > self._give_up_at):
                        return str(error)
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            if unwritten:
                sink.write(bytes(unwritten))

    def _take_ready(self, unwritten: bytearray) -> bytes:
        end = unwritten.rfind(b"\n") + 1
        if not self._whole_lines or len(unwritten) - end > _LONGEST_LINE_BYTES:
            end = len(unwritten)
        ready = bytes(unwritten[:end])
        del unwritten[:end]
        return ready
