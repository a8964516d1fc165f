"""Runs benchmarks, and prints each beside its target. Exits with 1 on a wrong result; a missed target is only shown."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from benchmarks.catalogue import BENCHMARKS, MESOS_CALIBRATION_SECONDS
from benchmarks.measure import Figures, Run, Skipped, WrongResult, calibrate
from evenhand.master.tuning import tune_process

_CHECKOUT = Path(__file__).resolve().parent.parent
_ROW = "{:<11} {:<24} {:>10} {:>10} {:>11} {:>10}  {}"


def main() -> int:
    options = _options()
    run = Run(options.scale, options.repeats, options.traces.resolve())
    names = options.names or list(BENCHMARKS)
    if not options.json:
        print(_ROW.format("benchmark", "figure", "ours", "Mesos", "ratio", "target", ""))
    failed = False
    for name in names:
        figures = _measure(name, run) if len(names) == 1 else _measure_apart(name, run)
        failed |= "wrong" in figures
        print(json.dumps(figures) if options.json else _rows(figures, details=len(names) == 1), flush=True)
    return int(failed)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"all by default: {', '.join(BENCHMARKS)}")
    parser.add_argument("--json", action="store_true", help="print one JSON object per benchmark")
    parser.add_argument("--scale", type=float, default=1.0, help="a fraction of the size; targets hold only at 1")
    parser.add_argument("--repeats", type=int, default=5, help="allocator benchmarks give the median of so many")
    parser.add_argument("--traces", type=Path, default=_CHECKOUT.parent / "shared" / "traces", help="their folder")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(BENCHMARKS)}")
    if not 0.001 <= options.scale <= 1 or options.repeats < 1:
        parser.error("--scale must be from 0.001 to 1, and --repeats at least 1")
    return options


def _measure(name: str, run: Run) -> Figures:
    benchmark = BENCHMARKS[name]
    tune_process()
    figures: Figures = {"name": name, "scale": run.scale, "calibration_seconds": calibrate(run)}
    try:
        figures |= benchmark.measure(run)
    except Skipped as reason:
        return figures | {"skipped": str(reason)}
    except WrongResult as fault:
        return figures | {"wrong": str(fault)}
    # On a shared machine one calibration may meet a slow spell, which would flatter us.
    figures["calibration_seconds"] = min(figures["calibration_seconds"], calibrate(run))
    if run.scale == 1:
        if benchmark.mesos_seconds is not None:
            scaled = benchmark.mesos_seconds * figures["calibration_seconds"] / MESOS_CALIBRATION_SECONDS
            figures |= {"mesos_seconds": scaled, "times_mesos": scaled / figures["cpu_seconds"]}
        figures["met"] = all(target.is_met(figures) for target in benchmark.targets)
    return figures


def _measure_apart(name: str, run: Run) -> Figures:
    """In a fresh process, so that one benchmark's memory is not charged to the next."""
    flags = ["--json", "--scale", str(run.scale), "--repeats", str(run.repeats), "--traces", str(run.traces)]
    done = subprocess.run([sys.executable, "-m", "benchmarks", name, *flags], cwd=_CHECKOUT, stdout=subprocess.PIPE)
    figures: Figures = json.loads(done.stdout) if done.stdout else {"name": name, "wrong": "it crashed"}
    return figures


def _rows(figures: Figures, details: bool) -> str:
    name = figures["name"]
    for outcome in ("wrong", "skipped"):
        if outcome in figures:
            return f"{name:<11} {outcome}: {figures[outcome]}"
    rows = []
    for target in BENCHMARKS[name].targets:
        bound = f"{'>=' if target.at_least else '<='} {target.bound:,g}"
        verdict = "" if "met" not in figures else "met" if target.is_met(figures) else "MISSED"
        if target.figure != "times_mesos":
            rows.append(_ROW.format(name, target.figure, _shown(figures[target.figure]), "", "", bound, verdict))
        elif "times_mesos" in figures:
            ours, mesos = _shown(figures["cpu_seconds"] * 1000), _shown(figures["mesos_seconds"] * 1000)
            rows.append(
                _ROW.format(name, "cycle_ms", ours, mesos, f"{_shown(figures['times_mesos'])}x", f"{bound}x", verdict)
            )
        else:
            rows.append(_ROW.format(name, "cycle_ms", _shown(figures["cpu_seconds"] * 1000), "", "", "", ""))
    context = [key for key in BENCHMARKS[name].context if key in figures]
    rows += [_ROW.format(name, key, _shown(figures[key]), "", "", "", "") for key in context]
    if "left_out" in figures:
        rows.append(f"{name:<11} left out: {figures['left_out']}")
    if details:
        rows += ["", *(f"{key}: {_shown(value)}" for key, value in figures.items() if key not in ("name", "met"))]
    return "\n".join(rows)


def _shown(value: object) -> str:
    if isinstance(value, dict):
        return "(" + ", ".join(f"{key} {_shown(each)}" for key, each in value.items()) + ")"
    if isinstance(value, list):
        return ", ".join(map(_shown, value))
    if isinstance(value, int | float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return str(value)


if __name__ == "__main__":
    sys.exit(main())
