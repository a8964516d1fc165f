"""What one demand entry has refused, and until when."""

import heapq
import math
from collections.abc import Iterator

from evenhand.allocator.bundles import Bundle
from evenhand.model.checks import YEAR_SECONDS

DEFAULT_REFUSE_SECONDS = 5.0
_MIN_REFUSE_SECONDS = 1.0
# A filter is gone at exactly its time, even if the clock got there by other float sums.
_SLACK_SECONDS = 1e-6

# Its end, and the declined resources; None refuses anything on the agent.
_Filter = tuple[float, Bundle | None]


def filter_end(now: float, refuse_seconds: float) -> float:
    return now + min(max(refuse_seconds, _MIN_REFUSE_SECONDS), YEAR_SECONDS) - _SLACK_SECONDS


class Filters:
    __slots__ = ("_ends", "by_slot")

    def __init__(self) -> None:
        self.by_slot: dict[int, tuple[_Filter, ...]] = {}
        self._ends: list[tuple[float, int]] = []

    @property
    def next_end(self) -> float:
        return self._ends[0][0] if self._ends else math.inf

    def add(self, slot: int, end: float, refused: Bundle | None) -> None:
        """Keeps no filter that another one covers."""
        new = (end, refused)
        present = self.by_slot.get(slot)
        if present is None:
            self.by_slot[slot] = (new,)
        elif any(_covers(old, new) for old in present):
            return
        else:
            self.by_slot[slot] = (*(old for old in present if not _covers(new, old)), new)
            self._drop_spent_ends()
        heapq.heappush(self._ends, (end, slot))

    def withholds(self, slot: int, candidate: Bundle) -> bool:
        return any(refused is None or refused.contains(candidate) for _, refused in self.by_slot.get(slot, ()))

    def drop_agent(self, slot: int) -> None:
        if self.by_slot.pop(slot, None):
            self._drop_spent_ends()

    def expire(self, now: float) -> Iterator[int]:
        """Drops the filters that have ended, and yields their agents."""
        while self._ends and self._ends[0][0] <= now:
            slot = heapq.heappop(self._ends)[1]
            present = self.by_slot.get(slot, ())
            standing = tuple(each for each in present if each[0] > now)
            if len(standing) < len(present):
                if standing:
                    self.by_slot[slot] = standing
                else:
                    del self.by_slot[slot]
                yield slot

    def _drop_spent_ends(self) -> None:
        if len(self._ends) > 4 * len(self.by_slot) + 64:
            self._ends = sorted((end, slot) for slot, filters in self.by_slot.items() for end, _ in filters)


def _covers(wide: _Filter, narrow: _Filter) -> bool:
    return wide[0] >= narrow[0] and (wide[1] is None or (narrow[1] is not None and wide[1].contains(narrow[1])))
