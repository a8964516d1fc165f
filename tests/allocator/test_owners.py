"""How the people in one role share it."""

from collections import Counter

from tests.allocator.busy_cluster import BusyCluster


def by_owner(cluster):
    return Counter(task.owner for task in cluster.tasks)


def test_one_members_task_does_not_wait_behind_all_of_anothers():
    cluster = BusyCluster(a="cpus:4")
    cluster.submit("team", "cpus:1", 36, seconds=100, owner="ann")
    cluster.submit("team", "cpus:1", seconds=100, owner="bob")
    cluster.advance(100)
    assert by_owner(cluster) == {"ann": 3, "bob": 1}


def test_owners_share_by_their_dominant_resources():
    cluster = BusyCluster()
    cluster.want("team", "cpus:1;mem:4", owner="ann", name="ann")
    cluster.want("team", "cpus:3;mem:1", owner="bob", name="bob")
    cluster.agent("a", "cpus:9;mem:18")
    cluster.settle()
    assert by_owner(cluster) == {"ann": 3, "bob": 2}


def test_a_role_gains_nothing_by_having_more_owners():
    cluster = BusyCluster()
    for owner in ("ann", "bob", "cy"):
        cluster.want("many", "cpus:1", owner=owner, name=owner)
    cluster.want("one", "cpus:1", owner="dee")
    cluster.agent("a", "cpus:12")
    cluster.settle()
    assert by_owner(cluster) == {"ann": 2, "bob": 2, "cy": 2, "dee": 6}


def test_a_member_limit_bounds_each_owner_over_all_sub_roles_and_frameworks():
    cluster = BusyCluster(a="cpus:16")
    cluster.role("lab", member_limit="cpus:3")
    cluster.want("lab/x", "cpus:1", 2, owner="ann")
    cluster.want("lab/y", "cpus:1", owner="ann")
    cluster.want("lab/y", "cpus:1", owner="bob", framework="bobs")
    assert (by_owner(cluster), cluster.reasons("lab/y")) == ({"ann": 3, "bob": 3}, ["MEMBER_LIMIT"])
    cluster.role("lab", member_limit="cpus:5")
    cluster.settle()
    assert by_owner(cluster) == {"ann": 5, "bob": 5}
