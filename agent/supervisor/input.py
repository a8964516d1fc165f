"""Feeds the task's standard input with what the agent sends, each byte once."""

import os
import select

from evenhand.agent.supervisor.link import AgentLink
from evenhand.agent.supervisor.loop import Loop


class Input:
    """The pipe to the task's standard input, of which `reader` is the task's end.

    It holds one piece at a time, so a task that does not read holds the sender up.
    """

    def __init__(self, loop: Loop, link: AgentLink) -> None:
        self._loop = loop
        self._link = link
        self.reader, self._writer = os.pipe()
        self._open = True
        self._received = 0
        self._unwritten = memoryview(b"")
        self._ends = False
        loop.watch(self._writer, self._flush, select.POLLOUT)
        loop.pause(self._writer, True)

    def feed(self, offset: int, data: bytes, ends: bool) -> None:
        if self._open and not self._unwritten and offset <= self._received:
            self._unwritten, self._ends = memoryview(data)[self._received - offset :], ends
            self._received += len(self._unwritten)
        self._flush()

    def _flush(self) -> None:
        try:
            while self._unwritten:
                self._unwritten = self._unwritten[os.write(self._writer, self._unwritten) :]
        except BlockingIOError:
            pass
        except OSError:
            self._received -= len(self._unwritten)
            self._unwritten, self._ends = memoryview(b""), True
        if self._open and self._ends and not self._unwritten:
            self._open = False
            self._loop.close(self._writer)
        elif self._open:
            self._loop.pause(self._writer, not self._unwritten)
        if not self._unwritten:
            self._link.note_taken(self._received, not self._open)
