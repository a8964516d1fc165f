"""Mesos' resource syntax as operators write it. Where Mesos surprises, the author's meaning or a refusal is due."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand.model import EvenhandError, Ranges, Resources
from evenhand.model.resource_text import read_items
from tests.model import strategies
from tests.model.refusals import refusal


@pytest.mark.parametrize(
    ("text", "scalars"),
    [
        ("", {}),
        ("cpus:2;mem:10240", {"cpus": 2000, "mem": 10_240_000}),
        ("cpus:1;mem:300;", {"cpus": 1000, "mem": 300_000}),
        ("cpus: 4 ; mem: 8 192", {"cpus": 4000, "mem": 8_192_000}),
        ("cpus:1\r\nmem:2\n", {"cpus": 1000, "mem": 2000}),
        ("cpus:1;cpus:2", {"cpus": 3000}),
        ("cpus:0.01", {"cpus": 10}),
        ("cpus:.5", {"cpus": 500}),
        ("cpus:1e3", {"cpus": 1_000_000}),
        ("cpus:0x10", {"cpus": 16_000}),
        ("cpus:1.5123", {"cpus": 1512}),
        ("cpus:0", {}),
        ("cpu:4;memory:8192;gpu:1", {"cpus": 4000, "mem": 8_192_000, "gpus": 1000}),
        ("mem:8GB", {"mem": 7_629_395}),
        ("cpus:500m;mem:8Gi", {"cpus": 500, "mem": 8_192_000}),
    ],
)
def test_scalars(text, scalars):
    assert Resources.parse(text) == Resources(scalars=scalars)


def test_a_zero_still_counts_as_mentioned():
    assert [item.name for item in read_items("cpus:0;ports:[]")] == ["cpus", "ports"]


def test_reservations_add_to_the_unreserved_part():
    resources = Resources.parse("cpus(*):4;cpus(asgard):1;cpus(eng/ml):2")
    assert resources.scalars == {"cpus": 4000}
    assert resources.reserved == {"asgard": Resources.of(cpus=1), "eng/ml": Resources.of(cpus=2)}
    assert resources.flattened() == Resources.of(cpus=7)


def test_a_reserved_set():
    assert Resources.parse("bugs(debug_role):{a,b,c}").reserved["debug_role"].sets == {"bugs": {"a", "b", "c"}}


@pytest.mark.parametrize(
    ("text", "spans", "size"),
    [
        ("[21000-24000,30000-34000]", [(21000, 24000), (30000, 34000)], 7002),
        ("[0-65000]", [(0, 65000)], 65_001),
        ("[80-80,443-443]", [(80, 80), (443, 443)], 2),
        ("[80,443]", [(80, 80), (443, 443)], 2),
        ("[80]", [(80, 80)], 1),
        ("[1-5,3-9]", [(1, 9)], 9),
        ("[1-5,6-9]", [(1, 9)], 9),
        ("[ 1 - 5 , 7 ]", [(1, 5), (7, 7)], 6),
    ],
)
def test_ports(text, spans, size):
    ports = Resources.parse(f"ports:{text}").ports
    assert (ports, ports.size) == (Ranges(spans), size)


@pytest.mark.parametrize(
    ("text", "field", "cause"),
    [
        ("gpus:0,5", "gpus", "not a number"),
        ("cpus:-1", "cpus", "negative"),
        ("cpus:nan", "cpus", "not a number"),
        ("cpus:inf", "cpus", "not a number"),
        ("cpus:", "cpus", "not a number"),
        ("cpus:4,mem:8192", "cpus", "separate resources with ';'"),
        ("cpus:4 mem:8192", "cpus", "separate resources with ';'"),
        ("cpus=4", "", "NAME:VALUE"),
        ("cpus(a:4", "", "NAME:VALUE"),
        ("cpus():4", "reserved", "empty"),
        ("cpus(a b):4", "reserved", "not a role"),
        ("cpus:[1-2]", "cpus", "must be an amount"),
        ("cpus:1e12;cpus:1", "cpus", "maximum"),
        ("cpus(a):1e12;cpus(a):1", "cpus", "maximum"),
        ("ports:[9-1]", "ports", "ends before it starts"),
        ("ports:31000-32000", "ports", "brackets"),
        ("ports:[1-65536]", "ports", "65535"),
        ("ports:[1-2-3]", "ports", "not a number or a range"),
        ("ports:{80}", "ports", "not a set"),
        ("bugs:{a,a}", "bugs", "twice"),
        ("x:1;x:{a}", "x", "both"),
        ("x:1;x(ads):[1-2]", "x", "both"),
        ("file:///path/resources.json", "file", "not a number"),
    ],
)
def test_malformed_text_is_refused_with_its_field_and_cause(text, field, cause):
    error = refusal(Resources.parse, text)
    assert error.field == field
    assert cause in error.message


def test_mesos_json_is_refused_and_not_half_read():
    assert refusal(Resources.parse, '[{"name":"cpus","type":"SCALAR","scalar":{"value":24}}]').message


@given(strategies.resources)
def test_printed_resources_read_back(resources):
    assert Resources.parse(str(resources)) == resources


_PIECES = ["cpus", "mem", "ports", "x", *":;,()[]{}-. *\n", "0", "1", "9e9", "0x", "Gi", "m", "\x00", "\ud800"]


@given(st.lists(st.sampled_from(_PIECES), max_size=12).map("".join) | st.text())
def test_any_text_is_read_or_refused_on_one_line(text):
    try:
        resources = Resources.parse(text)
    except EvenhandError as error:
        assert str(error).isprintable()
    else:
        assert Resources.parse(str(resources)) == resources
