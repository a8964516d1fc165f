"""The instances of one command that wait to be launched, for the first time or again."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable

from evenhand.frameworks.attempts.retries import AttemptHistory

# How long retries wait for another agent than those that they failed on, and how long while the command has tasks on
# one: that room is sure to come free.
ELSEWHERE_SECONDS = 10.0
LONG_ELSEWHERE_SECONDS = 300.0
# How far down the retries an offer is tried.
_MOST_PASSED_OVER = 100


class LaunchQueue:
    """One that runs again is delayed, then waits for another agent if it has failed on some, and then takes any.

    Those that were never launched are only a range of indexes, so a queue of any length costs nothing.
    """

    def __init__(self, unlaunched: range) -> None:
        self._unlaunched = unlaunched
        # Heaps, by when they are due and by index.
        self._delayed: list[tuple[float, int, AttemptHistory]] = []
        self._ready: list[int] = []
        # Each with since when it waits, and the agents that it has failed on.
        self._elsewhere: deque[tuple[float, int, list[str]]] = deque()
        # When one of those last got room, or a task gave back room that the first could use.
        self._room_elsewhere_at = 0.0

    def __len__(self) -> int:
        return len(self._delayed) + self.for_other_agents + self.for_any_agent

    @property
    def for_any_agent(self) -> int:
        return len(self._ready) + len(self._unlaunched)

    @property
    def for_other_agents(self) -> int:
        return len(self._elsewhere)

    @property
    def avoided(self) -> tuple[str, ...]:
        """One demand entry serves all that wait for other agents. It leaves out those on which the first failed."""
        return tuple(sorted(self._elsewhere[0][2])) if self._elsewhere else ()

    def first_delayed(self) -> list[tuple[int, int]]:
        """The index of the one that is due first, if any, with the number of all that are delayed."""
        return [(index, len(self._delayed)) for _, index, _ in self._delayed[:1]]

    def add(self, index: int, history: AttemptHistory) -> None:
        heapq.heappush(self._delayed, (history.not_before, index, history))

    def note_room(self, agent_id: str, now: float) -> None:
        """One of the command's tasks has ended there."""
        if self._elsewhere and agent_id not in self._elsewhere[0][2]:
            self._room_elsewhere_at = now

    def advance(
        self, now: float, busy_agents: Callable[[], Iterable[str]], fits_nowhere: Callable[[tuple[str, ...]], bool]
    ) -> float:
        """Ends the waits that are over, and returns when the next one is.

        `busy_agents` gives those that run the command now, and `fits_nowhere` tells whether the master has said that
        no agent but these could ever take it.
        """
        while self._delayed and self._delayed[0][0] <= now:
            _, index, history = heapq.heappop(self._delayed)
            if history.failed_on:
                self._elsewhere.append((now, index, history.failed_on))
            else:
                heapq.heappush(self._ready, index)
        due_at = self._delayed[0][0] if self._delayed else math.inf
        while self._elsewhere:
            since, avoided = max(self._elsewhere[0][0], self._room_elsewhere_at), self.avoided
            runs_elsewhere = any(agent_id not in avoided for agent_id in busy_agents())
            until = since + (LONG_ELSEWHERE_SECONDS if runs_elsewhere else ELSEWHERE_SECONDS)
            if now < until and not fits_nowhere(avoided):
                return min(due_at, until)
            heapq.heappush(self._ready, self._elsewhere.popleft()[1])
        return due_at

    def take(self, most: int) -> list[int]:
        """Indexes of those that take any agent, retries first."""
        retries = [heapq.heappop(self._ready) for _ in range(min(most, len(self._ready)))]
        rest = most - len(retries)
        first, self._unlaunched = self._unlaunched[:rest], self._unlaunched[rest:]
        return [*retries, *first]

    def take_for(self, agent_id: str, most: int, now: float) -> list[int]:
        """Indexes of those that wait for other agents, and have not failed on this one."""
        first = itertools.islice(self._elsewhere, most + _MOST_PASSED_OVER)
        taken = [each for each in first if agent_id not in each[2]][:most]
        for each in taken:
            self._elsewhere.remove(each)
            self._room_elsewhere_at = now
        return [index for _, index, _ in taken]
