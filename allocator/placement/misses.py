"""Remembers that a need fitted none of a selector's agents, so that only those that have gained since need a look.

Without this, demand that waits for one GPU model would search all the other agents whenever any task ends.
"""

import itertools
from collections import deque
from collections.abc import Mapping

from evenhand.allocator.placement.selectors import Selector
from evenhand.allocator.resources.vectors import Vector, fits
from evenhand.allocator.state.records import Agent

_GAINS_KEPT = 256
_MOST_PER_SELECTOR = 1024


class Misses:
    def __init__(self) -> None:
        # Slots, so that no agent outlives its removal here.
        self._latest_gainers: deque[int] = deque(maxlen=_GAINS_KEPT)
        self._gains = 0

    def note_gain(self, slot: int) -> None:
        self._latest_gainers.appendleft(slot)
        self._gains += 1

    def note_miss(self, selector: Selector, need: Vector) -> None:
        if len(selector.misses) >= _MOST_PER_SELECTOR:
            selector.misses.clear()
        selector.misses[need] = self._gains

    def candidates(self, selector: Selector, need: Vector, by_slot: Mapping[int, Agent]) -> list[Agent] | None:
        """All its agents that `need` fits in, or None if that is not known. The pool's index must be up to date."""
        gains_then = selector.misses.get(need)
        if gains_then is None or self._gains - gains_then > _GAINS_KEPT:
            return None
        gainers = filter(selector.agents.has, itertools.islice(self._latest_gainers, self._gains - gains_then))
        found = [by_slot[slot] for slot in gainers if fits(need, by_slot[slot].indexed_as)]
        if not found:
            selector.misses[need] = self._gains
        return found
