"""The instances of one command that wait to be launched, for the first time or again."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable

from evenhand.frameworks.attempts.retries import AttemptHistory
from evenhand.model import GpuName

# How long retries wait for another agent than those that they failed on, and how long while the command has tasks on
# one: that room is sure to come free.
ELSEWHERE_SECONDS = 10.0
LONG_ELSEWHERE_SECONDS = 300.0
# How many different sets of GPUs one command's demand avoids at a time, each in an entry of its own.
MOST_GPU_ENTRIES = 4
# How far down the retries an offer is tried.
_MOST_PASSED_OVER = 100


class LaunchQueue:
    """One that runs again is delayed, then waits for another agent if it has failed on some, and then takes any.

    Even then it keeps off the GPUs that it failed on, unless the master knows no others that could take it.

    Those that were never launched are only a range of indexes, so a queue of any length costs nothing.
    """

    def __init__(self, unlaunched: range) -> None:
        self._unlaunched = unlaunched
        # Heaps, by when they are due and by index.
        self._delayed: list[tuple[float, int, AttemptHistory]] = []
        self._ready: list[int] = []
        # Each with since when it waits, and its history, which has the agents that it has failed on.
        self._elsewhere: deque[tuple[float, int, AttemptHistory]] = deque()
        # When one of those last got room, or a task gave back room that the first could use.
        self._room_elsewhere_at = 0.0
        # Heaps of indexes, by the GPUs that they avoid. The one that has waited longest is first.
        self._off_gpus: dict[tuple[GpuName, ...], list[int]] = {}
        self.for_other_gpus = 0

    def __len__(self) -> int:
        return len(self._delayed) + self.for_other_agents + self.for_other_gpus + self.for_any_agent

    @property
    def for_any_agent(self) -> int:
        return len(self._ready) + len(self._unlaunched)

    @property
    def for_other_agents(self) -> int:
        return len(self._elsewhere)

    @property
    def avoided(self) -> tuple[str, ...]:
        """One demand entry serves all that wait for other agents. It leaves out those on which the first failed."""
        return tuple(sorted(self._elsewhere[0][2].failed_on)) if self._elsewhere else ()

    @property
    def avoided_gpus(self) -> dict[tuple[GpuName, ...], int]:
        """The first few sets of GPUs to avoid, each with how many wait for others. The rest follow in their turn."""
        return {gpus: len(each) for gpus, each in itertools.islice(self._off_gpus.items(), MOST_GPU_ENTRIES)}

    def first_delayed(self) -> list[tuple[int, int]]:
        """The index of the one that is due first, if any, with the number of all that are delayed."""
        return [(index, len(self._delayed)) for _, index, _ in self._delayed[:1]]

    def add(self, index: int, history: AttemptHistory) -> None:
        heapq.heappush(self._delayed, (history.not_before, index, history))

    def note_room(self, agent_id: str, now: float) -> None:
        """One of the command's tasks has ended there."""
        if self._elsewhere and agent_id not in self._elsewhere[0][2].failed_on:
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
                self._elsewhere.append((now, index, history))
            else:
                self._let_take_any_agent(index, history)
        due_at = self._delayed[0][0] if self._delayed else math.inf
        while self._elsewhere:
            since, avoided = max(self._elsewhere[0][0], self._room_elsewhere_at), self.avoided
            runs_elsewhere = any(agent_id not in avoided for agent_id in busy_agents())
            until = since + (LONG_ELSEWHERE_SECONDS if runs_elsewhere else ELSEWHERE_SECONDS)
            if now < until and not fits_nowhere(avoided):
                return min(due_at, until)
            self._let_take_any_agent(*self._elsewhere.popleft()[1:])
        return due_at

    def _let_take_any_agent(self, index: int, history: AttemptHistory) -> None:
        if history.failed_gpus:
            heapq.heappush(self._off_gpus.setdefault(history.avoided_gpus, []), index)
            self.for_other_gpus += 1
        else:
            heapq.heappush(self._ready, index)

    def take(self, most: int) -> list[int]:
        """Indexes of those that take any agent, retries first."""
        retries = [heapq.heappop(self._ready) for _ in range(min(most, len(self._ready)))]
        rest = most - len(retries)
        first, self._unlaunched = self._unlaunched[:rest], self._unlaunched[rest:]
        return [*retries, *first]

    def take_for(self, agent_id: str, most: int, now: float) -> list[int]:
        """Indexes of those that wait for other agents, and have not failed on this one."""
        first = itertools.islice(self._elsewhere, most + _MOST_PASSED_OVER)
        taken = [each for each in first if agent_id not in each[2].failed_on][:most]
        for each in taken:
            self._elsewhere.remove(each)
            self._room_elsewhere_at = now
        return [index for _, index, _ in taken]

    def take_avoiding(self, gpus: tuple[GpuName, ...], most: int) -> list[int]:
        """Indexes of those that wait for other GPUs than just these."""
        waiting = self._off_gpus.get(gpus, [])
        taken = [heapq.heappop(waiting) for _ in range(min(most, len(waiting)))]
        self.for_other_gpus -= len(taken)
        if not waiting:
            self._off_gpus.pop(gpus, None)
        return taken
