"""The queues in which jobs wait for room. Each queue is one demand entry."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from evenhand.model import Demand, DemandStatus, ReasonKind, Resources, Waiting
from evenhand.model.demand import avoiding


@dataclass(frozen=True, slots=True)
class ShapeClass:
    """Room of one kind. Jobs that need the same share a queue. In a role, a lower `rank` is served first.

    `demand` has no count. Its id is a label, which everyone can read in the master's events, so it names no job.
    """

    demand: Demand
    role: str
    rank: int
    # The job that has this queue to itself, if one does.
    serial: int = 0
    # Agent ids. They change with each launch, and the queue stays the same.
    avoided: tuple[str, ...] = field(default=(), compare=False)
    # The job acts on why it waits, and the master volunteers that for only so many entries.
    needs_reason: bool = field(default=False, compare=False)

    def entry(self, entry_id: str, count: int) -> Demand:
        return replace(
            self.demand, id=entry_id, count=count, constraints=avoiding(self.demand.constraints, self.avoided)
        )


@dataclass(slots=True, eq=False)
class DemandQueue:
    """The jobs that wait for one shape class, and what the master has said of it."""

    id: str
    shape: ShapeClass
    # By job serial, first come first, how many tasks it would launch now.
    counts: OrderedDict[int, int] = field(default_factory=OrderedDict)
    total: int = 0
    # The master's reasons, until it makes an offer.
    waiting: Waiting | None = None
    # One task's size with the master's defaults, once the master has said.
    size: Resources | None = None
    # When it was last asked for, no agent could have taken it even if empty.
    fits_nowhere: bool = False

    @property
    def place(self) -> tuple[int, int, bool]:
        """A job's own queue, which is for its retries, goes before one that it shares."""
        return self.shape.rank, next(iter(self.counts)), not self.shape.serial

    def learn(self, waiting: Waiting) -> None:
        self.size = waiting.demand.shape if waiting.demand else None
        if waiting.reasons[0].kind is not ReasonKind.READY:
            self.waiting = waiting

    def note_reply(self, status: DemandStatus) -> bool:
        """Whether the master's reply is news."""
        is_news, self.fits_nowhere = self.fits_nowhere != status.fits_no_agent, status.fits_no_agent
        return is_news

    def note_offer(self) -> None:
        self.waiting, self.fits_nowhere = None, False

    def worded(self, waiting: Waiting, serial: int) -> Waiting:
        """For one job of the queue. Its count is 0 here while it only waits for its launch rate."""
        if waiting.demand is not None and (count := self.counts.get(serial)):
            waiting = replace(waiting, demand=replace(waiting.demand, count=count))
        if self.shape.demand.growth:
            return replace(waiting, summary=f"To grow where it is: {waiting.summary}")
        return waiting

    def tasks_ahead_of(self, serial: int) -> int:
        return sum(count for _, count in itertools.takewhile(lambda each: each[0] != serial, self.counts.items()))


class Queues:
    """All queues, by their entry's id, by role and by job."""

    def __init__(self) -> None:
        self.by_id: dict[str, DemandQueue] = {}
        self.by_role: dict[str, dict[ShapeClass, DemandQueue]] = {}
        self._of_job: dict[int, list[DemandQueue]] = {}
        self._numbers = itertools.count(1)
        self._changes: list[tuple[str, DemandQueue, int]] = []

    def of_job(self, serial: int) -> list[DemandQueue]:
        """Those for whole tasks first, since their reasons say more."""
        return self._of_job.get(serial, [])

    def reasons_of(self, serial: int) -> list[Waiting]:
        return [queue.worded(queue.waiting, serial) for queue in self.of_job(serial) if queue.waiting]

    def find(self, shape: ShapeClass) -> DemandQueue | None:
        return self.by_role.get(shape.role, {}).get(shape)

    def fits_nowhere(self, shape: ShapeClass) -> bool:
        queue = self.find(shape)
        return queue is not None and queue.fits_nowhere and queue.shape.avoided == shape.avoided

    def forget_reasons(self) -> None:
        for queue in self.by_id.values():
            queue.waiting = None

    def take_changes(self) -> list[tuple[str, DemandQueue, int]]:
        """For each, an owner, a queue, and whether a job of that owner joined it (1), left it (-1) or stays (0)."""
        changes, self._changes = self._changes, []
        return changes

    def set_demand(self, serial: int, owner: str, demand: Mapping[ShapeClass, int]) -> None:
        """Replaces what a job waits for. It keeps its place in the queues that it stays in, even with a count of 0."""
        for queue in self._of_job.pop(serial, ()):
            if queue.shape not in demand:
                self._leave(queue, serial, owner)
        if demand:
            queues = [self._join(shape, serial, owner, count) for shape, count in demand.items()]
            self._of_job[serial] = sorted(queues, key=lambda queue: queue.shape.demand.growth)

    def _join(self, shape: ShapeClass, serial: int, owner: str, count: int) -> DemandQueue:
        queue = self.find(shape)
        if queue is None:
            queue = DemandQueue(f"{shape.demand.id}#{next(self._numbers)}", shape)
            self.by_role.setdefault(shape.role, {})[shape] = self.by_id[queue.id] = queue
        is_alike = queue.shape.avoided == shape.avoided
        if queue.counts.get(serial) != count or not is_alike or queue.shape.needs_reason != shape.needs_reason:
            self._changes.append((owner, queue, int(serial not in queue.counts)))
            queue.total += count - queue.counts.get(serial, 0)
            queue.counts[serial], queue.shape = count, shape
            queue.fits_nowhere &= is_alike
        return queue

    def _leave(self, queue: DemandQueue, serial: int, owner: str) -> None:
        role = queue.shape.role
        queue.total -= queue.counts.pop(serial)
        self._changes.append((owner, queue, -1))
        if not queue.counts:
            del self.by_id[queue.id], self.by_role[role][queue.shape]
            if not self.by_role[role]:
                del self.by_role[role]
