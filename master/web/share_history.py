"""The roles' shares over the last hour."""

import asyncio
import contextlib
import heapq
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from evenhand.master.engine import Engine
from evenhand.master.leadership import Leadership
from evenhand.master.web.steps import Work, listed
from evenhand.model.errors import EvenhandError
from evenhand.model.roles import parent_role
from evenhand.model.status import RoleStatus
from evenhand.wire.clock import now

SPAN_SECONDS = 3600
SAMPLE_SECONDS = 10.0
ROLES_PER_SAMPLE = 100
MOST_LINES = 8


class Sample(NamedTuple):
    """The roles' shares at one time. They hold until the next sample."""

    time: float
    shares: dict[str, float]
    # What a role that is not listed has: nothing, or None if small shares were left out.
    others: float | None


def sample_of(roles: Iterable[RoleStatus], time: float) -> Sample:
    holding = [role for role in roles if role.share]
    largest = heapq.nlargest(ROLES_PER_SAMPLE, holding, key=lambda role: role.share)
    shares = {role.name: round(role.share, 6) for role in largest}
    return Sample(time, shares, 0.0 if len(largest) == len(holding) else None)


class ShareHistory:
    def __init__(self) -> None:
        self._samples: deque[Sample] = deque()

    def add(self, sample: Sample) -> None:
        samples = self._samples
        if not samples or samples[-1].shares != sample.shares:
            samples.append(sample)
        while len(samples) > 1 and samples[1].time <= sample.time - SPAN_SECONDS:
            samples.popleft()

    def chart(self, parent: str, present: Sample) -> Work[dict[str, object]]:
        """The children of `parent` that have held most."""
        start = present.time - SPAN_SECONDS
        samples = [*(each for each in self._samples if each.time < present.time), present]
        samples = samples[max(0, sum(each.time <= start for each in samples) - 1) :]
        peaks: dict[str, float] = {}
        for sample in samples:
            for name, share in sample.shares.items():
                peaks[name] = max(share, peaks.get(name, 0))
            yield
        children = [name for name in peaks if parent_role(name) == parent]
        shown = sorted(heapq.nlargest(MOST_LINES, children, key=peaks.__getitem__))
        return {
            "times": [max(sample.time, start) for sample in samples],
            "lines": [{"role": name, "shares": [s.shares.get(name, s.others) for s in samples]} for name in shown],
            "more": len(children) - len(shown),
            "parents": sorted({parent_role(name) for name in peaks} - {""})[:ROLES_PER_SAMPLE],
        }

    async def follow(self, leadership: Leadership) -> None:
        """Samples for as long as this master leads, and starts afresh with each term."""
        while True:
            await leadership.until(lambda: leadership.is_leading)
            with contextlib.suppress(EvenhandError):
                await self._sample_term(leadership.current_term().engine, leadership)
            self._samples.clear()

    async def _sample_term(self, engine: Engine, leadership: Leadership) -> None:
        """Takes samples while this master leads. While nothing changes it gives the engine no work."""
        sampled = None
        while engine.is_running:
            if sampled != (mark := _mark_of_change(engine)):
                sampled = mark
                self.add(await engine.in_steps(_sample_now(engine)))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(SAMPLE_SECONDS):
                    await leadership.until(lambda: not engine.is_running)


def _sample_now(engine: Engine) -> Work[Sample]:
    return sample_of((yield from listed(engine.core.cluster.allocator.roles())), now())


def _mark_of_change(engine: Engine) -> tuple[int, int]:
    """A value that changes whenever a share may have: that takes an event, or leads to an allocation cycle."""
    cluster = engine.core.cluster
    return cluster.history.sequence, sum(cluster.stats.cycle_seconds.counts)
