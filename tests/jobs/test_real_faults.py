"""A full disk, a step of the clock, a restored master and an outage, with real processes."""

import asyncio
import contextlib
import dataclasses
import socket
import time

import pytest

from evenhand.cli.jobs.calling import Poller
from evenhand.client import Operator
from evenhand.frameworks.jobs import InstanceState, Jobs, JobSpec, JobState
from evenhand.frameworks.jobs.server import JobsServer
from evenhand.master import Master
from evenhand.model import AgentSpec, ErrorCode, EvenhandError, Principal, Resources, TokenKind
from evenhand.simulator.agents import SimulatedAgent
from evenhand.store import open_store
from evenhand.store.backup import restore
from evenhand.wire.dialing import dial
from tests.disks import fill, small_disk
from tests.jobs.sites import NEVER, SMALL, refusal, state_of
from tests.waiting import eventually


async def refused_for_the_disk(jobs):
    """SQLite can reuse its log for a while. Returns the name of the first job that is refused."""
    for number in range(100):
        try:
            await jobs.submit(JobSpec(f"j{number}", "x" * 50_000, resources=NEVER))
        except EvenhandError as error:
            assert (error.code, "disk" in error.message) == (ErrorCode.NOT_STORED, True), error
            return f"j{number}"
    raise AssertionError("the disk took every job")


@pytest.mark.parametrize("restarts", [False, True])
async def test_on_a_full_disk_jobs_are_read_and_not_changed_until_it_has_room(site, tmp_path, restarts):
    jobs, gate = site.jobs, tmp_path / "gate"
    script = f"echo started >> {tmp_path}/log; echo hello; until [ -e {gate} ]; do sleep 0.02; done"
    with small_disk(tmp_path / "disk") as disk:
        site.folder = disk / "jobs"
        async with contextlib.AsyncExitStack() as server:
            await server.enter_async_context(site.server())
            await jobs.submit(JobSpec("work", script, instances=2, resources=Resources.of(cpus=2, mem=32)))
            await state_of(jobs, "work", JobState.RUNNING)
            if restarts:
                await server.aclose()
            filler = fill(disk)
            if restarts:
                await server.enter_async_context(site.server())
            refused = await refused_for_the_disk(jobs)

            assert refused not in [job.name for job in await jobs.list(include_ended=True)]
            assert (await refusal(jobs.kill("work"))).code is ErrorCode.NOT_STORED
            assert (await jobs.apply(JobSpec("plan", "true"), dry_run=True)).plan.changed and await jobs.backup()
            gate.touch()

            async def has_one_finished():
                details = await jobs.get("work", explain=True)
                return details.status.finished and details

            details = await eventually(has_one_finished)
            assert str(disk) in details.status.blocked and details.instances[1].state is InstanceState.PENDING
            task = details.instances[0]
            assert [data async for data in site.operator.read_log(task.launch_id, agent=task.agent_id)] == [b"hello\n"]
            assert await site.operator.list_offers() == []

            filler.unlink()
            if restarts:
                await jobs.submit(JobSpec("at-once", "true", resources=SMALL))
            assert (await state_of(jobs, "work", JobState.FINISHED)).status.blocked == ""
    assert (tmp_path / "log").read_text() == "started\n" * 2


async def test_a_step_of_the_wall_clock_kills_no_young_task_and_stretches_no_delay(site, monkeypatch):
    """Stepping `time.time` itself would set gRPC's deadlines against the true clock, which no real step does."""
    jobs, wall = site.jobs, time.time

    def step(seconds):
        monkeypatch.setattr("evenhand.frameworks.jobs.clock.MachineClocks.wall", lambda _: wall() + seconds)

    async def is_delayed():
        return (await jobs.get("retried")).instances[0].state is InstanceState.DELAYED

    async with site.server():
        await jobs.submit(JobSpec("limited", "exec sleep 600", resources=SMALL, time_limit_seconds=600))
        await state_of(jobs, "limited", JobState.RUNNING)
        step(3600)
        await jobs.submit(JobSpec("retried", "exit 1", resources=SMALL, retries=1))
        await eventually(is_delayed)
        step(-3600)
        ended_at = (await state_of(jobs, "retried", JobState.FAILED)).status.ended_at
        assert ended_at == pytest.approx(wall() - 3600, abs=600)
    step(7200)
    async with site.server():
        await jobs.submit(JobSpec("later", "true", resources=SMALL))
        await state_of(jobs, "later", JobState.FINISHED)
        assert [each.state for each in (await jobs.get("limited")).instances] == [InstanceState.RUNNING]


async def test_a_real_task_gets_the_default_memory_and_the_users_port(site):
    async with site.server():
        await site.jobs.submit(JobSpec("env", "echo $EVENHAND_RESOURCES $PORT", ports=1, env={"PORT": "8080"}))
        details = await state_of(site.jobs, "env", JobState.FINISHED)
    [task] = details.instances
    output = b"".join([data async for data in site.operator.read_log(task.launch_id, agent=task.agent_id)])
    assert b"mem:512" in output and output.endswith(b" 8080\n")
    assert details.status.resources == task.resources == Resources.of(cpus=1, mem=512)


async def test_jobs_and_their_watchers_outlast_a_master_that_is_restored_from_before_their_token(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("evenhand.frameworks.jobs.client._RETRY_SECONDS", 0.5)
    ann = Principal("ann", roles=["eng"], user="ann")
    async with contextlib.AsyncExitStack() as parts:
        reservation = parts.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        port = reservation.getsockname()[1]
        first = await parts.enter_async_context(contextlib.AsyncExitStack())
        admin = (await first.enter_async_context(Master(tmp_path / "master", port=port))).config
        operator, jobs = [await parts.enter_async_context(client(admin)) for client in (Operator, Jobs)]
        delegate = dataclasses.replace(admin, token=await operator.create_token(Principal("jobs", TokenKind.DELEGATE)))
        await parts.enter_async_context(JobsServer(delegate, tmp_path / "jobs"))
        backup = await operator.backup()
        async with Jobs(dataclasses.replace(admin, token=await operator.create_token(ann))) as anns:
            await anns.submit(JobSpec("work", "true", role="eng", instances=20))
        poller = Poller(jobs, "work")
        await poller.get()

        await first.aclose()
        asking = asyncio.create_task(poller.get())
        await eventually(lambda: "Waiting for an answer" in capsys.readouterr().err)
        await restore(store := open_store(tmp_path / "master"), backup, replace=True)
        await store.close()
        master = await parts.enter_async_context(Master(tmp_path / "master", port=port))
        assert (await asking).status.id == "ann/work@1"
        agent = SimulatedAgent(AgentSpec("a", Resources.of(cpus=4, mem=512)), task_seconds=0)
        attached = asyncio.create_task(agent.attach(await parts.enter_async_context(await dial(master.agent_config))))
        parts.callback(attached.cancel)

        async def blocked():
            return (await poller.get()).status.blocked

        assert await eventually(blocked) == "'ann' has no user or admin token"
        await operator.create_token(ann)
        assert (await state_of(jobs, "ann/work", JobState.FINISHED, JobState.FAILED)).status.finished == 20
        await jobs.submit(JobSpec("work", "true"))
        assert (await poller.get()).status.id == "ann/work@1"
