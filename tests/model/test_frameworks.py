import pytest

from evenhand.model import Constraint, Demand, FrameworkSpec, Resources
from evenhand.model.demand import check_entries
from tests.model.refusals import refusal

SHAPE = Resources.of(cpus=1)


def test_repeated_roles_count_once():
    assert FrameworkSpec("f", ["b", "a", "b"]).roles == ("b", "a")


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"name": ""}, "name"),
        ({"roles": "eng"}, "roles"),
        ({"roles": []}, "roles"),
        ({"roles": ["eng", "a b"]}, "roles[1]"),
        ({"failover_seconds": float("inf")}, "failover_seconds"),
        ({"min_offer": [{"cpus": -1}]}, "min_offer.cpus"),
    ],
)
def test_a_malformed_framework_is_refused_naming_the_field(settings, field):
    assert refusal(FrameworkSpec, **{"name": "f", **settings}).field == field


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"count": 1}, "shape"),
        ({"ports": 1}, "shape"),
        ({"shape": Resources()}, "shape"),
        ({"shape": Resources.parse("cpus(ads):1")}, "shape"),
        ({"shape": SHAPE, "count": -1}, "count"),
        ({"shape": SHAPE, "count": 10**9 + 1}, "count"),
        ({"constraints": [Constraint("rack")] * 33}, "constraints"),
    ],
)
def test_a_malformed_demand_is_refused_naming_the_field(settings, field):
    assert refusal(Demand, "d", **settings).field == field


def test_entries_need_distinct_ids():
    assert refusal(check_entries, [Demand("a"), Demand("b"), Demand("a")]).field == "entries[2].id"


def test_the_patterns_of_a_request_are_bounded():
    entries = [Demand(f"d{number}", constraints=[Constraint.parse(f"rack~r{number}")]) for number in range(17)]
    assert "16" in refusal(check_entries, entries).message


def test_many_deep_roles_are_refused():
    roles = [f"{number}/a/b/c/d/e" for number in range(1000)]
    assert "6000 levels" in refusal(FrameworkSpec, "f", roles).message


def test_text_in_place_of_a_constraint_is_refused_with_the_way_to_read_it():
    error = refusal(Demand, "a", constraints=["rack=a"])
    assert error.field == "constraints" and "Constraint.parse" in error.message
