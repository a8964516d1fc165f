import copy
import pickle

import pytest
from hypothesis import given

from evenhand.model import Ranges, Resources
from tests.model.refusals import refusal
from tests.model.strategies import resources, scalar_resources


@given(resources, resources, resources)
def test_adding_is_commutative_and_associative(a, b, c):
    assert a + b == b + a
    assert (a + b) + c == a + (b + c)
    assert hash(a + b) == hash(b + a)


@given(resources, resources)
def test_a_sum_contains_its_parts(a, b):
    assert (a + b).contains(a)
    assert (a + b).contains(b)


@given(resources, resources)
def test_taking_a_part_and_returning_it_changes_nothing(a, b):
    whole = a + b
    assert (whole - b) + b == whole


@given(resources, scalar_resources)
def test_scalars_cancel_exactly(a, b):
    assert (a + b) - b == a


@given(resources, resources)
def test_containing_means_that_nothing_is_short(a, b):
    assert a.contains(b) == (not b - a)
    assert a.contains(a - b)


@given(resources, resources)
def test_arithmetic_leaves_its_operands_alone(a, b):
    before = str(a), str(b)
    (a + b - a + b).flattened()
    assert (str(a), str(b)) == before


@given(resources)
def test_copies_are_equal(value):
    assert pickle.loads(pickle.dumps(value)) == value == copy.deepcopy(value)


def test_tenths_do_not_drift():
    assert sum([Resources.of(cpus=0.1)] * 30, Resources()) == Resources.of(cpus=3)


def test_empty_entries_are_dropped():
    empty = Resources(scalars={"cpus": 0}, ranges={"ports": Ranges()}, sets={"x": []}, reserved={"a": Resources()})
    assert not empty
    assert (empty, hash(empty)) == (Resources(), hash(Resources()))


def test_a_reservation_is_not_unreserved_room():
    reserved = Resources.parse("cpus:1;cpus(ads):2")
    assert not reserved.contains(Resources.of(cpus=2))
    assert reserved.unreserved() == Resources.of(cpus=1)
    assert reserved.amount("cpu") == 1


def test_a_value_cannot_be_changed_from_outside():
    given_scalars = {"cpus": 1000}
    value = Resources(scalars=given_scalars)
    given_scalars["cpus"] = 5
    with pytest.raises(TypeError):
        value.scalars["cpus"] = 7
    assert value == Resources.of(cpus=1)


@pytest.mark.parametrize(
    ("parts", "field"),
    [
        ({"scalars": {"cpus": -1}}, "cpus"),
        ({"scalars": {"cpus": 1.5}}, "cpus"),
        ({"scalars": {"cpus": 1, "cpu": 1}}, "cpus"),
        ({"scalars": {f"r{number}": 1 for number in range(65)}}, ""),
        ({"sets": {"zones": ["a,b"]}}, "zones"),
        ({"sets": {"zones": ["\x1b"]}}, "zones"),
        ({"reserved": {"*": Resources.of(cpus=1)}}, "reserved"),
        ({"reserved": {"a": Resources.parse("cpus(b):1")}}, "reserved"),
    ],
)
def test_malformed_parts_are_refused(parts, field):
    assert refusal(Resources, **parts).field == field
