"""Past use outlasts a master that is a real process."""

import pytest

from evenhand.client import Operator
from tests.faults.workload import ROLE, running_workload

HALF_LIFE = "--usage-half-life=1h"


async def usage_of(cluster):
    return next(role.usage for role in await cluster.ask(Operator.list_roles) if role.name == ROLE)


async def use_some(cluster):
    """The role's usage, once it has some and nothing runs that could earn it again."""
    await cluster.ask(lambda operator: operator.set_role(ROLE, weight=2))
    async with running_workload(cluster) as workload:
        await workload.start_long_tasks(2)
        await cluster.until(lambda: has_some(cluster))
        await workload.finish()
    return await usage_of(cluster)


async def has_some(cluster):
    return await usage_of(cluster) > 1e-5


async def check_it_is_kept(cluster, usage):
    await cluster.until(cluster.all_agents_are_connected)
    assert await usage_of(cluster) == pytest.approx(usage, rel=0.05)
    cluster.check_for_crashes()


async def test_usage_outlasts_a_stop_and_then_a_crash_on_sqlite(cluster):
    await cluster.start(flags=[HALF_LIFE])
    usage, [master] = await use_some(cluster), cluster.masters
    for end in (master.stop, master.kill):
        end()
        master.start()
        await check_it_is_kept(cluster, usage)


async def test_usage_outlasts_a_failover_on_etcd(cluster, etcd):
    await cluster.start(masters=2, flags=[HALF_LIFE, f"--store={etcd.url()}"])
    usage = await use_some(cluster)
    (await cluster.leader()).stop()
    await check_it_is_kept(cluster, usage)
