"""Which tasks suit which machines, for code that has no allocator to ask."""

from collections.abc import Sequence

from evenhand.allocator.resources.devices import Devices, on_device
from evenhand.allocator.resources.vectors import Lanes, Vector
from evenhand.model import AgentSpec, Constraint, Resources
from evenhand.model.agents import constraint_values, gpus_of, passes
from evenhand.model.gpus import WHOLE_GPU, GpuParts


class MachineIndex:
    """Machines' sizes and attributes. It counts amounts alone, without reservations or port numbers."""

    def __init__(self, machines: Sequence[AgentSpec]) -> None:
        self._values = {each.id: constraint_values(each) for each in machines}
        self._allowed: dict[tuple[Constraint, ...], frozenset[str]] = {}
        self.lanes = Lanes()
        for machine in machines:
            for name in machine.resources.flattened().scalars:
                self.lanes.add(name, counted=False)
        self.sizes = {machine.id: self.pack(machine.resources.flattened()) for machine in machines}
        self._gpu_ids = {machine.id: [gpu.id for gpu in gpus_of(machine)] for machine in machines}

    def devices(self, machine: str, parts: GpuParts) -> Devices:
        return sum(on_device(self._gpu_ids[machine].index(gpu_id), amount) for gpu_id, amount in parts.items())

    def all_devices(self, machine: str) -> Devices:
        return sum(on_device(index, WHOLE_GPU) for index in range(len(self._gpu_ids[machine])))

    def pack(self, resources: Resources) -> Vector:
        return self.lanes.pack(resources.scalars)

    def allowed(self, constraints: tuple[Constraint, ...]) -> frozenset[str]:
        if constraints not in self._allowed:
            self._allowed[constraints] = frozenset(
                machine for machine, values in self._values.items() if passes(values, constraints)
            )
        return self._allowed[constraints]
