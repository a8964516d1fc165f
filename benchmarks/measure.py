"""What every benchmark shares: its size, its clock and its checks."""

import contextlib
import gc
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

_Result = TypeVar("_Result")

Figures = dict[str, Any]
_CALIBRATION_STEPS = 10_000_000
_PROBE_STEPS = 200_000
_probes: list[float] = []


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

    def trace(self, name: str) -> Path:
        if not (self.traces / name).is_file():
            raise Skipped(f"there is no {name} in {self.traces}; give the folder of the traces with --traces")
        return self.traces / name


def expect(what: str, actual: object, wanted: object) -> None:
    if actual != wanted:
        raise WrongResult(f"{what}: expected {wanted}, got {actual}")


@contextlib.contextmanager
def state_folder() -> Iterator[Path]:
    """In /var/tmp, since /tmp is often in memory, where a sync costs nothing."""
    with tempfile.TemporaryDirectory(prefix="evenhand-benchmark-", dir="/var/tmp") as folder:
        yield Path(folder)


def calibrate(run: Run) -> float:
    """Seconds for `sum(i*i for i in range(10_000_000))`, best of 5. A small run extrapolates from fewer steps."""
    return min(_pace(run.sized(_CALIBRATION_STEPS, 10_000)) for _ in range(5))


def timed(work: Callable[[], _Result]) -> tuple[float, _Result]:
    """CPU seconds. The garbage collector runs as it does in a master, and starts with the set-up's garbage gone."""
    gc.unfreeze()
    gc.collect()
    before = _pace(_PROBE_STEPS)
    start = time.process_time()
    result = work()
    seconds = time.process_time() - start
    _probes.append(max(before, _pace(_PROBE_STEPS)))
    return seconds, result


def median_of(run: Run, once: Callable[[], Figures]) -> Figures:
    """The figures of the repeat with the median `cpu_seconds`. `once` calls `timed`.

    A shared machine has spells at half speed. So of about twice as many attempts, those count beside which a short
    calibration was quickest; the attempts' own times play no part in that choice.
    """
    attempts = [(once(), _probes.pop()) for _ in range(2 * run.repeats - 1)]
    repeats = [figures for figures, _ in sorted(attempts, key=lambda attempt: attempt[1])[: run.repeats]]
    return sorted(repeats, key=lambda figures: figures["cpu_seconds"])[len(repeats) // 2]


def _pace(steps: int) -> float:
    start = time.process_time()
    sum(i * i for i in range(steps))
    return (time.process_time() - start) * _CALIBRATION_STEPS / steps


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
