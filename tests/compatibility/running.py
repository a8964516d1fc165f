"""What making a stored fixture and opening one have in common."""

import asyncio
import contextlib
import shutil
from pathlib import Path

from evenhand.agent import Agent
from tests.compatibility import commands

STORED = Path(__file__).with_name("stored")
NODE_RESOURCES = "cpus:16;mem:8192;disk:1024;gpus:2;ports:[41000-41009];zones:{east,west};cpus(eng):2"
NODE_ATTRIBUTES = {"rack": "01", "site": "Zürich"}


def new_agent(config, folder, agent_id, resources=NODE_RESOURCES):
    return Agent(
        config,
        folder,
        resources=resources,
        attributes=NODE_ATTRIBUTES,
        agent_id=agent_id,
        hostname=f"{agent_id}.example",
        gpu_devices=["0", "1"],
        max_log_bytes=1024,
        isolation="none",
    )


@contextlib.asynccontextmanager
async def running(agent, *, keep_tasks=False):
    run = asyncio.create_task(agent.run())
    try:
        await agent.wait_registered()
        yield agent
    finally:
        agent.stop(keep_tasks=keep_tasks)
        await run


def jobs_server(config, folder):
    flags = ("--dir", folder, "--master", config.master, "--ca-fingerprint", config.ca_fingerprint)
    return commands.serving("serve", "jobs", *flags, home=folder.parent, EVENHAND_TOKEN=config.token)


def copy_files(source, target):
    """As a checkout has them: no modes, times, sockets or empty folders."""
    for file in source.rglob("*"):
        if file.is_file():
            copy = target / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)


async def read_log(operator, launch_id, **options):
    return b"".join([piece async for piece in operator.read_log(launch_id, agent="node-1", **options)]).decode()
