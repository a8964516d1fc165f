"""Carries one launch's output to the user."""

import asyncio
import contextlib

from evenhand.client import Operator
from evenhand.frameworks.run.sink import Sink
from evenhand.model import EvenhandError, LogStream

# Output without line ends must not fill the memory, so a longer line is passed on in pieces.
_LONGEST_LINE_BYTES = 4 * 2**20


class Relay:
    def __init__(self, operator: Operator, launch_id: str, out: Sink, err: Sink, *, whole_lines: bool) -> None:
        self._operator = operator
        self._launch_id = launch_id
        self._whole_lines = whole_lines
        self._live = True
        self._copies = [
            asyncio.create_task(self._copy(LogStream.STDOUT, out)),
            asyncio.create_task(self._copy(LogStream.STDERR, err)),
        ]

    async def finish(self, timeout: float | None) -> str:
        """Waits for the rest of an ended task's output. Returns why some may be missing, if it may."""
        self._live = False
        done, unfinished = await asyncio.wait(self._copies, timeout=timeout)
        faults = [copy.result() for copy in done]
        await self.close()
        return "its agent is gone" if unfinished else max(faults)

    async def close(self) -> None:
        for copy in self._copies:
            copy.cancel()
        await asyncio.wait(self._copies)

    async def _copy(self, stream: LogStream, sink: Sink) -> str:
        unwritten = bytearray()
        mid_line = False
        pieces = self._operator.read_log(self._launch_id, stream=stream, follow=True, wait_while=lambda: self._live)
        try:
            async with contextlib.aclosing(pieces):
                async for data in pieces:
                    unwritten += data
                    mid_line = not data.endswith(b"\n")
                    if ready := self._take_ready(unwritten):
                        await sink.write(ready)
        except EvenhandError as error:
            return str(error)
        finally:
            # Otherwise another copy's line would continue this one.
            if mid_line and self._whole_lines:
                unwritten += b"\n"
            if unwritten:
                sink.write(bytes(unwritten))
        return ""

    def _take_ready(self, unwritten: bytearray) -> bytes:
        end = unwritten.rfind(b"\n") + 1
        if not self._whole_lines or len(unwritten) - end > _LONGEST_LINE_BYTES:
            end = len(unwritten)
        ready = bytes(unwritten[:end])
        del unwritten[:end]
        return ready
