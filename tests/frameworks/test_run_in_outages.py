"""A run loses and repeats nothing when the processes under it die."""

import asyncio
import os
import sys

import pytest

from evenhand.client import read_config
from tests.client.rig import running_agent, two_masters, wait_for_file
from tests.etcd_server import free_ports
from tests.frameworks.background_run import Run
from tests.waiting import eventually

MASTER = """
import asyncio, pathlib, sys
from evenhand.client import write_config
from evenhand.master import Master

async def serve(folder, port):
    master = Master(folder / "master", host="127.0.0.1", port=port)
    await master.start()
    await master.wait_leading()
    write_config(folder / "agent.toml", master.agent_config)
    write_config(folder / "client.toml", master.config)
    await asyncio.Event().wait()

asyncio.run(serve(pathlib.Path(sys.argv[1]), int(sys.argv[2])))
"""
AGENT = """
import asyncio, pathlib, signal, sys
from evenhand.agent import Agent
from evenhand.client import read_config

folder = pathlib.Path(sys.argv[1])
agent = Agent(read_config(folder / "agent.toml"), folder / "agent", resources="cpus:2;mem:1024", gpu_devices=[])
signal.signal(signal.SIGTERM, lambda *_: agent.stop())
asyncio.run(agent.run())
"""


@pytest.fixture
async def spawn(tmp_path):
    processes = []

    async def spawn(program, *arguments):
        processes.append(await asyncio.create_subprocess_exec(sys.executable, "-c", program, tmp_path, *arguments))
        return processes[-1]

    yield spawn
    for process in reversed(processes):
        if process.returncode is None:
            process.terminate()
            await process.wait()


async def kill(process):
    process.kill()
    await process.wait()


def script(folder, steps):
    """Prints a line for each step once the test has made its file, and exits with 7."""
    lines = [f"{wait_for_file(folder / step)}; echo {step} $EVENHAND_TASK_INDEX" for step in steps]
    return "; ".join(["echo start $EVENHAND_TASK_INDEX", *lines, "exit 7"])


def lines_of(steps, copies):
    return sorted(f"{step} {index}" for step in ["start", *steps] for index in range(copies))


async def test_it_rides_out_kill_9_of_the_master_and_of_the_agent(tmp_path, spawn):
    port, steps = str(*free_ports(1)), ["without-master", "without-agent"]
    master = await spawn(MASTER, port)
    await eventually((tmp_path / "client.toml").exists)
    agent = await spawn(AGENT)
    run = Run(None, script(tmp_path, steps), count=3, master=read_config(tmp_path / "client.toml"))
    await eventually(lambda: run.stdout.getvalue().count(b"start") == 2)
    await kill(master)
    (tmp_path / "without-master").touch()
    await spawn(MASTER, port)
    await eventually(lambda: run.stdout.getvalue().count(b"without-master") == 2)
    await kill(agent)
    (tmp_path / "without-agent").touch()
    await spawn(AGENT)
    status, stdout, _ = await run.outcome()
    assert (status, sorted(stdout.decode().splitlines())) == (7, lines_of(steps, 3))


async def test_it_rides_out_a_change_of_leader(tmp_path):
    async with two_masters(tmp_path) as pair, running_agent(pair.agent_config, tmp_path / "agent"):
        run = Run(None, script(tmp_path, ["later"]), count=3, master=pair.config)
        await eventually(lambda: run.stdout.getvalue().count(b"start") == 2)
        await pair.stop_leader()
        (tmp_path / "later").touch()
        status, stdout, stderr = await run.outcome()
    assert (status, sorted(stdout.decode().splitlines()), stderr) == (7, lines_of(["later"], 3), b"")


async def test_input_goes_on_where_it_was_after_the_master_restarts(rig):
    await rig.add_agent()
    reading, writing = os.pipe()
    with open(reading, "rb") as stdin, open(writing, "wb", buffering=0) as pipe:
        run = Run(rig, ["cat"], stdin=stdin)
        pipe.write(b"before\n")
        await eventually(run.stdout.getvalue)
        await rig.stop_master()
        pipe.write(b"during\n")
        pipe.close()
        await rig.start_master()
        assert await run.outcome() == (0, b"before\nduring\n", b"")


async def test_a_run_that_is_stopped_in_an_outage_frees_its_room_afterwards(rig, monkeypatch):
    monkeypatch.setattr("evenhand.frameworks.run.command._STOPPING_SECONDS", 0.1)
    monkeypatch.setattr("evenhand.client.framework._LEAVE_SECONDS", 0.1)
    await rig.add_agent()
    run = Run(rig, "sleep 600", grace_seconds=0.1)
    await rig.running_tasks()
    [framework] = await rig.ask("list_frameworks")
    assert framework.spec.failover_seconds >= 8 * 3600
    rig.proxy.cut(refuse=True)
    run.stop.set()
    assert await run.status == 130 and await rig.running_tasks()
    rig.proxy.refusing = False
    await rig.wait_until_idle()
