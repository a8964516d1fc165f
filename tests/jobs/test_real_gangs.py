"""Gangs of real processes on two agents."""

import asyncio

import pytest

from evenhand.client import Operator
from evenhand.frameworks.jobs import InstanceState, Jobs, JobSpec, JobState
from evenhand.frameworks.jobs.core.effects import Accept
from evenhand.frameworks.jobs.server.disk import Disk
from evenhand.frameworks.jobs.server.dispatcher import Dispatcher
from evenhand.local import LocalCluster
from evenhand.model import TokenKind
from tests.jobs.sites import SMALL, Site, state_of
from tests.waiting import eventually


@pytest.fixture
async def site(tmp_path):
    resources = [f"cpus:1;mem:256;ports:[{first}-{first + 3}]" for first in (31210, 31220)]
    async with LocalCluster(resources=resources) as cluster, Operator(cluster.config) as operator:
        site = Site(cluster, operator, tmp_path / "jobs")
        site.delegate = await site.config("jobs", TokenKind.DELEGATE)
        async with Jobs(cluster.config) as site.jobs:
            yield site


def gang(tmp_path, script, **settings):
    """Each member first adds its attempt and rank to the file `starts`."""
    command = f"echo $EVENHAND_TASK_ATTEMPT:$RANK >> starts; {script}"
    return JobSpec("work", command, instances=4, gang=True, per_agent=2, resources=SMALL, cwd=str(tmp_path), **settings)


def starts(tmp_path):
    path = tmp_path / "starts"
    return sorted(path.read_text().split()) if path.exists() else []


def until(condition):
    return f"until {condition}; do sleep 0.02; done"


async def test_one_failure_runs_all_again_even_a_member_that_had_finished(site, tmp_path):
    first = f"case $RANK in 0) ;; 2) {until('[ -e gate ]')}; exit 3;; *) exec sleep 600;; esac"
    async with site.server():
        await site.jobs.submit(gang(tmp_path, f"[ $EVENHAND_TASK_ATTEMPT = 2 ] || {first}", retries=1))

        async def is_under_way():
            return (await site.jobs.get("work")).status.finished == 1 and len(starts(tmp_path)) == 4

        await eventually(is_under_way)
        (tmp_path / "gate").touch()
        details = await state_of(site.jobs, "work", JobState.FINISHED, JobState.FAILED)
    assert [(each.state, each.launches) for each in details.instances] == [(InstanceState.FINISHED, 2)] * 4
    assert len({each.agent_id for each in details.instances}) == 2
    assert starts(tmp_path) == [f"{attempt}:{rank}" for attempt in (1, 2) for rank in range(4)]


@pytest.mark.parametrize("is_sent", [False, True])
async def test_a_restart_in_the_middle_of_a_launch_leaves_one_whole_gang(site, tmp_path, monkeypatch, is_sent):
    """The first server has stored the launch, and neither stores nor sends anything after it."""
    perform, write, launched = Dispatcher.perform, Disk.write, asyncio.Event()

    def perform_until_launch(dispatcher, action):
        if not launched.is_set() and (is_sent or not isinstance(action, Accept)):
            perform(dispatcher, action)
        if isinstance(action, Accept):
            launched.set()

    async def write_until_launch(disk, change):
        if not launched.is_set():
            await write(disk, change)

    with monkeypatch.context() as patches:
        patches.setattr(Dispatcher, "perform", perform_until_launch)
        patches.setattr(Disk, "write", write_until_launch)
        async with site.server():
            await site.jobs.submit(gang(tmp_path, until("[ -e gate ]")))
            await eventually(lambda: launched.is_set() and len(starts(tmp_path)) == (4 if is_sent else 0))
    async with site.server():
        await state_of(site.jobs, "work", JobState.RUNNING)
        (tmp_path / "gate").touch()
        details = await state_of(site.jobs, "work", JobState.FINISHED, JobState.FAILED)
    assert (details.status.finished, starts(tmp_path)) == (4, ["1:0", "1:1", "1:2", "1:3"])
    assert all(each.ports for each in details.instances)
