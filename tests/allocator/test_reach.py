"""Which agents the members of a shard, and everyone else, are offered."""

import pytest

from evenhand.model import EvenhandError, ShardMode, ShardSpec
from tests.allocator.busy_cluster import BusyCluster
from tests.allocator.rig import Rig, entry


def sharded(mode=ShardMode.HARD, kind=Rig):
    rig = kind(own="cpus:2", shared="cpus:2")
    rig.set_shards([ShardSpec("quick", roles=["nb"], frameworks=["listed"], mode=mode), ShardSpec("x", roles=["nb/x"])])
    rig.set_shard_of_agent("own", "quick")
    return rig


@pytest.mark.parametrize("demand", [(), (entry("work", "cpus:1"),)])
@pytest.mark.parametrize(("role", "agents"), [("nb/a", ["own"]), ("other", ["shared"]), ("nb/x/y", [])])
def test_members_get_their_shards_agents_and_the_rest_the_shared_pool(demand, role, agents):
    rig = sharded()
    rig.join(role, *demand)
    assert [agent for _, agent, _ in rig.offers()] == agents


def test_a_listed_framework_is_a_member_whatever_its_role():
    rig = sharded()
    rig.join("nb/x")
    assert (rig.shard_of("nb/x", "nb/x"), rig.offers()) == ("x", [])
    rig.set_framework_name("nb/x", "listed")
    offer = rig.offer()
    assert (rig.shard_of("nb/x", "nb/x"), offer.agent_id) == ("quick", "own")
    rig.set_framework_name("nb/x", "renamed")
    assert rig.offers_out_of_reach() == [offer]


@pytest.mark.parametrize("demand", [(), (entry("work", "cpus:2"),)])
def test_a_soft_shard_is_lent_only_once_its_members_have_refused_however_rich_they_are(demand):
    rig = sharded(ShardMode.SOFT)
    rig.agent("more", "cpus:50")
    rig.set_shard_of_agent("more", "quick")
    rig.join("other", *demand)
    rig.join("nb", *demand)
    rig.run("nb", "more", "cpus:50")
    offers = {offer.agent_id: offer for offer in rig.allocate(0)}
    assert {agent: offer.role for agent, offer in offers.items()} == {"own": "nb", "shared": "other"}
    rig.decline(offers["own"], 0)
    assert rig.offers() == [("other", "own", "cpus:2")]


@pytest.mark.parametrize(("mode", "tasks"), [(ShardMode.SOFT, 4), (ShardMode.HARD, 2)])
def test_a_guarantee_outranks_a_soft_shard_but_not_a_hard_one(mode, tasks):
    cluster = sharded(mode, BusyCluster)
    cluster.role("owed", guarantee="cpus:4")
    cluster.want("nb", "cpus:1", preemptible=True)
    cluster.want("owed", "cpus:1")
    cluster.advance(600)
    assert (cluster.running("owed"), len(cluster.evictions)) == (tasks, tasks - 2)


def test_a_move_wakes_the_new_owner_and_limits_stay_cluster_wide():
    cluster = sharded(kind=BusyCluster)
    cluster.role("nb", limit="cpus:3")
    cluster.want("nb", "cpus:1")
    [waiting] = cluster.explain("nb")
    assert [(reason.kind.name, reason.agents, reason.shard) for reason in waiting.reasons] == [
        ("CLUSTER_FULL", 1, ""),
        ("OUTSIDE_SHARD", 1, "quick"),
    ]
    cluster.set_shard_of_agent("shared", "quick")
    cluster.settle()
    assert cluster.running("nb") == 3


def test_dropping_the_shards_opens_every_agent_to_everyone():
    cluster = sharded(kind=BusyCluster)
    cluster.want("other", "cpus:1")
    cluster.set_shards([])
    cluster.settle()
    assert cluster.running("other") == 4
    with pytest.raises(EvenhandError, match="there is no shard 'quick'"):
        cluster.set_shard_of_agent("own", "quick")
