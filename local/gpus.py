"""One look at the machine's GPUs for all of a local cluster's agents, so that no two get the same device."""

import itertools
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from evenhand.agent.detect import mentioned_in
from evenhand.agent.gpus import MachineGpus, watch
from evenhand.agent.gpus.inventory import Inventory
from evenhand.agent.gpus.offering import count_gpus
from evenhand.local.last_run import AgentPlan
from evenhand.local.machine import deal_gpus
from evenhand.model import Resources


class SharedGpus:
    """Each agent has the devices of its plan. Those that turn up later are dealt out, and `on_dealt` is told."""

    def __init__(self, folder: Path) -> None:
        self._inventory = Inventory(folder)
        self.on_dealt: Callable[[Sequence[AgentPlan]], None] | None = None
        self._lock = threading.RLock()
        self._machine, self._looked_at = MachineGpus(), -math.inf
        self.plans: Sequence[AgentPlan] = ()

    def look(self) -> MachineGpus:
        """It blocks, unless another agent has just looked."""
        with self._lock:
            if time.monotonic() > self._looked_at + watch.POLL_SECONDS / 2:
                self._machine, self._looked_at = self._inventory.look(), time.monotonic()
                if self._deal() and (on_dealt := self.on_dealt):
                    on_dealt(self.plans)
            return self._machine

    def use(self, plans: Sequence[AgentPlan]) -> None:
        with self._lock:
            self.plans = plans
            self._deal()

    def share_of(self, position: int) -> MachineGpus:
        with self._lock:
            machine = self.look()
            found = {device.id for device in machine.devices}
            share = [each for each in self.plans[position].gpu_devices if each in found or not machine.vendors]
            return replace(machine, share=tuple(share))

    def _deal(self) -> bool:
        """Whether any plan has gained a device."""
        found = [device.id for device in self._machine.devices]
        dealt = set(itertools.chain.from_iterable(plan.gpu_devices for plan in self.plans))
        gains = deal_gpus([_lacking(plan, found) for plan in self.plans], [each for each in found if each not in dealt])
        self.plans = [
            replace(plan, gpu_devices=[*plan.gpu_devices, *gain]) for plan, gain in zip(self.plans, gains, strict=True)
        ]
        return any(gains)


def _lacking(plan: AgentPlan, found: Sequence[str]) -> int | None:
    if "gpus" not in mentioned_in(plan.resources):
        return None
    return max(count_gpus(Resources.parse(plan.resources)) - sum(each in found for each in plan.gpu_devices), 0)
