"""Plays the demo on a real cluster, and judges each act."""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from evenhand.client import ClientConfig, Operator
from evenhand.local.cluster import LocalCluster
from evenhand.local.demo import script
from evenhand.local.demo.busy_framework import BusyFramework
from evenhand.local.demo.script import Act
from evenhand.model import ErrorCode, EvenhandError, RoleChange

_POLL_SECONDS = 0.1
# Shares must stay right while tasks turn over; passing through the right figures is not enough.
_STEADY_SECONDS = 4.0
# One allowance for all acts lets a busy machine spend it where it needs to.
_TIMEOUT_SECONDS = 50.0


@dataclass(frozen=True, slots=True)
class Snapshot:
    """The demo at one moment. `held` is CPUs by role, offered or in use. An act's last snapshot is `settled`."""

    act: Act
    seconds: float
    held: Mapping[str, float]
    finished_tasks: int
    settled: bool


async def play(show: Callable[[Snapshot], None]) -> None:
    """Runs the whole demo. Raises EvenhandError if the shares are wrong or a task fails."""
    async with (
        LocalCluster(agents=script.AGENTS, resources=script.AGENT_RESOURCES) as cluster,
        Operator(cluster.config) as operator,
    ):
        await operator.update_roles([RoleChange(role, weight) for role, weight in script.WEIGHTS.items()])
        stage = _Stage(cluster.config, operator, show)
        try:
            for act in script.ACTS:
                await stage.begin(act)
                await stage.watch(act)
        finally:
            await stage.clear()


class _Stage:
    def __init__(self, master: ClientConfig, operator: Operator, show: Callable[[Snapshot], None]) -> None:
        self._master = master
        self._operator = operator
        self._show = show
        self._started_at = time.monotonic()
        self._frameworks: dict[str, BusyFramework] = {}
        self._runs: list[asyncio.Task[None]] = []

    async def begin(self, act: Act) -> None:
        for role in act.busy:
            if role not in self._frameworks:
                self._frameworks[role] = BusyFramework(role, self._master)
                self._runs.append(asyncio.create_task(self._frameworks[role].run()))
        for role, cpus in act.limits.items():
            await self._operator.set_role(role, limit=f"cpus:{cpus}", force=True)

    async def watch(self, act: Act) -> None:
        right_since = None
        while True:
            held = await self._held()
            seconds = time.monotonic() - self._started_at
            faults = script.faults(act, held)
            right_since = None if faults else right_since or seconds
            settled = (
                right_since is not None
                and seconds - right_since >= _STEADY_SECONDS
                and all(framework.finished_tasks for framework in self._frameworks.values())
            )
            finished_tasks = sum(framework.finished_tasks for framework in self._frameworks.values())
            self._show(Snapshot(act, seconds, held, finished_tasks, settled))
            if settled:
                return
            if seconds > _TIMEOUT_SECONDS:
                cause = "; ".join(faults) or "they did not stay right while tasks came and went"
                raise EvenhandError(ErrorCode.INTERNAL, f"the shares were wrong: {cause}")
            ended, _ = await asyncio.wait(self._runs, timeout=_POLL_SECONDS, return_when=asyncio.FIRST_EXCEPTION)
            for run in ended:
                run.result()

    async def clear(self) -> None:
        for run in self._runs:
            run.cancel()
        await asyncio.gather(*self._runs, return_exceptions=True)

    async def _held(self) -> dict[str, float]:
        roles = await self._operator.list_roles()
        return {role.name: (role.used.get("cpus", 0) + role.offered.get("cpus", 0)) / 1000 for role in roles}
