import json
from pathlib import Path

import pytest

GOOD = Path(__file__).parents[1] / "scenarios" / "mesos" / "guarantee-bursts-to-limit.json"


@pytest.fixture
def tampered(tmp_path):
    scenario = json.loads(GOOD.read_text())
    scenario["steps"][-1]["offers"][1]["resources"]["cpus"] = 4
    path = tmp_path / "tampered.json"
    path.write_text(json.dumps(scenario))
    return path


def test_a_passing_file(shell):
    assert shell.output("replay", GOOD) == "1 of 1 file passed\n"


def test_a_difference_is_shown_and_fails_the_command(shell, tampered):
    done = shell.run("replay", tampered, GOOD)
    assert done.returncode == 1
    assert done.stdout.startswith(f"{tampered}: step 5 (allocate): the offers differ")
    assert "! g1 in gold on a1: cpus:4;mem:5120" in done.stdout
    assert done.stdout.endswith("1 of 2 files passed\n")


def test_a_file_that_is_no_scenario_does_not_stop_the_others(shell, tampered):
    done = shell.run("replay", "--json", "missing.json", tampered, GOOD)
    assert done.returncode == 2
    assert [each["outcome"] for each in json.loads(done.stdout)] == ["invalid", "differs", "passed"]
