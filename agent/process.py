"""The agent's end of one task's supervisor; `supervisor.py` describes what they say to each other."""

import asyncio
import errno
import json
import logging
import marshal
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from evenhand.agent.core import Exited, NeverStarted, Outcome, StartFailed, SupervisorLost
from evenhand.agent.open_files import ORDINARY_LIMIT
from evenhand.agent.orphans import end_orphans
from evenhand.agent.threads import in_thread
from evenhand.agent.work_dir import TaskFolder
from evenhand.model import TaskSpec
from evenhand.model.errors import quoted

_SUPERVISOR = Path(__file__).with_name("supervisor.py")
# As a shell would exit.
_NOT_FOUND, _CANNOT_RUN = 127, 126

logger = logging.getLogger(__name__)


def setup_failure(cause: object) -> StartFailed:
    return StartFailed(f"the agent cannot set up the task: {cause}", _CANNOT_RUN)


class TaskProcess:
    """Holds one descriptor, the socket, whose closing also tells that the supervisor has exited."""

    def __init__(self, folder: TaskFolder, task: TaskSpec, environment: Mapping[str, str]) -> None:
        self._folder = folder
        self._task = task
        self._environment = environment
        self._supervisor: subprocess.Popen[bytes] | None = None
        self._socket: socket.socket | None = None
        self._kill_grace_seconds: float | None = None
        self._next_output: asyncio.Event | None = None

    async def run(self, spawn_slots: asyncio.Semaphore, on_started: Callable[[], None]) -> Outcome:
        """Returns once the whole tree is gone, whatever fails on the way."""
        try:
            return await self._run(spawn_slots, on_started)
        except Exception as error:
            logger.exception("failed to watch the task in %s", self._folder.path)
            if self._supervisor is None:
                return setup_failure(repr(error))
            if self._supervisor.returncode is None:
                await self._end_tree(self._supervisor)
            return SupervisorLost(f"the agent failed to watch the task ({error!r}), so the task was killed")

    async def _run(self, spawn_slots: asyncio.Semaphore, on_started: Callable[[], None]) -> Outcome:
        try:
            async with spawn_slots:
                if self._kill_grace_seconds is not None:
                    return NeverStarted()
                self._supervisor, self._socket = await in_thread(self._spawn)
        except FileExistsError:
            return StartFailed("this launch id has already been used on the agent", _CANNOT_RUN)
        except OSError as error:
            return setup_failure(error)
        with self._socket:
            if self._kill_grace_seconds is not None:
                self.kill(self._kill_grace_seconds)
            if self._next_output is not None:
                self._send("watch")
            status = await self._listen(self._socket, on_started)
        return await self._conclude(self._supervisor, status)

    def kill(self, grace_seconds: float) -> None:
        self._kill_grace_seconds = grace_seconds
        self._send(f"kill {grace_seconds}")
        if self._supervisor is not None and self._supervisor.returncode is None:
            # A stopped supervisor would never read the order. Popen's own method would reap it too early.
            with suppress(ProcessLookupError):
                os.kill(self._supervisor.pid, signal.SIGCONT)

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

    def _spawn(self) -> tuple["subprocess.Popen[bytes]", socket.socket]:
        argv = [_encoded(argument) for argument in self._task.argv]
        environment = {_encoded(name): _encoded(value) for name, value in self._environment.items()}
        # An existing folder fails here, which keeps a launch from running twice even after a restart.
        self._folder.path.mkdir(mode=0o700)
        with tempfile.TemporaryFile(dir=self._folder.path) as instructions:
            instructions.write(marshal.dumps((argv, environment, self._task.grace_seconds, ORDINARY_LIMIT)))
            instructions.seek(0)
            ours, theirs = socket.socketpair()
            try:
                with theirs, self._folder.supervisor_log.open("xb") as log:
                    supervisor = subprocess.Popen(
                        [sys.executable, "-I", "-S", _SUPERVISOR, self._folder.path],
                        stdin=instructions,
                        stdout=theirs.fileno(),
                        stderr=log,
                        # Some builds of Python need this to find their own library.
                        env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
                        start_new_session=True,
                    )
            except OSError:
                ours.close()
                raise
        ours.setblocking(False)
        return supervisor, ours

    def _send(self, line: str) -> None:
        if self._socket is not None:
            # A supervisor that has gone is noticed by the listener.
            with suppress(OSError):
                self._socket.send(f"{line}\n".encode(), socket.MSG_NOSIGNAL)

    async def _listen(self, connection: socket.socket, on_started: Callable[[], None]) -> dict[str, int] | None:
        """The task's status, or None if the supervisor died without giving one."""
        loop = asyncio.get_running_loop()
        status, unread = None, b""
        # The socket is reset, after all that was sent, if the supervisor exits with an order unread.
        with suppress(ConnectionError):
            while data := await loop.sock_recv(connection, 4096):
                *lines, unread = (unread + data).split(b"\n")
                for line in lines:
                    notice, _, argument = line.partition(b" ")
                    if notice == b"started":
                        on_started()
                    elif notice == b"output":
                        self.wake_readers()
                    elif notice == b"ended":
                        status = json.loads(argument)
        return status

    async def _conclude(self, supervisor: "subprocess.Popen[bytes]", status: dict[str, int] | None) -> Outcome:
        if status is not None:
            await in_thread(supervisor.wait)
            return self._outcome(status)
        code = await self._end_tree(supervisor)
        how = f"was ended by signal {-code}" if code < 0 else f"exited with {code} (see {self._folder.supervisor_log})"
        return SupervisorLost(f"the task's supervisor {how}, so the task was killed")

    async def _end_tree(self, supervisor: "subprocess.Popen[bytes]") -> int:
        """Kills the supervisor too, if it still runs, and returns its exit code."""
        # Until the supervisor is reaped, no stranger can be given its id, which is that of the task's session.
        await end_orphans(supervisor.pid, self._folder.sandbox)
        return await in_thread(supervisor.wait)

    def _outcome(self, status: dict[str, int]) -> Outcome:
        if number := status.get("setup_errno"):
            return setup_failure(os.strerror(number))
        if number := status.get("start_errno"):
            message = f"cannot run {quoted(self._task.argv[0])}: {os.strerror(number)}"
            return StartFailed(message, _NOT_FOUND if number == errno.ENOENT else _CANNOT_RUN)
        if "wait_status" not in status:
            return NeverStarted()
        code, killed = os.waitstatus_to_exitcode(status["wait_status"]), bool(status["killed"])
        exit_code, number = (None, -code) if code < 0 else (code, None)
        return Exited(exit_code, number, killed, status["interruption"] or None)


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
