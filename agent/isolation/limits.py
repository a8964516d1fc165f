"""Decides how each task is held to the memory and CPU that it has booked: by cgroups, by polling, or not at all."""

import logging
from dataclasses import dataclass, field
from typing import Literal, get_args

from evenhand.agent.isolation.cgroups import Cgroups, NoCgroups, open_cgroups
from evenhand.agent.supervisor.cgroups import CgroupPlan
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


class Isolation:
    """The agent's way of limiting tasks, with the cgroups that it holds from `open` until `close`."""

    def __init__(self, mode: IsolationMode, total: Resources) -> None:
        if mode not in get_args(IsolationMode):
            raise invalid("isolation", f"must be auto, poll or none, not {quoted(mode)}")
        self._mode = mode
        self._total_memory = total.flattened().scalars.get("mem", 0)
        self._cgroups: Cgroups | None = None

    def open(self) -> None:
        if self._mode != "auto":
            return
        try:
            self._cgroups = open_cgroups()
        except NoCgroups as cause:
            _warn_once(
                "cannot use cgroups, so tasks' memory is watched by polling and their CPU is not limited: %s", cause
            )
        else:
            if self._cgroups.cpu is None:
                _warn_once("tasks' CPU is not limited: %s", "the agent's cgroup has no cpu controller that it may use")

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
        cgroups, oom_counter = self._cgroups.plan(launch.launch_id, memory_mib, booked.get("cpus", 0))
        return Limits(memory_mib, cgroups, oom_counter)


def _warn_once(message: str, cause: object) -> None:
    if message not in _warnings_given:
        _warnings_given.add(message)
        logger.warning(message, cause)
