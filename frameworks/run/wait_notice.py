"""Tells the user why a run waits, when that is news."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from evenhand.client import Operator, remedy_for
from evenhand.frameworks.run.sink import Sink
from evenhand.model import EvenhandError, ReasonKind, Waiting

_QUIET_SECONDS = 2.0
_SECONDS_BETWEEN_NOTES = 5.0
# To the user these are one cause, and on a busy cluster they follow each other all the time.
_NO_ROOM = (ReasonKind.CLUSTER_FULL, ReasonKind.FRAGMENTED, ReasonKind.IN_OFFER, ReasonKind.FAIR_SHARE)
_ROOM_IS_COMING = (ReasonKind.HOLDING, ReasonKind.EVICTING)


class WaitNotice:
    """`has_live_copies` tells taking turns from standing still."""

    def __init__(self, operator: Operator, err: Sink, has_live_copies: Callable[[], bool]) -> None:
        self._operator = operator
        self._err = err
        self._has_live_copies = has_live_copies
        self._waiting: Waiting | None = None
        self._told: tuple[object, ...] = ()
        self._quiet_until = time.monotonic() + _QUIET_SECONDS
        self._changed = asyncio.Event()

    def set_reason(self, waiting: Waiting | None) -> None:
        self._waiting = waiting
        self._changed.set()

    def note_progress(self) -> None:
        """A copy was launched or has ended. The reason stays, since the master repeats none that still holds."""
        self._stay_quiet(_QUIET_SECONDS)
        self._changed.set()

    async def run(self) -> None:
        while True:
            await self._changed.wait()
            while (seconds := self._quiet_until - time.monotonic()) > 0:
                await asyncio.sleep(seconds)
            self._changed.clear()
            if (waiting := self._waiting) and self._is_news(waiting):
                summary = await self._worded(waiting)
                if not self._changed.is_set():
                    self._err.note(summary)
                    self._told = _cause(waiting)
                    self._stay_quiet(_SECONDS_BETWEEN_NOTES)

    def _stay_quiet(self, seconds: float) -> None:
        self._quiet_until = max(self._quiet_until, time.monotonic() + seconds)

    def _is_news(self, waiting: Waiting) -> bool:
        kind = waiting.reasons[0].kind
        # A run suppresses its offers only while its own reader is slow.
        is_own_doing = kind is ReasonKind.SUPPRESSED or (kind in _NO_ROOM + _ROOM_IS_COMING and self._has_live_copies())
        return not is_own_doing and _cause(waiting) != self._told

    async def _worded(self, waiting: Waiting) -> str:
        reason = waiting.reasons[0]
        if reason.remedy and waiting.summary.endswith(reason.remedy):
            with contextlib.suppress(EvenhandError):
                remedy = remedy_for(await self._operator.authenticate(), reason)
                return waiting.summary.removesuffix(reason.remedy) + remedy
        return waiting.summary


def _cause(waiting: Waiting) -> tuple[object, ...]:
    first = waiting.reasons[0]
    return _NO_ROOM if first.kind in _NO_ROOM else (first.kind, first.role, first.resource, first.constraint)
