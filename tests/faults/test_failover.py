"""The leader or etcd fails under load: long tasks keep their processes, work goes on, and no change is lost."""

import asyncio
import contextlib

import grpc
import pytest

from benchmarks.servers import reserved_port
from evenhand.client import ClientConfig, Operator
from evenhand.model import ErrorCode, RoleChange
from evenhand.v1 import operator_pb2
from evenhand.v1.operator_pb2 import GetClusterRequest, UpdateRolesRequest
from evenhand.v1.operator_pb2_grpc import OperatorServiceStub
from evenhand.wire.channels import split_address
from evenhand.wire.dialing import dial
from evenhand.wire.rpc_errors import read_status
from evenhand.wire.values import codec
from tests.faults.role_changes import changing_roles
from tests.faults.workload import ROLE, running_workload

STEPPED_DOWN = "has lost the lead, and is on standby"
ADMISSIONS = ("registered with", ") subscribed")
STALE_ROLE = "told-to-a-frozen-master"

pytestmark = pytest.mark.timeout(300)


class Load:
    def __init__(self, cluster, workload, changes, long_tasks):
        self._workload = workload
        self._cluster = cluster
        self._changes = changes
        self._long_tasks = long_tasks

    async def check_all_goes_on(self):
        await self._workload.until_new_work_is_done()
        await self._changes.until_more_are_acknowledged()
        await self._changes.check_none_is_lost()
        await self._cluster.until(self._cluster.all_agents_are_connected)
        await self._cluster.until(lambda: all(task.is_running() for task in self._long_tasks))

    def check_long_tasks_keep_their_pids(self):
        assert all(task.is_alive() and len(task.runs) == 1 for task in self._long_tasks)


@contextlib.asynccontextmanager
async def under_load(cluster, etcd, *, masters, flags=()):
    await cluster.start(masters=masters, agents=2, flags=[f"--store={etcd.url()}", *flags])
    # Under a limit, work goes on only once a new leader knows what every agent runs.
    await cluster.ask(lambda operator: operator.set_role(ROLE, limit="cpus:7"))
    async with running_workload(cluster) as workload, changing_roles(cluster) as changes:
        # One more than an agent holds, so that each has some.
        load = Load(cluster, workload, changes, await workload.start_long_tasks(5))
        await workload.keep_busy(2)
        await load.check_all_goes_on()
        yield load
        await load.check_all_goes_on()
        load.check_long_tasks_keep_their_pids()
        await workload.finish()


async def test_the_leader_is_killed_over_tls(etcd, cluster):
    async with under_load(cluster, etcd, masters=3, flags=["--tls"]):
        leader = await cluster.leader()
        leader.kill()
        assert await cluster.leader() is not leader


async def test_a_frozen_leader_is_deposed_and_can_lead_again(etcd, cluster):
    async with under_load(cluster, etcd, masters=2) as load:
        first = await cluster.leader()
        # Thawed at the takeover, it may still have the streams of those who have not noticed.
        async with frozen_until_deposed(cluster, first):
            second = await cluster.leader()
            assert second is not first
        await load.check_all_goes_on()
        # This time all have to find the new leader while the old one is silent.
        async with frozen_until_deposed(cluster, second):
            assert await cluster.leader() is first
            await load.check_all_goes_on()
        assert not [key for key in await cluster.ask(Operator.backup) if STALE_ROLE in key]


@contextlib.asynccontextmanager
async def frozen_until_deposed(cluster, leader):
    """It wakes with a change waiting on its socket, which it must refuse, and nobody may join it after that."""
    async with await dial(ClientConfig(leader.address, cluster.config.token)) as connection:
        # The stub, since an Operator would try the change again.
        stub = OperatorServiceStub(connection.channel)
        await stub.GetCluster(GetClusterRequest(), metadata=connection.metadata)
        leader.freeze()
        logged = len(leader.log)
        request = UpdateRolesRequest(changes=[codec.write(operator_pb2.RoleChange, RoleChange(STALE_ROLE, weight=2))])
        change = asyncio.ensure_future(stub.UpdateRoles(request, metadata=connection.metadata))
        yield
        leader.thaw()
        with pytest.raises(grpc.aio.AioRpcError) as refusal:
            await change
    assert read_status(refusal.value, leader.address).code in (ErrorCode.NOT_LEADER, ErrorCode.UNAVAILABLE)
    await cluster.until(lambda: STEPPED_DOWN in leader.log[logged:])
    await cluster.until(cluster.all_agents_are_connected)
    assert await cluster.leader() is not leader
    assert all(news in leader.log[:logged] for news in ADMISSIONS)
    assert not any(news in leader.log[logged:] for news in ADMISSIONS)


async def test_etcd_is_stopped_and_started_again(etcd, cluster):
    async with under_load(cluster, etcd, masters=2) as load:
        leader = await cluster.leader()
        logged = len(leader.log)
        etcd.stop()
        with contextlib.ExitStack() as ports:
            for address in (etcd.members[0].address, etcd.members[0].peer_url):
                ports.enter_context(reserved_port(split_address(address)[1]))
            await cluster.until(lambda: STEPPED_DOWN in leader.log[logged:])
            load.check_long_tasks_keep_their_pids()
            await asyncio.to_thread(etcd.start)
