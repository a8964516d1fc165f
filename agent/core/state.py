"""The agent's tasks, the ports and GPUs they hold, and its standing with the master.

Updates are kept until the master says Forget. While a stream is open they are also sent as they happen, and each new
stream starts with all that are kept, so the master misses none and sees no gap.
"""

import math
import re
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import assert_never

from evenhand.agent.core.events import (
    Connected,
    Effect,
    Event,
    Exited,
    KillProcess,
    LogsQuiet,
    Outcome,
    ProcessEnded,
    ProcessStarted,
    StartFailed,
    StartProcess,
    Stop,
    SupervisorLost,
)
from evenhand.model import AgentSpec, ErrorCode, EvenhandError, Ranges, TaskReason, TaskState, TaskUpdate
from evenhand.model.agent_messages import Forget, KillLaunch, Launch, Leave, Register, Registered, ReportedTask
from evenhand.model.errors import quoted
from evenhand.model.events import Closed
from evenhand.model.tasks import cut_short
from evenhand.model.terms import NO_TERM

STOP_GRACE_SECONDS = 5.0
REMEMBERED_LAUNCHES = 10_000

_LAUNCH_ID = re.compile(r"[A-Za-z0-9-]{1,255}")
_FINAL_REFUSALS = (ErrorCode.REMOVED, ErrorCode.REPLACED, ErrorCode.INVALID, ErrorCode.CONFLICT)


def is_launch_id(text: str) -> bool:
    """Launch ids name folders, so nothing else may pass for one."""
    return _LAUNCH_ID.fullmatch(text) is not None


@dataclass(frozen=True, slots=True)
class _Change:
    state: TaskState
    reason: TaskReason = TaskReason.NONE
    message: str = ""
    exit_code: int | None = None
    signal: int | None = None


@dataclass(slots=True)
class _Task:
    launch: Launch
    updates: list[TaskUpdate] = field(default_factory=list)
    ports: Ranges = field(default_factory=Ranges)
    gpu_devices: tuple[str, ...] = ()
    kill_reason: TaskReason = TaskReason.NONE
    kill_deadline: float = math.inf

    @property
    def state(self) -> TaskState:
        return self.updates[-1].state if self.updates else TaskState.STAGING


class AgentCore:
    def __init__(self, spec: AgentSpec, gpu_devices: Sequence[str], *, key: str = "", linger: bool = False) -> None:
        """With `linger`, Leave also waits for LogsQuiet."""
        self.spec = spec
        self._key = key
        self._term = NO_TERM
        self.stopping = False
        # Why the master wants no more of this agent, if that is why it stops.
        self.refusal: EvenhandError | None = None
        self._free_ports = spec.resources.flattened().ports
        self._free_gpus = list(gpu_devices)
        self._gpu_order = {device: position for position, device in enumerate(gpu_devices)}
        self._tasks: dict[str, _Task] = {}
        self._live: dict[str, _Task] = {}
        self._forgotten: OrderedDict[str, None] = OrderedDict()
        self._connected = False
        self._was_registered = False
        self._lingering = linger

    @property
    def connected(self) -> bool:
        return self._connected

    @property
    def finished(self) -> bool:
        """It is stopping, and no task is left."""
        return self.stopping and not self._live

    def knows(self, launch_id: str) -> bool:
        return launch_id in self._tasks or launch_id in self._forgotten

    def handle(self, event: Event, now: float) -> list[Effect]:
        effects = self._apply(event, now)
        if self.finished and self._connected and not self._lingering:
            self._connected = False
            effects.append(Leave())
        return effects

    def _apply(self, event: Event, now: float) -> list[Effect]:
        match event:
            case Launch():
                return self._launch(event, now)
            case ProcessStarted():
                return self._change(self._live[event.launch_id], _Change(TaskState.RUNNING), now)
            case ProcessEnded():
                return self._end(event.launch_id, event.outcome, now)
            case KillLaunch():
                return self._kill(event, now)
            case Connected():
                return self._register()
            case Closed():
                return self._close(event.error, now)
            case Stop():
                return self._stop(TaskReason.AGENT_STOPPED, now)
            case Forget():
                self._forget(event.launch_id)
            case LogsQuiet():
                self._lingering = False
            case Registered():
                self._was_registered, self._term = True, event.term
            case _:
                assert_never(event)
        return []

    def _register(self) -> list[Effect]:
        self._connected = True
        tasks = [ReportedTask(_brief(task.launch), tuple(task.updates)) for task in self._tasks.values()]
        return [Register(self.spec, tasks, rejoining=self._was_registered, key=self._key, term=self._term)]

    def _close(self, error: EvenhandError, now: float) -> list[Effect]:
        self._connected = False
        if error.code not in _FINAL_REFUSALS or self.stopping:
            return []
        self.refusal = error
        return self._stop(TaskReason.AGENT_REMOVED, now)

    def _stop(self, reason: TaskReason, now: float) -> list[Effect]:
        self.stopping = True
        effects: list[Effect] = []
        for launch_id, task in self._live.items():
            grace_seconds = min(task.launch.task.grace_seconds, STOP_GRACE_SECONDS)
            if task.state is TaskState.KILLING:
                # An earlier kill set its own grace period, which only the cap may shorten.
                grace_seconds = STOP_GRACE_SECONDS
            effects += self._kill(KillLaunch(launch_id, grace_seconds, reason), now)
        return effects

    def _launch(self, launch: Launch, now: float) -> list[Effect]:
        if self.knows(launch.launch_id):
            return []
        task = self._tasks[launch.launch_id] = _Task(launch)
        resources = launch.resources.flattened()
        gpus = resources.scalars.get("gpus", 0) // 1000
        if refusal := self._launch_refusal(launch.launch_id, resources.ports, gpus):
            return self._change(task, refusal, now)
        task.ports, task.gpu_devices = resources.ports, tuple(self._free_gpus[:gpus])
        self._free_ports -= task.ports
        del self._free_gpus[:gpus]
        self._live[launch.launch_id] = task
        return [StartProcess(launch, task.gpu_devices)]

    def _launch_refusal(self, launch_id: str, ports: Ranges, gpus: int) -> _Change | None:
        if not is_launch_id(launch_id):
            message = f"the launch id {quoted(launch_id)} is not 1 to 255 letters, digits and dashes"
            return _Change(TaskState.ERROR, TaskReason.START_FAILED, message)
        if self.stopping:
            return _Change(TaskState.DROPPED, TaskReason.AGENT_STOPPED, "the agent is stopping")
        if taken := ports - self._free_ports:
            message = f"the ports {quoted(str(taken))} are not free on the agent"
            return _Change(TaskState.DROPPED, TaskReason.DOES_NOT_FIT, message)
        if gpus > len(self._free_gpus):
            message = f"the task needs {gpus} of the agent's GPUs, which has {len(self._free_gpus)} free"
            return _Change(TaskState.DROPPED, TaskReason.DOES_NOT_FIT, message)
        return None

    def _kill(self, order: KillLaunch, now: float) -> list[Effect]:
        task = self._live.get(order.launch_id)
        if task is None:
            return []
        effects: list[Effect] = []
        if task.state is not TaskState.KILLING:
            task.kill_reason = order.reason
            effects += self._change(task, _Change(TaskState.KILLING, order.reason), now)
        grace_seconds = order.grace_seconds if 0 <= order.grace_seconds < math.inf else task.launch.task.grace_seconds
        if now + grace_seconds < task.kill_deadline:
            task.kill_deadline = now + grace_seconds
            effects.append(KillProcess(order.launch_id, grace_seconds))
        return effects

    def _end(self, launch_id: str, outcome: Outcome, now: float) -> list[Effect]:
        task = self._live.pop(launch_id)
        self._free_ports |= task.ports
        self._free_gpus = sorted([*self._free_gpus, *task.gpu_devices], key=self._gpu_order.__getitem__)
        return self._change(task, _ending(outcome, task.kill_reason), now)

    def _forget(self, launch_id: str) -> None:
        if launch_id in self._live or self._tasks.pop(launch_id, None) is None:
            return
        self._forgotten[launch_id] = None
        if len(self._forgotten) > REMEMBERED_LAUNCHES:
            self._forgotten.popitem(last=False)

    def _change(self, task: _Task, change: _Change, now: float) -> list[Effect]:
        if not task.state.may_become(change.state):
            return []
        update = TaskUpdate(
            task_id=task.launch.task.id,
            state=change.state,
            launch_id=task.launch.launch_id,
            sequence=len(task.updates) + 1,
            agent_id=self.spec.id,
            time=now,
            reason=change.reason,
            message=change.message,
            exit_code=change.exit_code,
            signal=change.signal,
        )
        task.updates.append(update)
        return [update] if self._connected else []


def _brief(launch: Launch) -> Launch:
    """Without what only starting it needed, so that a registration stays small."""
    task, argv = launch.task, launch.task.argv
    shown = cut_short(argv)
    if shown is argv and not task.env:
        return launch
    return replace(launch, task=replace(task, command=task.command if shown is argv else shown, env={}))


def _ending(outcome: Outcome, kill_reason: TaskReason) -> _Change:
    if isinstance(outcome, StartFailed):
        return _Change(TaskState.FAILED, TaskReason.START_FAILED, outcome.message, outcome.exit_code)
    if isinstance(outcome, SupervisorLost):
        return _Change(TaskState.FAILED, TaskReason.SUPERVISOR_LOST, outcome.message)
    if not isinstance(outcome, Exited):
        return _Change(TaskState.KILLED, kill_reason, "killed before it started")
    if outcome.signal is None:
        reason, message = TaskReason.EXITED, f"exited with {outcome.exit_code}"
    else:
        reason, message = TaskReason.SIGNALED, f"ended by signal {outcome.signal}"
    if outcome.killed:
        return _Change(TaskState.KILLED, kill_reason, message, outcome.exit_code, outcome.signal)
    if outcome.interruption is not None:
        # Its exit code, which may be 0, says only how it took being stopped.
        message = f"stopped because its supervisor was sent signal {outcome.interruption}; the command {message}"
        return _Change(TaskState.FAILED, TaskReason.SIGNALED, message, signal=outcome.signal or outcome.interruption)
    state = TaskState.FINISHED if outcome.exit_code == 0 else TaskState.FAILED
    return _Change(state, reason, message, outcome.exit_code, outcome.signal)
