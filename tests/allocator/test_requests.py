"""REQUEST_RESOURCES: the four forms, counts, placement, and filters on shaped offers."""

import pytest

from evenhand.model import DemandStatus, ErrorCode
from tests.allocator.rig import Rig, entry, task


@pytest.mark.parametrize(
    ("entries", "offered"),
    [
        ([entry("e", "cpus:2;mem:8", 2)], ["cpus:4;mem:16"]),
        ([entry("e", "cpus:2;mem:8")], ["cpus:6;mem:24"]),
        ([entry("e")], ["cpus:7;mem:64"]),
        ([], []),
    ],
    ids=["shape and count", "shape alone", "neither", "no entry"],
)
def test_the_four_forms_replace_the_demand_and_unsuppress(entries, offered):
    rig = Rig(n="cpus:7;mem:64")
    rig.join("a", entry("earlier", "cpus:1"))
    rig.suppress("a")
    rig.ask("a", *entries)
    assert [resources for _, _, resources in rig.offers()] == offered
    assert not rig.demand_of("a")[0].suppressed


def test_a_request_is_for_one_role():
    rig = Rig(n="cpus:4")
    rig.add_framework("f", ["a", "b"], suppressed=["a", "b"])
    rig.request("f", "b", [entry("e", "cpus:1", 1)])
    assert rig.offer().role == "b"
    assert [(each.suppressed, each.entries is None) for each in rig.demand_of("f")] == [(True, True), (False, False)]


@pytest.mark.parametrize("shape", [None, "cpus:1"])
@pytest.mark.parametrize(
    ("where", "agents"),
    [
        (["id=n1"], "n1"),
        (["hostname=n2.example"], "n2"),
        (["rack"], "n1 n2"),
        (["!rack"], "n3"),
        (["rack!=r1"], "n2 n3"),
        (["rack=r2,r9"], "n2"),
        (["rack!=r1,r2"], "n3"),
        (["rack~r[0-9]", "id!~.*1"], "n2"),
        (["rack~r"], ""),
    ],
)
def test_constraints_select_agents_old_and_new(shape, where, agents):
    rig = Rig()
    rig.agent("n1", "cpus:1", rack="r1")
    rig.join("a", entry("e", shape, where=where))
    rig.agent("n2", "cpus:1", rack="r2")
    rig.agent("n3", "cpus:1")
    assert [agent for _, agent, _ in rig.offers()] == agents.split()


def test_an_entry_with_neither_shape_nor_constraint_is_revive():
    rig = Rig(n="cpus:4")
    rig.join("a", entry("e"))
    rig.decline(rig.offer(), 0)
    rig.ask("a", entry("e"))
    assert rig.offers() == [("a", "n", "cpus:4")]


def test_only_a_booked_launch_lowers_the_count():
    rig = Rig(n="cpus:3")
    assert rig.join("a", entry("e", "cpus:1", 5)) == [DemandStatus("e", 5, 5)]
    offer = rig.offer()
    assert rig.counts("a", "e") == (5, 2)
    rig.decline(offer, 0, 0)
    assert rig.counts("a", "e") == (5, 5)
    booked, refused = rig.accept([rig.offer()], [task(), task("cpus:9")], 0)
    assert (str(booked.resources), refused.code) == ("cpus:1", ErrorCode.DOES_NOT_FIT)
    assert rig.counts("a", "e") == (4, 4)
    rig.release(booked)
    assert rig.counts("a", "e") == (4, 4)


def test_sending_the_same_request_twice_changes_nothing():
    rig = Rig(n1="cpus:1", n2="cpus:1", n3="cpus:1")
    rig.join("a", entry("e", "cpus:1", 2))
    declined, _ = rig.allocate(0)
    rig.decline(declined, 0)
    assert rig.ask("a", entry("e", "cpus:1", 2)) == [DemandStatus("e", 2, 1)]
    assert rig.offers() == [("a", "n3", "cpus:1")]


def test_a_new_subscription_to_a_role_starts_with_no_demand():
    rig = Rig(n="cpus:4")
    rig.join("a", entry("e", "cpus:1", 2))
    rig.accept([rig.offer()], [task()], 0)
    rig.update_framework("a", [])
    rig.update_framework("a", ["a"])
    assert rig.demand_of("a")[0].entries is None
    assert rig.offers() == [("a", "n", "cpus:3")]


def test_a_framework_whose_last_task_came_from_another_entrys_offer_stops_waiting():
    rig = Rig(n="cpus:1")
    rig.join("a/x", entry("first", "cpus:1", 1))
    offer = rig.offer()
    rig.ask("a/x", entry("second", "cpus:1", 1))
    [running] = rig.accept([offer], [task(demand_id="second")], 0)
    rig.release(running)
    assert rig.offers() == []


@pytest.mark.parametrize("where", [[], ["id"]], ids=["by index", "by constraint"])
@pytest.mark.parametrize(
    ("worse", "better"),
    [
        ("cpus:4;mem:8", "cpus:2;mem:64"),
        ("cpus:2;mem:16;disk:1", "cpus:2;mem:8;disk:9"),
        ("cpus:2;mem:8;disk:9", "cpus:2;mem:8;disk:1"),
        ("cpus:1;mem:8;gpus:1", "cpus:64;mem:64"),
        ("cpus:1;mem:8;gpus:2", "cpus:8;mem:8;gpus:1"),
        ("cpus:1;mem:8;fpga:1", "cpus:64;mem:64"),
        ("cpus:2;mem:8", "cpus:1;mem:8;cpus(other):8"),
        ("cpus:1;mem:8", "cpus(a):8;mem:64"),
        ("cpus:1;mem:7", "cpus:8;mem:8;gpus:1"),
    ],
)
def test_a_grant_goes_to_the_agent_that_it_packs_best(worse, better, where):
    rig = Rig(first=worse, best=better, last=worse)
    rig.join("a", entry("e", "cpus:1;mem:8", 1, where=where))
    assert rig.offer().agent_id == "best"


def test_a_gpu_agent_comes_last_even_while_its_gpus_are_taken():
    rig = Rig(gpu="cpus:2;gpus:1", plain="cpus:8")
    rig.join("a", entry("e", "cpus:1", 1))
    rig.run("a", "gpu", "gpus:1")
    assert rig.offer().agent_id == "plain"


def test_constraints_that_many_agents_pass_still_give_the_best_fit():
    rig = Rig(outside="cpus:1")
    for index in range(1100):
        rig.agent(f"n{index}", "cpus:2" if index == 1090 else "cpus:3", rack="r1")
    rig.join("a", entry("e", "cpus:1", 1, where=["rack=r1"]))
    assert rig.offer().agent_id == "n1090"


def test_one_cycles_grants_on_an_agent_make_one_offer_that_names_its_entries():
    rig = Rig(n="cpus:8;ports:[10-19]")
    rig.join("a", entry("web", "cpus:1", 2, ports=2), entry("db", "cpus:2;ports:[19]", 1))
    offer = rig.offer()
    assert (offer.entries, str(offer.resources)) == ({"web": 2, "db": 1}, "cpus:4;ports:[10-13,19-19]")
    assert [str(each.resources.ports) for each in rig.launch(offer)] == ["[10-11]", "[12-13]", "[19-19]"]


def test_entries_are_served_in_order_and_one_that_does_not_fit_blocks_none():
    rig = Rig(n="cpus:4")
    rig.join("a", entry("huge", "cpus:9", 1), entry("first", "cpus:1", 3), entry("second", "cpus:1", 3))
    assert rig.offer().entries == {"first": 3, "second": 1}


def test_declining_a_shaped_offer_filters_the_agent_for_its_entries_whatever_the_amounts():
    rig = Rig(n="cpus:4;ports:[1-9]")
    rig.join("a", entry("served", "cpus:1", 1, ports=1), entry("other", "cpus:4", 1))
    rig.decline(rig.offer(), 0)
    rig.ask("a", entry("served", "cpus:1", 4, ports=1), entry("other", "cpus:4", 1))
    offer = rig.offer()
    assert offer.entries == {"other": 1}
    rig.decline(offer, 1)
    assert rig.offers(4) == [] and rig.offer(5).entries == {"served": 4}


@pytest.mark.parametrize(("refuse_seconds", "offered_again"), [(None, True), (0, True), (5, False)])
def test_what_an_accept_leaves_of_a_shaped_offer_is_filtered_only_on_request(refuse_seconds, offered_again):
    rig = Rig(n="cpus:4")
    rig.join("a", entry("e", "cpus:1", 2))
    rig.accept([rig.offer()], [task()], 0, refuse_seconds)
    assert bool(rig.offers()) == offered_again


def test_the_classic_remainder_of_a_mixed_offer_does_not_filter_its_shaped_entry():
    rig = Rig(n="cpus:3")
    rig.join("a", entry("shaped", "cpus:2"), entry("rest"))
    [running] = rig.launch(rig.offer())
    rig.release(running)
    assert rig.offer().entries == {"shaped": 1}


@pytest.mark.parametrize("decline_late", [False, True])
@pytest.mark.parametrize(
    ("requests", "offered_again"),
    [
        ([entry("new", "cpus:1", 1)], True),
        ([entry("e", "cpus:2", 1)], True),
        ([entry("e", "cpus:1", 0), entry("e", "cpus:1", 1)], True),
        ([entry("e", "cpus:1", 2)], False),
    ],
    ids=["new id", "new shape", "raised from zero", "raised from one"],
)
def test_new_work_ignores_the_filters_of_earlier_offers(requests, offered_again, decline_late):
    rig = Rig(n="cpus:4")
    rig.join("a", entry("e", "cpus:1", 1))
    offer = rig.offer()
    if not decline_late:
        rig.decline(offer, 0)
    for demand in requests:
        rig.ask("a", demand)
    if decline_late:
        rig.decline(offer, 0)
    assert bool(rig.offers()) == offered_again


def test_a_classic_offer_declined_after_a_request_does_not_hide_the_agent():
    rig = Rig(n="cpus:4")
    rig.join("a")
    offer = rig.offer()
    rig.ask("a", entry("e", "cpus:1", 1))
    rig.decline(offer, 0)
    assert rig.offers() == [("a", "n", "cpus:1")]


def test_asking_for_a_million_earns_no_earlier_turn():
    rig = Rig(n="cpus:8")
    rig.join("greedy", entry("e", "cpus:1", 1_000_000))
    rig.join("modest", entry("e", "cpus:1", 4))
    assert rig.offers() == [("greedy", "n", "cpus:4"), ("modest", "n", "cpus:4")]


def test_endless_specks_take_few_steps_and_little_more_than_their_share():
    rig = Rig(n="cpus:100000")
    rig.join("specks", entry("e", "cpus:0.001"))
    rig.join("whole", entry("e", "cpus:1000"))
    offered = {offer.framework_id: offer.resources.amount("cpus") for offer in rig.allocate(0, max_steps=20_000)}
    assert not rig.has_work and offered["whole"] >= 49_000 and sum(offered.values()) == 100_000


def test_the_reply_says_when_an_entry_fits_no_agent_even_empty():
    rig = Rig(n="cpus:4;cpus(other):4")
    rig.join("a")
    rig.run("a", "n", "cpus:4")
    entries = [entry("busy", "cpus:4"), entry("large", "cpus:5"), entry("odd", "fpga:1"), entry("far", where=["rack"])]
    assert [status.fits_no_agent for status in rig.ask("a", *entries)] == [False, True, True, True]
