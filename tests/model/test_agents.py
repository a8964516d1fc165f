import pytest

from evenhand.model import AgentSpec, Resources
from evenhand.model.agents import parse_attributes
from tests.model.refusals import refusal


@pytest.mark.parametrize(
    ("text", "attributes"),
    [
        ("", {}),
        ("rack:abc;level:10;keys:[1000-1500]", {"rack": "abc", "level": "10", "keys": "[1000-1500]"}),
        ("rack:1;disk:ssd", {"rack": "1", "disk": "ssd"}),
        (";mesos:slave;workload:general", {"mesos": "slave", "workload": "general"}),
        ("AGENT_TYPE:SPARK;", {"AGENT_TYPE": "SPARK"}),
        ("rack:a\r\nzone:b\n", {"rack": "a", "zone": "b"}),
        ("cuda:12.10;rack:01", {"cuda": "12.10", "rack": "01"}),
        ("cuda:12.4.1;offset:-5;preemptible:True", {"cuda": "12.4.1", "offset": "-5", "preemptible": "True"}),
        ("model:Tesla V100", {"model": "Tesla V100"}),
        ("rack:a; zone:b", {"rack": "a", "zone": "b"}),
        ("url:http://h:80", {"url": "http://h:80"}),
    ],
)
def test_attributes_stay_as_written(text, attributes):
    assert parse_attributes(text) == attributes


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("rack:a,zone:b", "separate attributes with ';'"),
        ("tags:{a,b}", "comma"),
        ("ssd", "NAME:VALUE"),
        ("ssd:", "NAME:VALUE"),
        ("rack=a", "NAME:VALUE"),
        (":a", "empty"),
        ("rack:a;rack:b", "twice"),
        ("my rack:a", "not an attribute name"),
        ("hostname:a", "its own hostname"),
        ("rack:\x1b[2J", "cannot be printed"),
    ],
)
def test_doubtful_attributes_are_refused(text, cause):
    error = refusal(parse_attributes, text)
    assert error.field.startswith("attributes")
    assert cause in error.message


def test_the_hostname_defaults_to_the_id():
    assert AgentSpec("a1", Resources()).hostname == "a1"


@pytest.mark.parametrize("text", ["ports:[1-5];ports(ads):[5-9]", "zones(a):{x};zones(b):{x}"])
def test_nothing_countable_stands_in_two_reservations(text):
    assert "more than one role" in refusal(AgentSpec, "a1", Resources.parse(text)).message
