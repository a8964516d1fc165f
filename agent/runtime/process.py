"""The agent's end of one task's supervisor, whether it started it or found it running."""

import asyncio
import logging
import os
import signal
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress

from evenhand.agent.core import (
    Event,
    HealthChanged,
    MachineRestarted,
    NeverStarted,
    Outcome,
    ProcessStarted,
    SetupFailed,
    StartProcess,
    SupervisorLost,
)
from evenhand.agent.runtime.orphans import end_cgroups, end_orphans
from evenhand.agent.runtime.spawn import Spawner
from evenhand.agent.runtime.status import ProcessIdentity, Status, refusal_failure, start_failure
from evenhand.agent.storage.task_folder import TaskFolder
from evenhand.agent.supervisor.tree import start_ticks
from evenhand.agent.threads import in_thread
from evenhand.model import EvenhandError
from evenhand.model.agent_messages import InputTaken, Launch, WriteInput
from evenhand.model.errors import invalid
from evenhand.model.tasks import LogStream

MAX_WAIT_SECONDS = 300.0
_READ_BYTES = 2**16

logger = logging.getLogger(__name__)

# Supervisors that an agent has left running are still this process's children, to be reaped some time.
_left_running: list["subprocess.Popen[bytes]"] = []


class TaskProcess:
    """One task's process tree, as seen through its supervisor's socket.

    Holds one descriptor, the socket, whose closing also tells that the supervisor has exited.

    `start` and `adopt` return once the whole tree is gone, whatever fails on the way. Cancelled, they leave it running.
    """

    def __init__(self, folder: TaskFolder, launch: Launch, on_event: Callable[[Event], None]) -> None:
        self._folder = folder
        self._launch = launch
        self._on_event = on_event
        self._status = Status()
        self._child: subprocess.Popen[bytes] | None = None
        self._socket: socket.socket | None = None
        self._kill_grace_seconds: float | None = None
        self._next_output: asyncio.Event | None = None
        # Orders wait here until the supervisor is there, and can take them.
        self._unsent = bytearray()
        self._is_listening = False
        self._may_have_started = False
        # Where a streamed output last stood still, and what follows there but is not on the disk.
        self.held: dict[LogStream, tuple[int, bytes]] = {}
        self._released: dict[LogStream, int] = {}
        self._taken = (0, False)
        self._next_taken: asyncio.Event | None = None

    async def start(self, start: StartProcess, spawner: Spawner, spawn_slots: asyncio.Semaphore) -> Outcome:
        try:
            async with spawn_slots:
                if self._kill_grace_seconds is not None:
                    return NeverStarted()
                await in_thread(lambda: self._spawn(start, spawner), finish=True)
        except asyncio.CancelledError:
            self._detach()
            raise
        except FileExistsError:
            return start_failure("this launch id has already been used on the agent")
        except EvenhandError as refusal:
            return refusal_failure(refusal)
        except OSError as error:
            return SetupFailed(str(error))
        except Exception as error:
            logger.exception("failed to set up the task in %s", self._folder.path)
            return SetupFailed(repr(error))
        return await self._watch()

    async def adopt(self, status: Status, *, before_boot: bool) -> Outcome:
        self._status, self._may_have_started = status, True
        if status.started:
            self._on_event(ProcessStarted(self._launch.launch_id))
        if before_boot:
            return status.outcome(self._launch.task) or MachineRestarted()
        return await self._watch()

    def kill(self, grace_seconds: float) -> None:
        self._kill_grace_seconds = grace_seconds
        self._send(f"kill {grace_seconds}")
        # A stopped supervisor would never read the order.
        if (supervisor := self._status.supervisor) and supervisor.exists():
            with suppress(ProcessLookupError, PermissionError):
                os.kill(supervisor.pid, signal.SIGCONT)

    def next_output(self) -> asyncio.Event:
        """An event that is set when more output is written, and when the task has ended."""
        if self._next_output is None:
            self._next_output = asyncio.Event()
            self._send("watch")
        return self._next_output

    def wake_readers(self) -> None:
        if self._next_output is not None:
            self._next_output.set()
            self._next_output = None

    def note_end(self) -> None:
        self.wake_readers()
        self._note_taken(self._taken[0], is_closed=True)

    def release(self, stream: LogStream, offset: int) -> None:
        if offset > self._released.get(stream, 0):
            self._released[stream] = offset
            self._send(f"release {stream.value} {offset}")

    async def feed(self, query: WriteInput) -> InputTaken:
        if not self._launch.task.takes_input:
            return InputTaken(query.request_id, error=invalid("task", "was not launched to take input"))
        answered = self._next_taken = self._next_taken or asyncio.Event()
        # Pieces must not pile up for a supervisor that does not read. The sender repeats this one.
        if len(self._unsent) < _READ_BYTES:
            self._send(f"input {query.offset} {int(query.end)} {query.data.hex()}")
        with suppress(TimeoutError):
            await asyncio.wait_for(answered.wait(), min(query.wait_seconds, MAX_WAIT_SECONDS))
        taken, is_closed = self._taken
        if answered.is_set() and taken < query.offset and not is_closed:
            return InputTaken(query.request_id, error=invalid("offset", f"is beyond the {taken} bytes that were sent"))
        return InputTaken(query.request_id, taken, is_closed)

    def _note_taken(self, byte_count: int, *, is_closed: bool) -> None:
        self._taken = (byte_count, is_closed)
        if self._next_taken is not None:
            self._next_taken.set()
            self._next_taken = None

    def _spawn(self, start: StartProcess, spawner: Spawner) -> None:
        self._child, self._socket = spawner.spawn(start, self._folder)
        self._status.supervisor = ProcessIdentity(self._child.pid, start_ticks(self._child.pid) or 0)

    def _send(self, line: str) -> None:
        self._unsent += f"{line}\n".encode()
        self._flush()

    def _flush(self) -> None:
        if self._socket is None or not self._is_listening:
            return
        try:
            del self._unsent[: self._socket.send(self._unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # A supervisor that has gone is noticed by the listener.
        if self._unsent:
            asyncio.get_running_loop().add_writer(self._socket.fileno(), self._flush)
        else:
            asyncio.get_running_loop().remove_writer(self._socket.fileno())

    def _detach(self) -> None:
        self._is_listening = False
        if self._socket is not None:
            asyncio.get_running_loop().remove_writer(self._socket.fileno())
            self._socket.close()
        if self._child is not None and self._child.returncode is None:
            _left_running[:] = [child for child in (*_left_running, self._child) if child.poll() is None]

    async def _watch(self) -> Outcome:
        try:
            try:
                await self._listen()
                cause = None
            except Exception as error:
                logger.exception("failed to watch the task in %s", self._folder.path)
                cause = f"the agent failed to watch the task ({error!r})"
            return await self._conclude(cause)
        finally:
            self._detach()

    async def _listen(self) -> None:
        """Takes the supervisor's lines until it has gone."""
        # The socket is reset, after all that was sent, if the supervisor exits with an order unread.
        with suppress(ConnectionError, FileNotFoundError):
            self._socket = self._socket or self._folder.connect()
            self._is_listening = True
            if self._kill_grace_seconds is not None:
                self.kill(self._kill_grace_seconds)
            if self._unsent:
                self._flush()
            unread = b""
            while data := await asyncio.get_running_loop().sock_recv(self._socket, _READ_BYTES):
                *lines, unread = (unread + data).split(b"\n")
                for line in lines:
                    self._take(line)

    def _take(self, line: bytes) -> None:
        kind, _, cause = line.decode(errors="replace").partition(" ")
        if kind == "output":
            self.wake_readers()
        elif kind == "held":
            stream, offset, data = cause.split(" ")
            self.held[LogStream(stream)] = int(offset), bytes.fromhex(data)
            self.wake_readers()
        elif kind == "taken":
            byte_count, is_closed = map(int, cause.split())
            self._note_taken(byte_count, is_closed=bool(is_closed))
        elif kind in ("healthy", "unhealthy"):
            # The cause quotes a probe's output, and will be shown on terminals.
            cause = "".join(each if each.isprintable() else "?" for each in cause)
            self._on_event(HealthChanged(self._launch.launch_id, kind == "healthy", cause))
            self._send("judge")
        else:
            self._may_have_started = True
            self._status.take(line)
        if kind == "started":
            self._on_event(ProcessStarted(self._launch.launch_id))
            if self._launch.task.health is not None:
                self._send("judge")

    async def _conclude(self, cause: str | None) -> Outcome:
        status = self._status
        try:
            await in_thread(lambda: status.take_file(self._folder))
        except (OSError, ValueError, EvenhandError) as error:
            cause = cause or f"the task's status cannot be read ({error})"
        outcome = status.outcome(self._launch.task)
        if outcome is None and status.supervisor is None and cause is None:
            return NeverStarted()
        if outcome is None:
            await end_orphans(status.supervisor, self._folder.sandbox)
        await end_cgroups(status.cgroups)
        # Until the supervisor is reaped, no stranger can be given its id, which is that of the task's session.
        code = None if self._child is None else await in_thread(self._child.wait)
        if outcome is None and cause is None and not self._may_have_started:
            return SetupFailed(self._describe_loss(code))
        return outcome or SupervisorLost(f"{cause or self._describe_loss(code)}, so the task was killed")

    def _describe_loss(self, code: int | None) -> str:
        if code is not None and code < 0:
            return f"the task's supervisor was ended by signal {-code}"
        how = "died" if code is None else f"exited with {code}"
        return f"the task's supervisor {how} (see {self._folder.supervisor_log})"
