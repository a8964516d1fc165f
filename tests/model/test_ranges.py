import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand.model import Ranges
from tests.model.refusals import refusal
from tests.model.strategies import ranges, spans


@given(st.lists(spans))
def test_spans_are_sorted_and_merged(given_spans):
    value = Ranges(given_spans)
    assert list(value) == sorted({number for first, last in given_spans for number in range(first, last + 1)})
    assert all(left[1] + 1 < right[0] for left, right in itertools.pairwise(value.spans))
    assert value.size == len(list(value))


@given(ranges, ranges)
def test_ranges_behave_as_sets(a, b):
    assert set(a | b) == set(a) | set(b)
    assert set(a & b) == set(a) & set(b)
    assert set(a - b) == set(a) - set(b)
    assert (a <= b) == (set(a) <= set(b))
    assert (a == b) == (set(a) == set(b))


@given(ranges, st.integers(0, 80))
def test_lowest_takes_from_the_bottom(value, count):
    assert list(value.lowest(count)) == list(value)[:count]


def test_huge_ranges_are_never_spelled_out():
    everything = Ranges([(0, 2**64 - 1)])
    assert (everything - everything.lowest(2**63)).size == 2**63


@pytest.mark.parametrize(("span", "cause"), [((-1, 5), "-1"), ((0, 2**64), "maximum"), ((9, 1), "ends before")])
def test_a_bad_span_is_refused(span, cause):
    assert cause in refusal(Ranges, [span]).message
