"""The whole master over gRPC. It has one process, the load another, and the timed client is in this one."""

import asyncio
import contextlib
import gc
import random
import time
from collections.abc import AsyncIterator, Awaitable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.load import QUARTER_OF_AN_AGENT, Load
from benchmarks.measure import Figures, Run, expect, percentile, state_folder
from benchmarks.remote import Remote, remote
from benchmarks.watched_master import WatchedMaster
from evenhand.client import ClientConfig, Framework, Operator
from evenhand.model import Demand, Offer, Resources, TaskSpec, TaskState

SHORT_TASK_SECONDS = 0.05
_SMALL_TASK = Resources.of(cpus=1, mem=128)


@dataclass
class _Cluster:
    master: Remote
    load: Remote
    folder: Path
    admin: ClientConfig
    connections: int


@contextlib.asynccontextmanager
async def running_cluster(agents: int, frameworks: int, task_seconds: float | None = None) -> AsyncIterator[_Cluster]:
    with state_folder() as folder:
        async with remote(WatchedMaster) as master, remote(Load) as load:
            admin, agent = await master.call("start", folder)
            await load.call("make_agents", agents, task_seconds)
            connections = await load.call("connect_agents", agent)
            await load.call("subscribe", admin, frameworks)
            yield _Cluster(master, load, folder, admin, connections)
            if not master.was_killed:
                await master.call("check_nothing_was_refused")


async def offers(run: Run) -> Figures:
    """20 frameworks each decline all of 10,000 agents. With many frameworks on few agents, messages hold less."""
    thin = await _decline_everything(run.sized(1000), run.sized(100, 2))
    return await _decline_everything(run.sized(10_000), 20) | {"with_100_frameworks": thin["offers_per_cpu_second"]}


async def _decline_everything(agents: int, frameworks: int) -> Figures:
    async with running_cluster(agents, frameworks) as cluster:
        await cluster.master.call("lap")
        count = await cluster.load.call("decline", agents)
        lap = await cluster.master.call("lap")
    return {"offers": count, "cpu_seconds": lap["cpu_seconds"], "offers_per_cpu_second": count / lap["cpu_seconds"]}


async def tasks(run: Run) -> Figures:
    """20 frameworks each keep up to 200 tasks of 50 ms under way. Best fit packs them on about 170 of 1,000 agents."""
    async with running_cluster(run.sized(1000, 10), 20, SHORT_TASK_SECONDS) as cluster:
        await cluster.master.call("lap")
        count = await finish_tasks(cluster, run.sized(5000))
        seconds = (await cluster.master.call("lap"))["cpu_seconds"]
        alone = await finish_tasks(cluster, run.sized(500), at_once=20, cpus=24)
        seconds_alone = (await cluster.master.call("lap"))["cpu_seconds"]
    return {
        "tasks": count,
        "cpu_seconds": seconds,
        "tasks_per_cpu_second": count / seconds,
        "with_one_task_per_agent": alone / seconds_alone,
    }


async def million(run: Run) -> Figures:
    """The master's memory after each tenth of a million tasks, run as in `tasks`."""
    megabytes, count = [], 0
    async with running_cluster(run.sized(1000, 10), 20, SHORT_TASK_SECONDS) as cluster:
        for _ in range(10):
            count += await finish_tasks(cluster, run.sized(5000))
            megabytes.append((await cluster.master.call("lap"))["megabytes"])
    return {"tasks": count, "megabytes": megabytes, "growth_ratio": megabytes[-1] / megabytes[0]}


async def latency(run: Run) -> Figures:
    """100 frameworks ask for one task each at random moments, 200 a second in all, and launch it for a second."""
    samples: list[float] = []
    chance, count, each = random.Random(3), run.sized(100), run.sized(40, 3)

    async def ask_and_launch(framework: Framework) -> None:
        due = time.perf_counter()
        for number in range(each):
            due += chance.expovariate(200 / 100)
            await asyncio.sleep(run.scale * (due - time.perf_counter()))
            asked_at = time.perf_counter()
            await framework.request([Demand("work", _SMALL_TASK, 1)])
            while not isinstance(event := await anext(framework), Offer):
                pass
            samples.append(time.perf_counter() - asked_at)
            [result] = await framework.accept(event, [TaskSpec(f"t{number}", "true")])
            expect("the offer and its launch", (event.resources, result.error), (_SMALL_TASK, None))

    async with running_cluster(run.sized(10_000), 0, 1.0) as cluster, contextlib.AsyncExitStack() as stack:
        frameworks = [
            await stack.enter_async_context(Framework(f"f{n}", roles=[f"r{n}"], master=cluster.admin))
            for n in range(count)
        ]
        gc.disable()
        await asyncio.gather(*map(ask_and_launch, frameworks))
    return _summary(samples)


async def scale(run: Run) -> Figures:
    """Stalls are watched from the first registration until the full cluster has been listed, changed and left idle."""
    agents, frameworks = run.sized(50_000), run.sized(1000)
    async with running_cluster(agents, frameworks) as cluster, Operator(cluster.admin) as operator:
        laps = {"joining": await cluster.master.call("lap")}
        running = await cluster.load.call("run_tasks", 200, 200, QUARTER_OF_AN_AGENT, TaskState.RUNNING)
        laps["launching"] = await cluster.master.call("lap")
        expect("agents listed", len(await operator.list_agents()), agents)
        expect("tasks listed", len(await operator.list_tasks()), 200 * frameworks)
        expect("roles listed", len(await operator.list_roles()), frameworks)
        await operator.set_role("r0", limit="cpus:2000")
        laps["listing"] = await cluster.master.call("lap")
        await asyncio.sleep(30 * run.scale)
        laps["idle"] = await cluster.master.call("lap")
    return {
        "agents": agents,
        "connections": cluster.connections,
        "tasks": running,
        "peak_megabytes": laps["idle"]["peak_megabytes"],
        "longest_stall_ms": max(lap["longest_stall_ms"] for lap in laps.values()),
        "phases": {name: {key: lap[key] for key in ("cpu_seconds", "longest_stall_ms")} for name, lap in laps.items()},
    }


async def storm(run: Run) -> Figures:
    """10,000 agents with four running tasks each find a restarted master, while a limit is changed every 20 ms."""
    figures: dict[bool, Figures] = {}
    agents, frameworks = run.sized(10_000), run.sized(200)
    async with running_cluster(agents, frameworks) as first:
        running = await first.load.call("run_tasks", 200, 200, QUARTER_OF_AN_AGENT, TaskState.RUNNING)
        await first.load.call("disconnect")
        first.master.kill()
        for one_lane in (False, True):
            async with remote(WatchedMaster) as master:
                admin, agent = await master.call("start", first.folder, one_lane)
                async with Operator(admin) as operator:
                    await operator.cluster()
                    rejoining = first.load.call("connect_agents", agent)
                    figures[one_lane] = await _change_limits_during(operator, rejoining)
                    status = await operator.cluster()
                expect(
                    "agents and tasks back", (status.agents - status.awaited_agents, status.tasks), (agents, running)
                )
                await master.call("check_nothing_was_refused")
                await first.load.call("disconnect")
    return figures[False] | {f"one_lane_{key}": value for key, value in figures[True].items()}


async def finish_tasks(cluster: _Cluster, each: int, at_once: int = 200, cpus: int = 1) -> int:
    count: int = await cluster.load.call("run_tasks", each, at_once, cpus, TaskState.FINISHED)
    async with Operator(cluster.admin) as operator:
        status = await operator.cluster()
    expect("what is still used and offered", (status.used, status.offered), ({}, {}))
    return count


async def _change_limits_during(operator: Operator, work: Awaitable[Any]) -> Figures:
    """Changes are sent on time whether or not the last has been answered, so a stall counts for all that it delays."""

    async def change(number: int) -> float:
        start = time.perf_counter()
        await operator.set_role("r0", limit=f"cpus:{10_000 + number}")
        return time.perf_counter() - start

    start, busy, changes = time.perf_counter(), asyncio.ensure_future(work), list[asyncio.Task[float]]()
    while not busy.done():
        changes.append(asyncio.create_task(change(len(changes))))
        await asyncio.wait([busy], timeout=0.02)
    busy.result()
    seconds = time.perf_counter() - start
    samples = await asyncio.gather(*changes)
    [limit] = [role.policy.limit for role in await operator.list_roles() if role.name == "r0"]
    expect("the last limit", limit, {"cpus": (10_000 + len(changes) - 1) * 1000})
    return _summary(samples) | {"storm_seconds": seconds}


def _summary(seconds: list[float]) -> Figures:
    ranks = {"p50_ms": 50, "p99_ms": 99, "max_ms": 100}
    return {"samples": len(seconds)} | {name: percentile(seconds, rank) * 1000 for name, rank in ranks.items()}
