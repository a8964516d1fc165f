import math

import pytest

from evenhand.model import HealthCheck, TaskSpec
from tests.model.refusals import refusal


@pytest.mark.parametrize(
    ("fields", "culprit"),
    [
        ({}, "command"),
        ({"command": "true", "port_index": 0}, "command"),
        ({"command": ["true"]}, "command"),
        ({"command": "a\0b"}, "command"),
        ({"port_index": -1}, "port_index"),
        ({"port_index": "http"}, "port_index"),
        ({"command": "true", "path": "/"}, "path"),
        *(({"port_index": 0, "path": path}, "path") for path in ("up", "/a b", "/a\n", "/é", "/" * 2049, None)),
        *(({"port_index": 0, "interval_seconds": seconds}, "interval_seconds") for seconds in (0, math.nan, "5s")),
        ({"port_index": 0, "timeout_seconds": math.inf}, "timeout_seconds"),
        ({"port_index": 0, "failures": 0}, "failures"),
    ],
)
def test_a_wrong_check_is_refused_by_field(fields, culprit):
    assert refusal(HealthCheck, **fields).field == culprit


def test_a_task_takes_only_a_health_check_as_one():
    assert refusal(TaskSpec, "t", "true", health="curl localhost").field == "health"
