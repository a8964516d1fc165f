"""Carries one launch's output to the user."""

import asyncio
import contextlib
from collections.abc import Callable

from evenhand.client import Operator
from evenhand.frameworks.run.sink import Sink
from evenhand.model import EvenhandError, LogStream, TaskUpdate

# Output without line ends must not fill the memory, so a longer line is passed on in pieces.
_LONGEST_LINE_BYTES = 4 * 2**20


class Relay:
    """It waits out any outage while the task is live or `master_is_away`, and otherwise for a minute."""

    def __init__(
        self,
        operator: Operator,
        launch: TaskUpdate,
        out: Sink,
        err: Sink,
        *,
        whole_lines: bool,
        master_is_away: Callable[[], bool],
    ) -> None:
        self._operator = operator
        self._launch = launch
        self._whole_lines = whole_lines
        self._master_is_away = master_is_away
        self._live = True
        self._missing_bytes = 0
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
        if self._missing_bytes:
            return f"{self._missing_bytes:,} bytes were lost, as its agent's disk had no room"
        return "its agent is gone" if unfinished else max(faults)

    async def close(self) -> None:
        for copy in self._copies:
            copy.cancel()
        await asyncio.wait(self._copies)

    async def _copy(self, stream: LogStream, sink: Sink) -> str:
        unwritten = bytearray()
        mid_line = False

        def end_line() -> None:
            """Otherwise another copy's line, or what follows a gap, would continue this one."""
            nonlocal mid_line
            if mid_line and self._whole_lines:
                unwritten.extend(b"\n")
            mid_line = False

        def skip(byte_count: int) -> None:
            end_line()
            self._missing_bytes += byte_count

        pieces = self._operator.read_log(
            self._launch.launch_id,
            agent=self._launch.agent_id,
            stream=stream,
            release=True,
            follow=True,
            wait_while=lambda: self._live or self._master_is_away(),
            on_gap=skip,
        )
        try:
            async with contextlib.aclosing(pieces):
                async for data in pieces:
                    unwritten.extend(data)
                    mid_line = not data.endswith(b"\n")
                    if ready := self._take_ready(unwritten):
                        await sink.write(ready)
        except EvenhandError as error:
            return str(error)
        finally:
            end_line()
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
