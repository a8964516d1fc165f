import asyncio
import contextlib

import pytest

from evenhand.client import Operator, read_config
from tests.cli.shell import Shell
from tests.local.processes import HeldCommand
from tests.waiting import wait_until


@pytest.fixture
def shell(tmp_path):
    """A user without a cluster."""
    with contextlib.closing(Shell(tmp_path)) as shell:
        yield shell


@pytest.fixture
def held(tmp_path):
    with contextlib.closing(HeldCommand(tmp_path)) as command:
        yield command


@pytest.fixture(scope="session")
def _shared_config(tmp_path_factory):
    with contextlib.closing(Shell(tmp_path_factory.mktemp("up"))) as shell:
        shell.up(
            "--agents",
            2,
            "--resources",
            "cpus:4;mem:4Gi;disk:1Gi;gpus:1;ports:[31000-31009]",
            "--attributes",
            "rack:01",
            "--share-account",
        )
        yield shell.config_path


@pytest.fixture
def user(tmp_path, _shared_config):
    """A user of a running `evenhand up`, which is put back as it was afterwards."""
    with contextlib.closing(Shell(tmp_path)) as shell:
        shell.env["EVENHAND_CONFIG"] = str(_shared_config)
        yield shell
    wait_until(lambda: asyncio.run(_reset(read_config(_shared_config))))


async def _reset(master):
    async with Operator(master) as operator:
        for framework in await operator.list_frameworks():
            await operator.teardown_framework(framework.id)
        for agent in await operator.list_agents():
            await operator.activate_agent(agent.spec.id)
        await operator.update_roles([], replace_all=True)
        return not (await operator.cluster()).tasks
