"""Keeps demand off the GPUs that it would avoid, for as long as another could ever take it."""

from collections.abc import Iterable

from evenhand.allocator.placement.placer import Placer
from evenhand.allocator.placement.pool import Pool
from evenhand.allocator.resources import devices
from evenhand.allocator.resources.vectors import excess
from evenhand.allocator.state.demand import DemandBook
from evenhand.allocator.state.quota import EmptyCluster
from evenhand.allocator.state.records import Agent, Entry
from evenhand.allocator.state.roles import RoleTree
from evenhand.allocator.state.waiting import Waiting
from evenhand.model.gpus import GpuName

# Until its turn, an entry goes on as it was, and a new one avoids all that it would.
_SETTLED_PER_CYCLE = 50


class Avoidance:
    def __init__(self, pool: Pool, placer: Placer, roles: RoleTree, demand: DemandBook, waiting: Waiting) -> None:
        self._pool = pool
        self._placer = placer
        self._roles = roles
        self._demand = demand
        self._waiting = waiting
        self._as_of = pool.service_changes
        self._due: dict[Entry, None] = {}

    @property
    def is_stale(self) -> bool:
        return bool(self._due or (self._demand.avoiding and self._as_of != self._pool.service_changes))

    def review(self) -> None:
        for entry in self._demand.take_newly_avoiding():
            entry.avoided = self._masks_of(self._wanted(entry))
            self._waiting.wake(entry)
            self._due[entry] = None
        if not self._due and self._as_of != self._pool.service_changes:
            self._as_of, self._due = self._pool.service_changes, dict(self._demand.avoiding)
        due = [self._due.popitem()[0] for _ in range(min(len(self._due), _SETTLED_PER_CYCLE))]
        # Only with reservations may limits and guarantees allow one device and not another.
        empty = EmptyCluster(self._roles.by_name, self._pool.total) if due and self._pool.reservations else None
        for entry in filter(self._demand.avoiding.__contains__, due):
            before = entry.avoided
            self._settle(entry, empty)
            if before and before != entry.avoided:
                self._waiting.wake(entry)

    def _settle(self, entry: Entry, empty: EmptyCluster | None) -> None:
        """If it cannot avoid all, it avoids what it can from the end."""
        client, allowance = entry.client, None
        if empty is not None:
            reserved = sum([self._roles.by_name[name].reservation for name in client.role.lineage])
            allowance = excess(empty.most_for(client), reserved)

        def can_avoid(gpus: Iterable[GpuName]) -> bool:
            entry.avoided = self._masks_of(gpus)
            return entry.shape_class.need is not None and self._placer.could_ever_run(entry, allowance)

        wanted, kept = self._wanted(entry), list[GpuName]()
        if not can_avoid(wanted) and can_avoid(()):
            for gpu in reversed(wanted):
                kept += [gpu] * can_avoid([gpu, *kept])
            entry.avoided = self._masks_of(kept)

    def _wanted(self, entry: Entry) -> list[GpuName]:
        """Its owner's count most, since more tasks have failed on those."""
        assert entry.demand is not None
        return [*entry.demand.avoid_gpus, *self._demand.avoided_by_owner.get(entry.client.member.owner, ())]

    def _masks_of(self, gpus: Iterable[GpuName]) -> dict[Agent, devices.Mask]:
        masks: dict[Agent, devices.Mask] = {}
        for agent_id, gpu_id in gpus:
            if (agent := self._pool.by_id.get(agent_id)) and (mask := agent.mask_of([gpu_id])):
                masks[agent] = masks.get(agent, 0) | mask
        return masks
