"""Construction, connecting, reconnecting and stopping."""

import asyncio
import json
import os
import subprocess
import sys

import pytest

from evenhand.agent import Agent
from evenhand.model import ErrorCode, EvenhandError, Resources, TaskReason, TaskState
from evenhand.model.agent_messages import Forget, Leave, Register
from evenhand.model.events import Closed
from evenhand.wire.agent import write_orders
from tests.agent.stand_in import FOREVER, RESOURCES, is_alive, launch_of
from tests.waiting import eventually

WAITER = f"echo $$; exec sleep {FOREVER}"


async def running_process(master, command=WAITER):
    master.send(launch_of("live", command, grace_seconds=FOREVER))
    [process] = await master.processes("live", 1)
    return process


async def test_it_registers_its_spec(master, start_agent):
    agent = start_agent(attributes={"rack": "01"}, agent_id="one")
    await agent.wait_registered()
    assert master.reports == [Register(agent.spec, [], rejoining=False)]
    assert (agent.spec.id, agent.spec.hostname, agent.spec.attributes) == ("one", "box", {"rack": "01"})
    assert agent.spec.resources == Resources.parse(f"{RESOURCES};gpus:2")


async def test_a_restart_keeps_the_id_and_runs_no_launch_again(master, agent, start_agent, tmp_path):
    await master.run("a", f"echo ran >> {tmp_path}/count")
    agent.stop()
    await agent.running
    master.reports.clear()
    successor = start_agent()
    await successor.wait_registered()
    assert successor.spec.id == agent.spec.id and agent.spec.id.startswith("box-")
    assert "already been used" in (await master.run("a", f"echo ran >> {tmp_path}/count")).message
    assert (tmp_path / "count").read_text() == "ran\n"


async def test_agents_share_a_loop_but_not_a_work_dir(agent, start_agent):
    with pytest.raises(EvenhandError, match="another agent is using"):
        start_agent()
    other = start_agent("other")
    await other.wait_registered()
    assert other.spec.id != agent.spec.id


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"resources": "cpus:many"}, "resources.cpus"),
        ({"resources": "gpus:1e9"}, "resources.gpus"),
        ({"attributes": {"id": "x"}}, "attributes"),
        ({"agent_id": ""}, "id"),
        ({"hostname": "a\nb"}, "hostname"),
        ({"gpu_devices": ["0", "0"]}, "gpu_devices"),
        ({"gpu_devices": ["0,1"]}, "gpu_devices"),
    ],
)
async def test_bad_input_is_refused_and_leaves_the_work_dir_free(start_agent, options, field):
    with pytest.raises(EvenhandError) as refusal:
        start_agent(**options)
    assert (refusal.value.code, refusal.value.field) == (ErrorCode.INVALID, field)
    await start_agent().wait_registered()


async def test_a_bad_address_or_work_dir_is_refused(master, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(EvenhandError, match="HOST:PORT"):
        Agent("not an address", tmp_path, gpu_devices=[])
    with pytest.raises(EvenhandError, match="work_dir: cannot use"):
        Agent(master.address, tmp_path / "file/work", gpu_devices=[])


@pytest.mark.parametrize(("text", "cause"), [('{"version": 2}', "newer"), ("{", "damaged"), ("[]", "damaged")])
async def test_a_newer_or_damaged_id_file_is_refused_and_kept(start_agent, tmp_path, text, cause):
    (tmp_path / "agent.json").write_text(text)
    with pytest.raises(EvenhandError, match=cause):
        start_agent(".")
    assert (tmp_path / "agent.json").read_text() == text


async def test_after_an_outage_it_reports_all_it_has_not_forgotten(master, agent):
    await master.run("forgotten", "true")
    master.send(Forget("forgotten"))
    await master.run("ended", "true")
    process = await running_process(master)
    await master.stop()
    process.terminate()
    await eventually(lambda: not is_alive(process))
    master.reports.clear()
    await master.start()
    register = await master.registration(1)
    reported = {task.launch.launch_id: task.updates for task in register.tasks}
    assert register.rejoining and list(reported) == ["ended", "live"]
    await eventually(lambda: len([*reported["live"], *master.updates("live")]) >= 2)
    assert [update.state for update in [*reported["live"], *master.updates("live")]] == [
        TaskState.RUNNING,
        TaskState.FAILED,
    ]


@pytest.mark.parametrize("cause", ["hang-up", "overload", "malformed order"])
async def test_it_reconnects_and_keeps_its_tasks(master, agent, cause):
    process = await running_process(master)
    if cause == "hang-up":
        master.hang_up()
    elif cause == "overload":
        master.send(Closed(EvenhandError(ErrorCode.OVERLOADED, "too slow")))
    else:
        response = write_orders([launch_of("bad")])
        response.orders[0].launch.task.id = ""
        master.send_raw(response)
    assert [task.launch.launch_id for task in (await master.registration(2)).tasks] == ["live"]
    assert is_alive(process)


async def test_it_waits_for_a_late_master(master, start_agent, caplog):
    await master.stop()
    agent = start_agent()
    await eventually(lambda: "no master answers" in caplog.text)
    await master.start()
    await agent.wait_registered()
    assert not (await master.registration(1)).rejoining


async def test_stop_kills_reports_and_leaves(master, agent):
    process = await running_process(master)
    agent.stop()
    agent.stop()
    await agent.running
    agent.stop()
    *_, ending, last = master.reports
    assert (ending.state, ending.reason, last) == (TaskState.KILLED, TaskReason.AGENT_STOPPED, Leave())
    assert not is_alive(process)


async def test_stop_needs_no_master(master, agent):
    process = await running_process(master)
    await master.stop()
    agent.stop()
    await agent.running
    assert not is_alive(process)


async def test_stop_before_run(start_agent):
    agent = start_agent()
    agent.stop()
    await agent.running
    with pytest.raises(EvenhandError, match="stopped before it registered"):
        await agent.wait_registered()


async def test_stop_while_the_master_says_nothing(tmp_path):
    connections = []
    async with await asyncio.start_server(lambda _, writer: connections.append(writer), "127.0.0.1", 0) as server:
        agent = Agent(f"127.0.0.1:{server.sockets[0].getsockname()[1]}", tmp_path, gpu_devices=[])
        running = asyncio.create_task(agent.run())
        await eventually(lambda: connections)
        agent.stop()
        assert await running is None
        for connection in connections:
            connection.close()


async def test_cancelling_run_kills_the_tasks(master, agent):
    process = await running_process(master)
    agent.running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await agent.running
    assert not is_alive(process)


@pytest.mark.parametrize("code", [ErrorCode.REMOVED, ErrorCode.REPLACED, ErrorCode.INVALID, ErrorCode.CONFLICT])
async def test_a_final_refusal_kills_the_tasks_and_is_raised(master, agent, code):
    process = await running_process(master)
    master.send(Closed(EvenhandError(code, "go away")))
    with pytest.raises(EvenhandError, match="go away") as refusal:
        await agent.running
    assert refusal.value.code is code
    assert not is_alive(process)
    assert len(master.received(Register)) == 1


async def test_wait_registered_raises_a_refusal(master, start_agent):
    master.greeting = Closed(EvenhandError(ErrorCode.CONFLICT, "the id is taken"))
    with pytest.raises(EvenhandError, match="the id is taken"):
        await start_agent().wait_registered()


async def test_a_task_finishes_without_its_agent(master, tmp_path):
    program = "import asyncio, pathlib, sys; from evenhand.agent import Agent; "
    program += "asyncio.run(Agent(sys.argv[1], pathlib.Path(sys.argv[2]), gpu_devices=[]).run())"
    with subprocess.Popen([sys.executable, "-c", program, master.address, tmp_path]) as agent:
        try:
            await master.registration(1)
            command = f"echo $PPID; until [ -e {tmp_path}/go ]; do sleep 0.01; done; echo alone; exit 6"
            supervisor = await running_process(master, command)
        finally:
            agent.kill()
            agent.wait()
            (tmp_path / "go").touch()
    await eventually(lambda: not is_alive(supervisor))
    status = json.loads((tmp_path / "tasks/live/status").read_text())
    assert os.waitstatus_to_exitcode(status["wait_status"]) == 6
    assert (tmp_path / "tasks/live/stdout").read_text().endswith("alone\n")
