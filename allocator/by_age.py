"""Preemptible tasks by role, kept so that the youngest are found without looking at the rest."""

import math
from collections import deque
from collections.abc import Container, Iterator

from evenhand.allocator.records import Allocation, Role


class TasksByAge:
    def __init__(self) -> None:
        self.by_role: dict[Role, dict[Allocation, None]] = {}
        self._latest_start = -math.inf
        # Launches come in order. Tasks that a new master adopts do not.
        self._unsorted: set[Role] = set()

    def add(self, task: Allocation) -> None:
        self.by_role.setdefault(task.client.role, {})[task] = None
        if task.started_at < self._latest_start:
            self._unsorted.add(task.client.role)
        else:
            self._latest_start = task.started_at

    def remove(self, task: Allocation) -> None:
        role = task.client.role
        del self.by_role[role][task]
        if not self.by_role[role]:
            del self.by_role[role]
            self._unsorted.discard(role)

    def youngest_first(self, role: Role) -> Iterator[Allocation]:
        if role in self._unsorted:
            self._unsorted.remove(role)
            self.by_role[role] = dict.fromkeys(sorted(self.by_role[role], key=start_of))
        return reversed(self.by_role[role])


class Survivors:
    """One role's tasks that had started by `latest_start`, youngest first. It may be read again as `gone` grows."""

    def __init__(self, tasks: Iterator[Allocation], latest_start: float, gone: Container[Allocation]) -> None:
        self._unread, self._gone = tasks, gone
        self._read: deque[Allocation] = deque()
        self.too_young = 0
        # Of those that are too young.
        self.earliest_start = math.inf
        for task in tasks:
            if task.started_at <= latest_start:
                self._read.append(task)
                break
            self.too_young, self.earliest_start = self.too_young + 1, task.started_at

    def __iter__(self) -> Iterator[Allocation]:
        place = 0
        while place < len(self._read) or self._read_one():
            task, place = self._read[place], place + 1
            if task not in self._gone:
                yield task

    def drop_gone(self) -> None:
        """From the front, where victims mostly come from. Not while it is being read."""
        while self._read and self._read[0] in self._gone:
            self._read.popleft()

    def _read_one(self) -> bool:
        if (task := next(self._unread, None)) is not None:
            self._read.append(task)
        return task is not None


def start_of(task: Allocation) -> float:
    return task.started_at
