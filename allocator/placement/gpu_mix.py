"""What GPU tasks have looked like lately, and so which free room they are likely to leave unused."""

import copy
from collections import Counter

from evenhand.allocator.resources import devices
from evenhand.allocator.resources.vectors import CPU_SHIFT, LANE_MASK, MEM_SHIFT, Vector, gpus_in
from evenhand.model.gpus import WHOLE_GPU

# It learns anew after so many tasks, or as many as it knows if that is fewer. Then the earlier ones fade.
_MOST_UNLEARNT = 1024
_FADING = 0.8
_SIZES_KEPT = 32
# The chance that one more task is tried on a device before what is left of it is taken to be lost.
_PATIENCE = 0.95


class GpuMix:
    def __init__(self) -> None:
        # Of the tasks' CPUs and memory, by lane: how much goes with a thousandth of a GPU. None until one is seen.
        self.per_gpu: dict[int, float] | None = None
        self._sums = dict.fromkeys((CPU_SHIFT, MEM_SHIFT), 0.0)
        self._gpus = 0.0
        # Tasks by their amount on one device.
        self._sizes: dict[int, float] = {}
        self._unlearnt = Counter[Vector]()
        self._unlearnt_tasks, self._learns_after = 0, 0.0
        self._waste: list[float] = []
        self._is_frozen = False

    def frozen(self) -> "GpuMix":
        """A copy that learns no more."""
        twin = copy.copy(self)
        twin._is_frozen = True
        return twin

    def observe(self, shape: Vector, tasks: int = 1) -> None:
        """Of tasks with GPUs."""
        if not self._is_frozen:
            self._unlearnt[shape] += tasks
            self._unlearnt_tasks += tasks
            if self._unlearnt_tasks > self._learns_after:
                self._learn()

    def _learn(self) -> None:
        kept = _FADING if self._learns_after >= _MOST_UNLEARNT else 1
        sizes = {size: tasks * kept for size, tasks in self._sizes.items()}
        self._sums, self._gpus = {lane: amount * kept for lane, amount in self._sums.items()}, self._gpus * kept
        for shape, tasks in self._unlearnt.items():
            size = min(gpus_in(shape), WHOLE_GPU)
            sizes[size] = sizes.get(size, 0) + tasks
            self._gpus += gpus_in(shape) * tasks
            for lane in self._sums:
                self._sums[lane] += (shape >> lane & LANE_MASK) * tasks
        self._sizes = {size: sizes[size] for size in sorted(sizes, key=sizes.__getitem__)[-_SIZES_KEPT:]}
        self.per_gpu = {lane: amount / self._gpus for lane, amount in self._sums.items() if amount}
        self._unlearnt, self._unlearnt_tasks, self._waste = Counter(), 0, []
        self._learns_after = min(sum(self._sizes.values()), _MOST_UNLEARNT)

    def usable_of(self, free: devices.Devices) -> float:
        """How much of them is expected to find a task, given CPUs and memory."""
        amounts = devices.amounts_of(free)
        return sum(amounts) - (sum(map(self.waste.__getitem__, amounts)) if devices.parts_in(free) else 0)

    @property
    def waste(self) -> list[float]:
        """By what is free of a device: how much of that is expected to stay unused."""
        self._waste = self._waste or _waste_by_free_part(self._sizes)
        return self._waste


def _waste_by_free_part(sizes: dict[int, float]) -> list[float]:
    """Tasks come at random, and a device takes one only if that leaves less to waste."""
    tasks, waste = sum(sizes.values()), [0.0] * (WHOLE_GPU + 1)
    for free in range(1, WHOLE_GPU):
        lost, chance = (1 - _PATIENCE) * free, 1 - _PATIENCE
        for after, count in sorted([(waste[free - size], count) for size, count in sizes.items() if size <= free]):
            if after * chance >= lost:
                break
            lost, chance = lost + _PATIENCE * count / tasks * after, chance + _PATIENCE * count / tasks
        waste[free] = lost / chance
    return waste
