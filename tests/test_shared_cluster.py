"""A Mesos framework, Dask and `evenhand run` on one cluster, where only their roles' limits hold them back."""

import asyncio
import os
import sys
from pathlib import Path

import pytest

from evenhand.client import Operator
from evenhand.local import LocalCluster
from tests.client.rig import wait_for_file
from tests.mesos.framework import MesosFramework
from tests.waiting import eventually

# In thousandths of a CPU. Every task takes 500, and each tenant wants four at once.
LIMITS = {"mesos": 1000, "dask": 500, "shell": 1500}
AGENT = "cpus:4;mem:4096;ports:[{}]"


def peak(tasks):
    """The most CPU that these ended tasks had at one time. Unlike sampling, this misses no moment."""
    return max(
        sum(task.resources.scalars["cpus"] for task in tasks if task.launched_at <= new.launched_at < task.update.time)
        for new in tasks
    )


async def test_three_kinds_of_work_share_a_cluster_within_their_limits(tmp_path):
    distributed = pytest.importorskip("distributed", reason="the extra `dask` is not installed")
    from evenhand.frameworks.dask import EvenhandCluster

    gate = tmp_path / "gate"
    command = f"{wait_for_file(gate)}; echo done"

    def square(number):
        import time

        while not gate.exists():
            time.sleep(0.01)
        return number * number

    agents = [AGENT.format("27900-27909"), AGENT.format("27910-27919")]
    async with LocalCluster(resources=agents, mesos_port=0) as local, Operator(local.config) as operator:
        for role, limit in LIMITS.items():
            await operator.set_role(role, limit=f"cpus:{limit / 1000}")

        async def used():
            roles = await operator.list_roles()
            return {role.name: role.used.get("cpus", 0) for role in roles if role.name in LIMITS}

        async def all_are_at_their_limits():
            return await used() == LIMITS

        options = {"role": "dask", "cpus": 0.5, "mem": 512, "master": local.config, "dashboard_address": None}
        async with (
            MesosFramework(local.mesos_url, local.config.token, role="mesos") as mesos,
            EvenhandCluster(4, asynchronous=True, **options) as cluster,
            distributed.Client(cluster, asynchronous=True) as client,
            asyncio.TaskGroup() as group,
        ):
            states = group.create_task(mesos.run(dict.fromkeys("abcd", command), cpus=0.5))
            total = client.submit(sum, client.map(square, range(10)))
            run = await asyncio.create_subprocess_exec(
                Path(sys.executable).with_name("evenhand"),
                *("run", "--role", "shell", "--cpus", "0.5", "--mem", "64", "--count", "4", "--", "sh", "-c", command),
                env=os.environ | {"EVENHAND_CONFIG": str(local.config_path)},
                stdout=asyncio.subprocess.PIPE,
            )
            try:
                await eventually(all_are_at_their_limits)
                await eventually(lambda: "role dask is at its limit" in cluster.why_waiting)
                assert await used() == LIMITS
                gate.touch()
                assert await states == dict.fromkeys("abcd", "TASK_FINISHED")
                assert await total == 285
                assert (await run.stdout.read(), await run.wait()) == (b"done\n" * 4, 0)
            finally:
                if run.returncode is None:
                    run.kill()
                    await run.wait()

        assert {role: peak(await operator.list_tasks(role=role, include_ended=True)) for role in LIMITS} == LIMITS
