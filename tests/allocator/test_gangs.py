"""Tasks that are offered, booked, held for and evicted together."""

from collections import Counter

import pytest

from evenhand.allocator import Allocation, TaskRequest
from evenhand.allocator.budget import finished
from evenhand.allocator.policy.victims import Claim
from evenhand.model import EvenhandError, ReasonKind, Resources
from evenhand.model.gangs import GangMember
from tests.allocator.busy_cluster import DAY, HOUR, BusyCluster
from tests.allocator.rig import Rig, entry, policy, task


def gang(count, shape="cpus:2", name="work", **options):
    return entry(name, shape, count, gang=True, **options)


def places(offer):
    return {each.agent_id: each.places for each in offer.gang}


def machines(names, resources="cpus:4"):
    return dict.fromkeys(names, resources)


def test_rival_gangs_do_not_split_the_machines():
    rig = Rig(**machines("abc"))
    for role in ("one", "two"):
        rig.join(role, gang(3, "cpus:4"))
    offer = rig.offer()
    assert (offer.role, offer.entries, places(offer)) == ("one", {"work": 3}, {"a": 1, "b": 1, "c": 1})
    tasks = rig.launch(offer)
    assert rig.counts("one", "work") == (0, 0)
    for each in tasks[:2]:
        rig.release(each)
    assert not rig.offers()
    rig.release(tasks[2])
    assert rig.offer().role == "two"


@pytest.mark.parametrize(
    ("count", "options", "expected"),
    [
        (2, {}, {"b": 2}),
        (5, {}, {"c": 4, "a": 1}),
        (3, {"per_agent": 1}, {"a": 1, "b": 1, "d": 1}),
        (5, {"same": "rack"}, {"d": 3, "b": 2}),
        (7, {"same": "rack"}, None),
    ],
)
def test_it_packs_onto_the_fewest_and_tightest_agents_within_its_bounds(count, options, expected):
    rig = Rig()
    for name, cpus, rack in [("a", 2, "x"), ("b", 4, "y"), ("c", 8, "z"), ("d", 6, "y")]:
        rig.agent(name, f"cpus:{cpus}", rack=rack)
    [status] = rig.join("team", gang(count, **options))
    assert [places(each) for each in rig.allocate(0)] == [expected] * bool(expected)
    assert status.fits_no_agent == (expected is None)


def test_it_leaves_agents_with_gpus_alone_if_it_can_and_its_tasks_get_ports_of_their_own():
    rig = Rig(gpu="cpus:8;gpus:1;ports:[1-9]", **machines("ab", "cpus:4;ports:[1-9]"))
    rig.join("team", gang(4, ports=1))
    booked = [(each.agent_id, str(each.resources.ports)) for each in rig.launch(rig.offer())]
    assert len(set(booked)) == 4 and {agent for agent, _ in booked} == {"a", "b"}


def test_it_uses_its_reservations_where_its_limit_allows_nothing_else():
    rig = Rig(open="cpus:8", **machines("ab", "cpus(team):2"))
    rig.role("team", limit="cpus:4")
    rig.join("team", gang(2))
    assert places(rig.offer()) == {"a": 1, "b": 1}


@pytest.mark.parametrize("bound", ["limit", "member_limit"])
def test_it_is_charged_whole_against_a_limit(bound):
    rig = Rig(**machines("abc"))
    rig.role("team", **{bound: "cpus:6"})
    rig.join("team", gang(3))
    other = rig.run("team", "a", "cpus:1")
    assert not rig.offers()
    [reason, *_] = rig.explain("team")[0].reasons
    assert (reason.kind.value, reason.needed, reason.enough, reason.tasks) == (bound, 6000, 7000, 3)
    rig.release(other)
    assert sum(places(rig.offer()).values()) == 3


def test_one_task_that_does_not_fit_books_none_and_the_gang_is_open_again():
    rig = Rig(**machines("ab"))
    rig.join("team", gang(4))
    results = rig.accept([rig.offer()], [task(), task(), task(), task("cpus:3")], 0)
    assert not any(isinstance(each, Allocation) for each in results)
    assert (rig.usage().used, rig.usage().offered, rig.counts("team", "work")) == ({}, {}, (4, 4))


def test_its_offer_takes_exactly_its_tasks_and_is_not_pooled():
    rig = Rig(a="cpus:8")
    rig.join("team", gang(2), entry("other", "cpus:1", 1))
    offers = rig.allocate(0)
    for pooled, tasks, message in [(offers[:1], 1, "for a gang of 2"), (offers, 2, "cannot be pooled")]:
        with pytest.raises(EvenhandError, match=message):
            rig.accept(pooled, [TaskRequest()] * tasks, 0)
    assert rig.usage().offered == {"cpus": 5000}


@pytest.mark.parametrize("end", [lambda rig, offer: rig.decline(offer, 0), lambda rig, _: rig.remove_agent("b")])
def test_its_offer_ends_on_all_its_agents_at_once(end):
    rig = Rig(**machines("abc"))
    rig.join("team", gang(6))
    end(rig, rig.offer())
    assert (rig.usage().offered, rig.counts("team", "work")) == ({}, (6, 6))


def test_asking_again_asks_for_no_second_gang_and_another_size_is_another_gang():
    rig = Rig(**machines("abc"))
    rig.join("team", gang(2))
    offer = rig.offer()
    rig.ask("team", gang(2))
    assert not rig.offers()
    rig.ask("team", gang(3))
    assert (rig.offer().entries, len(rig.launch(offer))) == ({"work": 3}, 2)


def test_offers_that_others_sit_on_are_in_its_way_only_if_all_of_it_would_fit():
    rig = Rig(**machines("abc"))
    rig.join("idle")
    offers = rig.allocate(0)
    rig.join("team", gang(2, "cpus:4"))
    assert len(rig.offers_in_the_way(offers)) == 2
    assert not rig.offers_in_the_way(offers[:1])


def test_a_dry_run_takes_back_all_of_its_offer():
    rig = Rig(**machines("ab"))
    rig.join("team", gang(4))
    offer = rig.offer()
    outcome = finished(rig.preview_policies({"team": policy(limit="cpus:6")}, 0, force=True))
    assert set(outcome.rescinded) == set(offer.gang)
    assert [(each.effect.name, each.tasks) for each in outcome.demand] == [("LOSES_OFFERS", 4)]


def test_why_counts_its_free_places_and_says_when_it_can_never_fit():
    rig = Rig(**machines("abc"))
    rig.join("team", gang(5), gang(7, name="huge"))
    rig.run("team", "a", "cpus:3")
    assert not rig.offers()
    firsts = [(each.reasons[0].kind, each.reasons[0].tasks, each.demand.count) for each in rig.explain("team")]
    assert firsts == [(ReasonKind.GANG_SHORT, 4, 5), (ReasonKind.GANG_TOO_LARGE, 6, 7)]
    rig.release(next(iter(rig._ledger.tasks)))
    rig.ask("team", gang(7, name="huge"))
    rig.agent("d", "cpus:2")
    assert rig.offer().entries == {"huge": 7}


def held():
    """Two of four machines are free, and a gang of three waits for the one that is busy until 1,000 s."""
    cluster = BusyCluster(**machines("abcd"))
    cluster.submit("busy", "cpus:4", limit=1000)
    cluster.submit("busy", "cpus:4", limit=DAY)
    waiting = cluster.submit("team", "cpus:4", 3, gang=True, seconds=10)
    cluster.advance(31)
    return cluster, waiting


def test_it_has_one_hold_on_all_its_agents_and_why_says_when_it_will_start():
    cluster, _ = held()
    [hold] = cluster.holds()
    assert (hold.agents, hold.demand.count, hold.held, hold.until) == (3, 3, {"cpus": 8000}, 1000)
    [waiting] = cluster.explain("team")
    assert [(each.kind.name, each.tasks) for each in waiting.reasons[:2]] == [("HOLDING", 0), ("GANG_SHORT", 2)]
    assert (waiting.expected_start.at, waiting.agents_with_room) == (1000, 2)


@pytest.mark.parametrize("options", [{}, {"gang": True}])
@pytest.mark.parametrize(("limit", "started"), [(900, 2), (1000, 0)])
def test_it_is_backfilled_around_by_tasks_and_by_gangs(options, limit, started):
    cluster, waiting = held()
    other = cluster.submit("busy", "cpus:4", 2, limit=limit, **options)
    cluster.advance(1)
    assert other.started == started
    cluster.advance(DAY, until=lambda: waiting.started)
    assert cluster.now == 1000


def test_those_who_borrowed_its_held_room_give_it_back():
    cluster, waiting = held()
    cluster.want("busy", "cpus:2", 4, preemptible=True, name="borrowers")
    cluster.advance(DAY, until=lambda: waiting.started)
    assert (cluster.now, len(cluster.evictions)) == (1005, 4)


def test_a_sweep_does_not_starve_a_gang_of_the_whole_cluster():
    cluster = BusyCluster(**machines(f"n{number}" for number in range(40)))
    for number in range(160):
        cluster.submit("sweep", "cpus:1", seconds=HOUR + 20 * number, limit=2 * HOUR)
    cluster.want("sweep", "cpus:1", seconds=2 * HOUR, limit=2 * HOUR)
    cluster.advance(HOUR)
    waiting = cluster.submit("team", "cpus:4", 40, gang=True)
    assert cluster.advance(3 * DAY, until=lambda: waiting.started) <= DAY + 2 * HOUR


@pytest.mark.parametrize(("fixed", "evicted"), [(0, 3), (1, 0)])
def test_reclaim_evicts_for_it_only_if_all_of_it_then_fits(fixed, evicted):
    cluster = BusyCluster(**machines("abc"))
    cluster.want("fixed", "cpus:4", fixed)
    cluster.role("team", guarantee="cpus:12")
    cluster.want("borrower", "cpus:4", preemptible=True)
    waiting = cluster.submit("team", "cpus:4", 3, gang=True)
    cluster.advance(HOUR)
    assert (len(cluster.evictions), waiting.started) == (evicted, evicted)


def test_reclaim_keeps_to_its_bounds():
    cluster = BusyCluster()
    for name, rack in zip("abcd", "xyxy", strict=True):
        cluster.agent(name, "cpus:4", rack=rack)
    cluster.want("borrower", "cpus:2", preemptible=True)
    cluster.advance(61)
    cluster.submit("team", "cpus:2", 2, gang=True, per_agent=1, same="rack")
    cluster.advance(60)
    assert len(cluster.evictions) == 2
    assert {each.agent_id for each in cluster.tasks if each.role == "team"} in ({"a", "c"}, {"b", "d"})


@pytest.mark.parametrize(("bound", "evicted"), [({"guarantee": "cpus:4"}, 3), ({}, 0)])
def test_a_preemptible_gang_is_taken_whole_or_not_at_all(bound, evicted):
    """For fair share, taking it would leave its role below its entitlement."""
    cluster = BusyCluster(**machines("abc"))
    cluster.role("owner", **bound)
    cluster.want("team", "cpus:4", 3, gang=True, preemptible=True)
    cluster.advance(HOUR)
    cluster.submit("owner", "cpus:4")
    cluster.advance(HOUR)
    assert (len(cluster.evictions), cluster.running()) == (evicted, Counter(owner=1) if evicted else Counter(team=3))


def test_a_new_master_knows_which_tasks_go_together():
    cluster = BusyCluster(**machines("ab"))
    cluster.join("team", entry("none", "cpus:1", 0))
    for rank, agent in enumerate("ab"):
        cluster.adopt("team", "team", agent, Resources.parse("cpus:4"), preemptible=True, gang=GangMember("g", rank, 2))
    cluster.role("owner", guarantee="cpus:1")
    cluster.submit("owner", "cpus:1")
    cluster.advance(1)
    assert {each.allocation.agent_id for each in cluster.evictions} == {"a", "b"}


def test_it_fills_its_reservations_before_it_packs():
    rig = Rig(c="cpus(team):2", **machines("ab", "cpus:4;cpus(team):2"))
    rig.role("team", limit="cpus:8")
    rig.join("team", gang(4))
    assert sorted(places(rig.offer()).values()) == [1, 1, 2]


@pytest.mark.parametrize(("count", "evicted"), [(1, 3), (2, 0)])
def test_a_small_guarantee_shields_a_gang_only_from_what_passes_a_guarantee_too(count, evicted):
    """Otherwise two such gangs would evict each other for ever."""
    cluster = BusyCluster(**machines("abc"))
    cluster.role("team", guarantee="cpus:1")
    cluster.role("owner", guarantee="cpus:4")
    cluster.want("team", "cpus:4", 3, gang=True, preemptible=True)
    cluster.want("owner", "cpus:4", count, gang=True, preemptible=True)
    cluster.advance(HOUR)
    assert len(cluster.evictions) == evicted


def test_a_gang_that_borrows_from_two_holds_yields_to_whichever_is_due_first():
    cluster = BusyCluster(**machines("abcdefgh"))
    cluster.submit("busy", "cpus:4", 6, limit=30 * DAY, where=["id!=a,b"])
    for agent, seconds in {"a": DAY, "b": 1000}.items():
        cluster.submit("busy", "cpus:2", limit=seconds, where=[f"id={agent}"])
    _, sooner = (cluster.submit(f"on-{agent}", "cpus:4", where=[f"id={agent}"]) for agent in "ab")
    cluster.advance(100)
    cluster.submit("busy", "cpus:2", 2, gang=True, preemptible=True)
    cluster.advance(DAY, until=lambda: sooner.started)
    assert (cluster.now, len(cluster.evictions)) == (1005, 2)


def test_reclaim_packs_it_and_takes_no_task_that_an_evicted_gang_makes_needless():
    cluster = BusyCluster(**machines("abc"))
    cluster.role("team", guarantee="cpus:8")
    cluster.want("borrower", "cpus:4", 2, gang=True, preemptible=True, name="gang")
    cluster.advance(10)
    cluster.want("borrower", "cpus:1", 4, preemptible=True)
    cluster.submit("team", "cpus:2", 4, gang=True)
    cluster.advance(60)
    assert [each.allocation.agent_id for each in cluster.evictions] == ["a", "b"]
    assert Counter(each.agent_id for each in cluster.tasks if each.role == "team") == {"a": 2, "b": 2}


def test_no_victims_are_sought_for_a_gang_that_its_limit_rules_out(monkeypatch):
    cluster = BusyCluster(**machines("abcd"))
    cluster.role("team", limit="cpus:7")
    cluster.want("borrower", "cpus:4", preemptible=True)
    cluster.advance(61)
    monkeypatch.setattr(Claim, "victims_on", lambda *_: pytest.fail("it sought victims"))
    cluster.submit("team", "cpus:4", 2, gang=True)
    cluster.advance(60)
    assert cluster.reasons("team")[0] == "LIMIT"


def test_a_flood_of_gangs_is_not_all_compared_with_every_agent_at_once():
    rig = Rig()
    for number in range(500):
        rig.agent(f"n{number}", "cpus:4", rack=str(number % 100))
    statuses = rig.join("team", *(gang(11, name=f"g{number}", same="rack") for number in range(1000)))
    assert statuses[0].fits_no_agent and rig._ledger.placer.gangs.looks < 500 * 1000 / 4
    assert rig.explainer(None).explain(list(rig.open_entries("team"))[-1]).reasons[0].kind is ReasonKind.GANG_TOO_LARGE


def test_why_does_not_tell_it_to_wait_for_tasks_whose_end_would_not_help():
    cluster = BusyCluster(**machines("abc"))
    cluster.submit("web", "cpus:1", endless=True)
    cluster.submit("busy", "cpus:4", limit=HOUR)
    cluster.submit("team", "cpus:4", 3, gang=True)
    cluster.advance(60)
    assert (cluster.reasons("team"), cluster.holds()) == (["GANG_SHORT", "ENDLESS_TASKS"], [])
