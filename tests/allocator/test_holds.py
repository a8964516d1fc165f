"""Room for large tasks."""

import random

import pytest

from evenhand.allocator.budget import Budget
from evenhand.allocator.policy.reviews import open_entries
from evenhand.model import HoldCause, ShardMode, ShardSpec
from tests.allocator.busy_cluster import DAY, GRACE_SECONDS, HOUR, BusyCluster
from tests.allocator.rig import entry


def small_stream(cluster=None, *, role="small", cpus=8, **options):
    """Tasks of one CPU and ten seconds, evenly staggered."""
    cluster = cluster or BusyCluster(a=f"cpus:{cpus}")
    for count in range(1, cpus + 1):
        cluster.want(role, "cpus:1", 1, seconds=10, name=f"slot{count}", **options)
        cluster.advance(10 / cpus)
    cluster.want(role, "cpus:1", seconds=10, **options)
    return cluster


def wait_for(cluster, role, seconds=600):
    return cluster.advance(seconds, until=lambda: cluster.running(role))


def test_small_tasks_do_not_starve_a_large_one():
    """The case "Small tasks starve a large one"."""
    cluster = small_stream()
    cluster.want("large", "cpus:8", 1)
    cluster.advance(29)
    assert (cluster.holds(), cluster.running("small")) == ([], 8)
    cluster.advance(6)
    [hold] = cluster.holds()
    assert (hold.role, hold.agent_id, hold.cause, hold.held) == ("large", "a", HoldCause.LARGE_TASK, {"cpus": 4000})
    assert (cluster.reasons("large")[0], cluster.reasons("small")[0]) == ("HOLDING", "HELD")
    assert 35 + wait_for(cluster, "large") <= 30.25 + 10
    assert (cluster.outcomes(), cluster.evictions) == (["SERVED"], [])


def test_no_room_is_kept_idle_for_a_task_that_any_ending_would_start():
    cluster = BusyCluster(a="cpus:4;mem:8192")
    cluster.submit("old", "cpus:4;mem:1024", seconds=10_000)
    cluster.want("next", "cpus:1;mem:1024", 1)
    assert (wait_for(cluster, "next", DAY), cluster.began) == (10_000, [])


def test_without_holds_it_would_starve():
    cluster = small_stream(BusyCluster({"hold_for_seconds": 0}, a="cpus:8"))
    cluster.want("large", "cpus:8", 1)
    assert wait_for(cluster, "large") == 600


def test_held_room_is_neither_used_nor_offered_and_is_in_nobodys_share():
    cluster = small_stream()
    cluster.want("large", "cpus:8", 1)
    cluster.advance(38.5)
    [large] = (role for role in cluster.roles() if role.name == "large")
    assert cluster.holds()[0].held and large.share == 0
    assert (large.used, large.offered, cluster.usage().offered, cluster.agent_usage("a").offered) == ({}, {}, {}, {})


@pytest.mark.parametrize(
    ("cancel", "outcome"),
    [
        (lambda cluster: cluster.want("large", "cpus:8", 0), "WITHDRAWN"),
        (lambda cluster: cluster.suppress("large"), "WITHDRAWN"),
        (lambda cluster: cluster.remove_framework("large"), "WITHDRAWN"),
        (lambda cluster: cluster.role("large", limit="cpus:2"), "UNQUALIFIED"),
    ],
)
def test_a_hold_ends_when_its_demand_does_and_the_room_is_used_again(cancel, outcome):
    cluster = small_stream()
    cluster.want("large", "cpus:8", 1)
    cluster.advance(35)
    cancel(cluster)
    cluster.advance(0.25)
    assert (cluster.outcomes(), cluster.running("small")) == ([outcome], 8)


@pytest.mark.parametrize("options", [{"shape": "cpus:9"}, {"shape": "cpus:8", "where": ["id=b"]}, {"shape": "fpga:1"}])
def test_demand_that_can_never_fit_holds_nothing(options):
    cluster = small_stream()
    cluster.want("large", count=1, **options)
    cluster.advance(200)
    assert (cluster.began, cluster.reasons("large")[0] in ("FITS_NO_AGENT", "CONSTRAINT")) == ([], True)


def test_demand_that_its_limit_rules_out_holds_nothing():
    cluster = small_stream()
    cluster.role("large", limit="cpus:7")
    cluster.want("large", "cpus:8", 1)
    cluster.advance(200)
    assert cluster.began == []


def test_demand_that_fits_and_is_only_behind_holds_nothing():
    cluster = BusyCluster(a="cpus:9")
    cluster.want("rich", "cpus:1", 8)
    cluster.want("poor", "cpus:1", seconds=10)
    cluster.want("rich", "cpus:1", 1, name="more")
    cluster.advance(200)
    assert (cluster.began, cluster.running("rich")) == ([], 8)


def test_in_one_role_only_the_first_in_line_gets_a_hold():
    cluster = small_stream(role="team")
    cluster.want("team", "cpus:8", 1, name="behind the stream")
    cluster.advance(100)
    assert cluster.began == []
    cluster.want("team", "cpus:8", 1, framework="newcomer")
    assert cluster.advance(100, until=lambda: cluster.outcomes() == ["SERVED"]) <= 40.25
    assert cluster.began[0].hold.framework_id == "newcomer"


def test_a_hold_keeps_only_what_its_task_needs():
    cluster = BusyCluster(a="cpus:8;gpus:2")
    cluster.want("one", "gpus:1", 1)
    cluster.want("large", "cpus:1;gpus:2", 1)
    cluster.advance(31)
    cluster.want("other", "cpus:1")
    assert (cluster.holds()[0].held, cluster.running("other")) == ({"cpus": 1000, "gpus": 1000}, 7)


def test_a_hold_lasts_however_long_the_tasks_in_its_way_run():
    cluster = BusyCluster(a="cpus:8")
    cluster.submit("long", "cpus:1", seconds=20 * DAY)
    cluster.want("small", "cpus:1", seconds=5 * HOUR)
    cluster.want("large", "cpus:8", 1)
    assert wait_for(cluster, "large", 30 * DAY) <= 20 * DAY + 5 * HOUR
    assert cluster.outcomes() == ["SERVED"]


def test_a_backlog_of_large_tasks_grows_to_its_share_and_does_not_only_replace_its_own():
    cluster = UnevenCluster(**dict.fromkeys("abcd", "cpus:8"))
    cluster.want("small", "cpus:1", seconds=10 * HOUR)
    cluster.want("large", "cpus:8", seconds=HOUR)
    cluster.advance(3 * DAY)
    assert cluster.running() == {"small": 16, "large": 2}


def test_a_hold_is_on_the_agent_that_will_be_free_first_and_says_when():
    cluster = BusyCluster(a="cpus:8", b="cpus:8", c="cpus:8")
    for agent, limit in {"a": 900, "b": 500, "c": 700}.items():
        cluster.submit("other", "cpus:2", 2, limit=limit, where=[f"id={agent}"])
    cluster.want("large", "cpus:8", 1)
    cluster.advance(31)
    assert [(hold.agent_id, hold.until, hold.held) for hold in cluster.holds()] == [("b", 500, {"cpus": 4000})]


def test_hold_for_is_how_soon_a_task_must_be_expected_to_start_to_get_a_hold():
    cluster = BusyCluster({"hold_for_seconds": 100}, a="cpus:8")
    cluster.submit("other", "cpus:1", 2, limit=1000)
    cluster.want("large", "cpus:8", 1)
    assert wait_for(cluster, "large", 2000) == 1000
    assert [each.hold.since for each in cluster.began] == [900]


def test_demand_that_only_endless_tasks_keep_out_holds_nothing_and_is_told_so():
    cluster = BusyCluster(a="cpus:8")
    cluster.want("service", "cpus:1", 2, endless=True)
    cluster.want("large", "cpus:8", 1)
    cluster.advance(3 * DAY)
    assert (cluster.began, cluster.reasons("large")[0]) == ([], "ENDLESS_TASKS")


@pytest.mark.parametrize(("agents", "held"), [(1, 1), (7, 1), (25, 6), (100, 16)])
def test_a_larger_cluster_has_more_holds_on_separate_agents_and_they_go_round_the_roles(agents, held):
    cluster = BusyCluster(**{f"a{number}": "cpus:8" for number in range(agents)})
    cluster.want("other", "cpus:5", agents)
    for role in "pqr":
        cluster.want(role, "cpus:8", 10)
    cluster.advance(31)
    assert [hold.role for hold in cluster.holds()] == list("pqr" * 6)[:held]
    assert len({hold.agent_id for hold in cluster.holds()}) == held


def test_room_that_appears_elsewhere_serves_a_hold_although_that_fills_the_limit():
    cluster = BusyCluster(a="cpus:8")
    cluster.role("large", limit="cpus:8")
    cluster.want("service", "cpus:1", 1)
    cluster.want("large", "cpus:8", 1)
    cluster.advance(31)
    cluster.agent("b", "cpus:8")
    cluster.settle()
    assert (cluster.running("large"), cluster.holds()) == (1, [])


def test_a_hold_takes_nothing_that_is_owed_to_a_guarantee():
    cluster = BusyCluster(a="cpus:8", b="cpus:4")
    cluster.want("service", "cpus:1", 5)
    cluster.want("large", "cpus:8", 1)
    cluster.advance(31)
    cluster.role("owed", guarantee="cpus:3")
    cluster.want("owed", "cpus:1", 3)
    assert (cluster.running("owed"), cluster.holds()[0].held) == (3, {"cpus": 4000})


def test_a_hold_gathers_reservations_and_ports():
    cluster = BusyCluster(a="cpus:4;cpus(eng):4;ports:[1-8]")
    small_stream(cluster, role="eng/small", ports=1)
    cluster.want("eng/large", "cpus:7;ports:[8-8]", 1, ports=6)
    assert wait_for(cluster, "eng/large") <= 40.25


def test_preemptible_tasks_borrow_held_room_and_give_it_back_at_once():
    cluster = BusyCluster(a="cpus:8")
    cluster.want("slow", "cpus:2", 1, seconds=100)
    cluster.want("large", "cpus:8", 1)
    cluster.advance(31)
    cluster.want("slow", "cpus:2", 0)
    cluster.want("firm", "cpus:1")
    cluster.want("filler", "cpus:1", preemptible=True)
    cluster.advance(1)
    assert (cluster.running("filler"), cluster.running("firm")) == (6, 0)
    assert 32 + wait_for(cluster, "large") <= 100.25 + GRACE_SECONDS
    assert [each.cause for each in cluster.evictions] == [HoldCause.LARGE_TASK] * 6


def test_a_framework_that_declines_what_was_held_waits_ever_longer():
    cluster = small_stream()
    cluster.want("large", "cpus:8", 1, declines=True)
    cluster.advance(2000)
    assert len(cluster.began) <= 7
    assert cluster.running("small") == 8


def test_nothing_is_due_when_nothing_waits():
    cluster = BusyCluster(a="cpus:8")
    cluster.want("small", "cpus:1", 3)
    cluster.advance(1)
    assert cluster.next_review == float("inf")


@pytest.mark.parametrize("seed", range(5))
def test_in_a_full_cluster_with_slow_turnover_holds_do_not_upset_the_shares(seed):
    cluster = BusyCluster(**{f"a{number}": "cpus:1" for number in range(20)})
    cluster.role("poor", weight=3)
    cluster.want("rich", "cpus:1")
    cluster.want("poor", "cpus:1")
    for task in random.Random(seed).sample(list(cluster.tasks), 15):
        cluster.advance(50)
        cluster.end(task)
    cluster.settle()
    assert cluster.running() == {"rich": 5, "poor": 15}


def test_an_agent_whose_tasks_turn_over_is_held_rather_than_one_that_lacks_little_for_ever():
    cluster = BusyCluster(a="cpus:8", b="cpus:8")
    cluster.want("service", "cpus:1", 1)
    small_stream(cluster, where=["id=b"])
    cluster.want("large", "cpus:8", 1)
    assert wait_for(cluster, "large") <= 40.25


def test_a_backlog_that_waits_for_one_agent_does_not_keep_another_from_being_held():
    cluster = BusyCluster(a="cpus:8;mem:99", b="cpus:8")
    cluster.want("service", "cpus:1;mem:1", where=["id=a"])
    cluster.advance(31)
    small_stream(cluster, where=["id=b"])
    cluster.want("large", "cpus:8", 1)
    assert wait_for(cluster, "large") <= 40.25


class UnevenCluster(BusyCluster):
    """Tasks never end together, and frameworks that decline take three seconds over it."""

    def __init__(self, **agents):
        super().__init__(**agents)
        self.rng = random.Random(1)

    def after(self, seconds, action, *arguments):
        super().after(seconds * self.rng.uniform(0.5, 1.5), action, *arguments)

    def _answer(self, offer):
        if self.work[offer.framework_id, next(iter(offer.entries))].declines:
            self.after(3, super()._answer, offer)
        else:
            super()._answer(offer)


def test_loans_that_frameworks_sit_on_do_not_keep_a_hold_from_completing():
    cluster = small_stream(UnevenCluster(a="cpus:8"))
    for number in range(4):
        cluster.want(f"slow{number}", "cpus:1", preemptible=True, declines=True)
        cluster.advance(0.7)
    cluster.want("large", "cpus:8", 1)
    assert wait_for(cluster, "large", 100) < 60


def test_a_preemptible_task_is_not_held_for_and_evicted_in_turns():
    cluster = UnevenCluster(a="cpus:8", b="cpus:8")
    cluster.want("large", "cpus:8", 1, preemptible=True)
    small_stream(cluster)
    cluster.want("large", "cpus:8", 2, preemptible=True)
    cluster.advance(400)
    assert len(cluster.evictions) <= 1 and cluster.running() == {"large": 1, "small": 8}


@pytest.mark.parametrize("owner", ["idle", "small", "team/idle"])
def test_demand_that_cannot_fit_beside_a_guarantee_holds_nothing(owner):
    cluster = BusyCluster(a="cpus:8")
    cluster.role("team", guarantee="cpus:2" if "/" in owner else "")
    cluster.role(owner, guarantee="cpus:2")
    small_stream(cluster).want("team/large", "cpus:7", 1)
    cluster.advance(60)
    assert cluster.began == []
    cluster.want("team/large", "cpus:6", 1)
    assert wait_for(cluster, "team/large") <= 40.25


@pytest.mark.parametrize(
    ("agent", "parents"), [("cpus:8;cpus(other):2", ""), ("cpus:8;gpus:1", "gpus:1")], ids=["reserved", "unnamed"]
)
def test_a_sub_roles_guarantee_counts_whatever_its_parent_has(agent, parents):
    cluster = BusyCluster(a=agent)
    cluster.role("other", guarantee=parents)
    cluster.role("other/idle", guarantee="cpus:2")
    small_stream(cluster).want("large", "cpus:7", 1)
    cluster.advance(60)
    assert cluster.began == []


def test_a_guarantee_that_a_reservation_meets_keeps_nothing_more_from_a_hold():
    cluster = BusyCluster(a="cpus:8;cpus(other):2")
    cluster.role("other", guarantee="cpus:2")
    small_stream(cluster).want("large", "cpus:8", 1)
    assert wait_for(cluster, "large") <= 40.25


def test_a_hold_does_not_keep_its_preemptible_task_from_room_that_it_could_borrow():
    cluster = BusyCluster(a="cpus:4", b="cpus:2")
    cluster.want("brief", "cpus:2", 2, seconds=60, where=["id=a"])
    cluster.want("service", "cpus:2", 1)
    cluster.role("idle", guarantee="cpus:2")
    cluster.want("large", "cpus:4", 1, preemptible=True)
    cluster.want("brief", "cpus:2", 0)
    assert (wait_for(cluster, "large"), cluster.outcomes()) == (60, ["SERVED"])


def test_what_a_hold_could_borrow_does_not_go_to_small_tasks_first():
    cluster = BusyCluster(a="cpus:4", b="cpus:3", c="cpus:8")
    cluster.want("large", "cpus:8", 1, name="service")
    cluster.role("idle", guarantee="cpus:2")
    cluster.want("other", "cpus:3", 1, seconds=100, where=["id=b"])
    cluster.want("small", "cpus:1", seconds=40)
    cluster.want("large", "cpus:4", 1, preemptible=True)
    assert cluster.advance(1000, until=lambda: cluster.running("large") == 2) <= 200


def test_a_hold_borrows_nothing_from_a_guarantee_whose_owner_waits():
    cluster = BusyCluster(a="cpus:4", b="cpus:2")
    cluster.want("brief", "cpus:4", 1, seconds=60)
    cluster.want("service", "cpus:2", 1)
    cluster.want("large", "cpus:4", 1, preemptible=True)
    cluster.want("brief", "cpus:4", 0)
    cluster.advance(40)
    cluster.role("owed", guarantee="cpus:2")
    cluster.want("owed", "cpus:2", 1)
    cluster.advance(20)
    assert (cluster.running("owed"), cluster.running("large"), cluster.evictions) == (1, 0, [])


def test_a_reservation_above_a_limit_adds_to_what_a_hold_can_have():
    cluster = BusyCluster(a="cpus:4;cpus(org):4")
    cluster.role("org/team", limit="cpus:4")
    small_stream(cluster, role="org/team/small").want("org/team/large", "cpus:6", 1)
    assert wait_for(cluster, "org/team/large") <= 40.25


def test_demand_that_cannot_fit_beside_a_guarantee_under_its_limit_holds_nothing():
    cluster = BusyCluster(a="cpus:8")
    cluster.role("team", limit="cpus:4")
    cluster.role("team/idle", guarantee="cpus:1")
    small_stream(cluster).want("team/large", "cpus:4", 1)
    cluster.advance(60)
    assert cluster.began == []


@pytest.mark.parametrize("sizes", [(8, 8), (4, 4, 8)])
def test_a_limit_that_small_tasks_use_up_is_gathered_too(sizes):
    cluster = BusyCluster(**{f"n{number}": f"cpus:{size}" for number, size in enumerate(sizes)})
    cluster.role("eng", limit="cpus:8")
    small_stream(cluster, role="eng/small").advance(0.5)
    small_stream(cluster, role="other")
    cluster.want("eng/large", "cpus:8", 1)
    cluster.advance(41)
    assert (cluster.outcomes(), cluster.holds(), cluster.running("eng/large")) == (["SERVED"], [], 1)


@pytest.mark.parametrize("bound", ["limit", "member_limit"])
def test_where_only_a_limit_is_short_a_hold_keeps_no_agent_from_others(bound):
    cluster = BusyCluster(a="cpus:32")
    cluster.role("eng", **{bound: "cpus:8"})
    small_stream(cluster, role="eng/small", owner="ann")
    cluster.want("eng/large", "cpus:8", 1, owner="ann")
    cluster.advance(35)
    cluster.want("other", "cpus:1", 24)
    assert ([hold.agent_id for hold in cluster.holds()], cluster.running("other")) == ([""], 24)
    assert wait_for(cluster, "eng/large") <= 5.25


def test_a_hold_that_a_limit_stops_says_so():
    cluster = small_stream()
    cluster.want("large", "cpus:8", 1)
    cluster.advance(35)
    assert "LIMIT" not in cluster.reasons("large")
    cluster.role("large", limit="cpus:3")
    assert cluster.reasons("large")[:2] == ["HOLDING", "LIMIT"]


def test_small_tasks_that_only_queue_at_their_limit_hold_nothing():
    cluster = BusyCluster(a="cpus:8")
    cluster.role("small", limit="cpus:8")
    small_stream(cluster).advance(100)
    assert cluster.began == []


def test_a_hold_ends_when_its_agent_moves_to_a_soft_shard():
    cluster = small_stream()
    cluster.want("large", "cpus:8", 1)
    cluster.advance(35)
    cluster.set_shards([ShardSpec("soft", roles=["owner"], mode=ShardMode.SOFT)])
    cluster.set_shard_of_agent("a", "soft")
    cluster.want("owner", "cpus:1")
    cluster.advance(10)
    assert (cluster.outcomes(), cluster.running()) == (["AGENT_GONE"], {"owner": 8})


def count_cuts(cluster, monkeypatch):
    codec, calls = cluster._ledger.codec, []
    draw = codec.draw
    monkeypatch.setattr(codec, "draw", lambda *arguments: calls.append(None) or draw(*arguments))
    return calls


def test_a_review_does_not_try_every_agent_for_a_port_that_none_has(monkeypatch):
    cluster = BusyCluster(**{f"n{number}": "cpus:1;ports:[100-200]" for number in range(50)})
    cluster.want("full", "cpus:1", 50)
    cluster.want("web", "cpus:1;ports:[80-80]", 1)
    cuts = count_cuts(cluster, monkeypatch)
    cluster.advance(31)
    assert (cluster.began, cuts) == ([], [])


def test_a_review_looks_at_a_bounded_number_of_entries_and_at_everyone(monkeypatch):
    monkeypatch.setattr("evenhand.allocator.policy.reviews._ENTRIES_PER_REVIEW", 21)
    cluster = BusyCluster(a="cpus:2")
    for role, count in {"a": 50, "b": 1, "c": 50}.items():
        cluster.join(role, *(entry(f"e{number}", "cpus:2") for number in range(count)))
    entries = open_entries(cluster._ledger, Budget())
    assert "".join(each.client.role.name for each in entries) == "a" * 10 + "b" + "c" * 10


def test_a_held_task_is_told_of_the_resource_that_it_lacks_and_not_of_one_that_need_not_be_kept():
    cluster = BusyCluster(a="cpus:4;mem:100")
    cluster.submit("busy", "cpus:1;mem:10", 3, limit=1000)
    cluster.submit("large", "cpus:4;mem:10")
    cluster.advance(31)
    [waiting] = cluster.explain("large")
    first = waiting.reasons[0]
    assert (first.kind.name, first.resource, first.held, first.needed) == ("HOLDING", "cpus", 1000, 4000)
    assert waiting.nearest_miss.lacks == {"cpus": 3000}


def test_a_slow_hold_on_another_agent_denies_none_to_overdue_demand():
    cluster = UnevenCluster(large="cpus:8", **dict.fromkeys("abc", "cpus:4"))
    cluster.submit("long", "cpus:1", limit=30 * DAY, where=["id=large"])
    cluster.want("sweep", "cpus:1", seconds=6 * HOUR)
    cluster.submit("first", "cpus:8")
    cluster.advance(2 * DAY)
    cluster.submit("second", "cpus:4")
    assert wait_for(cluster, "second", 30 * DAY) <= DAY + 12 * HOUR


def test_an_owners_old_demand_does_not_make_its_new_demand_overdue():
    cluster = BusyCluster(a="cpus:8")
    cluster.submit("busy", "cpus:1", 8, limit=9 * DAY)
    cluster.role("sly", limit="cpus:4")
    cluster.join("sly", old := entry("old", "cpus:6", 1))
    cluster.advance(2 * DAY)
    cluster.request("sly", "sly", [entry("new", "cpus:4", 1), old])
    cluster.advance(60)
    assert [(hold.demand.id, hold.overdue) for hold in cluster.holds()] == [("new", False)]


def test_a_framework_that_keeps_renaming_hopeless_demand_denies_others_no_hold():
    cluster = BusyCluster({"hold_after_seconds": 1}, large="cpus:2000", small="gpus:8")
    cluster.role("lab", limit="cpus:1000", weight=100)
    cluster.submit("lab", "cpus:1", 1000, endless=True)
    cluster.submit("train", "gpus:1", 8, limit=DAY)
    cluster.submit("train", "gpus:8")
    for number in range(3):
        cluster.add_framework(f"sly{number}", ["lab"])
    for turn in range(15):
        cluster.request(f"sly{turn % 3}", "lab", [entry(f"{turn}-{job}", "cpus:1", 1) for job in range(100)])
        cluster.advance(2)
    assert [hold.role for hold in cluster.holds()] == ["train"]


def test_a_hold_expires_if_its_victim_does_not_end_and_nobody_is_evicted_twice():
    cluster = BusyCluster(a="cpus:4")
    cluster.want("spot", "cpus:2", 1, preemptible=True)
    cluster.after = lambda *_: None
    cluster.role("owner", guarantee="cpus:4")
    cluster.submit("owner", "cpus:4")
    cluster.advance(89)
    assert (len(cluster.evictions), cluster.outcomes()) == (1, [])
    cluster.advance(2)
    assert (len(cluster.evictions), cluster.outcomes()[0]) == (1, "EXPIRED")


def test_small_tasks_do_not_use_up_for_ever_what_a_guarantee_leaves():
    cluster = BusyCluster(a="cpus:4", b="cpus:2", c="cpus:2")
    cluster.role("idle", guarantee="cpus:4")
    cluster.want("borrower", "cpus:4", 1, preemptible=True, seconds=HOUR)
    for number in range(2):
        cluster.submit("small", "cpus:2", seconds=600 * (number + 1))
    cluster.want("small", "cpus:2", seconds=HOUR)
    large = cluster.submit("large", "cpus:3")
    cluster.advance(3 * DAY)
    assert large.started


def test_neither_borrowers_nor_evictions_for_fair_share_put_off_an_overdue_hold_for_ever():
    cluster = BusyCluster(a="cpus:2", b="cpus:4", c="cpus:2")
    cluster.role("idle", guarantee="cpus:4")
    cluster.want("borrower", "cpus:1", preemptible=True, seconds=30 * HOUR, limit=60 * HOUR)
    cluster.want("timed", "cpus:2", seconds=HOUR + 7, limit=2 * HOUR)
    cluster.want("untimed", "cpus:2", seconds=HOUR)
    large = cluster.submit("untimed", "cpus:4")
    cluster.advance(14 * DAY, until=lambda: large.started)
    assert large.started


def borrower_waiting_for_a_whole_agent(**options):
    cluster = BusyCluster(a="cpus:8")
    cluster.role("idle", guarantee="cpus:4")
    small_stream(cluster, preemptible=True)
    return cluster, cluster.submit("large", **{"shape": "cpus:8", "preemptible": True} | options)


@pytest.mark.parametrize("options", [{}, {"shape": "cpus:2", "count": 4, "gang": True}])
def test_a_hold_gathers_an_idle_guarantee_for_preemptible_demand(options):
    cluster, large = borrower_waiting_for_a_whole_agent(**options)
    cluster.advance(60)
    assert large.started


def borrowing_hold():
    cluster = BusyCluster(a="cpus:8")
    cluster.role("idle", guarantee="cpus:4")
    cluster.submit("small", "cpus:2", seconds=2 * DAY, limit=2 * DAY)
    cluster.submit("large", "cpus:8", preemptible=True)
    cluster.advance(1.5 * DAY)
    assert [hold.held for hold in cluster.holds()] == [{"cpus": 6000}]
    return cluster


def test_the_owner_of_a_guarantee_takes_it_from_a_hold_at_once_and_the_hold_ends_while_it_is_in_use():
    cluster = borrowing_hold()
    cluster.want("idle", "cpus:1", 4, seconds=HOUR)
    assert cluster.running("idle") == 4
    cluster.advance(2)
    assert (cluster.holds(), cluster.evictions) == ([], [])


def test_a_classic_framework_is_offered_its_guarantee_from_a_hold_which_gets_back_what_it_declines():
    cluster = borrowing_hold()
    cluster.add_framework("classic", ["idle"], min_offer=[])
    [offer] = cluster.allocate(cluster.now)
    assert (offer.role, str(offer.resources)) == ("idle", "cpus:4")
    cluster.decline(offer, cluster.now)
    assert (cluster.allocate(cluster.now), [hold.held for hold in cluster.holds()]) == ([], [{"cpus": 6000}])


def test_cycles_that_are_cut_short_finish_with_the_owed_before_a_hold_borrows():
    cluster = borrowing_hold()
    cluster.add_framework("owner", ["idle"])
    cluster.request("owner", "idle", [entry(f"job{number}", "cpus:1", 1) for number in range(3)])
    offers = []
    for _ in range(20):
        offers += cluster.allocate(cluster.now, max_steps=1)
    assert (len(offers), cluster.has_work) == (3, False)
    assert [hold.held for hold in cluster.holds()] == [{"cpus": 3000}]


@pytest.mark.parametrize("preemptible", [False, True])
def test_a_cycle_in_short_parts_ends_beside_a_hold_that_a_guarantee_caps(preemptible):
    cluster = BusyCluster(a="cpus:8;mem:8")
    cluster.role("owed", guarantee="cpus:4")
    for hours in (10, 20):
        cluster.submit("old", "cpus:2", limit=hours * HOUR)
    cluster.submit("large", "cpus:7" if preemptible else "cpus:4", preemptible=preemptible)
    cluster.advance(60)
    assert [hold.role for hold in cluster.holds()] == ["large"]
    cluster.add_framework("many", ["owed"])
    cluster.request("many", "owed", [entry(f"e{number}", "cpus:1", 1) for number in range(30)])
    cluster.set_withheld("many", "a", True)
    cycles = 0
    while cluster.has_work:
        cluster.allocate(cluster.now, max_steps=5)
        assert (cycles := cycles + 1) < 30


def test_a_preemptible_task_within_a_guarantee_does_not_let_its_role_take_anothers():
    cluster = BusyCluster(n="cpus:8")
    for role in "ab":
        cluster.role(role, guarantee="cpus:4")
    cluster.want("a", "cpus:4", 1, preemptible=True, name="spot")
    cluster.want("a", "cpus:1", 3)
    cluster.want("b", "cpus:1", 4)
    assert cluster.running("b") == 4
