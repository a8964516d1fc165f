"""Feeds the agent's core with events and performs its effects."""

import asyncio
import logging
import math
import socket
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from evenhand.agent.core import (
    STOP_GRACE_SECONDS,
    AgentCore,
    Event,
    KillProcess,
    LogsQuiet,
    ProcessEnded,
    ProcessStarted,
    StartProcess,
    Stop,
)
from evenhand.agent.detect import detect_gpus, devices_to_assign, with_detected
from evenhand.agent.environment import task_environment
from evenhand.agent.logs import LogReader
from evenhand.agent.process import TaskProcess, setup_failure
from evenhand.agent.stream import MasterStream
from evenhand.agent.work_dir import WorkDir
from evenhand.model import AgentSpec, ErrorCode, EvenhandError
from evenhand.model.agent_messages import Registered
from evenhand.model.checks import check_name
from evenhand.model.errors import invalid
from evenhand.model.events import Closed
from evenhand.wire.backoff import delays
from evenhand.wire.config import ClientConfig

DEFAULT_MAX_LOG_BYTES = 100 * 2**20
DEFAULT_KEEP_SANDBOXES_SECONDS = 7 * 24 * 3600.0

_LEAVE_SECONDS = 2.0
# A follower asks for the next chunk within this long.
_QUIET_SECONDS = 0.3
_LONGEST_LINGER_SECONDS = 2.0
_LINGER_STEP_SECONDS = 0.05
# Nobody is still catching up with a task that ended before this.
_LATELY_SECONDS = 10.0
# Only a process that cannot be killed, such as one stuck in a driver, takes this long.
_GIVE_UP_SECONDS = STOP_GRACE_SECONDS + 25
_CONCURRENT_SPAWNS = 2

logger = logging.getLogger(__name__)


class Agent:
    """Offers `resources` to the master at `master` and runs its tasks under `work_dir`.

    Of cpus, mem, disk, gpus and ports, whatever `resources` does not mention is detected. The work dir is locked from
    construction until `run` returns. An agent runs once.
    """

    def __init__(
        self,
        config: ClientConfig,
        work_dir: Path,
        *,
        resources: str = "",
        attributes: Mapping[str, str] | None = None,
        agent_id: str | None = None,
        hostname: str | None = None,
        gpu_devices: Sequence[str] | None = None,
        max_log_bytes: int = DEFAULT_MAX_LOG_BYTES,
        keep_sandboxes_seconds: float = DEFAULT_KEEP_SANDBOXES_SECONDS,
        isolation: Literal["auto", "poll", "none"] = "auto",
    ) -> None:
        if sys.platform != "linux":
            raise invalid("", "the agent runs only on Linux")
        self._config = config
        hostname = socket.gethostname() if hostname is None else hostname
        check_name("hostname", hostname)
        devices = detect_gpus() if gpu_devices is None else gpu_devices
        try:
            total = with_detected(resources, work_dir, devices)
        except EvenhandError as error:
            raise error.within("resources") from None
        devices = devices_to_assign(total, devices)
        self._work_dir = WorkDir(work_dir)
        try:
            lasting_id, key = self._work_dir.identity(hostname)
            agent_id = lasting_id if agent_id is None else agent_id
            self.spec = AgentSpec(agent_id, total, hostname, dict(attributes or {}))
        except EvenhandError:
            self._work_dir.close()
            raise
        self._core = AgentCore(self.spec, devices, key=key, durable=False, linger=True)
        self._last_ending = -math.inf
        self._processes: dict[str, TaskProcess] = {}
        self._logs = LogReader(self._work_dir, self._processes, self._core.knows)
        self._stream = MasterStream(self._config, self._logs, self._handle)
        self._watchers: set[asyncio.Task[None]] = set()
        self._spawn_slots = asyncio.Semaphore(_CONCURRENT_SPAWNS)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stop_requested = False
        self._stopping = asyncio.Event()
        self._was_registered = False
        self._registered_or_done = asyncio.Event()
        self._delays: Iterator[float] = delays(0.8)
        self._keep_tasks = False
        self._last_complaint = ""

    async def run(self) -> None:
        """Serves until `stop`. If the master refuses the agent for good, kills its tasks and raises that error."""
        if self._loop is not None:
            raise EvenhandError(ErrorCode.CONFLICT, "this agent has already run: make a new one")
        self._loop = asyncio.get_running_loop()
        if self._stop_requested:
            self._stopping.set()
        connection = asyncio.create_task(self._stay_connected())
        connection.add_done_callback(lambda _: self._stopping.set())
        try:
            await self._stopping.wait()
        finally:
            try:
                await self._shut_down(connection)
            finally:
                connection.cancel()
                self._work_dir.close()
                self._registered_or_done.set()
        if self._core.refusal is not None:
            raise self._core.refusal

    def stop(self, *, keep_tasks: bool = False) -> None:
        """Makes `run` kill the tasks, leave the cluster and return. Safe from any thread or signal handler."""
        self._stop_requested, self._keep_tasks = True, keep_tasks
        if self._loop is not None:
            with suppress(RuntimeError):  # The loop has closed, so `run` is over.
                self._loop.call_soon_threadsafe(self._stopping.set)

    async def wait_registered(self) -> None:
        """Returns once the master has first taken the agent. Raises if `run` ends before that."""
        await self._registered_or_done.wait()
        if not self._was_registered:
            raise self._core.refusal or EvenhandError(ErrorCode.UNAVAILABLE, "the agent stopped before it registered")

    async def _shut_down(self, connection: "asyncio.Task[None]") -> None:
        if self._keep_tasks:
            for task in (*self._watchers, connection):
                task.cancel()
            await asyncio.wait([*self._watchers, connection])
            return
        self._handle(Stop())
        if self._watchers:
            await asyncio.wait(self._watchers, timeout=_GIVE_UP_SECONDS)
        if self._processes:
            logger.error("agent %r leaves behind launches that KILL did not end: %r", self.spec.id, [*self._processes])
            for watcher in self._watchers:
                watcher.cancel()
        await self._linger()
        self._handle(LogsQuiet())
        if self._stream.leaving:
            await asyncio.wait([connection], timeout=_LEAVE_SECONDS)
        connection.cancel()
        await asyncio.wait([connection])
        if not connection.cancelled():
            connection.result()

    async def _linger(self) -> None:
        """Output can be read only until the agent leaves, and tasks often write as they end."""
        if time.monotonic() - self._last_ending > _LATELY_SECONDS:
            return
        deadline = time.monotonic() + _LONGEST_LINGER_SECONDS
        while self._core.connected and time.monotonic() < deadline:
            if min(self._logs.quiet_seconds, time.monotonic() - self._last_ending) >= _QUIET_SECONDS:
                return
            await asyncio.sleep(_LINGER_STEP_SECONDS)

    async def _stay_connected(self) -> None:
        while not self._core.finished and self._core.refusal is None:
            error = await self._stream.run()
            self._handle(Closed(error))
            if self._core.finished or self._core.refusal is not None:
                return
            if str(error) != self._last_complaint:
                self._last_complaint = str(error)
                logger.warning("agent %r keeps trying to connect: %s", self.spec.id, error)
            await asyncio.sleep(next(self._delays))
            self._stream = MasterStream(self._config, self._logs, self._handle)

    def _handle(self, event: Event) -> None:
        for effect in self._core.handle(event, time.time()):
            if isinstance(effect, StartProcess):
                self._start(effect)
            elif isinstance(effect, KillProcess):
                if process := self._processes.get(effect.launch_id):
                    process.kill(effect.grace_seconds)
            else:
                self._stream.send(effect)
        if isinstance(event, Registered):
            logger.info("agent %r registered with %s", self.spec.id, self._config.master)
            self._delays, self._last_complaint = delays(0.8), ""
            self._was_registered = True
            self._registered_or_done.set()
        if self._core.stopping:
            self._stopping.set()

    def _start(self, start: StartProcess) -> None:
        launch_id = start.launch.launch_id
        try:
            folder = self._work_dir.task_folder(launch_id)
            process = TaskProcess(folder, start.launch.task, task_environment(start, self.spec, folder.sandbox))
        except Exception as error:
            logger.exception("failed to set up launch %r", launch_id)
            watcher = asyncio.create_task(self._fail(launch_id, error))
        else:
            self._processes[launch_id] = process
            watcher = asyncio.create_task(self._watch(launch_id, process))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)

    async def _fail(self, launch_id: str, error: Exception) -> None:
        """A task of its own, so that the effects in hand are performed first."""
        self._handle(ProcessEnded(launch_id, setup_failure(repr(error))))

    async def _watch(self, launch_id: str, process: TaskProcess) -> None:
        outcome = await process.run(self._spawn_slots, lambda: self._handle(ProcessStarted(launch_id)))
        del self._processes[launch_id]
        self._last_ending = time.monotonic()
        self._handle(ProcessEnded(launch_id, outcome))
        process.wake_readers()
