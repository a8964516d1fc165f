"""How well the allocator schedules over time, as `evenhand simulate` reports it with default settings."""

import contextlib
import gzip
import json
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import reference_schedulers
from benchmarks.measure import Figures, Run, WrongResult, expect
from evenhand.simulator.inputs import read_workload
from evenhand.simulator.workload import Workload

KTH, NASA = "KTH-SP2-1996.swf.gz", "NASA-iPSC-1993-3.1-cln.swf.gz"
WORKLOADS = Path(__file__).parent / "workloads"
GPU_MACHINE = ("--resources", "cpus:64;mem:512Gi;gpus:8")

_BY_USER = ("--role-column", "user")
_KTH_NODES = ("--agents=100", "--resources=cpus:1;mem:1Gi")
_NASA_COMPRESSION = 1.5
# With fewer, hardly a job waits.
_LEAST_JOBS = 400


def kth(run: Run) -> Figures:
    with first_jobs(run, KTH) as log:
        return _waits(log) | _references(read_workload(log, None))


def kth_as_gangs(run: Run) -> Figures:
    """Each processor is an agent, so that a job on several is a gang."""
    with first_jobs(run, KTH) as log:
        return _waits(log, *_KTH_NODES) | _references(read_workload(log, None))


def kth_without_limits(run: Run) -> Figures:
    with first_jobs(run, KTH) as log:
        return _waits(log, "--no-time-limits") | _references(read_workload(log, None).without_time_limits())


def nasa(run: Run) -> Figures:
    with first_jobs(run, NASA) as log:
        workload = read_workload(log, None).compressed(_NASA_COMPRESSION)
        return _waits(log, f"--compress={_NASA_COMPRESSION}") | _references(workload)


def holds(run: Run) -> Figures:
    """The same load as `nasa`, with holds and without."""
    with first_jobs(run, NASA) as log:
        held, unheld = (_waits(log, f"--compress={_NASA_COMPRESSION}", *flags) for flags in ([], ["--hold-for=0"]))
    return held | {f"no_holds_{name}": figure for name, figure in unheld.items()}


def sweep(run: Run) -> Figures:
    """One team's sweep of 1-GPU tasks fills four machines, and then an idle team asks for a whole one."""
    header, *rows, training = (WORKLOADS / "sweep-and-training.csv").read_text().splitlines()
    with _file_of([header, *rows[: run.sized(len(rows))], training]) as tasks:
        roles = _roles(_simulate(tasks, "--agents=4", *GPU_MACHINE))
    return {"wait_hours": roles["train"]["wait_seconds"]["max"] / 3600}


def long_and_short(run: Run) -> Figures:
    """Two equal teams, whose tasks take the whole machine for ten hours and for one."""
    roles = _roles(_simulate(WORKLOADS / "long-and-short.csv", *GPU_MACHINE, "--period=1000h"))
    return {f"{name}_percent": 100 * role["share"] for name, role in roles.items()}


@contextlib.contextmanager
def first_jobs(run: Run, name: str) -> Iterator[Path]:
    """The log, cut to the run's scale."""
    lines = gzip.decompress(run.trace(name).read_bytes()).decode("latin-1").splitlines()
    header = [line for line in lines if line.startswith(";")]
    jobs = [line for line in lines if not line.startswith(";")]
    with _file_of([*header, *jobs[: run.sized(len(jobs), _LEAST_JOBS)]]) as log:
        yield log


@contextlib.contextmanager
def _file_of(lines: list[str]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="evenhand-benchmark-") as folder:
        path = Path(folder) / "tasks"
        path.write_text("\n".join(lines) + "\n", encoding="utf-8")
        yield path


def _waits(log: Path, *flags: str) -> Figures:
    before = _cpu_seconds_of_children()
    result = _simulate(log, *_BY_USER, *flags)
    waits = result["wait_seconds"]
    return {
        "mean_seconds": waits["mean"],
        "median_seconds": waits["p50"],
        "p99_hours": waits["p99"] / 3600,
        "longest_days": waits["max"] / 86400,
        "slowdown": result["bounded_slowdown"],
        "use_percent": 100 * result["utilization"]["cpus"],
        "cpu_seconds": _cpu_seconds_of_children() - before,
    }


def _references(workload: Workload) -> Figures:
    return {
        f"{scheduler}_{name}": figure
        for scheduler in reference_schedulers.SCHEDULERS
        for name, figure in reference_schedulers.replay(workload, scheduler).items()
    }


def _simulate(tasks: Path, *flags: str) -> Figures:
    """The one run in the command's JSON."""
    command = [sys.executable, "-m", "evenhand.cli", "simulate", str(tasks), *flags, "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise WrongResult(f"`evenhand simulate` failed: {done.stderr.strip()}")
    comparison = json.loads(done.stdout)
    result: Figures = comparison["runs"][0]
    expect("tasks that started", result["started"], comparison["tasks"])
    return result


def _roles(result: Figures) -> dict[str, Figures]:
    return {role["name"]: role for role in result["roles"]}


def _cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
