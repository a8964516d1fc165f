"""What `--csv` prints is what the simulation reads."""

import asyncio
import contextlib
import csv
import dataclasses
import json

from evenhand.client import Framework
from evenhand.local import LocalCluster
from evenhand.model import (
    AgentSpec,
    AgentState,
    AgentStatus,
    Demand,
    Offer,
    Resources,
    TaskOptions,
    TaskSpec,
    TaskState,
    TaskStatus,
    TaskUpdate,
)
from evenhand.model.gangs import GangMember
from evenhand.simulator.inputs import read_workload
from evenhand.simulator.inputs.own_format import machines_csv, tasks_csv
from evenhand.simulator.workload import Gang
from tests.cli.shell import Shell

SHAPE = Resources.parse("cpus:1.125;mem:100.5;licences:1")
FORMULA = '=HYPERLINK("x,y";+1)'


async def test_a_live_cluster_is_exported_and_read_back(tmp_path):
    resources = "cpus:4;mem:4Gi;disk:1Gi;gpus:0;cpus(ads):2;licences:3;ports:[31000-31009]"
    async with (
        LocalCluster(resources=[resources], attributes={"rack": "01"}) as cluster,
        Framework(FORMULA, roles=["eng/ml"], master=cluster.config) as framework,
    ):
        await framework.request([Demand("d", SHAPE, 2, ports=1, preemptible=True)])
        commands, awaited = {"-ends": "true", "@stays": "exec sleep 600"}, {"-ends": "finished", "@stays": "running"}
        async for event in framework:
            if isinstance(event, Offer):
                await framework.accept(event, [TaskSpec(*commands.popitem()) for _ in range(event.entries["d"])])
            elif isinstance(event, TaskUpdate) and awaited.get(event.task_id) == event.state.value:
                del awaited[event.task_id]
                if not awaited:
                    break
        with contextlib.closing(Shell(tmp_path)) as shell:
            shell.env["EVENHAND_CONFIG"] = str(cluster.config_path)
            for noun in ("task", "agent"):
                (tmp_path / noun).write_text(await asyncio.to_thread(shell.output, noun, "list", "--csv"))
            assert "either --json or --csv" in await asyncio.to_thread(shell.error, "task", "list", "--csv", "--json")

    workload = read_workload(tmp_path / "task", tmp_path / "agent")
    assert [(task.role, task.shape, task.preemptible) for task in workload.tasks] == [("eng/ml", SHAPE, True)] * 2
    assert [(each.resources, each.attributes) for each in workload.machines] == [
        (Resources.parse(resources), {"rack": "01"})
    ]
    assert "For 1 task still running" in " ".join(workload.notes) and not workload.skipped
    assert {
        task.role for task in read_workload(tmp_path / "task", tmp_path / "agent", role_column="framework").tasks
    } == {FORMULA}
    cells = [cell for row in csv.reader((tmp_path / "task").read_text().splitlines()) for cell in row]
    assert not [cell for cell in cells if cell.startswith(tuple("=+-@"))]


def status(launch_id, state, launched_at, updated_at, limit=0):
    update = TaskUpdate("t", state, launch_id, time=updated_at)
    return TaskStatus(
        update, "f", "f", "eng", ["true"], SHAPE, launched_at, "ann", options=TaskOptions(time_limit_seconds=limit)
    )


def test_exports_can_be_appended_to_one_file(tmp_path):
    first = [status("a", TaskState.RUNNING, 1000.25, 1001), status("b", TaskState.DROPPED, 1002, 1002)]
    second = [status("c", TaskState.RUNNING, 1010, 1011), status("a", TaskState.FAILED, 1000.25, 1030)]
    (tmp_path / "tasks").write_text(tasks_csv(first, now=1005) + tasks_csv(second, now=1100))
    workload = read_workload(tmp_path / "tasks", [AgentSpec("m", SHAPE)])
    assert [(task.arrival, task.duration) for task in workload.tasks] == [(0, 29.75), (9.75, 90)]
    assert [(each.cause, each.lines) for each in workload.skipped] == [
        ("a later row has the same launch_id", (2,)),
        ("its state says that it never started", (3,)),
        ("it repeats the header", (4,)),
    ]


async def test_a_live_clusters_gang_is_listed_and_read_back_as_one(tmp_path):
    async with LocalCluster(
        resources=["cpus:4;mem:4Gi;ports:[31010-31019]", "cpus:4;mem:4Gi;ports:[31020-31029]"], attributes={"rack": "a"}
    ) as cluster:
        with contextlib.closing(Shell(tmp_path)) as shell:
            shell.env["EVENHAND_CONFIG"] = str(cluster.config_path)

            async def output(line):
                return await asyncio.to_thread(shell.output, *line.split())

            await output("run --gang --count 3 --per-agent 2 --same rack -- true")
            await output("run -- true")
            for noun in ("task", "agent"):
                (tmp_path / noun).write_text(await output(f"{noun} list --csv"))
            listed, table = json.loads(await output("task list --all --json")), await output("task list --all")

    workload = read_workload(tmp_path / "task", tmp_path / "agent")
    assert [task.gang for task in workload.tasks] == [Gang(3, 2, "rack"), None] and not workload.skipped
    by_rank = {task["gang"]["rank"]: task for task in listed if task["gang"]}
    shared = {"gang_id": by_rank[0]["launch_id"], "size": 3, "per_agent": 2, "same": "rack"}
    assert [by_rank[rank]["gang"] for rank in range(3)] == [shared | {"rank": rank} for rank in range(3)]
    assert "GANG" in table.split() and table.split().count(shared["gang_id"]) == 1 + 3


def member(gang_id, rank, state, updated_at, **changes):
    task = status(f"{gang_id}{rank}", state, 1000, updated_at)
    return dataclasses.replace(task, gang=GangMember(f"{gang_id}0", rank, 2), **changes)


def replayed(tmp_path, text):
    (tmp_path / "tasks").write_text(text)
    return read_workload(tmp_path / "tasks", [AgentSpec("m", SHAPE)])


def test_a_gang_lasts_until_its_last_member_ends_and_counts_once_in_appended_exports(tmp_path):
    first = tasks_csv([member("a", 0, TaskState.FINISHED, 1002), member("a", 1, TaskState.RUNNING, 1001)], now=1005)
    workload = replayed(tmp_path, first)
    assert [(task.gang, task.duration) for task in workload.tasks] == [(Gang(2), 5)]
    assert "For 1 task still running" in " ".join(workload.notes)
    # The master has forgotten rank 0 by now.
    workload = replayed(tmp_path, first + tasks_csv([member("a", 1, TaskState.FINISHED, 1030)], now=1100))
    assert [(task.gang, task.duration) for task in workload.tasks] == [(Gang(2), 30)]


def test_a_gang_is_skipped_only_if_no_member_started(tmp_path):
    tasks = [member("a", 0, TaskState.DROPPED, 1000), member("a", 1, TaskState.KILLED, 1003)]
    tasks += [member("b", rank, TaskState.DROPPED, 1000) for rank in range(2)]
    workload = replayed(tmp_path, tasks_csv(tasks, now=1005))
    assert [(task.gang, task.duration) for task in workload.tasks] == [(Gang(2), 3)]
    assert [each.cause for each in workload.skipped] == ["its state says that it never started"]


def test_unlike_members_are_exported_with_the_most_that_any_has(tmp_path):
    sizes = map(Resources.parse, ("cpus:2;mem:64", "cpus:1;mem:128;gpus:1"))
    tasks = [member("a", rank, TaskState.FINISHED, 1001, resources=size) for rank, size in enumerate(sizes)]
    [task] = replayed(tmp_path, tasks_csv(tasks, now=1005)).tasks
    assert task.shape == Resources.parse("cpus:2;mem:128;gpus:1")


def test_owners_and_time_limits_are_exported(tmp_path):
    limits = [0, 1.25, 30 * 86400]
    launches = [status(f"l{limit}", TaskState.FINISHED, 1000, 1001, limit) for limit in limits]
    (tmp_path / "tasks").write_text(tasks_csv(launches, now=1005))
    workload = read_workload(tmp_path / "tasks", [AgentSpec("m", SHAPE)])
    assert [(task.owner, task.time_limit) for task in workload.tasks] == [("ann", limit) for limit in limits]


def test_odd_machines_read_back_unchanged_but_for_attributes_that_cannot_be_written(tmp_path):
    def spec(**more):
        return AgentSpec(" =a, 'b' ", Resources.parse("cpus:0.001;zones:{a,b}"), "'h;-1", {"-k": "é:1", **more})

    (tmp_path / "machines").write_text(
        machines_csv([AgentStatus(spec(bad="x;y:z"), AgentState.DRAINED, True, {}, {}, 0, 0)])
    )
    (tmp_path / "tasks").write_text("role,arrival,duration,cpus\na,0,1,1\n")
    workload = read_workload(tmp_path / "tasks", tmp_path / "machines")
    assert workload.machines == [spec()] and "drained or unreachable" in workload.notes[-1]
