import asyncio
import subprocess
import sys
from contextlib import suppress

import pytest

from evenhand.agent import Agent
from evenhand.model import EvenhandError
from evenhand.model.agent_messages import Register
from evenhand.wire.config import ClientConfig
from tests.agent.stand_in import RESOURCES, StandInMaster

AGENT_PROGRAM = """
import asyncio, pathlib, sys
from evenhand.agent import Agent
from evenhand.wire.config import ClientConfig
address, work_dir, resources, isolation = sys.argv[1:]
options = dict(resources=resources, isolation=isolation, hostname="box", gpu_devices=["4", "7"])
asyncio.run(Agent(ClientConfig(address, insecure=True), pathlib.Path(work_dir), **options).run())
"""


@pytest.fixture
async def master():
    master = StandInMaster()
    await master.start()
    yield master
    await master.stop()


@pytest.fixture
async def start_agent(master, tmp_path):
    """Starts an agent; its `running` is the asyncio task of `run`."""
    agents = []

    def start(folder="work", token="", **options):
        options = {"resources": RESOURCES, "gpu_devices": ["4", "7"], "hostname": "box"} | options
        agent = Agent(ClientConfig(master.address, token, insecure=True), tmp_path / folder, **options)
        agent.running = asyncio.create_task(agent.run())
        agents.append(agent)
        return agent

    yield start
    with pytest.MonkeyPatch.context() as patch:
        # Nobody is left to read the last output.
        patch.setattr("evenhand.agent.agent._QUIET_SECONDS", 0)
        for agent in agents:
            agent.stop()
        await asyncio.gather(*(agent.running for agent in agents), return_exceptions=True)


@pytest.fixture
def restart(start_agent):
    """Replaces an agent, keeping its tasks. `meanwhile` is awaited between the two."""

    async def restart(agent, meanwhile=None, **options):
        agent.stop(keep_tasks=True)
        await agent.running
        if meanwhile is not None:
            await meanwhile()
        successor = start_agent(**options)
        await successor.wait_registered()
        return successor

    return restart


@pytest.fixture
async def agent_process(master, start_agent, tmp_path):
    """Starts an agent that can be killed, on the default work dir."""
    processes = []

    async def start(isolation="auto"):
        earlier = len(master.received(Register))
        arguments = [master.address, tmp_path / "work", RESOURCES, isolation]
        processes.append(subprocess.Popen([sys.executable, "-c", AGENT_PROGRAM, *arguments]))
        await master.registration(earlier + 1)
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()
    # Unless the test has started one, this agent inherits the tasks and ends them.
    with suppress(EvenhandError):
        start_agent()


@pytest.fixture
async def agent(start_agent):
    agent = start_agent()
    await asyncio.wait_for(agent.wait_registered(), 30)
    return agent
