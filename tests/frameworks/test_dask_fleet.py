"""The framework behind a Dask cluster, on a real Evenhand cluster, with `sleep` for workers and the test for Dask."""

import asyncio
import contextlib
import dataclasses
import itertools

import pytest

from evenhand.agent.core import state
from evenhand.agent.core.endings import Change
from evenhand.frameworks.attempts import TaskTemplate
from evenhand.model import Resources, TaskReason, TaskState
from evenhand.model.backoff import Backoff
from tests.frameworks.refusing import refuse_users
from tests.waiting import PATIENCE_SECONDS, eventually

pytest.importorskip("distributed", reason="the extra `dask` is not installed")

from evenhand.frameworks.dask import fleet as fleet_module
from evenhand.frameworks.dask.fleet import Dask, Fleet
from evenhand.frameworks.dask.worker_template import WorkerTemplate


@contextlib.asynccontextmanager
async def fleet_of(rig, workers, retire=None, config=None, role="science", **options):
    names = (f"worker-{number}" for number in itertools.count())

    def replace(_):
        asyncio.get_running_loop().call_soon(fleet.add, successor := next(names), "nowhere")
        return successor

    template = TaskTemplate("dask", ["sleep", "600"], role=role, resources=Resources.of(cpus=1, mem=64), **options)
    fleet = Fleet(Dask(replace, retire, pytest.fail), config or rig.config, WorkerTemplate(template, {}, {}))
    await fleet.start()
    for name in itertools.islice(names, workers):
        fleet.add(name, "nowhere")
    try:
        yield fleet
    finally:
        await fleet.close()


async def test_a_dropped_worker_is_replaced_only_after_a_delay(rig, monkeypatch):
    monkeypatch.setattr(
        state, "_port_refusal", lambda *_: Change(TaskState.DROPPED, TaskReason.DOES_NOT_FIT, "no ports")
    )
    monkeypatch.setattr(fleet_module, "_POLICY", dataclasses.replace(fleet_module._POLICY, backoff=Backoff(600, 600)))
    await rig.add_agent()
    async with fleet_of(rig, 1) as fleet:
        await eventually(lambda: "after a delay" in fleet.why_waiting)
        assert fleet.why_waiting.endswith("dropped: no ports") and fleet.unlaunched == ["worker-1"]


@pytest.mark.parametrize(("limit", "is_endless"), [(0, True), (600, False)])
async def test_workers_are_endless_unless_they_have_a_time_limit(rig, limit, is_endless):
    async with fleet_of(rig, 1, time_limit_seconds=limit) as fleet:
        await eventually(lambda: fleet.why_waiting)
        [explanation] = await rig.ask("why", "dask")
        [waiting] = explanation.waiting
        assert (waiting.demand.endless, waiting.demand.time_limit_seconds) == (is_endless, limit)


async def test_a_worker_that_has_served_its_time_is_replaced_without_a_delay(rig, monkeypatch):
    monkeypatch.setattr(fleet_module, "_POLICY", dataclasses.replace(fleet_module._POLICY, backoff=Backoff(600, 600)))
    await rig.add_agent()
    async with fleet_of(rig, 1, time_limit_seconds=0.5) as fleet:
        await eventually(lambda: not fleet.unlaunched)
        fleet.note_joined("worker-0")
        await eventually(lambda: "worker-1 on agent-1 passed its time limit of 500ms" in fleet.why_waiting)


async def test_drained_workers_that_refuse_each_other_retire_in_turns(rig, monkeypatch):
    monkeypatch.setattr(fleet_module, "_RETRY_SECONDS", 0)
    retiring, retired = set(), []

    async def retire(name):
        """As in Dask, only a worker that is neither retiring nor gone takes data."""
        retiring.add(name)
        await asyncio.sleep(0)
        has_taker = len(retiring) == 1 and not retired
        await asyncio.sleep(0)
        retiring.remove(name)
        retired.extend([name] * has_taker)
        return has_taker

    await rig.add_agent()
    async with fleet_of(rig, 2, retire) as fleet:
        tasks = await rig.running_tasks(2)
        for task in tasks:
            fleet.note_joined(task.update.task_id)
        await rig.ask("drain_agent", tasks[0].update.agent_id)
        await eventually(lambda: retired)
        [last] = await rig.running_tasks(1)
        assert {*retired, last.update.task_id} == {"worker-0", "worker-1"}


async def test_closing_does_not_wait_for_workers_while_the_master_is_down(rig, monkeypatch):
    monkeypatch.setattr(fleet_module, "_CLOSE_SECONDS", 600)
    monkeypatch.setattr("evenhand.client.framework._LEAVE_SECONDS", 0.01)
    await rig.add_agent()
    async with asyncio.timeout(PATIENCE_SECONDS), fleet_of(rig, 1):
        await rig.running_tasks(1)
        await rig.stop_master()


async def test_workers_avoid_an_agent_that_refuses_their_user_and_say_so_if_no_other_is_left(rig, monkeypatch):
    refuse_users(monkeypatch, "agent-1")
    await rig.add_agent()
    async with fleet_of(rig, 1, config=await rig.user(), role=None) as fleet:
        assert "no such user" in str(await eventually(lambda: fleet.error))
        await rig.add_agent()
        [task] = await rig.running_tasks()
        assert (task.update.agent_id, task.role) == ("agent-2", "eng")
