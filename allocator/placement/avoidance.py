"""Keeps demand off the GPUs that it would avoid, for as long as another could ever take it."""

from collections.abc import Iterable

from evenhand.allocator.placement.placer import Placer
from evenhand.allocator.placement.pool import Pool
from evenhand.allocator.resources import devices
from evenhand.allocator.state.records import Agent, Entry


class Avoidance:
    def __init__(self, pool: Pool, placer: Placer) -> None:
        self._pool = pool
        self._placer = placer
        self._as_of = pool.service_changes

    @property
    def is_stale(self) -> bool:
        return self._as_of != self._pool.service_changes

    def review(self, avoiding: Iterable[Entry], new: Iterable[Entry]) -> list[Entry]:
        """Returns those that may use devices which they could not."""
        entries = avoiding if self.is_stale else new
        self._as_of, eased = self._pool.service_changes, []
        for entry in entries:
            before, entry.avoided = entry.avoided, self._masks_of(entry)
            if entry.avoided and not (entry.shape_class.need and self._placer.could_ever_run(entry)):
                entry.avoided = {}
            if before and before != entry.avoided:
                eased.append(entry)
        return eased

    def _masks_of(self, entry: Entry) -> dict[Agent, devices.Mask]:
        assert entry.demand is not None
        masks: dict[Agent, devices.Mask] = {}
        for agent_id, gpu_id in entry.demand.avoid_gpus:
            if (agent := self._pool.by_id.get(agent_id)) and (mask := agent.mask_of([gpu_id])):
                masks[agent] = masks.get(agent, 0) | mask
        return masks
