import asyncio

import pytest

from evenhand.agent import Agent
from evenhand.wire.config import ClientConfig
from tests.agent.stand_in import RESOURCES, StandInMaster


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

    def start(folder="work", **options):
        options = {"resources": RESOURCES, "gpu_devices": ["4", "7"], "hostname": "box"} | options
        agent = Agent(ClientConfig(master.address), tmp_path / folder, **options)
        agent.running = asyncio.create_task(agent.run())
        agents.append(agent)
        return agent

    yield start
    for agent in agents:
        agent.stop()
    await asyncio.gather(*(agent.running for agent in agents), return_exceptions=True)


@pytest.fixture
async def agent(start_agent):
    agent = start_agent()
    await asyncio.wait_for(agent.wait_registered(), 30)
    return agent
