"""A machine dies under a gang, with all its processes."""

import asyncio
import contextlib
import importlib.util
import signal
import sys

import psutil
import pytest

from evenhand.client import Operator
from evenhand.model import Resources, TaskState
from tests.client.rig import wait_for_file
from tests.frameworks.background_run import Run
from tests.waiting import eventually

pytestmark = pytest.mark.timeout(300)

# It reduces over and over, until every rank has seen the file `enough`.
TRAIN = """
import os, pathlib, sys, time
import torch, torch.distributed as dist

folder, team = pathlib.Path(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo")
while True:
    values = torch.tensor([dist.get_rank() + 1, (folder / "enough").exists()])
    dist.all_reduce(values)
    (folder / f"{team}-{dist.get_rank()}.reduced").touch()
    if values[1] == dist.get_world_size():
        break
    time.sleep(0.05)
print(os.environ["EVENHAND_AGENT_ID"], os.environ["EVENHAND_TASK_ATTEMPT"], values[0].item())
dist.destroy_process_group()
"""
# Importing PyTorch three times over is slow on a busy machine.
SLOW_SECONDS = 120


def power_off(agent):
    """All its processes are frozen first, so that none can report the end of another."""
    processes = psutil.Process(agent.pid).children(recursive=True)
    agent.freeze()
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    agent.kill()


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="torch is not installed: run `make install-recipes`")
async def test_training_starts_again_and_finishes_beside_a_rival(cluster, tmp_path):
    await cluster.start(agents=3, flags=["--agent-timeout=5s"], first_task_port=31400)

    def train(team):
        command, size = [sys.executable, "-c", TRAIN, str(tmp_path), team], Resources.of(cpus=4, mem=1024)
        return Run(None, command, master=cluster.config, name=team, role=team, resources=size, gang=True, count=3)

    async def states():
        return [task.update.state for task in await cluster.ask(Operator.list_tasks)]

    red = train("red")
    await cluster.until(states)
    blue = train("blue")
    await eventually(lambda: red.status.done() or len(list(tmp_path.glob("red-*.reduced"))) == 3, SLOW_SECONDS)
    assert await states() == [TaskState.RUNNING] * 3, red.stderr.getvalue().decode()
    await eventually(blue.stderr.getvalue)

    power_off(cluster.agents["agent1"])

    async def only_the_lost_task_is_left():
        return await states() == [TaskState.UNREACHABLE]

    # The rival takes no part of the two machines that are free now.
    await cluster.until(only_the_lost_task_is_left)
    (tmp_path / "enough").touch()
    cluster.agents["agent1"].start()

    async with asyncio.timeout(SLOW_SECONDS):
        outcomes = await asyncio.gather(red.outcome(), blue.outcome())
    for (status, stdout, stderr), attempt in zip(outcomes, (2, 1), strict=True):
        assert status == 0, stderr.decode()
        assert sorted(stdout.decode().splitlines()) == [f"agent{number} {attempt} 6" for number in range(3)]
    (note,) = (line for line in red.stderr.getvalue().decode().splitlines() if "the gang stopped" in line)
    assert "was lost" in note and note.endswith("it will run again")
    cluster.check_for_crashes()


async def test_a_peers_crash_is_no_failure_if_the_machine_is_back_before_it_is_missed(cluster, tmp_path):
    await cluster.start(agents=2)
    first_attempt = f"echo up >&2; {wait_for_file(tmp_path / 'crash')}; exit 1"
    script = f"[ $EVENHAND_TASK_ATTEMPT != 1 ] || {{ {first_attempt}; }}; echo $EVENHAND_TASK_ATTEMPT"
    run = Run(None, script, master=cluster.config, gang=True, count=2, per_agent=1)
    await eventually(lambda: run.stderr.getvalue().split().count(b"up") == 2)
    power_off(cluster.agents["agent1"])
    (tmp_path / "crash").touch()

    async def the_peer_has_crashed():
        return len(await cluster.ask(Operator.list_tasks)) == 1

    await cluster.until(the_peer_has_crashed)
    cluster.agents["agent1"].start()
    status, stdout, stderr = await run.outcome()
    assert (status, stdout) == (0, b"2\n2\n"), stderr.decode()
