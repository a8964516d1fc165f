"""Copies one of a task's outputs to disk, and keeps only the newest.

The output lies in pieces. The first is named for the stream, and each later one also for the offset at which it starts
(`stdout.26214400`). The oldest make way, so no byte moves and every offset stays true.
"""

import os

from evenhand.agent.supervisor.events import Events, read_ready

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# A pipe holds no more than this, so one read empties it.
_READ_BYTES = 2**20
_PIECES = 4


def piece_name(stream: str, offset: int) -> str:
    return f"{stream}.{offset}" if offset else stream


class Output:
    """`writer` is a pipe rather than the file itself, which `echo > /dev/stdout` would truncate."""

    def __init__(self, events: Events, stream: str, max_bytes: int, on_output: "Callable[[], None]") -> None:
        self._events = events
        self._stream = stream
        self._piece_bytes = max_bytes // _PIECES
        self._on_output = on_output
        self._offset = 0
        self._starts = [0]
        self._file = _create(stream)
        self._room = self._piece_bytes
        self._reader, self.writer = os.pipe()
        self._open = True
        events.watch(self._reader, self.copy)

    def copy(self) -> None:
        if not self._open or (data := read_ready(self._reader, _READ_BYTES)) is None:
            return
        if not data:
            self._open = False
            self._events.close(self._reader)
            return
        try:
            while data:
                data = data[self._write(data) :]
        except OSError:
            # A full disk costs the output, not the task. What follows goes in a new piece, which shows the gap.
            self._offset += len(data)
            self._room = 0
        self._on_output()

    def _write(self, data: bytes) -> int:
        if not self._room:
            self._start_piece()
        written = os.write(self._file, data[: self._room])
        self._offset += written
        self._room -= written
        return written

    def _start_piece(self) -> None:
        # Empty pieces must not push out those that were written before the disk filled.
        stale = self._starts[-1:] if not os.fstat(self._file).st_size else self._starts[: 1 - _PIECES]
        file = _create(piece_name(self._stream, self._offset))
        os.close(self._file)
        self._file, self._room = file, self._piece_bytes
        self._starts = [*(start for start in self._starts if start not in stale), self._offset]
        for start in stale:
            os.unlink(piece_name(self._stream, start))


def _create(name: str) -> int:
    return os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
