"""A full disk under the master fails changes, and nothing else."""

import errno
import shutil
import subprocess

import pytest

from evenhand.client import Operator
from evenhand.model import ErrorCode, EvenhandError
from tests.faults.workload import ROLE, running_workload

pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def small_disk(tmp_path, cluster):
    (disk := tmp_path / "disk").mkdir()
    if shutil.which("mount") is None:
        pytest.skip("cannot mount a tmpfs: there is no mount command")
    mounting = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], capture_output=True, text=True)
    if mounting.returncode:
        pytest.skip(f"cannot mount a tmpfs: {mounting.stderr.strip()}")
    yield disk
    try:
        cluster.close()
    finally:
        subprocess.run(["umount", disk], check=True)


def fill(file):
    with file.open("wb", buffering=0) as filler, pytest.raises(OSError) as failure:
        while True:
            filler.write(bytes(4096))
    assert failure.value.errno == errno.ENOSPC


async def limit_and_weight(cluster):
    [policy] = [role.policy for role in await cluster.ask(Operator.list_roles) if role.name == ROLE]
    return policy.limit, policy.weight


async def test_changes_are_refused_and_tasks_go_on(cluster, small_disk):
    await cluster.start(state_in=small_disk)
    [master] = cluster.masters
    async with running_workload(cluster) as workload, Operator(cluster.config) as operator:
        [long_task] = await workload.start_long_tasks(1)
        await operator.set_role(ROLE, limit="cpus:3")
        fill(small_disk / "filler")

        # Were it applied, this limit would leave no room beside the long task.
        with pytest.raises(EvenhandError) as refusal:
            await operator.set_role(ROLE, limit="cpus:1")
        assert refusal.value.code is ErrorCode.NOT_STORED
        assert await limit_and_weight(cluster) == ({"cpus": 3000}, 1)
        await workload.until_new_work_is_done()
        assert workload.connections_lost == 0

        (small_disk / "filler").unlink()
        await operator.set_role(ROLE, weight=2)
        master.kill()
        master.start()
        assert await limit_and_weight(cluster) == ({"cpus": 3000}, 2)
        assert long_task.is_alive()
        await workload.finish()
