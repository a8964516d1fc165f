"""The task, framework, agent and offer commands."""

import asyncio
import json

from evenhand.client import Framework, read_config
from evenhand.model import Demand, Resources
from tests.cli.shell import finish
from tests.local.processes import alive, lingering_command, processes_in
from tests.waiting import wait_until


def running_task(user, *flags):
    run = user.start("run", *flags, "sh", "-c", lingering_command(user.home / "pids"))
    processes = processes_in(user.home / "pids")
    (task,) = wait_until(lambda: [task for task in user.json("task", "list") if task["state"] == "running"])
    return run, task, processes


def test_a_task_is_listed_followed_and_killed(user):
    run, task, processes = running_task(
        user, "--name", "[red]job", "--role", "eng", "--ports", 1, "--where", "id=agent-1"
    )
    assert task == task | {
        "framework_name": "[red]job",
        "role": "eng",
        "agent_id": "agent-1",
        "resources": {"cpus": 1, "mem": 1024, "ports": [[31000, 31000]]},
        "exit_code": None,
        "owner": "admin",
    }
    assert set(task) >= {"id", "framework_id", "reason", "message", "signal", "command", "launched_at", "updated_at"}
    assert task["healthy"] is None
    _, row = user.output("task", "list", "--role", "eng").splitlines()
    assert {task["launch_id"], "[red]job", "admin", "eng", "agent-1", "running"} <= set(row.split())
    assert user.json("task", "list", "--agent", "agent-2") == []

    following = user.start("task", "logs", "--follow", task["launch_id"])
    assert following.stdout.readline() == "started\n"
    user.output("task", "kill", task["launch_id"])
    assert (finish(following).returncode, finish(run).returncode) == (0, 143)
    assert not alive(processes)
    assert "already ended" in user.output("task", "kill", task["launch_id"])


def test_an_ended_tasks_logs_can_be_read_and_its_command_is_shown_harmlessly(user):
    user.run("run", "--name", "logged", "sh", "-c", "echo é; echo err >&2; exit 3 # \x1b[2J\n")
    (task,) = user.json("task", "list", "--all", "--framework", "logged")
    assert (task["state"], task["exit_code"]) == ("failed", 3)
    assert user.output("task", "logs", task["launch_id"]) == "é\n"
    assert user.json("task", "logs", "--stderr", task["launch_id"]) == {"text": "err\n"}
    assert json.loads(user.output("task", "logs", "--json", "-f", task["launch_id"])) == {"text": "é\n"}
    _, row = user.output("task", "list", "--all", "--framework", "logged").splitlines()
    assert "failed(3)" in row and "\\x1b[2J\\n" in row


def test_a_run_is_stopped_at_its_time_limit_which_the_list_shows(user):
    result = user.run("run", "--name", "brief", "--time-limit", "200ms", "sleep", 600)
    assert result.returncode == 124
    assert result.stderr.endswith("brief passed its time limit of 200ms: give it a longer --time-limit\n")
    header, row = user.output("task", "list", "--all", "--framework", "brief").splitlines()
    assert "LIMIT" in header and {"failed(time_limit)", "200ms"} <= set(row.split())
    for bad in ("soon", "366d"):
        assert "--time-limit: " in user.error("run", "--time-limit", bad, "true")


def test_an_unknown_name_is_an_error(user):
    for command in (["task", "logs"], ["task", "kill"], ["agent", "drain"], ["framework", "teardown"]):
        assert "nobody" in user.error(*command, "nobody", status=1)


def test_a_framework_is_listed_and_torn_down(user):
    run, task, processes = running_task(user, "--name", "job", "--cpus", 4, "--count", 3, "--where", "id=agent-1")
    (framework,) = user.json("framework", "list")
    entry = {"shape": {"cpus": 4, "mem": 4096}, "constraints": ["id=agent-1"], "count": 2, "open": 2}
    assert framework == framework | {"id": task["framework_id"], "name": "job", "roles": ["*"], "connected": True}
    assert entry.items() <= framework["demand"][0]["entries"][0].items()
    assert framework["owner"] == "admin"
    _, row = user.output("framework", "list").splitlines()
    assert row.split() == [framework["id"], "job", "admin", "*", "connected", "1", "2", "cpus:4", "mem:4Gi"]
    user.output("framework", "teardown", "job")
    assert finish(run).returncode == 1
    wait_until(lambda: not alive(processes))


def test_a_gpu_is_disabled_under_its_task_and_enabled(user):
    running_task(user, "--where", "id=agent-2", "--gpus", "0.25")
    assert " 1:0.25 " in user.output("task", "list")
    disabled = user.output("agent", "disable-gpu", "agent-2", "1", "--reason", "ECC errors")
    try:
        assert disabled == "GPU 1 of agent-2 is disabled: ECC errors (its tasks run on)\n"
        assert user.output("agent", "list").endswith(" GPU 1 disabled: ECC errors\n")
        assert user.output("agent", "gpus").split()[-6:] == ["agent-2", "1", "disabled", "0.25", "ECC", "errors"]
        [gpu] = user.json("agent", "gpus", "agent-2")
        assert (gpu["agent_id"], gpu["state"], gpu["used"]) == ("agent-2", "disabled", 0.25)
        assert "has no GPU '7': its GPUs are 1" in user.error("agent", "enable-gpu", "agent-2", "1", "7", status=1)
    finally:
        assert user.output("agent", "enable-gpu", "agent-2", "1") == "GPU 1 of agent-2 is active\n"


def test_a_gpu_that_is_set_aside_for_one_owner_is_listed_until_it_is_enabled(user):
    try:
        for _ in range(3):
            assert user.run("run", "--where", "id=agent-2", "--gpus", 1, "false").returncode == 1
        words = "set aside for 'admin' (3 runs in a row of one command failed on it at once; next try after 10m)"
        assert user.output("agent", "list").endswith(f" GPU 1 {words}\n")
        [gpu] = user.json("agent", "gpus", "agent-2")
        assert (gpu["state"], gpu["reason"]) == ("active", words)
    finally:
        assert user.output("agent", "enable-gpu", "agent-2", "1") == "GPU 1 of agent-2 is active\n"


def test_an_agent_is_listed_drained_and_activated(user):
    run, _, _ = running_task(user, "--where", "id=agent-2")
    agent = user.json("agent", "list")[1]
    assert agent == {
        "id": "agent-2",
        "hostname": agent["hostname"],
        "state": "active",
        "connected": True,
        "resources": {"cpus": 4, "mem": 4096, "disk": 1024, "gpus": 1, "ports": [[31005, 31009]]},
        "reservations": {},
        "attributes": {"rack": "01"},
        "used": {"cpus": 1, "mem": 1024},
        "offered": {},
        "tasks": 1,
        "drain_deadline": None,
        "shard": None,
        "problem": None,
        "gpu_failure": None,
        "draining": False,
        "drain_reason": None,
        "gpus": [
            {"id": "1", "uuid": None, "model": None, "memory_mib": 0, "state": "active", "used": 0, "reason": None}
        ],
    }
    assert user.output("agent", "list").split()[-6:] == ["active", "1", "1/4", "1Gi/4Gi", "0/1", "rack:01"]
    refusal = user.error("agent", "remove", "agent-2", status=1)
    assert refusal.count("--force") == 1
    drained = user.output("agent", "drain", "agent-2", "--reason", "[b]new fans")
    assert drained == "agent-2 is draining: 1 task may go on with no deadline\n"
    assert user.output("agent", "list").endswith(" [b]new fans\n")
    assert user.json("agent", "list")[1]["drain_deadline"] is None
    assert "Infinity" not in user.output("why", "agent-2", "--json")
    user.output("agent", "drain", "agent-2", "--deadline", 0)
    assert any("was killed because its agent was drained" in line for line in run.stderr)
    assert user.output("agent", "activate", "agent-2") == "agent-2 is active\n"
    wait_until(lambda: [task["id"] for task in user.json("task", "list")] == ["run-sh.2"])


async def test_an_unanswered_offer_is_listed(user):
    async with Framework("idler", master=read_config(user.config_path)) as framework:
        await framework.request([Demand("work", Resources.of(cpus=0.1), count=1)])
        offer = await anext(framework)
        (listed,) = await asyncio.to_thread(user.json, "offer", "list")
        table = await asyncio.to_thread(user.output, "offer", "list")
    assert listed == listed | {"id": offer.id, "framework_name": "idler", "entries": {"work": 1}}
    assert str(listed["resources"]["cpus"]) == "0.1"
    assert {offer.id, "idler", "cpus:0.1"} <= set(table.split())
