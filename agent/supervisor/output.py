"""Copies one of a task's outputs to disk.

The output lies in pieces. The first is named for the stream, and each later one also for the offset at which it starts
(`stdout.26214400`), so no byte moves and every offset stays true. A piece after which bytes were lost is renamed to say
where they end (`stdout.0-70000`), since a full disk may have no room for another file.

The newest `max_bytes` are kept in four pieces, of which the oldest makes way. By its mode, an output keeps more:

    whole      one piece goes on growing while the disk has room, and never makes way
    streamed   a piece makes way only once its reader has released it, and until then the task is held up
    newest     no more
"""

import os

from evenhand.agent.supervisor.link import Link
from evenhand.agent.supervisor.loop import Events, read_ready

# A pipe holds no more than this, so one read empties it.
_READ_BYTES = 2**20
_PIECES = 4
# Both outputs' lines must fit in the socket at once.
_HANDED_OVER_BYTES = 2**14


class Output:
    """`writer` is a pipe rather than the file itself, which `echo > /dev/stdout` would truncate.

    The disk has room while more than `reserve_bytes` are free.
    """

    def __init__(self, events: Events, link: Link, stream: str, mode: str, max_bytes: int, reserve_bytes: int) -> None:
        self._events = events
        self._link = link
        self._stream = stream
        self._mode = mode
        self._piece_bytes = max_bytes // _PIECES
        self._reserve_bytes = reserve_bytes
        self._offset = self._start = self._released = 0
        self._name = stream
        self._file = _create(stream)
        self._room = self._piece_bytes
        self._has_gap = False
        # The earlier pieces that may make way, with the offsets at which they end. The open one may or may not.
        self._expendable: list[tuple[str, int]] = []
        self._is_expendable = mode != "whole"
        self._unwritten = b""
        self._is_last = False
        self._reader, self.writer = os.pipe()
        self._open = True
        events.watch(self._reader, self.copy)

    @property
    def is_held(self) -> bool:
        return bool(self._unwritten)

    def copy(self) -> None:
        if not self._open or self._unwritten or (data := read_ready(self._reader, _READ_BYTES)) is None:
            return
        if data:
            self._unwritten = data
            self._flush()
        else:
            self._open = False
            self._events.close(self._reader)

    def release(self, offset: int) -> None:
        self._released = max(self._released, min(offset, self._offset + len(self._unwritten)))
        if self._released > self._offset:
            self._skip(self._released - self._offset)
        self._flush()

    def stop_holding(self) -> None:
        """A task that is being ended must be free to say its last."""
        if self._mode == "streamed":
            self._mode = "whole"
            self._flush()

    def expect_no_more(self) -> None:
        """What is left is little, so only a full disk makes it wait for the reader."""
        self._is_last = True
        self._flush()

    def _flush(self) -> None:
        before, handed_over = self._offset, b""
        try:
            while self._unwritten and (self._room or self._make_room()):
                written = os.write(self._file, self._unwritten[: self._room])
                self._offset, self._room = self._offset + written, self._room - written
                self._unwritten = self._unwritten[written:]
        except OSError:
            if self._mode == "streamed":
                handed_over = self._unwritten[:_HANDED_OVER_BYTES]
            else:
                self._skip(len(self._unwritten))
        if self._open:
            self._events.pause(self._reader, self.is_held)
        if self.is_held:
            self._link.note_held(self._stream, self._offset, handed_over)
        if self._offset != before:
            self._link.note_output()

    def _skip(self, byte_count: int) -> None:
        self._offset, self._unwritten = self._offset + byte_count, self._unwritten[byte_count:]
        self._room, self._has_gap = 0, True
        name = f"{self._stream}.{self._start}-{self._offset}"
        try:
            os.rename(self._name, name)
        except OSError:
            return  # The next piece's name shows the gap too.
        self._name = name

    def _make_room(self) -> bool:
        if self._mode == "whole" and self._disk_has_room():
            if self._has_gap:
                self._start_piece()
            self._expendable, self._is_expendable = [], False
        else:
            while len(self._expendable) >= _PIECES - 1 and self._may_make_way(self._expendable[0][1]):
                os.unlink(self._expendable.pop(0)[0])
            if len(self._expendable) >= _PIECES - 1 and not self._is_last:
                return False
            self._start_piece()
        self._room = self._piece_bytes
        return True

    def _may_make_way(self, end: int) -> bool:
        return self._mode != "streamed" or end <= self._released

    def _start_piece(self) -> None:
        name, is_empty = f"{self._stream}.{self._offset}", not os.fstat(self._file).st_size
        # Empty pieces must not push out those that were written before the disk filled.
        if is_empty:
            os.rename(self._name, name)
        else:
            file = _create(name)
            os.close(self._file)
            self._file = file
            if self._is_expendable:
                self._expendable.append((self._name, self._offset))
        self._name, self._start, self._has_gap, self._is_expendable = name, self._offset, False, True

    def _disk_has_room(self) -> bool:
        disk = os.fstatvfs(self._file)
        return disk.f_bavail * disk.f_frsize > self._reserve_bytes


def _create(name: str) -> int:
    return os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
