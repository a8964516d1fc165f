"""The simulated agents: each task starts at once, runs to its end or time limit, and stops at once if killed."""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence

from evenhand.master.core.links import AgentLink
from evenhand.model import AgentSpec, TaskReason, TaskState, TaskUpdate
from evenhand.model.agent_messages import KillLaunch, Launch, ToAgent
from evenhand.model.events import Closed
from evenhand.simulator.simulation.outcome import Attempt
from evenhand.simulator.simulation.virtual_master import VirtualMaster


class Machines:
    def __init__(
        self, master: VirtualMaster, specs: Sequence[AgentSpec], on_eviction: Callable[[Attempt], None]
    ) -> None:
        self._master = master
        self._on_eviction = on_eviction
        # By task id: what a framework has accepted an offer for.
        self._expected: dict[str, Attempt] = {}
        self._running: dict[str, tuple[AgentLink, str, Attempt]] = {}
        self._endings: list[tuple[float, int, str]] = []
        self._serials = itertools.count()
        for spec in specs:
            master.attach(spec, self)

    @property
    def next_ending(self) -> float:
        endings = self._endings
        while endings and endings[0][2] not in self._running:
            heapq.heappop(endings)
        return endings[0][0] if endings else math.inf

    def expect(self, task_id: str, attempt: Attempt, agent_id: str) -> None:
        """Says which attempt a coming launch is, since the master knows only its task id."""
        attempt.machine, self._expected[task_id] = agent_id, attempt

    def end_due(self) -> None:
        while self.next_ending <= self._master.now:
            launch_id = heapq.heappop(self._endings)[2]
            if self._running[launch_id][2].timed_out:
                self._end(launch_id, TaskState.FAILED, TaskReason.TIME_LIMIT)
            else:
                self._end(launch_id, TaskState.FINISHED, TaskReason.EXITED)

    def receive(self, link: AgentLink, messages: list[ToAgent]) -> None:
        for order in messages:
            if isinstance(order, Launch):
                self._start(link, order)
            elif isinstance(order, KillLaunch) and order.launch_id in self._running:
                attempt = self._end(order.launch_id, TaskState.KILLED, order.reason)
                attempt.evicted, attempt.timed_out, attempt.ended_at = True, False, self._master.now
                self._on_eviction(attempt)
            elif isinstance(order, Closed):
                raise order.error

    def _start(self, link: AgentLink, launch: Launch) -> None:
        attempt, now = self._expected.pop(launch.task.id), self._master.now
        limit = launch.task.time_limit_seconds or math.inf
        attempt.started_at, attempt.ended_at = now, now + min(attempt.duration, limit)
        attempt.timed_out = attempt.duration > limit
        self._running[launch.launch_id] = link, launch.task.id, attempt
        heapq.heappush(self._endings, (attempt.ended_at, next(self._serials), launch.launch_id))
        running = TaskUpdate(launch.task.id, TaskState.RUNNING, launch.launch_id, 1, attempt.machine, now)
        self._master.core.report(link, running)

    def _end(self, launch_id: str, state: TaskState, reason: TaskReason) -> Attempt:
        link, task_id, attempt = self._running.pop(launch_id)
        ending = TaskUpdate(task_id, state, launch_id, 2, attempt.machine, self._master.now, reason)
        self._master.core.report(link, ending)
        return attempt
