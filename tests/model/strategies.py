"""Hypothesis strategies for the model's values."""

from hypothesis import strategies as st

from evenhand.model import Constraint, ConstraintTest, Ranges, Resources
from evenhand.model.amounts import MAX_THOUSANDTHS

words = st.text("abcXYZ019_.é日", min_size=1, max_size=6)
roles = st.lists(st.text("abc019é", min_size=1, max_size=3), min_size=1, max_size=3).map("/".join)

spans = st.tuples(st.integers(0, 60), st.integers(0, 12)).map(lambda span: (span[0], span[0] + span[1]))
ranges = st.lists(spans, max_size=5).map(Ranges)

# Small enough that a few of them add up to a valid amount.
_thousandths = st.integers(0, 5000) | st.integers(0, MAX_THOUSANDTHS // 16)
amounts = st.fixed_dictionaries(
    {},
    optional={
        "cpus": _thousandths,
        "mem": _thousandths,
        "gpus": st.integers(0, 8).map(lambda count: count * 1000),
        "example.com/fpga": _thousandths,
    },
)
scalar_resources = st.builds(lambda scalars: Resources(scalars=scalars), amounts)
plain_resources = st.builds(
    lambda scalars, ports, zones: Resources(scalars=scalars, ranges={"ports": ports}, sets={"zones": zones}),
    amounts,
    ranges,
    st.sets(st.sampled_from(["a", "b", "c d", "e:f"])),
)
resources = st.builds(
    lambda plain, reserved: plain + Resources(reserved=reserved),
    plain_resources,
    st.dictionaries(st.sampled_from(["ads", "eng/ml"]), plain_resources),
)


def _constraints(test, values):
    return st.builds(Constraint, words, st.just(test), values.map(tuple), st.booleans())


_values = st.text("ab01=~!<>. ", min_size=1, max_size=5).filter(lambda value: value == value.strip())
constraints = st.one_of(
    _constraints(ConstraintTest.EXISTS, st.just([])),
    _constraints(ConstraintTest.EQUALS, st.lists(_values, min_size=1, max_size=1)),
    _constraints(ConstraintTest.ONE_OF, st.lists(_values, min_size=2, max_size=4)),
    _constraints(ConstraintTest.MATCHES, st.sampled_from([["a.*"], ["[a-c]{1,2}"], ["x=y|~z"]])),
    *(
        _constraints(ConstraintTest[name], st.sampled_from([["8.6"], ["-1"], ["40Gi"]]))
        for name in ("AT_LEAST", "AT_MOST", "ABOVE", "BELOW")
    ),
)
