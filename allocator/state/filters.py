"""What one demand entry has refused, and until when."""

import heapq
import math
from collections.abc import Iterator

from evenhand.allocator.resources.bundles import Bundle
from evenhand.model.checks import YEAR_SECONDS
from evenhand.model.errors import invalid

DEFAULT_REFUSE_SECONDS = 5.0
_MIN_REFUSE_SECONDS = 1.0
# A filter is gone at exactly its time, even if the clock got there by other float sums.
_SLACK_SECONDS = 1e-6

# Its end, and the declined resources; None refuses anything on the agent.
_Filter = tuple[float, Bundle | None]


def check_refuse_seconds(seconds: float | None) -> None:
    if seconds is not None and not seconds >= 0:
        raise invalid("refuse_seconds", f"must be 0 or more, not {seconds}")


def filter_end(now: float, refuse_seconds: float) -> float:
    return now + min(max(refuse_seconds, _MIN_REFUSE_SECONDS), YEAR_SECONDS) - _SLACK_SECONDS


class Filters:
    """Offers are declined in batches, so filters with one end share an expiry entry, and equal ones their value."""

    __slots__ = ("_ends", "_filed", "_latest", "_slots_by_end", "_tidy_at", "by_slot")

    def __init__(self) -> None:
        self.by_slot: dict[int, tuple[_Filter, ...]] = {}
        self._latest: tuple[_Filter, ...] = ()
        # These also list filters that have since been dropped, until those outnumber the rest.
        self._ends: list[float] = []
        self._slots_by_end: dict[float, list[int]] = {}
        self._filed = self._tidy_at = 0

    @property
    def next_end(self) -> float:
        return self._ends[0] if self._ends else math.inf

    def add(self, slot: int, end: float, refused: Bundle | None) -> bool:
        """Keeps no filter that another one covers. Tells whether `next_end` may have changed."""
        new = (end, refused)
        present = self.by_slot.get(slot)
        if present is None:
            if self._latest != (new,):
                self._latest = (new,)
            self.by_slot[slot] = self._latest
        elif any(_covers(old, new) for old in present):
            return False
        else:
            self.by_slot[slot] = (*(old for old in present if not _covers(new, old)), new)
            self._drop_spent_ends()
        return self._file(slot, end) or present is not None

    def withholds(self, slot: int, candidate: Bundle) -> bool:
        return self.withholds_until(slot, candidate) is not None

    def withholds_until(self, slot: int, candidate: Bundle) -> float | None:
        filters = self.by_slot.get(slot, ())
        return max(
            (end for end, refused in filters if refused is None or refused.is_no_smaller_than(candidate)), default=None
        )

    def drop_agent(self, slot: int) -> None:
        if self.by_slot.pop(slot, None):
            self._drop_spent_ends()

    def expire(self, now: float) -> Iterator[int]:
        """Drops the filters that have ended, and yields their agents."""
        while self._ends and self._ends[0] <= now:
            slots = self._slots_by_end.pop(heapq.heappop(self._ends))
            self._filed -= len(slots)
            for slot in slots:
                present = self.by_slot.get(slot, ())
                standing = tuple(each for each in present if each[0] > now)
                if len(standing) < len(present):
                    if standing:
                        self.by_slot[slot] = standing
                    else:
                        del self.by_slot[slot]
                    yield slot

    def _file(self, slot: int, end: float) -> bool:
        self._filed += 1
        if slots := self._slots_by_end.get(end):
            slots.append(slot)
            return False
        self._slots_by_end[end] = [slot]
        heapq.heappush(self._ends, end)
        return True

    def _drop_spent_ends(self) -> None:
        if self._filed > self._tidy_at:
            self._ends, self._slots_by_end, self._filed = [], {}, 0
            for slot, filters in self.by_slot.items():
                for end, _ in filters:
                    self._file(slot, end)
            self._tidy_at = 2 * self._filed + 64


def _covers(wide: _Filter, narrow: _Filter) -> bool:
    return wide[0] >= narrow[0] and (
        wide[1] is None or (narrow[1] is not None and wide[1].is_no_smaller_than(narrow[1]))
    )
