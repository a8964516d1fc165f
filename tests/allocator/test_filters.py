"""Decline filters, suppression and minimum offers."""

import math

import pytest

from evenhand.allocator import Allocator
from evenhand.allocator.resources.bundles import Bundle
from evenhand.allocator.state.filters import Filters
from evenhand.model import AgentSpec, Resources
from evenhand.model.checks import YEAR_SECONDS
from tests.allocator.rig import Rig, rows, task


@pytest.fixture
def rig():
    rig = Rig(n="cpus:4")
    rig.join("a")
    return rig


@pytest.mark.parametrize(("arguments", "lasts"), [((), 5), ((30,), 30), ((0.01,), 1), ((math.inf,), YEAR_SECONDS)])
def test_how_long_a_filter_lasts(rig, arguments, lasts):
    rig.decline(rig.offer(), 100, *arguments)
    assert rig.next_filter_end == pytest.approx(100 + lasts)
    assert rig.offers(100 + lasts - 0.001) == []
    assert rig.offers(100 + lasts) == [("a", "n", "cpus:4")]
    assert rig.next_filter_end == math.inf


def test_zero_seconds_leaves_no_filter(rig):
    rig.decline(rig.offer(), 0, 0)
    assert rig.offers() == [("a", "n", "cpus:4")]


def test_a_filter_withholds_what_it_contains_and_nothing_larger(rig):
    first = rig.run("a", "n", "cpus:1")
    rig.decline(rig.offer(), 0)
    second = rig.run("a", "n", "cpus:1")
    assert rig.offers() == []
    rig.release(second)
    assert rig.offers() == []
    rig.release(first)
    assert rig.offers() == [("a", "n", "cpus:4")]


def test_filters_are_not_added_up(rig):
    running = rig.run("a", "n", "cpus:2")
    first = rig.offer()
    rig.release(running)
    for offer in (rig.offer(), first):
        rig.decline(offer, 0)
    assert rig.offers() == [("a", "n", "cpus:4")]


def test_a_filter_is_for_one_framework_role_and_agent():
    rig = Rig(n="cpus:4")
    rig.add_framework("f", ["a", "b"])
    rig.add_framework("g", ["a"])
    declined = set()
    for _ in range(3):
        offer = rig.offer()
        declined.add((offer.framework_id, offer.role))
        rig.decline(offer, 0)
    assert len(declined) == 3 and rig.offers() == []
    rig.agent("other", "cpus:4")
    assert rig.offer().agent_id == "other"


def test_what_an_accept_leaves_of_a_classic_offer_is_filtered(rig):
    rig.accept([rig.offer()], [task("cpus:1")], 0)
    assert (rig.offers(4), rig.offers(5)) == ([], [("a", "n", "cpus:3")])


def test_no_filter_is_kept_that_another_covers():
    filters, small, large = Filters(), Bundle(1), Bundle(2)
    filters.add(0, 10, small)
    filters.add(0, 20, large)
    filters.add(0, 15, small)
    assert filters.by_slot == {0: ((20, large),)}
    filters.add(0, 30, small)
    assert filters.by_slot == {0: ((20, large), (30, small))}


@pytest.mark.parametrize(
    ("calls", "offered_at_once", "offered_after_the_filter"),
    [
        (["suppress"], False, False),
        (["suppress", "unsuppress"], False, True),
        (["suppress", "unsuppress", "unsuppress"], False, True),
        (["clear_filters"], True, False),
        (["suppress", "clear_filters"], False, False),
        (["suppress", "clear_filters", "unsuppress"], True, False),
        (["suppress", "revive"], True, False),
    ],
)
def test_what_each_call_does_to_filters_and_suppression(rig, calls, offered_at_once, offered_after_the_filter):
    rig.decline(rig.offer(), 0)
    for call in calls:
        getattr(rig, call)("a")
    assert (bool(rig.offers(0)), bool(rig.offers(5))) == (offered_at_once, offered_after_the_filter)


def test_the_calls_take_some_roles_or_all():
    rig = Rig(n="cpus:4")
    rig.add_framework("f", ["a", "b"])
    rig.suppress("f")
    assert rig.offers() == []
    rig.revive("f", ["b"])
    offer = rig.offer()
    rig.decline(offer, 0)
    rig.clear_filters("f", ["a"])
    assert offer.role == "b" and rig.offers() == []


def test_a_classic_offer_needs_both_cpu_and_memory_unless_the_framework_says_otherwise():
    allocator = Allocator()
    for name, resources in {"enough": "cpus:0.01;mem:32", "no-cpu": "mem:1024", "little": "cpus:8;mem:31"}.items():
        allocator.add_agent(AgentSpec(name, Resources.parse(resources)))
    allocator.add_framework("f", ["a"])
    assert [offer.agent_id for offer in allocator.allocate(0)] == ["enough"]
    allocator.update_framework("f", ["a"], min_offer=[{"mem": 512_000}])
    assert rows(allocator.allocate(0)) == [("f", "no-cpu", "mem:1024")]
