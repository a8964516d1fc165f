import itertools

import pytest

from evenhand.model import Resources, TaskSpec, TaskState
from tests.model.refusals import refusal

ENDINGS = {"finished", "failed", "killed", "gone"}
NEVER_STARTED = {"error", "dropped"}
NEXT_STATES = {
    "unknown": {"staging", "running", "killing"} | NEVER_STARTED | ENDINGS,
    "unreachable": {"staging", "running", "killing"} | NEVER_STARTED | ENDINGS,
    "staging": {"running", "killing"} | NEVER_STARTED | ENDINGS,
    "running": {"running", "killing"} | ENDINGS,
    "killing": ENDINGS,
}


@pytest.mark.parametrize("state", TaskState)
def test_the_state_table(state):
    assert {after.value for after in TaskState if state.may_become(after)} == NEXT_STATES.get(state.value, set())
    assert state.is_terminal == (state.value in ENDINGS | NEVER_STARTED)


def test_a_task_only_moves_forward_and_may_skip_steps():
    assert [state for state in TaskState if state.may_become(state)] == [TaskState.RUNNING]
    for first, second, third in itertools.product(TaskState, repeat=3):
        if first.may_become(second) and second.may_become(third):
            assert first.may_become(third)


def test_text_goes_to_the_shell_and_a_list_does_not():
    assert TaskSpec("t", "echo $HOME").argv == ("/bin/sh", "-c", "echo $HOME")
    assert TaskSpec("t", ["echo", "$HOME", ""]).argv == ("echo", "$HOME", "")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("id", ""),
        ("id", "a\nb"),
        ("command", ""),
        ("command", []),
        ("command", [""]),
        ("command", ["sleep", 1]),
        ("command", "a\0b"),
        ("command", "\udcff"),
        ("command", ["x" * 200_000]),
        ("resources", "cpus:1"),
        ("resources", Resources.parse("cpus(ads):1")),
        ("ports", -1),
        ("ports", 65536),
        ("env", {"A=B": "c"}),
        ("env", {"A": 1}),
        ("grace_seconds", -1),
        ("grace_seconds", float("nan")),
    ],
)
def test_a_malformed_task_is_refused_naming_the_field(field, value):
    assert refusal(TaskSpec, **{"id": "t", "command": "true", field: value}).field == field


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("cwd", folder) for folder in ("srv", "/a\0b", "/" * 4096, None)),
        *(("keep_room_seconds", seconds) for seconds in (-1, 601, float("nan"), None)),
        ("replaces", "t-1\n"),
    ],
)
def test_a_wrong_folder_time_or_launch_is_refused_by_field(field, value):
    assert refusal(TaskSpec, "t", "true", **{field: value}).field == field
