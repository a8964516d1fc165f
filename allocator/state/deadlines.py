"""One deadline per key, without a timer per key."""

import heapq
import itertools
import math
from collections.abc import Hashable
from typing import Generic, TypeVar

_Key = TypeVar("_Key", bound=Hashable)


class Deadlines(Generic[_Key]):
    def __init__(self) -> None:
        self._current: dict[_Key, tuple[float, int, _Key]] = {}
        # Holds replaced entries too, until they surface or outnumber the current ones.
        self._heap: list[tuple[float, int, _Key]] = []
        self._serials = itertools.count()

    @property
    def earliest(self) -> float:
        """Infinity if there is none."""
        heap = self._heap
        while heap and self._current.get(heap[0][2]) is not heap[0]:
            heapq.heappop(heap)
        return heap[0][0] if heap else math.inf

    def get(self, key: _Key) -> float | None:
        entry = self._current.get(key)
        return None if entry is None else entry[0]

    def set(self, key: _Key, time: float) -> None:
        self._current[key] = entry = (time, next(self._serials), key)
        heapq.heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._current) + 64:
            self._heap = sorted(self._current.values())

    def bring_forward(self, key: _Key, time: float) -> None:
        """Sets the deadline unless the key has an earlier one."""
        entry = self._current.get(key)
        if entry is None or time < entry[0]:
            self.set(key, time)

    def cancel(self, key: _Key) -> None:
        self._current.pop(key, None)

    def pop_due(self, now: float) -> _Key | None:
        if self.earliest > now or not self._heap:
            return None
        key = heapq.heappop(self._heap)[2]
        del self._current[key]
        return key
