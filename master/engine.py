"""Runs the core on the event loop, in short slices taken from the two-lane queue."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Callable
from typing import Protocol, TypeVar, cast

from evenhand.master.core.machine import MasterCore
from evenhand.master.core.settings import MasterSettings
from evenhand.model.errors import ErrorCode, EvenhandError
from evenhand.workqueue import Lane, WorkQueue

log = logging.getLogger("evenhand.master")

_SLICE_SECONDS = 0.002
_Result = TypeVar("_Result")

# A short piece of work. It returns the lane in which to go on, or None when it has finished.
Job = Callable[[], Lane | None]


class Peer(Protocol):
    """The stream behind a link."""

    def collect(self) -> None: ...


class Engine:
    def __init__(self, settings: MasterSettings) -> None:
        self._loop = asyncio.get_running_loop()
        # Unix time that never jumps: deadlines outlive a change of the system clock.
        self._clock_offset = time.time() - time.monotonic()
        self.core = MasterCore(settings, secrets.token_hex(4), self._now())
        self.queue: WorkQueue[Job] = WorkQueue()
        self._slice: asyncio.Handle | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self._stopped = False

    def submit(self, job: Job, lane: Lane = Lane.FAST) -> None:
        self.queue.add(job, lane)
        if self._slice is None and not self._stopped:
            self._slice = self._loop.call_soon(self._run_slice)

    async def call(self, action: Callable[[], _Result], lane: Lane = Lane.FAST) -> _Result:
        """Runs `action` in its turn. It is skipped if the caller has given up by then."""
        outcome: asyncio.Future[_Result] = self._loop.create_future()

        def job() -> None:
            if outcome.done():
                return
            try:
                outcome.set_result(action())
            except EvenhandError as error:
                outcome.set_exception(error)
            except Exception:
                outcome.set_exception(internal_error())
                raise

        self.submit(job, lane)
        return await outcome

    def stop(self) -> None:
        self._stopped = True
        for handle in (self._slice, self._timer):
            if handle is not None:
                handle.cancel()

    def _now(self) -> float:
        return time.monotonic() + self._clock_offset

    def _run_slice(self) -> None:
        core, queue = self.core, self.queue
        now = self._now()
        end = now + _SLICE_SECONDS
        while now < end and (job := queue.take()) is not None:
            core.set_time(now)
            try:
                lane = job()
            except Exception:
                log.exception("a fault in the master; it carries on")
                lane = None
            queue.done(job)
            if lane is not None:
                queue.add(job, lane)
            if core.has_offers_to_make:
                queue.add(self._allocate)
            now = self._now()
        self._perform_effects()
        self._slice = self._loop.call_soon(self._run_slice) if queue else None

    def _perform_effects(self) -> None:
        core = self.core
        for link in core.take_ready_links():
            cast(Peer, link.peer).collect()
        for note in core.take_notes():
            log.info("%s", note)
        if (wake := core.next_wake) < self._timer_at:
            if self._timer is not None:
                self._timer.cancel()
            self._timer_at = wake
            self._timer = self._loop.call_later(wake - self._now(), self._on_timer)

    def _on_timer(self) -> None:
        self._timer, self._timer_at = None, math.inf
        self.submit(self._run_timers)

    def _allocate(self) -> None:
        self.core.allocate()

    def _run_timers(self) -> Lane | None:
        self.core.run_timers()
        return Lane.FAST if self.core.next_wake <= self.core.cluster.now else None


def internal_error() -> EvenhandError:
    return EvenhandError(ErrorCode.INTERNAL, "the master failed on this call; its log has the details")
