"""Each benchmark runs at a tiny size and checks its own result. No figure is judged here."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import placement
from benchmarks.catalogue import BENCHMARKS
from benchmarks.measure import Run, WrongResult
from evenhand.allocator import Allocator
from evenhand.model import AgentSpec, Demand, Resources

CHECKOUT = Path(__file__).parents[1]


def benchmarks(*arguments):
    command = [sys.executable, "-m", "benchmarks", "--scale", "0.01", "--repeats", "1", *arguments]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("name", BENCHMARKS)
def test_it_runs_and_gives_the_figures_of_its_targets(name):
    figures = json.loads(benchmarks(name, "--json"))
    if "skipped" in figures:
        pytest.skip(figures["skipped"])
    benchmark = BENCHMARKS[name]
    wanted = {target.figure.replace("times_mesos", "cpu_seconds") for target in benchmark.targets}
    assert all(figures[key] > 0 for key in {*wanted, *benchmark.context, "calibration_seconds"})


def test_the_table_has_a_row_for_each_and_says_what_was_skipped(tmp_path):
    _, idle, openb = benchmarks("idle", "openb", "--traces", str(tmp_path)).splitlines()
    assert idle.startswith("idle")
    assert "skipped: there is no openb_node_list_all_node.csv" in openb


def test_overbooking_is_noticed(monkeypatch):
    add_agent = Allocator.add_agent
    monkeypatch.setattr(
        Allocator, "add_agent", lambda self, spec: add_agent(self, AgentSpec(spec.id, spec.resources + spec.resources))
    )
    with pytest.raises(WrongResult, match="a1 is overbooked"):
        placement.place(
            Run(1, 1, CHECKOUT), [AgentSpec("a1", Resources.of(cpus=2))], {"r": [Demand("d", Resources.of(cpus=1), 3)]}
        )
