"""Limits, guarantees and reservations."""

import pytest

from evenhand.model import ErrorCode, EvenhandError
from tests.allocator.rig import Rig, entry, policy, rows, task


@pytest.mark.parametrize("limited", ["a", "a/b", "a/b/c"])
def test_a_limit_at_any_depth_binds_every_grant_below_it(limited):
    rig = Rig(n="cpus:8;mem:64")
    rig.role(limited, limit="cpus:3")
    rig.join("a/b/c")
    assert rig.offers() == [("a/b/c", "n", "cpus:3;mem:64")]


def test_the_tightest_limit_on_the_path_binds_each_resource():
    rig = Rig(n="cpus:8;mem:64")
    rig.set_policies({"a": policy(limit="cpus:2;mem:32"), "a/b": policy(limit="cpus:4;mem:16")})
    rig.join("a/b")
    assert rig.offers() == [("a/b", "n", "cpus:2;mem:16")]


def test_weights_count_at_any_depth():
    rig = Rig(n="cpus:16")
    rig.role("a/x", weight=3)
    for role in ("a/x", "a/y", "b"):
        rig.join(role, entry("e", "cpus:1"))
    assert rig.offers() == [("a/x", "n", "cpus:6"), ("a/y", "n", "cpus:2"), ("b", "n", "cpus:8")]


def test_a_limit_of_zero_forbids_and_an_absent_one_does_not():
    rig = Rig(n="cpus:8;gpus:2")
    rig.role("a", limit="gpus:0")
    rig.join("a", entry("gpu", "cpus:1;gpus:1"), entry("cpu", "cpus:1"))
    assert rig.offer().entries == {"cpu": 8}


def test_a_limit_binds_a_resource_that_appears_later():
    rig = Rig()
    rig.role("a", limit="fpga:1")
    rig.join("a", entry("e", "fpga:1"))
    assert rig.offers() == []
    rig.agent("n", "fpga:4")
    assert rig.offers() == [("a", "n", "fpga:1")]


def test_siblings_do_not_exceed_their_parents_limit():
    rig = Rig(n="cpus:8;mem:16Gi")
    rig.role("eng", limit="cpus:2")
    for role in ("eng/a", "eng/b"):
        rig.join(role, entry("job", "cpus:2;mem:4Gi", 1))
    [running] = rig.launch(rig.offer())
    assert running.role == "eng/a" and rig.offers() == []
    eng = next(rig.roles())
    assert (eng.name, eng.used["cpus"], eng.offered, eng.waiting_tasks) == ("eng", 2000, {}, 1)
    rig.release(running)
    assert rig.offers() == [("eng/b", "n", "cpus:2;mem:4096")]


def test_consumption_is_unreserved_holdings_plus_all_reservations_in_the_subtree():
    rig = Rig(n="cpus:8;cpus(a/idle):2")
    rig.role("a", limit="cpus:6")
    rig.join("a/x")
    rig.run("a/x", "n", "cpus:1")
    assert rig.offers() == [("a/x", "n", "cpus:3")]


def test_a_reservation_serves_its_role_and_those_below_only():
    rig = Rig(n="cpus(a/x):2")
    for role in ("a", "a/y", "b"):
        rig.join(role)
    assert rig.offers() == []
    rig.join("a/x/p")
    assert rig.offers() == [("a/x/p", "n", "cpus(a/x):2")]


@pytest.mark.parametrize("entries", [[], [entry("e", "cpus:1")]], ids=["classic", "shaped"])
def test_a_role_at_its_limit_is_offered_the_clusters_first_reservation(entries):
    rig = Rig(n="cpus:4")
    rig.role("a", limit="cpus:0")
    rig.add_framework("a", ["a"], min_offer=[{"cpus": 1000}])
    if entries:
        rig.ask("a", *entries)
    assert rig.offers() == []
    rig.agent("own", "cpus(a):1")
    assert rig.offers() == [("a", "own", "cpus(a):1")]


def test_descendants_draw_on_an_ancestors_guarantee():
    rig = Rig(n="cpus:8")
    rig.role("a", guarantee="cpus:6")
    rig.join("b")
    assert rig.offers() == [("b", "n", "cpus:2")]
    rig.join("a/x/p")
    assert rig.offers() == [("a/x/p", "n", "cpus:6")]


@pytest.mark.parametrize(("used_under_a", "left_for_b"), [(0, 7), (2, 7), (4, 5)])
def test_a_role_is_owed_the_larger_of_its_own_guarantee_and_its_childrens(used_under_a, left_for_b):
    rig = Rig(n="cpus:12")
    rig.set_policies(
        {"a": policy(guarantee="cpus:5"), "a/x": policy(guarantee="cpus:2"), "a/y": policy(guarantee="cpus:1")}
    )
    rig.add_framework("a/z", [])
    for _ in range(used_under_a):
        rig.run("a/z", "n", "cpus:1")
    rig.join("b")
    assert rig.offers() == [("b", "n", f"cpus:{left_for_b}")]


def test_a_guarantee_is_kept_from_siblings_within_their_parents_limit():
    rig = Rig(n="cpus:32")
    rig.set_policies({"eng": policy(limit="cpus:8"), "eng/web": policy(guarantee="cpus:3")})
    rig.join("eng/batch", entry("e", "cpus:1"))
    assert rig.offers() == [("eng/batch", "n", "cpus:5")]
    rig.join("eng/web", entry("e", "cpus:1"))
    assert rig.offers() == [("eng/web", "n", "cpus:3")]


def test_those_who_are_owed_go_first_whatever_their_share():
    rig = Rig(busy="cpus:4", tight="cpus:2", roomy="cpus:3")
    rig.role("a", guarantee="cpus:6")
    rig.join("b", entry("e", "cpus:2", 1))
    rig.join("a", entry("e", "cpus:2", 1))
    rig.run("a", "busy", "cpus:4")
    assert rig.offers() == [("a", "tight", "cpus:2"), ("b", "roomy", "cpus:2")]


def test_a_role_that_falls_below_its_guarantee_goes_first_again():
    rig = Rig(n="cpus:4")
    rig.role("a", guarantee="cpus:4")
    rig.join("a", entry("e", "cpus:1"))
    running = rig.launch(rig.offer())
    rig.join("b", entry("e", "cpus:1", 1))
    assert rig.offers() == []
    rig.agent("spare", "cpus:2")
    rig.release(running[0])
    assert rig.allocate(0)[0].role == "a"


def test_kept_room_is_offered_once_an_adopted_task_meets_the_guarantee_elsewhere():
    rig = Rig(n="cpus:2", away="cpus:2")
    rig.role("a", guarantee="cpus:2")
    rig.set_agent_active("away", False)
    rig.add_framework("a", [])
    rig.join("b", entry("e", "cpus:2"))
    assert rig.offers() == []
    rig.run("a", "away", "cpus:2")
    assert rig.offers() == [("b", "n", "cpus:2")]


def test_room_on_an_inactive_agent_keeps_no_guarantee():
    rig = Rig(n="cpus:4", away="cpus:4")
    rig.role("a", guarantee="cpus:3")
    rig.set_agent_active("away", False)
    rig.join("b")
    assert rig.offers() == [("b", "n", "cpus:1")]


@pytest.mark.parametrize(
    ("changes", "figures", "can_be_forced"),
    [
        ({"x": policy(guarantee="cpus:3", limit="cpus:2")}, ("3 cpus", "limit of 2"), False),
        ({"x": policy(limit="cpus:2"), "x/y/z": policy(guarantee="cpus:3")}, ("3 cpus", "limit of 2"), False),
        (
            {"x": policy(guarantee="cpus:3"), "x/y": policy(guarantee="cpus:2"), "x/z/p": policy(guarantee="cpus:2")},
            ("4 cpus", "guarantee of 3"),
            False,
        ),
        (
            {"x": policy(limit="cpus:3"), "x/y": policy(guarantee="cpus:2"), "x/z": policy(guarantee="cpus:2")},
            ("4 cpus", "limit of 3"),
            False,
        ),
        ({"a": policy(limit="cpus:4.5")}, ("limit of 4.5 cpus", "the 5 that a consumes"), True),
        ({"x": policy(guarantee="cpus:5"), "y": policy(guarantee="cpus:4")}, ("9 cpus", "cluster has 8"), True),
    ],
)
def test_a_refused_update_names_both_figures_and_changes_no_role(changes, figures, can_be_forced):
    rig = Rig(n="cpus:7;cpus(a):1")
    rig.join("a/b")
    rig.run("a/b", "n", "cpus:4")
    changes = {"harmless": policy(weight=2), **changes}
    for force in (False,) if can_be_forced else (False, True):
        with pytest.raises(EvenhandError) as refusal:
            rig.set_policies(changes, force=force)
        assert refusal.value.code is ErrorCode.CONFLICT
        assert all(figure in refusal.value.message for figure in figures), refusal.value
        assert rig.policies == {}
    if can_be_forced:
        rig.set_policies(changes, force=True)
        assert rig.policies == changes


def test_a_forced_policy_does_not_block_later_changes():
    rig = Rig(n="cpus:8")
    rig.role("a", guarantee="cpus:100", force=True)
    rig.role("b", limit="cpus:1")
    assert rig.policies.keys() == {"a", "b"}


def test_lowering_a_limit_kills_nothing():
    rig = Rig(n="cpus:8")
    rig.join("a")
    rig.run("a", "n", "cpus:4")
    rig.role("a", limit="cpus:1", force=True)
    assert (rig.offers(), rig.offers_over_quota(), rig.usage().used) == ([], [], {"cpus": 4000})


def test_a_limit_below_what_is_on_offer_needs_no_force_and_costs_the_newest_offers():
    rig = Rig(n1="cpus:2", n2="cpus:2", n3="cpus:2")
    rig.join("a")
    offers = rig.allocate(0)
    rig.role("a", limit="cpus:4")
    assert rig.offers_over_quota() == offers[-1:]


def test_an_offer_stays_if_one_that_must_go_anyway_makes_room_for_it():
    rig = Rig(large="cpus:4", small="cpus:1")
    rig.join("a/x")
    rig.allocate(0)
    rig.set_policies({"a": policy(limit="cpus:2"), "a/x": policy(limit="cpus:4")})
    assert rows(rig.offers_over_quota()) == [("a/x", "large", "cpus:4")]


def test_a_new_guarantee_costs_only_offers_that_free_room_for_it():
    rig = Rig(n1="cpus:2", n2="cpus:2", away="cpus:2", memory="mem:64")
    rig.join("b")
    rig.allocate(0)
    rig.set_agent_active("away", False)
    rig.role("a", guarantee="cpus:2")
    assert rows(rig.offers_over_quota()) == [("b", "n2", "cpus:2")]


def test_an_overdue_offer_is_in_the_way_only_of_demand_that_it_blocks():
    rig = Rig(n="cpus:1")
    rig.join("hoarder")
    first = rig.offer()
    rig.join("b", entry("e", "cpus:2", 1))
    assert rig.offers() == [] and rig.offers_in_the_way([first]) == []
    rig.ask("b", entry("e", "cpus:1", 1))
    assert rig.offers() == [] and rig.offers_in_the_way([]) == [] and rig.offers_in_the_way([first]) == [first]


def test_an_offer_on_the_same_agent_stays_if_another_is_enough():
    rig = Rig(n="cpus:5")
    rig.join("hoarder")
    [running] = rig.accept([rig.offer()], [task("cpus:4")], 0, 0)
    small = rig.offer()
    rig.release(running)
    large = rig.offer()
    rig.join("b", entry("e", "cpus:4", 1))
    assert rig.offers_in_the_way([small, large]) == [large]


def test_offers_that_help_only_together_are_all_in_the_way():
    rig = Rig(n1="cpus:2", n2="cpus:2")
    rig.join("a/hoarder")
    offers = rig.allocate(0)
    rig.role("a", limit="cpus:1")
    rig.join("a/b", entry("e", "cpus:1", 1))
    assert set(rig.offers_in_the_way(offers)) == set(offers)


def test_no_more_is_cleared_for_a_role_than_its_limit_lets_it_take():
    rig = Rig(n="cpus:4", other="cpus:4")
    rig.role("b", limit="cpus:1")
    rig.join("hoarder")
    offers = rig.allocate(0)
    rig.join("b", entry("e", "cpus:1"))
    rig.join("c", entry("e", "cpus:3", 1))
    assert len(rig.offers_in_the_way(offers)) == 1


def test_an_offer_stays_if_the_one_that_the_limit_needs_also_frees_an_agent():
    rig = Rig(n1="cpus:2", n2="cpus:2")
    rig.role("a", limit="cpus:2")
    rig.join("other", entry("e", "cpus:2", 1))
    rig.join("a/hoarder", entry("e", "cpus:2", 1))
    offers = {offer.role: offer for offer in rig.allocate(0)}
    rig.join("a/b", entry("e", "cpus:2", 1))
    assert rig.offers_in_the_way([offers["other"], offers["a/hoarder"]]) == [offers["a/hoarder"]]


def test_while_usage_is_unknown_a_limit_set_or_lifted_starts_or_ends_the_hold():
    rig = Rig(a="cpus:4")
    rig.set_usage_known(False)
    rig.join("eng/web", entry("work", "cpus:1", 1))
    rig.role("eng", limit="cpus:4")
    assert rig.offers() == []
    rig.role("eng")
    assert rig.offers() == [("eng/web", "a", "cpus:1")]


def test_checking_policies_refuses_what_setting_them_would_and_changes_nothing():
    rig = Rig(a="cpus:4")
    with pytest.raises(EvenhandError, match="the cluster has 4"):
        rig.check_policies({"eng": policy(guarantee="cpus:5")})
    rig.check_policies({"eng": policy(guarantee="cpus:4")})
    assert rig.policies == {}
