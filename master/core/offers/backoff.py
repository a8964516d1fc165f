"""Keeps an agent from a framework that has just let it go, so that it cannot spin the master or starve others.

The wait doubles with each decline that follows closely on the last wait. It also lasts for as long as all that the
agent has free is being handed from one framework to the next: however many idle frameworks there are, each then has
one turn before a busy one gets its own.
"""

import contextlib
import math
from collections import deque
from collections.abc import Iterable, Iterator

from evenhand.master.core.records import AgentRecord, FrameworkRecord, Wait
from evenhand.master.core.state import Cluster
from evenhand.model.backoff import Backoff

# Each length has a queue of its own, whose waits end in the order in which they began.
_WAIT_SECONDS = tuple(map(Backoff(0.05, 5.0).after, range(1, 9)))
_MEMORY_SECONDS = 1.0


class AgentBackoff:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        # Waits of one length end in the order in which they began, so a queue per length serves as the timer.
        self._running: list[deque[Wait]] = [deque() for _ in _WAIT_SECONDS]
        self._remembered: deque[Wait] = deque()
        # Agents on which an offer or a task has ended since the allocator last ran out of work.
        self._returned: dict[AgentRecord, None] = {}
        self.next_end = math.inf

    @property
    def awaits_allocation(self) -> bool:
        return bool(self._returned)

    def resources_returned(self, agent: AgentRecord) -> None:
        agent.on_offer = False
        if agent.waits:
            self._returned[agent] = None

    def passed_over(self, framework: FrameworkRecord, agent: AgentRecord) -> None:
        """The framework let an offer go unused."""
        last = agent.waits.get(framework)
        if last is None or last.over:
            step = 0 if last is None else min(last.step + 1, len(_WAIT_SECONDS) - 1)
            end = self._cluster.now + _WAIT_SECONDS[step]
            agent.waits[framework] = wait = Wait(framework, agent, step, end)
            self._running[step].append(wait)
            if end < self.next_end:
                self.next_end = end
            self._withhold(wait, True)
        agent.on_offer = False
        self._returned[agent] = None

    def launched(self, framework: FrameworkRecord, agent: AgentRecord) -> None:
        if agent.waits:
            self._end_passed(agent)
            if wait := agent.waits.get(framework):
                self._end(wait)
                del agent.waits[framework]
        self.resources_returned(agent)

    def allocation_finished(self, most: int) -> None:
        """An agent that was returned and still has room has been to everyone who wanted it."""
        while self._returned and most > 0:
            agent, _ = self._returned.popitem()
            most -= 1
            if agent.passed and not self._is_taken(agent):
                most -= len(agent.passed)
                self._end_passed(agent)

    @contextlib.contextmanager
    def turns_ignored(self, agents: Iterable[AgentRecord]) -> Iterator[None]:
        """Lets those who only wait for the agents to finish their round count as able to use them."""
        waits = [wait for agent in agents for wait in agent.passed if not wait.over]
        for wait in waits:
            self._withhold(wait, False)
        try:
            yield
        finally:
            for wait in waits:
                self._withhold(wait, True)

    def clear(self, agent: AgentRecord) -> None:
        for wait in agent.waits.values():
            self._end(wait)
        self.forget_agent(agent)

    def forget_agent(self, agent: AgentRecord) -> None:
        for wait in agent.waits.values():
            wait.over = True
        agent.waits.clear()
        agent.passed.clear()

    def end_due(self, most: int) -> None:
        now = self._cluster.now
        for queue in self._running:
            while queue and queue[0].ends_at <= now and most:
                most -= 1
                self._time_is_up(queue.popleft())
        remembered = self._remembered
        while remembered and remembered[0].forget_at <= now and most:
            most -= 1
            wait = remembered.popleft()
            if wait.agent.waits.get(wait.framework) is wait:
                del wait.agent.waits[wait.framework]
        ends = [queue[0].ends_at for queue in self._running if queue]
        self.next_end = min([*ends, remembered[0].forget_at if remembered else math.inf])

    def _time_is_up(self, wait: Wait) -> None:
        agent = wait.agent
        if wait.over or (agent not in self._returned and not self._is_taken(agent)):
            self._end(wait)
            return
        agent.passed.append(wait)

    def _is_taken(self, agent: AgentRecord) -> bool:
        return agent.on_offer and not self._cluster.allocator.has_spare_room(agent.spec.id)

    def _end_passed(self, agent: AgentRecord) -> None:
        for wait in agent.passed:
            self._end(wait)
        agent.passed.clear()

    def _end(self, wait: Wait) -> None:
        if wait.over:
            return
        wait.over = True
        wait.forget_at = forget_at = self._cluster.now + _MEMORY_SECONDS
        self._remembered.append(wait)
        if forget_at < self.next_end:
            self.next_end = forget_at
        self._withhold(wait, False)

    def _withhold(self, wait: Wait, withheld: bool) -> None:
        if not wait.framework.removed:
            self._cluster.allocator.set_withheld(wait.framework.id, wait.agent.spec.id, withheld)
