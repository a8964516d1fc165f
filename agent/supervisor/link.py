"""The supervisor's two ways to an agent: the socket and the status file."""

import os

from evenhand.agent.supervisor.loop import Loop, accept, read_ready

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_LISTENER = 1
_READ_BYTES = 2**18


class AgentLink:
    """The supervisor's end of the socket, which serves the agent that connected last.

    `on_order` gets the first word and the rest of a line about the task.
    """

    def __init__(self, loop: Loop, on_order: "Callable[[bytes, list[bytes]], None]") -> None:
        self._loop = loop
        self._on_order = on_order
        self._status = os.open("status", os.O_RDWR | os.O_NOFOLLOW)
        self._facts_offset = os.read(self._status, 2**16).index(b"\0")
        self._facts = b""
        self._agent: int | None = None
        self._unread = b""
        self._watched = False
        self._unannounced = False
        self._verdict = self._verdict_said = b""
        self._verdict_wanted = False
        self._taken_wanted = False
        # By stream, the last line that said `held`.
        self._held: dict[str, bytes] = {}
        loop.watch(_LISTENER, self._accept)

    def state(self, fact: str) -> bool:
        """Writes a fact down and tells the agent. Returns whether it could be written."""
        line = f"{fact}\n".encode()
        self._facts += line
        written = self._write_facts()
        self._tell(line)
        return written

    def hand_over(self) -> bool:
        """Tries to make the facts outlast this process, and returns whether they will."""
        if not self._write_facts() or self._agent is not None:
            return self._agent is not None
        try:
            os.fsync(self._status)  # No agent stores them, so they must survive a loss of power here.
        except OSError:
            return False
        return True

    def note_output(self) -> None:
        self._unannounced = True
        self._announce()

    def note_verdict(self, verdict: bytes) -> None:
        self._verdict = verdict
        self._announce()

    def note_held(self, stream: str, offset: int, data: bytes) -> None:
        if (line := f"held {stream} {offset} {data.hex()}\n".encode()) != self._held.get(stream):
            self._held[stream] = line
            self._tell(line)

    def note_taken(self, byte_count: int, is_closed: bool) -> None:
        if self._taken_wanted:
            self._taken_wanted = False
            self._tell(b"taken %d %d\n" % (byte_count, is_closed))

    def _announce(self) -> None:
        """Says what is new, but only if it was asked for, so that the socket cannot fill up while nobody reads."""
        if self._verdict_wanted and self._verdict != self._verdict_said:
            self._verdict_wanted, self._verdict_said = False, self._verdict
            self._tell(self._verdict + b"\n")
        if self._watched and self._unannounced:
            self._watched = self._unannounced = False
            self._tell(b"output\n")

    def _write_facts(self) -> bool:
        try:
            return os.pwrite(self._status, self._facts, self._facts_offset) == len(self._facts)
        except OSError:
            return False

    def _accept(self) -> None:
        if (connection := accept(_LISTENER)) is None:
            return
        self._hang_up()
        # What the last agent was told of, this one has not heard.
        self._agent, self._unannounced = connection, bool(self._facts)
        self._loop.watch(connection, self._read_orders)
        self._tell(self._facts + b"".join(self._held.values()))
        self._read_orders()

    def _hang_up(self) -> None:
        if self._agent is not None:
            self._loop.close(self._agent)
        self._agent, self._unread, self._watched = None, b"", False
        self._verdict_wanted, self._verdict_said = False, b""

    def _read_orders(self) -> None:
        if self._agent is None or (data := read_ready(self._agent, _READ_BYTES)) is None:
            return
        if not data:
            self._hang_up()
            return
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            order, *arguments = line.split(b" ")
            if order == b"watch":
                self._watched = True
            elif order == b"judge":
                self._verdict_wanted = True
            else:
                self._taken_wanted = self._taken_wanted or order == b"input"
                self._on_order(order, arguments)
        self._announce()

    def _tell(self, lines: bytes) -> None:
        if self._agent is not None and lines:
            try:
                os.write(self._agent, lines)
            except OSError:
                self._hang_up()  # The task does not depend on the agent.
