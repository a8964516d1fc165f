"""Which GPU agent and device a task goes on: where it adds least to the GPUs that are expected to stay unused.

Those are the rests of devices that few tasks fit, and the GPUs that lack the CPUs or memory that usually go with them.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter

from evenhand.allocator.placement.gpu_mix import GpuMix
from evenhand.allocator.placement.pool import Pool
from evenhand.allocator.resources import devices
from evenhand.allocator.resources.bundles import Bundle, Need
from evenhand.allocator.resources.vectors import CPU_SHIFT, LANE_MASK, MEM_SHIFT, Vector, fits, gpus_in, with_gpus
from evenhand.allocator.state.records import Agent, Entry

_TRIES_FOR_ROOMIER = 6
_MOST_COMPARED = 32

# The tightest agent that the entry may use and on which so much is free.
Search = Callable[[Vector], Agent | None]


class Packer:
    def __init__(self, pool: Pool, mix: GpuMix) -> None:
        self._pool = pool
        self.mix = mix

    def least_stranding(self, need: Need, tightest: Agent, search: Search) -> Agent:
        """`tightest` fits, and has GPUs."""
        return min(self._ever_roomier(need, search, tightest), key=itemgetter(1))[0]

    def best_sharing(self, entry: Entry, has_room: Callable[[Agent], bool], among: list[Agent] | None) -> Agent | None:
        """For a part, an agent with a shared GPU that can take it. `among` has all that it may use, if they are few."""
        self._pool.update_index()
        need, best, least, compared = entry.need, None, math.inf, 0
        parts = self._pool.by_free_part if among is None else {part for each in among for part in each.indexed_parts}
        for waste, free in self._ranked(parts, need.gpus):
            if waste >= least or compared >= _MOST_COMPARED:
                break
            search = _with_free_part(self._pool, entry, free, has_room, among)
            for agent, stranded in self._ever_roomier(need, search, search(need.vector)):
                compared += 1
                if waste + stranded < least:
                    best, least = agent, waste + stranded
        return best

    def on_best_device(self, free: Bundle, size: int) -> Bundle:
        """Without the other devices, if a shared one can take that part."""
        if not (parts := self._ranked(devices.parts_in(free.devices), size)):
            return free
        return free.without(~devices.mask_of([devices.amounts_of(free.devices).index(parts[0][1])]))

    def _ranked(self, free_parts: Iterable[int], size: int) -> list[tuple[float, int]]:
        """Those that it fits in, each after what it would add to the waste there."""
        fitting = [each for each in free_parts if each >= size]
        waste = self.mix.waste if fitting else []
        return sorted([(waste[free - size] - waste[free], free) for free in fitting])

    def _ever_roomier(self, need: Need, search: Search, agent: Agent | None) -> Iterator[tuple[Agent, float]]:
        """It, and then other agents, each with what the task would strand there, until it is nothing."""
        for _ in range(_TRIES_FOR_ROOMIER):
            if agent is None:
                return
            free, per_gpu = agent.free.vector, self.mix.per_gpu or _half_of_its_own(agent)
            gpus = self.mix.usable_of(agent.free.devices)
            left = max(0.0, gpus - need.gpus)
            stranded = _stranded(left, free - need.vector, per_gpu) - _stranded(gpus, free, per_gpu)
            # Less than a thousandth is rounding.
            yield agent, stranded if stranded >= 1 else 0.0
            if stranded < 1:
                return
            agent = search(need.vector + sum([math.ceil(left * each) << lane for lane, each in per_gpu.items()]))


def _with_free_part(
    pool: Pool, entry: Entry, free: int, has_room: Callable[[Agent], bool], among: list[Agent] | None
) -> Search:
    def passes(agent: Agent) -> bool:
        return has_room(agent) and free in devices.amounts_of(entry.usable(agent, agent.free).devices)

    def search(vector: Vector) -> Agent | None:
        if among is not None:
            fitting = (each for each in among if fits(with_gpus(vector, 0), each.free.vector) and passes(each))
            return min(fitting, key=lambda each: with_gpus(each.free.vector, 0), default=None)
        slot = pool.by_free_part[free].find(with_gpus(vector, 0), pool.first_that(passes, entry.scope))
        return None if slot is None else pool.by_slot[slot]

    return search


def _stranded(gpus: float, free: Vector, per_gpu: dict[int, float]) -> float:
    return gpus - min([gpus, *[(free >> lane & LANE_MASK) / each for lane, each in per_gpu.items()]])


def _half_of_its_own(agent: Agent) -> dict[int, float]:
    """What a GPU is taken to need before any demand for one has been seen."""
    total = agent.total.total
    amounts = ((lane, total >> lane & LANE_MASK) for lane in (CPU_SHIFT, MEM_SHIFT))
    return {lane: amount / gpus_in(total) / 2 for lane, amount in amounts if amount}
