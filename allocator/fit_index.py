"""Agents grouped by a vector, and sorted so that the first group that fits is the best fit."""

from bisect import bisect_left, insort
from collections.abc import Iterator

from evenhand.allocator.agent_sets import AgentSet
from evenhand.allocator.vectors import Vector, fits, next_that_could_fit


class FitIndex:
    def __init__(self) -> None:
        self._vectors: list[Vector] = []
        self._groups: dict[Vector, AgentSet] = {}

    def add(self, slot: int, vector: Vector) -> None:
        group = self._groups.get(vector)
        if group is None:
            group = self._groups[vector] = AgentSet()
            insort(self._vectors, vector)
        group.add(slot)

    def remove(self, slot: int, vector: Vector) -> None:
        group = self._groups[vector]
        group.discard(slot)
        if not group:
            del self._groups[vector]
            del self._vectors[bisect_left(self._vectors, vector)]

    def fitting(self, need: Vector) -> Iterator[AgentSet]:
        """The groups that `need` fits in, tightest first. A group that is short skips all that are short alike."""
        vectors = self._vectors
        index = bisect_left(vectors, need)
        while index < len(vectors):
            vector = vectors[index]
            if fits(need, vector):
                yield self._groups[vector]
                index += 1
            else:
                index = bisect_left(vectors, next_that_could_fit(need, vector), index + 1)
