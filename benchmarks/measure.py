"""What every benchmark shares: its size, its clock and its checks."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

_Result = TypeVar("_Result")

Figures = dict[str, Any]
_CALIBRATION_STEPS = 10_000_000


class WrongResult(Exception):
    """The product gave a wrong answer, so its speed means nothing."""


class Skipped(Exception):
    """The benchmark's input is not on this machine."""


@dataclass(frozen=True)
class Run:
    scale: float
    repeats: int
    traces: Path

    def sized(self, count: int, least: int = 1) -> int:
        return max(least, round(count * self.scale))


def expect(what: str, actual: object, wanted: object) -> None:
    if actual != wanted:
        raise WrongResult(f"{what}: expected {wanted}, got {actual}")


def calibrate(run: Run) -> float:
    """Seconds for `sum(i*i for i in range(10_000_000))`, best of 5. A small run extrapolates from fewer steps."""
    steps = min(_CALIBRATION_STEPS, run.sized(_CALIBRATION_STEPS, 10_000))
    return min(timed(lambda: sum(i * i for i in range(steps)))[0] for _ in range(5)) * _CALIBRATION_STEPS / steps


def timed(work: Callable[[], _Result]) -> tuple[float, _Result]:
    """CPU seconds. The garbage collector runs as it does in a master, and starts with the set-up's garbage gone."""
    gc.unfreeze()
    gc.collect()
    start = time.process_time()
    result = work()
    return time.process_time() - start, result


def median_of(run: Run, once: Callable[[], Figures]) -> Figures:
    """The figures of the repeat with the median `cpu_seconds`."""
    repeats = [once() for _ in range(run.repeats)]
    median = statistics.median_high(figures["cpu_seconds"] for figures in repeats)
    return next(figures for figures in repeats if figures["cpu_seconds"] == median)


def percentile(samples: Sequence[float], rank: float) -> float:
    return sorted(samples)[math.ceil(len(samples) * rank / 100) - 1]


def peak_megabytes() -> float:
    """Of this process. `ru_maxrss` will not do: it starts from the peak of the process that started this one."""
    return _status_megabytes("VmHWM")


def resident_megabytes() -> float:
    return _status_megabytes("VmRSS")


def _status_megabytes(key: str) -> float:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[key].split()[0]) * 1024 / 1e6
