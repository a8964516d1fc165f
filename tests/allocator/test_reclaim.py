"""Borrowing, and taking back."""

import pytest

from evenhand.allocator import TaskRequest, budget
from evenhand.model import EvenhandError, HoldCause
from tests.allocator.busy_cluster import GRACE_SECONDS, BusyCluster
from tests.allocator.rig import entry

AT_ONCE = 0.25 + GRACE_SECONDS


def borrow(cluster, role, shape="cpus:1", count=None, **options):
    cluster.want(role, shape, count, preemptible=True, **options)


def one_by_one(cluster, role, *sizes):
    """A second apart, so that the last is the youngest."""
    for number, size in enumerate(sizes):
        borrow(cluster, role, f"cpus:{size}", 1, name=f"task{number}")
        cluster.advance(1)
    return [task for _, task in cluster.starts[-len(sizes) :]]


def victims(cluster):
    return [each.allocation for each in cluster.evictions]


def test_preemption_is_not_endless():
    """The case "Endless preemption"."""
    cluster = BusyCluster(a="cpus:0.3")
    cluster.role("a", guarantee="cpus:0.15")
    cluster.role("b", guarantee="cpus:0.15")
    borrow(cluster, "a", "cpus:0.05", 5)
    borrow(cluster, "c", "cpus:0.05", 1)
    borrow(cluster, "a", "cpus:0.05", 1, name="more")
    cluster.advance(3600)
    assert (cluster.evictions, cluster.running()) == ([], {"a": 5, "c": 1})
    borrow(cluster, "b", "cpus:0.05", 1)
    cluster.advance(AT_ONCE)
    assert cluster.running() == {"a": 4, "b": 1, "c": 1}
    cluster.advance(3600)
    assert [(each.allocation.role, each.role, each.cause) for each in cluster.evictions] == [
        ("a", "b", HoldCause.GUARANTEE)
    ]


def test_only_preemptible_demand_borrows_a_guarantee_and_it_gets_offers_of_its_own():
    cluster = BusyCluster(a="cpus:8")
    cluster.role("idle", guarantee="cpus:5")
    cluster.join("team", entry("firm", "cpus:1"), entry("spot", "cpus:1", preemptible=True))
    offers = cluster.allocate(0)
    assert [(offer.entries, offer.preemptible) for offer in offers] == [({"firm": 3}, False), ({"spot": 5}, True)]
    with pytest.raises(EvenhandError, match="cannot be pooled"):
        cluster.accept(offers, [TaskRequest()], 0)
    assert cluster.offers_over_quota() == []
    assert cluster.accept(offers[1:], [TaskRequest(demand_id="firm")], 0)[0].preemptible


def test_borrowed_room_counts_as_kept_so_ordinary_tasks_still_get_what_is_not_guaranteed():
    cluster = BusyCluster(a="cpus:8")
    cluster.role("idle", guarantee="cpus:5")
    borrow(cluster, "spot", seconds=10)
    cluster.want("firm", "cpus:1")
    cluster.advance(100)
    assert (cluster.running(), cluster.evictions) == ({"spot": 5, "firm": 3}, [])
    cluster.want("idle", "cpus:1", 5)
    cluster.advance(AT_ONCE)
    assert cluster.running() == {"idle": 5, "firm": 3}


def test_a_guarantee_is_reclaimed_at_once_and_the_room_is_kept_from_the_victims_relaunches():
    cluster = BusyCluster(a="cpus:8")
    cluster.role("owner", guarantee="cpus:4")
    borrow(cluster, "spot")
    cluster.want("owner", "cpus:4", 1)
    cluster.advance(0.25)
    assert cluster.reasons("owner")[0] == "EVICTING"
    cluster.end(victims(cluster)[0])
    cluster.settle()
    assert (cluster.running("spot"), cluster.holds()[0].evicting) == (7, 3)
    cluster.advance(GRACE_SECONDS)
    assert (cluster.running(), len(cluster.evictions)) == ({"spot": 4, "owner": 1}, 4)


@pytest.mark.parametrize(
    ("sizes", "need", "chosen"),
    [
        ((1, 1, 1, 1), 1, [3]),
        ((1, 1, 1, 1), 2, [2, 3]),
        ((2, 2, 1, 1), 2, [1]),
        ((4, 2, 1, 1), 1, [3]),
        ((3, 3, 1, 1, 1), 4, [1, 4]),
    ],
)
def test_the_fewest_and_then_the_youngest_go(sizes, need, chosen):
    cluster = BusyCluster(a=f"cpus:{sum(sizes)}")
    tasks = one_by_one(cluster, "spot", *sizes)
    cluster.role("owner", guarantee=f"cpus:{need}")
    cluster.want("owner", f"cpus:{need}", 1)
    assert set(victims(cluster)) == {tasks[index] for index in chosen}


def test_an_agent_with_one_older_victim_beats_one_with_two_younger():
    cluster = BusyCluster(a="cpus:2", b="cpus:2")
    tasks = one_by_one(cluster, "spot", 2, 1, 1)
    cluster.role("owner", guarantee="cpus:2")
    cluster.want("owner", "cpus:2", 1)
    assert victims(cluster) == tasks[:1]


def test_what_one_large_victim_leaves_serves_several_claims():
    cluster = BusyCluster(a="cpus:4", b="cpus:4")
    one_by_one(cluster, "spot", 4, 4)
    cluster.role("owner", guarantee="cpus:4")
    cluster.want("owner", "cpus:1", 4)
    cluster.advance(AT_ONCE)
    assert (cluster.running("owner"), len(cluster.evictions)) == (4, 1)


def test_victims_come_from_the_role_that_is_furthest_above_its_own():
    cluster = BusyCluster(a="cpus:12")
    cluster.role("b", guarantee="cpus:5")
    for role, count in (("a", 5), ("b", 7)):
        borrow(cluster, role, count=count)
    cluster.role("owner", guarantee="cpus:3")
    cluster.want("owner", "cpus:1", 3)
    cluster.advance(AT_ONCE)
    assert cluster.running() == {"a": 2, "b": 7, "owner": 3}


@pytest.mark.parametrize("obstacle", ["firm", "victim's guarantee", "constraint", "limit"])
def test_nothing_is_evicted_unless_the_claimant_then_fits(obstacle):
    cluster = BusyCluster(a="cpus:4")
    cluster.want("spot", "cpus:1", 1, name="first", preemptible=obstacle != "firm")
    borrow(cluster, "spot")
    cluster.role("spot", guarantee="cpus:1" if obstacle == "victim's guarantee" else "")
    cluster.role("owner", guarantee="cpus:3", limit="cpus:3" if obstacle == "limit" else "")
    cluster.want("owner", "cpus:4", 1, where=["id=b"] * (obstacle == "constraint"))
    cluster.advance(600)
    assert (cluster.evictions, cluster.running("spot")) == ([], 4)


def test_for_fair_share_a_task_first_gets_its_minimum_runtime_and_nobody_passes_their_entitlement():
    cluster = BusyCluster(a="cpus:9")
    borrow(cluster, "early")
    cluster.advance(10)
    borrow(cluster, "late")
    assert cluster.advance(600, until=lambda: cluster.evictions) == 50
    cluster.advance(3600)
    assert (cluster.running(), len(cluster.evictions)) == ({"early": 5, "late": 4}, 4)
    assert {each.cause for each in cluster.evictions} == {HoldCause.FAIR_SHARE}


@pytest.mark.parametrize(("victim", "claimant"), [("cpus:8", "cpus:1"), ("cpus:1", "cpus:5")])
def test_fair_share_evicts_nothing_that_would_be_claimed_back(victim, claimant):
    cluster = BusyCluster(a="cpus:8")
    borrow(cluster, "early", victim)
    borrow(cluster, "late", claimant)
    cluster.advance(3600)
    assert cluster.evictions == []


def test_a_sub_role_claims_from_its_sibling_and_not_from_a_tenant_that_has_only_its_due():
    cluster = BusyCluster(a="cpus:8")
    borrow(cluster, "x/one", count=4)
    borrow(cluster, "y/one", count=4)
    cluster.want("y/idle", "cpus:99", 1)
    cluster.want("x/two", "cpus:1")
    cluster.advance(600)
    assert cluster.running() == {"x/one": 2, "x/two": 2, "y/one": 4}


def test_a_guarantee_under_a_limit_is_lent_and_reclaimed_across_agents():
    cluster = BusyCluster(a="cpus:4", b="cpus:40")
    cluster.role("eng", limit="cpus:4")
    cluster.role("eng/web", guarantee="cpus:3")
    borrow(cluster, "eng/ci", where=["id=a"])
    assert cluster.running("eng/ci") == 4
    cluster.want("eng/web", "cpus:3", 1, where=["id=b"])
    cluster.advance(0.25)
    cluster.end(victims(cluster)[0])
    cluster.want("other", "cpus:1", where=["id=b"])
    cluster.advance(600)
    assert (cluster.running(), len(cluster.evictions)) == ({"eng/ci": 1, "eng/web": 1, "other": 37}, 3)


def test_a_parents_guarantee_moves_nothing_between_its_children():
    cluster = BusyCluster({"min_runtime_seconds": 1e6}, a="cpus:8")
    cluster.want("other", "cpus:1", 4)
    cluster.role("eng", guarantee="cpus:8")
    borrow(cluster, "eng/a")
    borrow(cluster, "eng/b")
    cluster.advance(600)
    assert cluster.evictions == []


def test_unused_memory_of_a_guarantee_neither_shields_cpus_nor_claims_them():
    cluster = BusyCluster({"min_runtime_seconds": 1e6}, a="cpus:8;mem:8000")
    for role in "ab":
        cluster.role(role, guarantee="cpus:4;mem:4000")
        borrow(cluster, role, "cpus:1;mem:10")
    cluster.advance(600)
    assert (cluster.running(), len(cluster.evictions)) == ({"a": 4, "b": 4}, 4)


def test_a_claimant_that_declines_causes_ever_fewer_evictions():
    cluster = BusyCluster(**dict.fromkeys("abcdefgh", "cpus:1"))
    cluster.role("owner", guarantee="cpus:1")
    borrow(cluster, "spot")
    cluster.want("owner", "cpus:1", 1, declines=True)
    cluster.advance(3600)
    assert len(cluster.evictions) == 7


def test_nothing_is_borrowed_or_evicted_while_usage_is_not_known():
    cluster = BusyCluster(a="cpus:8")
    cluster.role("owner", guarantee="cpus:6")
    cluster.set_usage_known(False)
    borrow(cluster, "spot")
    assert cluster.running("spot") == 2
    cluster.want("owner", "cpus:1")
    cluster.advance(600)
    assert cluster.evictions == []


def test_a_search_that_is_cut_short_goes_on_where_it_was(monkeypatch):
    monkeypatch.setattr(budget, "_STEPS", 100)
    cluster = BusyCluster(**{f"a{number}": "cpus:1" for number in range(200)}, large="cpus:2")
    borrow(cluster, "spot", "cpus:2", 1, name="old")
    cluster.advance(1)
    borrow(cluster, "spot")
    cluster.role("owner", guarantee="cpus:2")
    cluster.want("owner", "cpus:2", 1)
    assert 0.25 < cluster.advance(29, until=lambda: cluster.evictions) < 29


@pytest.mark.parametrize("shape", ["cpus:9", "cpus:8"])
def test_a_claim_does_not_wait_for_all_of_anothers_searches_in_vain(monkeypatch, shape):
    monkeypatch.setattr(budget, "_STEPS", 400)
    cluster = BusyCluster(a="cpus:8")
    cluster.want("firm", "cpus:1", 1)
    cluster.role("owed", guarantee="cpus:7")
    borrow(cluster, "spot")
    cluster.join("owed/hopeless", *(entry(f"e{number}", shape) for number in range(50)))
    cluster.want("owed/modest", "cpus:1", 1)
    cluster.advance(1)
    assert [each.role for each in cluster.evictions] == ["owed/modest"]


def test_a_guarantee_evicts_for_no_task_that_would_run_in_a_parents_reservation():
    cluster = BusyCluster(a="cpus(eng):4", b="cpus:1")
    cluster.want("other", "cpus:1", 1)
    cluster.role("eng/owed", guarantee="cpus:1")
    borrow(cluster, "eng/owed")
    borrow(cluster, "eng/late")
    cluster.advance(3600)
    assert [each.cause for each in cluster.evictions] == [HoldCause.FAIR_SHARE]
