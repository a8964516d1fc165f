"""`evenhand simulate` on the public traces. The time covers reading the files, the replay and the HTML report."""

import csv
import gzip
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.measure import Figures, Run, expect, timed
from evenhand.simulator.inputs import read_workload
from evenhand.simulator.report.page import report_page
from evenhand.simulator.simulation.figures import compare
from evenhand.simulator.simulation.outcome import Policy
from evenhand.simulator.simulation.run import simulate

_TIMES = ("creation_time", "deletion_time", "scheduled_time")
_EVERY_NTH_MACHINE = 16


def replays(run: Run) -> Figures:
    """Ten times the rows is the trace ten times in a row, so that the load stays the same."""
    with tempfile.TemporaryDirectory(prefix="evenhand-benchmark-") as name:
        folder = Path(name)
        nodes = run.trace("openb_node_list_all_node.csv").read_text().splitlines()
        nodes = [nodes[0], *nodes[1 :: round(1 / run.scale)]]
        machines = _written(folder / "machines.csv", nodes)
        few = _written(folder / "few.csv", nodes[::_EVERY_NTH_MACHINE] if run.scale == 1 else nodes[:2])
        pods, picky = (_pods(run, folder, name, 1) for name in ("default", "gpuspec33"))
        jobs = _jobs(run, folder, 1)
        seconds = {
            "alibaba_seconds": _time(*pods, machines),
            "alibaba_at_once_seconds": _time(*pods, machines, math.inf),
            "gpuspec_at_once_seconds": _time(*picky, machines, math.inf),
            "alibaba_backlog_seconds": _time(*pods, few, 1000),
            "nasa_seconds": _time(*jobs),
            "nasa_backlog_seconds": _time(*jobs, compress=3),
        }
        ratios = {
            "alibaba_ratio": _time(*_pods(run, folder, "default", 10), machines) / seconds["alibaba_seconds"],
            "nasa_ratio": _time(*_jobs(run, folder, 10)) / seconds["nasa_seconds"],
        }
    return seconds | ratios | {"worst_seconds": max(seconds.values()), "worst_ratio": max(ratios.values())}


def _time(tasks: Path, rows: int, machines: Path | None = None, compress: float = 1) -> float:
    def replay() -> int:
        workload = read_workload(tasks, machines).compressed(compress)
        comparison = compare(workload, 0, [simulate(workload, Policy("benchmark"))])
        expect("plots in the report", "<svg" in report_page(comparison), True)
        tally = comparison.runs[0].tally
        return tally.started + sum(tally.never_started.values())

    seconds, accounted_for = timed(replay)
    expect("tasks that started or never could", accounted_for, rows)
    return seconds


def _pods(run: Run, folder: Path, name: str, times: int) -> tuple[Path, int]:
    pods = list(csv.DictReader(run.trace(f"openb_pod_list_{name}.csv").read_text().splitlines()))
    pods = pods[: run.sized(len(pods))]
    length = max(int(pod["deletion_time"]) for pod in pods)
    lines = [",".join(pods[0])]
    for turn in range(times):
        for pod in pods:
            later = {key: str(int(pod[key]) + turn * length) for key in _TIMES if pod[key]}
            lines.append(",".join((pod | later | {"name": f"{pod['name']}-{turn}"}).values()))
    return _written(folder / f"{name}-{times}.csv", lines), len(pods) * times


def _jobs(run: Run, folder: Path, times: int) -> tuple[Path, int]:
    text = gzip.decompress(run.trace("NASA-iPSC-1993-3.1-cln.swf.gz").read_bytes()).decode("latin-1")
    lines = [line for line in text.splitlines() if line.startswith(";")]
    jobs = [line.split() for line in text.splitlines() if line.strip() and not line.startswith(";")]
    jobs = jobs[: run.sized(len(jobs))]
    last, length = int(jobs[-1][0]), int(jobs[-1][1])
    for turn in range(times):
        lines += [f"{int(job) + turn * last} {int(at) + turn * length} {' '.join(rest)}" for job, at, *rest in jobs]
    return _written(folder / f"nasa-{times}.swf", lines), len(jobs) * times


def _written(path: Path, lines: Sequence[str]) -> Path:
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path
