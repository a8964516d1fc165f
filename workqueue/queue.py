"""The two-lane work queue."""

import asyncio
import contextlib
import enum
import heapq
import itertools
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from evenhand.model.backoff import Backoff

_Key = TypeVar("_Key", bound=Hashable)

_FAST_TURNS_IN_A_ROW = 8


class Lane(enum.Enum):
    FAST = "fast"
    SLOW = "slow"


_FAST, _SLOW = Lane.FAST, Lane.SLOW


class WorkQueue(Generic[_Key]):
    """A queue that holds each key once. Take a key, do its work, then call `done` or `retry`.

    Fast keys go before every waiting slow one, except that the slow lane gets one turn in nine. None cannot be
    a key. It is for one thread or event loop.
    """

    def __init__(
        self,
        *,
        first_retry_seconds: float = 0.005,
        longest_retry_seconds: float = 30.0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        if not 0 < first_retry_seconds <= longest_retry_seconds:
            raise ValueError("first_retry_seconds must be above 0 and at most longest_retry_seconds")
        self._backoff = Backoff(first_retry_seconds, longest_retry_seconds)
        self._clock = clock
        # Each waiting key, with the time at which it joined the lane.
        self._fast: OrderedDict[_Key, float] = OrderedDict()
        self._slow: OrderedDict[_Key, float] = OrderedDict()
        self._fast_turns = 0
        self._in_flight: dict[_Key, Lane] = {}
        self._added_in_flight: dict[_Key, Lane] = {}
        self._failures: dict[_Key, int] = {}
        self._backing_off: dict[_Key, tuple[float, int, _Key, Lane]] = {}
        self._retries: list[tuple[float, int, _Key, Lane]] = []
        self._serials = itertools.count()
        self._changed: asyncio.Event | None = None

    def __len__(self) -> int:
        """How many keys `take` could return now."""
        if self._retries:
            self._admit_retries()
        return len(self._fast) + len(self._slow)

    def add(self, key: _Key, lane: Lane = Lane.FAST) -> None:
        """Queues a key. It promotes a waiting key but never demotes one, and ends a key's wait for its retry."""
        if key is None:
            raise ValueError("None cannot be a key")
        if key in self._in_flight:
            if self._added_in_flight.get(key) is not _FAST:
                self._added_in_flight[key] = lane
            return
        if self._retries:
            self._admit_retries()
            if (retry := self._backing_off.pop(key, None)) and retry[3] is _FAST:
                lane = _FAST
        self._join(key, lane, self._clock())
        if self._changed is not None:
            self._changed.set()

    def take(self) -> _Key | None:
        """The next key, or None if none is waiting. It is not handed out again until `done` or `retry`."""
        if self._retries:
            self._admit_retries()
        if self._slow and (not self._fast or self._fast_turns >= _FAST_TURNS_IN_A_ROW):
            key, lane, self._fast_turns = self._slow.popitem(last=False)[0], _SLOW, 0
        elif self._fast:
            key, lane = self._fast.popitem(last=False)[0], _FAST
            self._fast_turns = self._fast_turns + 1 if self._slow else 0
        else:
            return None
        self._in_flight[key] = lane
        return key

    async def get(self) -> _Key:
        """Like `take`, but waits for a key. Any number of workers may wait."""
        if self._changed is None:
            self._changed = asyncio.Event()
        while (key := self.take()) is None:
            self._changed.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._retries[0][0] - self._clock() if self._retries else None):
                    await self._changed.wait()
        return key

    def done(self, key: _Key) -> None:
        """Reports that the key's work succeeded, which resets its back-off."""
        self._end_flight(key)
        if self._failures:
            self._failures.pop(key, None)
        if lane := self._added_in_flight.pop(key, None):
            self.add(key, lane)

    def retry(self, key: _Key) -> None:
        """Reports a failure. The key returns to its lane after a wait that doubles with each failure in a row."""
        lane = self._end_flight(key)
        self._failures[key] = self._failures.get(key, 0) + 1
        wait = self._backoff.after(self._failures[key])
        if added := self._added_in_flight.pop(key, None):
            self.add(key, _FAST if _FAST in (lane, added) else _SLOW)
            return
        self._backing_off[key] = retry = (self._clock() + wait, next(self._serials), key, lane)
        heapq.heappush(self._retries, retry)
        if len(self._retries) > 2 * len(self._backing_off) + 64:
            self._retries = sorted(self._backing_off.values())
        if self._changed is not None:
            self._changed.set()

    def depth(self, lane: Lane) -> int:
        """How many keys wait in the lane; those in flight or backing off are not counted."""
        return len(self._waiting_in(lane))

    def oldest_age(self, lane: Lane) -> float:
        """For how many seconds the lane's first key has waited in it; 0 if it is empty."""
        waiting = self._waiting_in(lane)
        return self._clock() - next(iter(waiting.values())) if waiting else 0.0

    def _waiting_in(self, lane: Lane) -> OrderedDict[_Key, float]:
        self._admit_retries()
        return self._fast if lane is _FAST else self._slow

    def _join(self, key: _Key, lane: Lane, now: float) -> None:
        if key in self._fast:
            return
        if lane is _FAST:
            self._slow.pop(key, None)
            self._fast[key] = now
        else:
            self._slow.setdefault(key, now)

    def _end_flight(self, key: _Key) -> Lane:
        lane = self._in_flight.pop(key, None)
        if lane is None:
            raise ValueError(f"{key!r} is not in flight")
        return lane

    def _admit_retries(self) -> None:
        now = self._clock()
        while self._retries and self._retries[0][0] <= now:
            due, _, key, lane = retry = heapq.heappop(self._retries)
            if self._backing_off.get(key) is retry:
                del self._backing_off[key]
                self._join(key, lane, due)
