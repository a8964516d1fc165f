"""Keeps demand off the GPUs that it would avoid, for as long as another could ever take it."""

from collections.abc import Iterable

from evenhand.allocator.placement.placer import Placer
from evenhand.allocator.placement.pool import Pool
from evenhand.allocator.resources import devices
from evenhand.allocator.state.demand import DemandBook
from evenhand.allocator.state.records import Agent, Entry
from evenhand.allocator.state.waiting import Waiting
from evenhand.model.gpus import GpuName


class Avoidance:
    def __init__(self, pool: Pool, placer: Placer, demand: DemandBook, waiting: Waiting) -> None:
        self._pool = pool
        self._placer = placer
        self._demand = demand
        self._waiting = waiting
        self._as_of = pool.service_changes

    @property
    def is_stale(self) -> bool:
        return bool(self._demand.avoiding) and self._as_of != self._pool.service_changes

    def review(self) -> None:
        new = self._demand.take_newly_avoiding()
        for entry in self._demand.avoiding if self.is_stale else new:
            before = entry.avoided
            self._settle(entry)
            if before and before != entry.avoided:
                self._waiting.wake(entry)
        self._as_of = self._pool.service_changes

    def _settle(self, entry: Entry) -> None:
        """If it cannot avoid all, its owner's come first, since more tasks have failed on those."""
        assert entry.demand is not None
        own, owners = entry.demand.avoid_gpus, self._demand.avoided_by_owner.get(entry.client.member.owner, ())
        for gpus in ((*own, *owners), owners, own) if own and owners else (own or owners,):
            entry.avoided = self._masks_of(gpus)
            if entry.avoided and entry.shape_class.need and self._placer.could_ever_run(entry):
                return
        entry.avoided = {}

    def _masks_of(self, gpus: Iterable[GpuName]) -> dict[Agent, devices.Mask]:
        masks: dict[Agent, devices.Mask] = {}
        for agent_id, gpu_id in gpus:
            if (agent := self._pool.by_id.get(agent_id)) and (mask := agent.mask_of([gpu_id])):
                masks[agent] = masks.get(agent, 0) | mask
        return masks
