"""The agent's tasks, the ports and GPUs they hold, and its standing with the master.

Updates are kept until the master says Forget. While a stream is open they are also sent as they happen, and each new
stream starts with all that are kept, so the master misses none and sees no gap.

The contract with whoever drives the core:

- Effects are performed in order, and a store effect is durable before any later effect is begun.
- A crash may come between any two effects. The next core is made from what was stored, and is first given Resume.
- If a launch cannot be stored, its StartProcess is not performed but answered with StartFailed.

Then no launch starts twice, and no update that was sent is ever replaced by another of the same number.
"""

import math
import re
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import assert_never

from evenhand.agent.core.endings import Change, ending
from evenhand.agent.core.events import (
    AdoptProcess,
    Connected,
    Disconnect,
    Effect,
    Event,
    KillProcess,
    LogsQuiet,
    Outcome,
    ProcessEnded,
    ProcessStarted,
    Resume,
    StartProcess,
    Stop,
)
from evenhand.agent.core.records import DropTask, Stored, StoreTask, StoreTerm, TaskRecord
from evenhand.model import AgentSpec, ErrorCode, EvenhandError, Ranges, TaskReason, TaskState, TaskUpdate
from evenhand.model.agent_messages import Confirm, Forget, KillLaunch, Launch, Leave, Register, Registered, ReportedTask
from evenhand.model.errors import quoted
from evenhand.model.events import Closed
from evenhand.model.tasks import cut_short
from evenhand.model.terms import NO_TERM, Term

STOP_GRACE_SECONDS = 5.0
REMEMBERED_LAUNCHES = 10_000

_LAUNCH_ID = re.compile(r"[A-Za-z0-9-]{1,255}")
_DISMISSALS = (ErrorCode.REMOVED, ErrorCode.REPLACED)
# A restart with other settings cures these, so the tasks are left running for it.
_MISTAKES = (ErrorCode.INVALID, ErrorCode.CONFLICT, ErrorCode.FORBIDDEN, ErrorCode.UNAUTHENTICATED)


def is_launch_id(text: str) -> bool:
    """Launch ids name folders, so nothing else may pass for one."""
    return _LAUNCH_ID.fullmatch(text) is not None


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
    """Once `refusal` is set, nobody dials again. If the core is then not `stopping`, its tasks are left running.

    With `linger`, Leave also waits for LogsQuiet. Without `durable`, no store effects are made.
    """

    def __init__(
        self,
        spec: AgentSpec,
        gpu_devices: Sequence[str],
        *,
        key: str = "",
        stored: Stored | None = None,
        durable: bool = True,
        linger: bool = False,
    ) -> None:
        self.spec = spec
        self.stopping = False
        self.refusal: EvenhandError | None = None
        self._key = key
        self._durable = durable
        self._term = NO_TERM
        self._free_ports = spec.resources.flattened().ports
        self._gpu_devices = tuple(gpu_devices)
        self._free_gpus = list(gpu_devices)
        self._tasks: dict[str, _Task] = {}
        self._live: dict[str, _Task] = {}
        self._forgotten: OrderedDict[str, None] = OrderedDict()
        self._connected = False
        self._registered = False
        self._was_registered = False
        self._dismissed = False
        self._lingering = linger
        if stored is not None:
            self._restore(stored)

    @property
    def registered(self) -> bool:
        """The open stream's master has taken the agent and is not a deposed one, so its orders count."""
        return self._registered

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
            self._connected = self._registered = False
            effects.append(Leave())
        return effects

    def _apply(self, event: Event, now: float) -> list[Effect]:
        match event:
            case Launch() | KillLaunch() | Forget() if not self._registered:
                return []
            case Launch():
                return self._launch(event, now)
            case ProcessStarted():
                return self._change(self._live[event.launch_id], Change(TaskState.RUNNING), now)
            case ProcessEnded():
                return self._end(event.launch_id, event.outcome, now)
            case KillLaunch():
                return self._kill(event, now)
            case Connected():
                return self._register(now)
            case Closed():
                return self._close(event.error, now)
            case Stop():
                return self._stop(TaskReason.AGENT_STOPPED, now)
            case Forget():
                return self._forget(event.launch_id)
            case Registered():
                return self._accept(event.term)
            case Resume():
                return self._resume(now)
            case LogsQuiet():
                self._lingering = False
                return []
            case _:
                assert_never(event)

    def _restore(self, stored: Stored) -> None:
        self._term = stored.term
        self._forgotten = OrderedDict.fromkeys(stored.forgotten[-REMEMBERED_LAUNCHES:])
        for launch_id, record in stored.tasks.items():
            task = self._tasks[launch_id] = _Task(record.launch, list(record.updates))
            task.kill_reason, task.kill_deadline = record.kill_reason, record.kill_deadline
            if not record.ended:
                # What was taken from the agent while it was down must not come back when the task ends.
                ports = record.launch.resources.flattened().ports
                self._hold(task, ports - (ports - self._free_ports), record.gpu_devices)

    def _resume(self, now: float) -> list[Effect]:
        effects: list[Effect] = []
        for launch_id, task in self._live.items():
            effects.append(AdoptProcess(launch_id))
            if task.state is TaskState.KILLING:
                effects.append(KillProcess(launch_id, max(task.kill_deadline - now, 0.0)))
        return effects

    def _register(self, now: float) -> list[Effect]:
        self._connected, self._registered = True, False
        tasks = [ReportedTask(_brief(task.launch), tuple(task.updates)) for task in self._tasks.values()]
        return [Register(self.spec, tasks, self._was_registered, key=self._key, term=self._term, sent_at=now)]

    def _accept(self, term: Term) -> list[Effect]:
        if not self._connected:
            return []
        if term.precedes(self._term):
            self._connected = self._registered = False
            message = f"the master was deposed: its term is {term.number}, and the agent has seen {self._term.number}"
            return [Disconnect(EvenhandError(ErrorCode.NOT_LEADER, message))]
        self._registered = self._was_registered = True
        if term == self._term:
            return []
        self._term = term
        return [StoreTerm(term), Confirm()] if self._durable else [Confirm()]

    def _close(self, error: EvenhandError, now: float) -> list[Effect]:
        heeded = not self.stopping and self.refusal is None
        self._connected = self._registered = False
        if heeded and error.code in _MISTAKES:
            self.refusal = error
        elif heeded and error.code in _DISMISSALS:
            # The master has written the tasks off, and so will never say Forget.
            self.refusal, self._dismissed = error, True
            drops = [effect for launch_id in list(self._tasks) for effect in self._forget(launch_id)]
            return drops + self._stop(TaskReason.AGENT_REMOVED, now)
        return []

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
        self._hold(task, resources.ports, tuple(self._free_gpus[:gpus]))
        return [*self._store(task), StartProcess(launch, task.gpu_devices)]

    def _hold(self, task: _Task, ports: Ranges, gpu_devices: tuple[str, ...]) -> None:
        task.ports, task.gpu_devices = ports, gpu_devices
        self._free_ports -= ports
        if gpu_devices:
            self._free_gpus = [device for device in self._free_gpus if device not in gpu_devices]
        self._live[task.launch.launch_id] = task

    def _launch_refusal(self, launch_id: str, ports: Ranges, gpus: int) -> Change | None:
        if not is_launch_id(launch_id):
            message = f"the launch id {quoted(launch_id)} is not 1 to 255 letters, digits and dashes"
            return Change(TaskState.ERROR, TaskReason.START_FAILED, message)
        if self.stopping:
            return Change(TaskState.DROPPED, TaskReason.AGENT_STOPPED, "the agent is stopping")
        if taken := ports - self._free_ports:
            message = f"the ports {quoted(str(taken))} are not free on the agent"
            return Change(TaskState.DROPPED, TaskReason.DOES_NOT_FIT, message)
        if gpus > len(self._free_gpus):
            message = f"the task needs {gpus} of the agent's GPUs, which has {len(self._free_gpus)} free"
            return Change(TaskState.DROPPED, TaskReason.DOES_NOT_FIT, message)
        return None

    def _kill(self, order: KillLaunch, now: float) -> list[Effect]:
        task = self._live.get(order.launch_id)
        if task is None:
            return []
        grace_seconds = order.grace_seconds if 0 <= order.grace_seconds < math.inf else task.launch.task.grace_seconds
        if now + grace_seconds >= task.kill_deadline:
            return []
        task.kill_deadline = now + grace_seconds
        kill = KillProcess(order.launch_id, grace_seconds)
        if task.state is TaskState.KILLING:
            return [*self._store(task), kill]
        task.kill_reason = order.reason
        return [*self._change(task, Change(TaskState.KILLING, order.reason), now), kill]

    def _end(self, launch_id: str, outcome: Outcome, now: float) -> list[Effect]:
        task = self._live.pop(launch_id)
        self._free_ports |= task.ports
        if task.gpu_devices:
            free = {*self._free_gpus, *task.gpu_devices}
            self._free_gpus = [device for device in self._gpu_devices if device in free]
        effects = self._change(task, ending(outcome, task.state, task.kill_reason), now)
        return effects + self._forget(launch_id) if self._dismissed else effects

    def _forget(self, launch_id: str) -> list[Effect]:
        if launch_id in self._live or self._tasks.pop(launch_id, None) is None:
            return []
        self._forgotten[launch_id] = None
        if len(self._forgotten) > REMEMBERED_LAUNCHES:
            self._forgotten.popitem(last=False)
        return [DropTask(launch_id)] if self._durable and is_launch_id(launch_id) else []

    def _store(self, task: _Task) -> list[Effect]:
        # A bad id cannot name a file, and earns the same refusal every time.
        if not self._durable or not is_launch_id(task.launch.launch_id):
            return []
        updates = tuple(task.updates)
        record = TaskRecord(_brief(task.launch), task.gpu_devices, updates, task.kill_reason, task.kill_deadline)
        return [StoreTask(record)]

    def _change(self, task: _Task, change: Change, now: float) -> list[Effect]:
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
        return [*self._store(task), update] if self._connected else self._store(task)


def _brief(launch: Launch) -> Launch:
    """Without what only starting it needed, so that a registration stays small."""
    task, argv = launch.task, launch.task.argv
    shown = cut_short(argv)
    if shown is argv and not task.env:
        return launch
    return replace(launch, task=replace(task, command=task.command if shown is argv else shown, env={}))
