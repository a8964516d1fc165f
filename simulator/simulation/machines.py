"""The simulated agents: each task starts at once, runs to its end or time limit, and stops at once if killed."""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence

from evenhand.master.core.links import AgentLink
from evenhand.model import AgentSpec, TaskReason, TaskState, TaskUpdate
from evenhand.model.agent_messages import KillLaunch, Launch, ToAgent
from evenhand.model.events import Closed
from evenhand.simulator.simulation.machine_index import MachineIndex
from evenhand.simulator.simulation.outcome import Attempt
from evenhand.simulator.simulation.virtual_master import VirtualMaster


class Machines:
    def __init__(
        self,
        master: VirtualMaster,
        specs: Sequence[AgentSpec],
        index: MachineIndex,
        on_eviction: Callable[[Attempt], None],
    ) -> None:
        self._master = master
        self._index = index
        self._on_eviction = on_eviction
        # By task id: what a framework has accepted an offer for.
        self._expected: dict[str, Attempt] = {}
        # By launch id.
        self._running: dict[str, tuple[AgentLink, Launch, Attempt]] = {}
        self._launch_ids: dict[Attempt, list[str]] = {}
        self._endings: list[tuple[float, int, Attempt]] = []
        self._serials = itertools.count()
        for spec in specs:
            master.attach(spec, self)

    @property
    def next_ending(self) -> float:
        endings = self._endings
        while endings and endings[0][2].evicted:
            heapq.heappop(endings)
        return endings[0][0] if endings else math.inf

    def expect(self, task_ids: Sequence[str], attempt: Attempt) -> None:
        """Says which attempt the coming launches are, since the master knows only their task ids."""
        for task_id in task_ids:
            self._expected[task_id] = attempt

    def end_due(self) -> None:
        while self.next_ending <= self._master.now:
            attempt = heapq.heappop(self._endings)[2]
            for launch_id in self._launch_ids.pop(attempt):
                if attempt.timed_out:
                    self._end(launch_id, TaskState.FAILED, TaskReason.TIME_LIMIT)
                else:
                    self._end(launch_id, TaskState.FINISHED, TaskReason.EXITED)

    def receive(self, link: AgentLink, messages: list[ToAgent]) -> None:
        for order in messages:
            if isinstance(order, Launch):
                self._start(link, order)
            elif isinstance(order, KillLaunch) and order.launch_id in self._running:
                self._kill(order)
            elif isinstance(order, Closed):
                raise order.error

    def _start(self, link: AgentLink, launch: Launch) -> None:
        attempt, now = self._expected.pop(launch.task.id), self._master.now
        if attempt.started_at == math.inf:
            limit = launch.task.time_limit_seconds or math.inf
            attempt.started_at, attempt.ended_at = now, now + min(attempt.duration, limit)
            attempt.timed_out = attempt.duration > limit
            self._launch_ids[attempt] = []
            heapq.heappush(self._endings, (attempt.ended_at, next(self._serials), attempt))
        if not attempt.evicted:
            self._launch_ids[attempt].append(launch.launch_id)
        if launch.gpus:
            machine = _machine(launch, attempt)
            attempt.gpus += ((machine, self._index.devices(machine, launch.gpus)),)
        self._running[launch.launch_id] = link, launch, attempt
        # No decision depends on this update, which for each member would make large gangs slow to replay.
        if launch.gang is None:
            running = TaskUpdate(launch.task.id, TaskState.RUNNING, launch.launch_id, 1, _machine(launch, attempt), now)
            self._master.core.report(link, running)

    def _kill(self, order: KillLaunch) -> None:
        """The master orders the end of each member of a gang, which is queued again at the first."""
        attempt = self._end(order.launch_id, TaskState.KILLED, order.reason)
        if not attempt.evicted:
            attempt.evicted, attempt.timed_out, attempt.ended_at = True, False, self._master.now
            del self._launch_ids[attempt]
            self._on_eviction(attempt)

    def _end(self, launch_id: str, state: TaskState, reason: TaskReason) -> Attempt:
        link, launch, attempt = self._running.pop(launch_id)
        ending = TaskUpdate(launch.task.id, state, launch_id, 2, _machine(launch, attempt), self._master.now, reason)
        self._master.core.report(link, ending)
        return attempt


def _machine(launch: Launch, attempt: Attempt) -> str:
    return attempt.machines[launch.gang.rank if launch.gang else 0]
