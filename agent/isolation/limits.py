"""Decides how each task is held to the memory, CPU and GPUs that it has booked: by cgroups, by polling, or not."""

import logging
import os
import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from evenhand.agent.isolation.cgroups import Cgroups, NoCgroups, open_cgroups
from evenhand.agent.isolation.devices import Node, nodes_at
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
        self._gpu_paths: tuple[Mapping[str, Collection[Path]], frozenset[Path]] = {}, frozenset()
        # None until it has been tried.
        self._denies: bool | None = None
        self._trial_lock = threading.Lock()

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
        self._warn_early()

    def set_gpu_nodes(self, by_id: Mapping[str, Collection[Path]], machine: Collection[Path]) -> None:
        """Takes the nodes of the GPUs on offer, and those of all the machine's GPUs. It affects only later tasks."""
        self._gpu_paths = dict(by_id), frozenset(machine).union(*by_id.values())
        self._warn_early()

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
        denied = self._nodes_to_deny(launch.gpus)
        cgroups, oom_counter, denial = self._cgroups.plan(
            launch.launch_id, memory_mib, booked.get("cpus", 0), denied or ()
        )
        return Limits(memory_mib, cgroups, oom_counter, denial, is_confined=denied is not None)

    def _nodes_to_deny(self, gpu_ids: Collection[str]) -> frozenset[Node] | None:
        """For a task with these GPUs. None if the machine has none, or the agent cannot deny any."""
        by_id, machine = self._gpu_paths
        # They are looked up each time, since a driver makes its nodes only once they are needed.
        nodes = nodes_at(machine)
        if not nodes or not self._can_deny(nodes):
            return None
        # MIG slices share their card's node, so a node that any booked GPU needs is allowed.
        return nodes - nodes_at(path for gpu_id in gpu_ids for path in by_id.get(gpu_id, ()))

    def _can_deny(self, nodes: frozenset[Node]) -> bool:
        """Tries it once. If that has worked there is no way back, and a task that cannot be confined does not start."""
        with self._trial_lock:
            if self._denies is None:
                cause = self._why_no_cgroups if self._cgroups is None else _try_denying(self._cgroups, nodes)
                if cause:
                    hint = " (the agent is not root)" if os.geteuid() else ""
                    _warn_once("tasks can open GPUs that they have not booked: %s", cause + hint)
                self._denies = not cause
            return self._denies

    def _warn_early(self) -> None:
        """If GPUs cannot be denied, the log is to say so now, and not with the first task."""
        if self._cgroups is not None or self._why_no_cgroups:
            self._nodes_to_deny(())


def _try_denying(cgroups: Cgroups, nodes: frozenset[Node]) -> str:
    try:
        cgroups.try_one(nodes)
    except OSError as error:
        return f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror)
    return ""


def _warn_once(message: str, cause: object) -> None:
    if message not in _warnings_given:
        _warnings_given.add(message)
        logger.warning(message, cause)
