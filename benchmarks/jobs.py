"""Whether a long queue slows the submission of a job, and how soon the jobs framework is back with one."""

import asyncio
import contextlib
import dataclasses
import statistics
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import TypeVar

from benchmarks import servers
from benchmarks.measure import Figures, Run, expect, percentile, state_folder
from evenhand.client import Operator
from evenhand.frameworks.jobs import Jobs, JobSpec
from evenhand.model import AgentSpec, EvenhandError, Principal, Resources, TokenKind
from evenhand.simulator.agents import SimulatedAgent
from evenhand.wire.dialing import dial

_CALLERS = 32
_SLOTS = 8
_PAUSE_SECONDS = 0.005
_JOB = JobSpec("", "true")
_QUEUES: dict[str, Callable[[int], list[JobSpec]]] = {
    "array": lambda count: [dataclasses.replace(_JOB, instances=count)],
    "unlike_jobs": lambda count: [JobSpec("", "true", resources=Resources.of(cpus=1, mem=1 + n)) for n in range(count)],
    "single_jobs": lambda count: [_JOB] * count,
}

_Item = TypeVar("_Item")


async def jobs(run: Run) -> Figures:
    """Submissions alternate between two full clusters, one with 10,000 queued tasks, so both meet the same noise."""
    queued, figures = run.sized(10_000), Figures()
    with state_folder() as folder:
        async with _full_cluster(folder / "short") as (short, _), _full_cluster(folder / "long") as (long, server):
            for name, make in _QUEUES.items():
                for cluster in (short, long):
                    await _for_each([job.name for job in await cluster.list() if job.pending], cluster.kill)
                await _for_each(make(queued), long.submit)
                expect("queued tasks", sum(job.pending for job in await long.list()), queued)
                without, with_queue = await _time_submissions([short, long], run.sized(300, 5))
                figures[f"{name}_ratio"] = statistics.median(with_queue) / statistics.median(without)
                figures[f"{name}_ms"], figures[f"beside_{name}_ms"] = _spread(with_queue), _spread(without)
            before = len(await long.list())
            server.end()
            start = time.perf_counter()
            await server.start()
            await long.submit(_JOB)
            figures["restart_seconds"] = time.perf_counter() - start
            expect("jobs after a crash", len(await long.list()), before + 1)
    return figures | {"worst_ratio": max(figures[f"{name}_ratio"] for name in _QUEUES)}


@contextlib.asynccontextmanager
async def _full_cluster(folder: Path) -> AsyncIterator[tuple[Jobs, servers.Server]]:
    folder.mkdir()
    async with servers.master(folder / "master") as master:
        admin, token = servers.config_for("admin", [master]), folder / "token"
        async with Operator(admin) as operator:
            token.write_text(await operator.create_token(Principal("jobs", TokenKind.DELEGATE)))
        agent = SimulatedAgent(AgentSpec("agent", Resources.of(cpus=_SLOTS, mem="1Ti")))
        with servers.reserved_port() as port:
            command = [sys.executable, "-m", "evenhand.cli", "serve", "jobs", f"--dir={folder / 'jobs'}"]
            command += [f"--port={port}", f"--master={master.address}", f"--token-file={token}"]
            async with (
                servers.running(servers.Server(command, folder / "jobs", port)) as server,
                await dial(servers.config_for("agent", [master])) as connection,
                Jobs(admin) as client,
            ):
                attached = asyncio.create_task(agent.attach(connection))
                try:
                    await _fill(client)
                    yield client, server
                finally:
                    attached.cancel()
                    await asyncio.wait([attached])


async def _fill(client: Jobs) -> None:
    async with asyncio.timeout(60):
        while True:
            # It listens a moment before the master knows of it.
            with contextlib.suppress(EvenhandError):
                await client.apply(JobSpec("filler", "true", instances=_SLOTS))
                if (await client.get("filler")).status.running == _SLOTS:
                    return
            await asyncio.sleep(_PAUSE_SECONDS)


async def _for_each(items: Sequence[_Item], call: Callable[[_Item], Awaitable[object]]) -> None:
    async def work(share: Sequence[_Item]) -> None:
        for item in share:
            await call(item)

    await asyncio.gather(*(work(items[first::_CALLERS]) for first in range(_CALLERS)))


async def _time_submissions(clusters: Sequence[Jobs], count: int) -> list[list[float]]:
    milliseconds: list[list[float]] = [[] for _ in clusters]
    for _ in range(count):
        for cluster, samples in zip(clusters, milliseconds, strict=True):
            await asyncio.sleep(_PAUSE_SECONDS)
            start = time.perf_counter()
            await cluster.submit(_JOB)
            samples.append(1000 * (time.perf_counter() - start))
    return milliseconds


def _spread(samples: Sequence[float]) -> Figures:
    return {"median": statistics.median(samples), "p99": percentile(samples, 99)}
