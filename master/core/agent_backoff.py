"""Keeps an agent from a framework that has just let it go, so that it cannot spin the master or starve others.

The wait doubles with each decline that follows closely on the last wait. It also lasts for as long as the agent
is being handed from one framework to the next: however many idle frameworks there are, each then has one turn
before a busy one gets its own.
"""

import math
from collections import deque

from evenhand.master.core.cluster import Cluster
from evenhand.master.core.records import AgentRecord, FrameworkRecord, Wait

_WAIT_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5.0)
_MEMORY_SECONDS = 1.0


class AgentBackoff:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        # Waits of one length end in the order in which they began, so a queue per length serves as the timer.
        self._running: list[deque[tuple[float, Wait]]] = [deque() for _ in _WAIT_SECONDS]
        self._remembered: deque[tuple[float, Wait]] = deque()
        # Agents on which an offer has ended since the allocator last ran out of work.
        self._returned: dict[AgentRecord, None] = {}
        self.next_end = math.inf

    @property
    def awaits_allocation(self) -> bool:
        return bool(self._returned)

    def offer_ended(self, agent: AgentRecord) -> None:
        agent.offered_at = None
        if agent.waits:
            self._returned[agent] = None

    def passed_over(self, framework: FrameworkRecord, agent: AgentRecord, *, answered: bool) -> None:
        """The framework let an offer go unused: `answered` if it said so promptly."""
        last = agent.waits.get(framework)
        if last is None or last.over:
            step = 0 if last is None else min(last.step + 1, len(_WAIT_SECONDS) - 1)
            agent.waits[framework] = wait = Wait(framework, agent, step, answered)
            end = self._cluster.now + _WAIT_SECONDS[step]
            self._running[step].append((end, wait))
            if end < self.next_end:
                self.next_end = end
            self._cluster.allocator.set_withheld(framework.id, agent.spec.id, True)
        agent.offered_at = None
        self._returned[agent] = None

    def launched(self, framework: FrameworkRecord, agent: AgentRecord) -> None:
        if agent.waits:
            self._end_passed(agent)
            if wait := agent.waits.get(framework):
                self._end(wait)
                del agent.waits[framework]
        self.offer_ended(agent)

    def allocation_finished(self) -> None:
        """An agent that was returned and not offered again has been to everyone who wanted it."""
        for agent in self._returned:
            if agent.passed and agent.offered_at is None:
                self._end_passed(agent)
        self._returned.clear()

    def forget_agent(self, agent: AgentRecord) -> None:
        for wait in agent.waits.values():
            wait.over = True
        agent.waits.clear()
        agent.passed.clear()
        self._cluster.cancel_wake(self._check_stalled, agent)

    def end_due(self, most: int) -> None:
        now = self._cluster.now
        for queue in self._running:
            while queue and queue[0][0] <= now and most:
                most -= 1
                self._time_is_up(queue.popleft()[1])
        remembered = self._remembered
        while remembered and remembered[0][0] <= now and most:
            most -= 1
            wait = remembered.popleft()[1]
            if wait.agent.waits.get(wait.framework) is wait:
                del wait.agent.waits[wait.framework]
        self.next_end = min((queue[0][0] for queue in (*self._running, remembered) if queue), default=math.inf)

    def _time_is_up(self, wait: Wait) -> None:
        agent = wait.agent
        if wait.over or (agent.offered_at is None and agent not in self._returned):
            self._end(wait)
            return
        if not agent.passed:
            self._watch(agent)
        agent.passed.append(wait)

    def _watch(self, agent: AgentRecord) -> None:
        since = self._cluster.now if agent.offered_at is None else agent.offered_at
        self._cluster.wake_by(since + self._cluster.settings.rescind_after_seconds, self._check_stalled, agent)

    def _check_stalled(self, agent: AgentRecord) -> None:
        """Those who answered promptly are not kept waiting by someone who sits on the agent."""
        patience = self._cluster.settings.rescind_after_seconds
        if agent.offered_at is None or agent.offered_at + patience <= self._cluster.now:
            for wait in agent.passed:
                if wait.answered:
                    self._end(wait)
            agent.passed = [wait for wait in agent.passed if not wait.over]
            if agent.passed:
                self._cluster.wake_by(self._cluster.now + patience, self._check_stalled, agent)
        elif agent.passed:
            self._watch(agent)

    def _end_passed(self, agent: AgentRecord) -> None:
        for wait in agent.passed:
            self._end(wait)
        agent.passed.clear()

    def _end(self, wait: Wait) -> None:
        if wait.over:
            return
        wait.over = True
        forget_at = self._cluster.now + _MEMORY_SECONDS
        self._remembered.append((forget_at, wait))
        if forget_at < self.next_end:
            self.next_end = forget_at
        if not wait.framework.removed:
            self._cluster.allocator.set_withheld(wait.framework.id, wait.agent.spec.id, False)
