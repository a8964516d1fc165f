import copy
import json
from pathlib import Path
from random import Random

import pytest

from evenhand.model import EvenhandError
from evenhand.simulator.scenarios import replay, replay_file

SCENARIOS = Path(__file__).parents[1] / "scenarios"
AGENT = {"op": "add_agent", "agent": "n", "resources": {"cpus": 4, "ports": [[1, 9]]}, "reserved": {"a": {"mem": 8}}}
FRAMEWORK = {"op": "add_framework", "framework": "f", "roles": ["a"]}
ROW = {"framework": "f", "role": "a", "agent": "n", "resources": AGENT["resources"], "reserved": AGENT["reserved"]}
ALLOCATE = {"op": "allocate", "offers": [ROW]}
REQUEST = {"op": "request", "framework": "f", "role": "a", "resources": {"cpus": 1}, "tasks": 3}
USE = {"op": "use", "framework": "f", "task": "t", "resources": {"cpus": 1}, "refuse_seconds": 0}
CHURN = {"op": "churn", "steps": 3, "at_least": {"f": 3}}


def scenario(*steps, **keys):
    return {"steps": [AGENT, FRAMEWORK, *steps], **keys}


@pytest.mark.parametrize("path", sorted(SCENARIOS.glob("*/*.json")), ids=lambda path: path.stem)
def test_the_file_passes(path):
    assert replay_file(path) is None


def test_a_difference_names_the_step_and_shows_both_sides():
    tampered = {"op": "allocate", "offers": [ROW | {"resources": {"cpus": 4.001, "ports": [[1, 9]]}}]}
    assert replay(scenario(tampered)).splitlines() == [
        "step 3 (allocate): the offers differ (rows marked ! are not in the other list)",
        "  expected:",
        "  ! f in a on n: cpus:4.001;ports:[1-9];mem(a):8",
        "  actual:",
        "  ! f in a on n: cpus:4;ports:[1-9];mem(a):8",
    ]


@pytest.mark.parametrize(
    "rows",
    [
        [],
        [ROW, ROW],
        [ROW, ROW | {"agent": "other", "resources": {}, "reserved": {}}],
        [ROW | {"framework": "g"}],
        [ROW | {"role": "b"}],
        [ROW | {"resources": {"cpus": 4, "ports": [[1, 8]]}}],
        [ROW | {"resources": {"cpus": 4, "mem": 8, "ports": [[1, 9]]}, "reserved": {}}],
    ],
)
def test_any_other_rows_are_a_difference(rows):
    assert replay(scenario(ALLOCATE)) is None
    assert replay(scenario({"op": "allocate", "offers": rows})).startswith("step 3 (allocate)")


@pytest.mark.parametrize("change", [{"agents": 99}, {"resources": {"cpus": 1}}])
def test_a_tampered_recording_is_caught(tmp_path, change):
    document = json.loads((SCENARIOS / "mesos/totals-1005.json").read_bytes())
    document["steps"][-1]["offers"][0] |= change
    (tmp_path / "tampered.json").write_text(json.dumps(document))
    assert replay_file(tmp_path / "tampered.json").startswith(f"step {len(document['steps'])} (allocate)")


def test_a_floor_that_is_missed_is_a_difference():
    assert replay(scenario(REQUEST, CHURN)) is None
    assert "! f: expected at least 4, actual 3" in replay(scenario(REQUEST, CHURN | {"at_least": {"f": 4}}))


def test_tasks_that_already_run_count_towards_a_request():
    steps = [ALLOCATE, USE, REQUEST, CHURN | {"steps": 0, "at_least": {"f": 4}}]
    assert "actual 3" in replay(scenario(*steps))


def test_a_task_that_its_offer_cannot_hold_is_a_difference():
    assert replay(scenario(ALLOCATE, USE | {"resources": {"cpus": 5}})).startswith("step 4 (use)")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_other_encodings_are_read(tmp_path, encoding):
    (tmp_path / "s.json").write_text(json.dumps(scenario(ALLOCATE, about="é"), ensure_ascii=False), encoding=encoding)
    assert replay_file(tmp_path / "s.json") is None


@pytest.mark.parametrize(
    "content", [b"", b"{", b"\xff\xfe\xfd", b"[]", b"[" * 100_000, b"9" * 5000, b'{"steps": [], "steps": []}'], ids=len
)
def test_a_file_that_is_no_scenario_is_refused(tmp_path, content):
    (tmp_path / "s.json").write_bytes(content)
    with pytest.raises(EvenhandError):
        replay_file(tmp_path / "s.json")


@pytest.mark.parametrize("name", ["missing.json", ".", "nul\0"])
def test_a_file_that_cannot_be_read_is_refused(tmp_path, name):
    with pytest.raises(EvenhandError, match="cannot be read"):
        replay_file(tmp_path / name)


@pytest.mark.parametrize(
    ("document", "start"),
    [
        (scenario(), "steps: check nothing"),
        (scenario(CHURN | {"at_least": {"f": 0}}), "steps: check nothing"),
        (scenario(ALLOCATE, comprae="exact"), "comprae: is an unknown key"),
        (scenario(ALLOCATE, version=2), "version: should be 1"),
        (scenario(ALLOCATE, compare="totals"), "step 3 (allocate): offers[0].agents: is needed"),
        (scenario({"op": "alocate"}), "step 3: op: 'alocate' is not one of"),
        (scenario({"op": "allocate", "ofers": []}), "step 3 (allocate): ofers: is an unknown key"),
        (scenario({"op": "allocate"}), "step 3 (allocate): offers: is missing"),
        (scenario(ALLOCATE, USE | {"resources": {"cpus": -1}}), "step 4 (use): resources: cpus: '-1' is negative"),
        (scenario(ALLOCATE, USE | {"refuse_seconds": "5"}), "step 4 (use): refuse_seconds: should be a valid number"),
        (scenario(ALLOCATE, USE | {"framework": "g"}), "step 4 (use): framework: no earlier step has"),
        (scenario(ALLOCATE, {"op": "release", "task": "t"}), "step 4 (release): task: no earlier step has"),
        (scenario(CHURN | {"at_least": {"g": 1}}), "step 3 (churn): at_least: no earlier step has"),
        (scenario(AGENT, ALLOCATE), "step 3 (add_agent): agent 'n' already exists"),
    ],
)
def test_a_malformed_scenario_is_refused_by_step_and_key(document, start):
    with pytest.raises(EvenhandError) as refusal:
        replay(document)
    assert str(refusal.value).startswith(start)


def test_no_wrong_value_anywhere_raises_anything_but_a_refusal():
    used = {"task": "old", "role": "a", "agent": "m", "resources": {"cpus": 1}}
    original = scenario(
        {"op": "set_weight", "role": "a", "weight": 2},
        {"op": "set_quota", "role": "a", "guarantees": {"cpus": 1}, "limits": {"cpus": 9}},
        ALLOCATE,
        USE,
        {"op": "add_agent", "agent": "m", "resources": {"cpus": 1}},
        FRAMEWORK | {"framework": "g", "used": [used], "suppressed": ["a"], "min_allocatable": [{"cpus": 1}]},
        {"op": "advance", "seconds": 1},
        REQUEST,
        CHURN | {"keep": ["g"]},
        {"op": "remove_agent", "agent": "n"},
        {"op": "remove_framework", "framework": "f"},
        min_allocatable=[{"cpus": 1}],
    )
    assert replay(original) is None
    wrong = [None, True, -1, 0, 1e-9, 1e308, 10**400, float("nan"), "", "n", "a//b", "\ud800", [], [[]], {}, {"": 1}]
    random, refused = Random(0), 0
    for _ in range(1500):
        document = json.loads(json.dumps(original))
        container, key = random.choice(list(_places(document)))
        container[key] = copy.deepcopy(random.choice(wrong))
        try:
            replay(document)
        except EvenhandError:
            refused += 1
    assert refused > 1000


def _places(container):
    for key in container if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from _places(container[key])
