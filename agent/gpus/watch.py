"""Keeps up with the agent's GPUs while it runs."""

import asyncio
import functools
import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from evenhand.agent.core import GpusChanged
from evenhand.agent.gpus.devices import MachineGpus
from evenhand.agent.gpus.offering import check_gpus_exist, choose_devices, spec_with
from evenhand.agent.threads import in_daemon_thread
from evenhand.model import AgentSpec
from evenhand.model.resources import count_gpus

POLL_SECONDS = 10.0

# Without persistence mode, NVIDIA's driver sets each card up anew for every look, which takes seconds.
_REST_FACTOR = 4
_LONGEST_REST_SECONDS = 60.0

# Looks at the machine, given the devices that the agent's tasks hold: by id, the UUID if that is known.
FindGpus = Callable[[Mapping[str, str]], MachineGpus]

logger = logging.getLogger(__name__)


class GpuWatch:
    """The agent's devices, from what `find` says of the machine. With a `share`, only those ids are the agent's.

    It offers as many as its `stated` spec has, or with `offers_all` as many as there are.
    """

    def __init__(self, find: FindGpus, share: Sequence[str] | None, stated: AgentSpec, *, offers_all: bool) -> None:
        self._find: FindGpus = find if share is None else lambda held: replace(find(held), share=tuple(share))
        self._stated = stated
        self._count = None if offers_all else count_gpus(stated.resources)
        # With only the agent's devices. It is replaced whole, since tasks are set up in other threads.
        self.gpus = MachineGpus()

    def start(self, held: Mapping[str, str]) -> GpusChanged:
        """Takes the first look, which blocks. `held` are the devices of the tasks that the agent found running."""
        machine = self._find(held)
        # A card that dropped out of the list before the agent ever saw it is known only by its task.
        vanished = set(held).difference(device.id for device in machine.devices) if machine.vendors else set()
        check_gpus_exist("resources.gpus", (self._count or 0) - len(vanished), machine)
        if self._count and not machine.vendors and not machine.share:
            logger.warning(
                "gpus:%d is stated but none found, so tasks get the ids of GPUs that are not there", self._count
            )
        return self._take(machine, held, is_start=True)

    async def run(self, held: Callable[[], Mapping[str, str]], on_look: Callable[[GpusChanged], None]) -> None:
        """Returns at once on a machine without GPUs."""
        took = 0.0
        while self.gpus.vendors:
            await asyncio.sleep(max(POLL_SECONDS, min(_REST_FACTOR * took, _LONGEST_REST_SECONDS)))
            began = time.monotonic()
            if (machine := await in_daemon_thread(functools.partial(self._find, held()))) is not None:
                # A driver that has gone does not make this a machine that may pretend.
                on_look(self._take(replace(machine, vendors=machine.vendors or self.gpus.vendors), held()))
            took = time.monotonic() - began

    def _take(self, machine: MachineGpus, held: Collection[str], *, is_start: bool = False) -> GpusChanged:
        devices = choose_devices(machine, self._count, held, is_start=is_start)
        before, self.gpus = self.gpus, replace(machine, devices=tuple(devices), share=None)
        _log_changes(before, self.gpus)
        has_all = self._count is not None and sum(not device.lost for device in devices) >= self._count
        failure = "" if has_all else machine.driver_failure
        return GpusChanged(spec_with(self._stated, devices), _lost(self.gpus), failure)


def _lost(gpus: MachineGpus) -> dict[str, str]:
    return {device.id: device.lost for device in gpus.devices if device.lost}


def _log_changes(before: MachineGpus, after: MachineGpus) -> None:
    was_lost, lost = _lost(before), _lost(after)
    if after.failure and after.failure != before.failure and after.failure not in lost.values():
        logger.warning("cannot find all of this machine's GPUs, and will keep trying: %s", after.failure)
    indexes = {device.id: device.index for device in before.devices}
    for device in after.devices:
        if device.lost and device.lost != was_lost.get(device.id):
            logger.warning("GPU %s takes no new tasks: %s", device.id, device.lost)
        elif not device.lost and device.id in was_lost:
            logger.warning("GPU %s answers again", device.id)
        if device.index not in (None, indexes.get(device.id)) and str(device.index) != device.id:
            logger.warning("GPU %s keeps its id, though the driver now lists it as %d", device.id, device.index)
