"""Decides how each task is held to the memory, CPU and GPUs that it has booked: by cgroups, by polling, or not."""

import logging
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from evenhand.agent.isolation.cgroups import Cgroups, NoCgroups, open_cgroups
from evenhand.agent.isolation.devices import Node, node_at
from evenhand.agent.supervisor.cgroups import CgroupPlan
from evenhand.agent.supervisor.devices import Denial
from evenhand.model import Resources
from evenhand.model.agent_messages import Launch
from evenhand.model.errors import invalid, quoted

IsolationMode = Literal["auto", "poll", "none"]

_MOST_MEMORY_MIB = 2**40

logger = logging.getLogger(__name__)
_warnings_given: set[str] = set()


@dataclass(frozen=True, slots=True)
class Limits:
    """One task's limits, as the supervisor's instructions of the same names."""

    memory_mib: int = 0
    cgroups: CgroupPlan = field(default_factory=dict)
    oom_counter: str = ""
    denial: Denial | None = None
    # Whether the task can open no GPU but its own. That is for its environment, and not for the supervisor.
    is_confined: bool = False


@dataclass(frozen=True, slots=True)
class _GpuNodes:
    """The nodes that each GPU on offer needs, by its id, and those of all the machine's GPUs."""

    by_id: Mapping[str, frozenset[Node]] = field(default_factory=dict)
    machine: frozenset[Node] = frozenset()

    def not_booked_by(self, launch: Launch) -> frozenset[Node]:
        # MIG slices share their card's node, so a node that any booked GPU needs is allowed.
        return self.machine.difference(*(self.by_id.get(gpu_id, ()) for gpu_id in launch.gpus))


class Isolation:
    """The agent's way of limiting tasks, with the cgroups that it holds from `open` until `close`."""

    def __init__(self, mode: IsolationMode, total: Resources) -> None:
        if mode not in get_args(IsolationMode):
            raise invalid("isolation", f"must be auto, poll or none, not {quoted(mode)}")
        self._mode = mode
        self._total_memory = total.flattened().scalars.get("mem", 0)
        self._cgroups: Cgroups | None = None
        self._why_no_cgroups = ""
        # Replaced whole, since tasks are planned in other threads.
        self._gpu_nodes = _GpuNodes()
        self._confines = False

    def open(self) -> None:
        if self._mode != "auto":
            return
        try:
            self._cgroups = open_cgroups()
        except NoCgroups as cause:
            self._why_no_cgroups = str(cause)
            _warn_once(
                "cannot use cgroups, so tasks' memory is watched by polling and their CPU is not limited: %s", cause
            )
        else:
            if self._cgroups.cpu is None:
                _warn_once("tasks' CPU is not limited: %s", "the agent's cgroup has no cpu controller that it may use")
        self._begin_confining()

    def set_gpu_nodes(self, by_id: Mapping[str, Collection[Path | str]], machine: Collection[Path | str]) -> None:
        """Takes the nodes of the GPUs on offer, and those of all the machine's GPUs. It affects only later tasks."""
        offered = {gpu_id: _nodes_at(paths) for gpu_id, paths in by_id.items()}
        nodes = _GpuNodes(offered, _nodes_at(machine).union(*offered.values()))
        if nodes != self._gpu_nodes:
            self._gpu_nodes = nodes
            self._begin_confining()

    def close(self) -> None:
        if self._cgroups is not None:
            self._cgroups.close()
            self._cgroups = None

    def limits_for(self, launch: Launch) -> Limits:
        if self._mode == "none":
            return Limits()
        booked = launch.resources.flattened().scalars
        memory = booked.get("mem") or self._total_memory or _MOST_MEMORY_MIB * 1000
        memory_mib = min(-(-memory // 1000), _MOST_MEMORY_MIB)
        if self._cgroups is None:
            return Limits(memory_mib)
        is_confined = self._confines
        denied = self._gpu_nodes.not_booked_by(launch) if is_confined else ()
        cgroups, oom_counter, denial = self._cgroups.plan(launch.launch_id, memory_mib, booked.get("cpus", 0), denied)
        return Limits(memory_mib, cgroups, oom_counter, denial, is_confined)

    def _begin_confining(self) -> None:
        """Once this has worked there is no way back: a task that cannot be confined does not start."""
        if self._confines or not self._gpu_nodes.machine:
            return
        cause = self._why_no_cgroups
        if self._cgroups is not None:
            try:
                self._cgroups.try_one(self._gpu_nodes.machine)
                self._confines = True
            except OSError as error:
                cause = f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror)
        if cause:
            hint = " (the agent is not root)" if os.geteuid() else ""
            _warn_once("tasks can open GPUs that they have not booked: %s", cause + hint)


def _nodes_at(paths: Collection[Path | str]) -> frozenset[Node]:
    return frozenset(filter(None, map(node_at, paths)))


def _warn_once(message: str, cause: object) -> None:
    if message not in _warnings_given:
        _warnings_given.add(message)
        logger.warning(message, cause)
