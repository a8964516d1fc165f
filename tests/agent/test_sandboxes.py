"""Collecting the folders of forgotten tasks."""

import os
import subprocess

import pytest

from evenhand.agent import sandboxes
from evenhand.model import ErrorCode
from evenhand.model.agent_messages import Forget
from tests.agent.stand_in import WAITER, launch_of
from tests.waiting import eventually


@pytest.fixture
def tasks(tmp_path):
    return lambda: sorted(os.listdir(tmp_path / "work/tasks"))


async def test_only_a_forgotten_task_is_collected_and_it_still_cannot_run_again(master, start_agent, restart, tasks):
    agent = start_agent(keep_sandboxes_seconds=0)
    await agent.wait_registered()
    master.send(launch_of("live", WAITER))
    await master.run("ended", "true")
    await master.run("forgotten", "true")
    master.send(Forget("live"), Forget("forgotten"))
    await eventually(lambda: tasks() == ["ended", "live"])
    await restart(agent, keep_sandboxes_seconds=0)
    master.send(launch_of("forgotten"))
    await master.run("later", "true")
    assert tasks() == ["ended", "later", "live"]
    assert (await master.read("forgotten")).error.code is ErrorCode.NOT_FOUND


async def test_age_counts_from_the_forgetting_across_restarts(master, agent, restart, tasks, tmp_path):
    for name in ("old", "young"):
        await master.run(name, "true")
        master.send(Forget(name))
    await eventually(lambda: not os.listdir(tmp_path / "work/records"))
    os.utime(tmp_path / "work/forgotten/old", (1, 1))
    os.utime(tmp_path / "work/tasks/young", (1, 1))
    await restart(agent)
    await eventually(lambda: "old" not in tasks())
    await master.run("later", "true")
    assert tasks() == ["later", "young"]


async def test_a_nearly_full_disk_takes_the_oldest_until_there_is_room(master, agent, tasks, monkeypatch):
    monkeypatch.setattr(sandboxes, "_LEAST_AGE_SECONDS", 0)
    monkeypatch.setattr(sandboxes.SandboxCollector, "_is_nearly_full", lambda _: "b" in tasks())
    for name in "abc":
        await master.run(name, "true")
    master.send(*map(Forget, "abc"))
    await eventually(lambda: "b" not in tasks())
    await master.run("later", "true")
    assert tasks() == ["c", "later"]


async def test_the_marks_of_collected_tasks_are_bounded(master, start_agent, tmp_path, monkeypatch):
    monkeypatch.setattr(sandboxes, "REMEMBERED_LAUNCHES", 2)
    await start_agent(keep_sandboxes_seconds=0).wait_registered()
    for name in "abc":
        await master.run(name, "true")
        master.send(Forget(name))
    await eventually(lambda: sorted(os.listdir(tmp_path / "work/forgotten")) == ["b", "c"])


def test_a_deep_or_closed_tree_goes_and_no_link_is_followed(tmp_path):
    (tmp_path / "precious").mkdir()
    (tmp_path / "precious/file").touch()
    sandbox = tmp_path / "task/sandbox"
    subprocess.run(["mkdir", "-p", sandbox / ("d/" * 1200)], check=True)
    (sandbox / "d/link").symlink_to(tmp_path / "precious")
    (sandbox / "d").chmod(0)
    sandboxes.remove_tree(tmp_path / "task", lambda: False)
    assert [path.name for path in tmp_path.rglob("*")] == ["precious", "file"]
