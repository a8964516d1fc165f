"""Keeps an agent from a framework that has just let it go, so that it cannot spin the master or starve others.

The back-off doubles with each decline that follows closely on the last one. It also lasts for as long as all that the
agent has free is being handed from one framework to the next: however many idle frameworks there are, each then has
one turn before a busy one gets its own.
"""

import contextlib
import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from evenhand.master.core.state import AgentRecord, Cluster, FrameworkRecord, OfferRecord
from evenhand.model.backoff import Backoff

_BACKOFF_SECONDS = tuple(map(Backoff(0.05, 5.0).after, range(1, 9)))
_MEMORY_SECONDS = 1.0


@dataclass(slots=True, eq=False, repr=False)
class _Backoff:
    """One framework's back-off from one agent. It is remembered for a moment after it is over."""

    framework: FrameworkRecord
    agent: AgentRecord
    step: int
    ends_at: float
    forget_at: float = 0.0
    over: bool = False


class AgentBackoff:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._by_agent: dict[AgentRecord, dict[FrameworkRecord, _Backoff]] = {}
        # Those of one length end in the order in which they began, so a queue per length serves as the timer.
        self._running: list[deque[_Backoff]] = [deque() for _ in _BACKOFF_SECONDS]
        # Those whose time is up, and that last only until their agent has been to everyone else.
        self._awaiting_turns: dict[AgentRecord, list[_Backoff]] = {}
        self._remembered: deque[_Backoff] = deque()
        # Agents on which an offer or a task has ended since the allocator last ran out of work.
        self._returned: dict[AgentRecord, None] = {}
        # Agents on which what was last returned has been offered again.
        self._on_offer: set[AgentRecord] = set()
        self.next_end = math.inf

    @property
    def awaits_allocation(self) -> bool:
        return bool(self._returned)

    def end_of(self, framework: FrameworkRecord, agent: AgentRecord) -> float:
        return self._by_agent[agent][framework].ends_at

    def offered(self, offers: Iterable[OfferRecord]) -> None:
        if self._by_agent:
            self._on_offer.update([agent for offer in offers for agent in offer.agents])

    def resources_returned(self, agent: AgentRecord) -> None:
        if agent in self._by_agent:
            self._on_offer.discard(agent)
            self._returned[agent] = None

    def passed_over(self, framework: FrameworkRecord, agent: AgentRecord) -> None:
        """Backs off a framework that let an offer go unused."""
        backoffs = self._by_agent.get(agent)
        if backoffs is None:
            backoffs = self._by_agent[agent] = {}
        last = backoffs.get(framework)
        if last is None or last.over:
            step = 0 if last is None else min(last.step + 1, len(_BACKOFF_SECONDS) - 1)
            end = self._cluster.now + _BACKOFF_SECONDS[step]
            backoffs[framework] = backoff = _Backoff(framework, agent, step, end)
            self._running[step].append(backoff)
            if end < self.next_end:
                self.next_end = end
            self._withhold(backoff, True)
        self._on_offer.discard(agent)
        self._returned[agent] = None

    def launched(self, framework: FrameworkRecord, agent: AgentRecord) -> None:
        if backoffs := self._by_agent.get(agent):
            self._end_turns(agent)
            if backoff := backoffs.get(framework):
                self._end(backoff)
                self._forget(backoff)
            self.resources_returned(agent)

    def allocation_finished(self, most: int) -> None:
        """Ends the turns on returned agents that still have room, since they have been to all who wanted them."""
        while self._returned and most > 0:
            agent, _ = self._returned.popitem()
            most -= 1
            if agent in self._awaiting_turns and not self._is_taken(agent):
                most -= len(self._awaiting_turns[agent])
                self._end_turns(agent)

    @contextlib.contextmanager
    def turns_ignored(self, agents: Iterable[AgentRecord]) -> Iterator[None]:
        """Lets those who only wait for the agents to finish their round count as able to use them."""
        backoffs = [each for agent in agents for each in self._awaiting_turns.get(agent, ()) if not each.over]
        for backoff in backoffs:
            self._withhold(backoff, False)
        try:
            yield
        finally:
            for backoff in backoffs:
                self._withhold(backoff, True)

    def clear(self, agent: AgentRecord) -> None:
        """Ends every back-off from the agent."""
        for backoff in self._by_agent.get(agent, {}).values():
            self._end(backoff)
        self.forget_agent(agent)

    def forget_agent(self, agent: AgentRecord) -> None:
        for backoff in self._by_agent.pop(agent, {}).values():
            backoff.over = True
        self._awaiting_turns.pop(agent, None)
        self._on_offer.discard(agent)

    def end_due(self, most: int) -> None:
        now = self._cluster.now
        for queue in self._running:
            while queue and queue[0].ends_at <= now and most:
                most -= 1
                self._time_is_up(queue.popleft())
        remembered = self._remembered
        while remembered and remembered[0].forget_at <= now and most:
            most -= 1
            self._forget(remembered.popleft())
        ends = [queue[0].ends_at for queue in self._running if queue]
        self.next_end = min([*ends, remembered[0].forget_at if remembered else math.inf])

    def _time_is_up(self, backoff: _Backoff) -> None:
        agent = backoff.agent
        if backoff.over or (agent not in self._returned and not self._is_taken(agent)):
            self._end(backoff)
        else:
            self._awaiting_turns.setdefault(agent, []).append(backoff)

    def _is_taken(self, agent: AgentRecord) -> bool:
        return agent in self._on_offer and not self._cluster.allocator.has_spare_room(agent.spec.id)

    def _end_turns(self, agent: AgentRecord) -> None:
        for backoff in self._awaiting_turns.pop(agent, ()):
            self._end(backoff)

    def _end(self, backoff: _Backoff) -> None:
        if backoff.over:
            return
        backoff.over = True
        backoff.forget_at = forget_at = self._cluster.now + _MEMORY_SECONDS
        self._remembered.append(backoff)
        if forget_at < self.next_end:
            self.next_end = forget_at
        self._withhold(backoff, False)

    def _forget(self, backoff: _Backoff) -> None:
        backoffs = self._by_agent.get(backoff.agent)
        if backoffs and backoffs.get(backoff.framework) is backoff:
            del backoffs[backoff.framework]
            if not backoffs:
                del self._by_agent[backoff.agent]

    def _withhold(self, backoff: _Backoff, withheld: bool) -> None:
        if not backoff.framework.removed:
            self._cluster.allocator.set_withheld(backoff.framework.id, backoff.agent.spec.id, withheld)
