"""What stored state costs: the time to come back with a full cluster, and the rate of stored changes."""

import asyncio
import contextlib
import signal
import time
from pathlib import Path

from benchmarks import servers
from benchmarks.load import QUARTER_OF_AN_AGENT, Load
from benchmarks.measure import Figures, Run, Skipped, expect, state_folder
from benchmarks.remote import remote
from evenhand.client import ClientConfig, Operator
from evenhand.model import TaskState

_MANY_CALLERS = 64


async def restart(run: Run) -> Figures:
    """A master of 10,000 agents with four running tasks each is started again, on SQLite and then on etcd."""
    with state_folder() as folder:
        figures = await _restart(run, folder / "on-sqlite", "")
        try:
            async with servers.etcd(folder / "etcd") as store:
                on_etcd = await _restart(run, folder / "on-etcd", store)
        except Skipped as reason:
            return figures | {"left_out": str(reason)}
    return figures | {f"etcd_{key}": value for key, value in on_etcd.items()}


async def _restart(run: Run, folder: Path, store: str) -> Figures:
    agents = run.sized(10_000)
    async with servers.master(folder, store) as master, remote(Load) as load:
        admin, agent = servers.config_for("admin", [master]), servers.config_for("agent", [master])
        await load.call("make_agents", agents, None)
        await load.call("connect_agents", agent)
        await load.call("subscribe", admin, run.sized(200))
        running = await load.call("run_tasks", 200, 200, QUARTER_OF_AN_AGENT, TaskState.RUNNING)
        await load.call("disconnect")
        # A crash on etcd would add the wait for the old lease, which is what `failover` times.
        master.end(signal.SIGTERM if store else signal.SIGKILL)

        start = time.perf_counter()
        await master.start()
        figures: Figures = {"agents": agents, "tasks": running, "listening_seconds": time.perf_counter() - start}
        async with Operator(admin) as operator:
            expect("agents awaited", (await operator.cluster()).awaited_agents, agents)
            figures["leading_seconds"] = time.perf_counter() - start
            await load.call("connect_agents", agent)
            status = await operator.cluster()
            figures["all_back_seconds"] = time.perf_counter() - start
        expect(
            "agents, those awaited, and tasks",
            (status.agents, status.awaited_agents, status.tasks),
            (agents, 0, running),
        )
        figures["changes_per_second"] = await _change_roles(admin, 1, run.sized(2000))
        figures["with_64_callers"] = await _change_roles(admin, _MANY_CALLERS, run.sized(50))
    return figures


async def _change_roles(admin: ClientConfig, callers: int, each: int) -> float:
    """Acknowledged changes a second. Each caller has a connection and a role of its own, and waits for each answer."""
    roles = [f"one-of-{callers}-{number}" for number in range(callers)]

    async def change(operator: Operator, role: str) -> None:
        for cpus in range(1, each + 1):
            expect("roles changed", (await operator.set_role(role, limit=f"cpus:{cpus}")).changed, (role,))

    async with contextlib.AsyncExitStack() as stack:
        operators = [await stack.enter_async_context(Operator(admin)) for _ in roles]
        for operator in operators:
            await operator.version()
        start = time.perf_counter()
        await asyncio.gather(*map(change, operators, roles))
        seconds = time.perf_counter() - start
        limits = [role.policy.limit for role in await operators[0].list_roles() if role.name in roles]
    expect("the last limits", limits, [{"cpus": each * 1000}] * callers)
    return callers * each / seconds
