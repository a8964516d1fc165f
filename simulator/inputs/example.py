"""A generated working day of a small lab, in which a backfill and then a sweep crowd out the product team."""

import contextlib
import random
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from evenhand.model.errors import invalid
from evenhand.simulator.inputs.own_format import csv_text

_ROLES = """\
version = 1

[roles.analytics]
weight = 1
{analytics}
[roles.product]
weight = 1
{product}
[roles.research]
weight = 2
{research}
[roles."research/language"]
weight = 1

[roles."research/vision"]
weight = 1
"""
_PROPOSED = {
    "analytics": 'limit = "cpus:280"\n',
    "product": 'guarantee = "cpus:48;mem:196608;gpus:4"\n',
    "research": "",
}

_MACHINES = """\
name,count,cpus,mem,gpus,attributes
cpu,8,32,128Gi,0,
t4,2,32,128Gi,4,model:T4
a100,2,64,512Gi,8,model:A100
"""

_TASK_COLUMNS = ("role", "arrival", "duration", "cpus", "mem", "gpus", "count", "preemptible", "where", "owner")


class _Stream(NamedTuple):
    """Like tasks: `rows` arrive at random between two `hours`, and each runs for about `minutes`."""

    role: str
    owners: tuple[str, ...]
    rows: int
    hours: tuple[float, float]
    minutes: float
    cells: Mapping[str, str]


def _size(cpus: int, gibibytes: int, gpus: int = 0, **others: str) -> dict[str, str]:
    return {"cpus": str(cpus), "mem": f"{gibibytes}Gi", "gpus": str(gpus), "count": "1", "preemptible": "no"} | others


_STREAMS = (
    _Stream("product", ("ci",), 950, (0, 8), 5, _size(4, 8)),
    _Stream("product", ("pat", "priya"), 120, (0, 8), 10, _size(4, 16, 1)),
    _Stream("analytics", ("ana", "arun"), 400, (0, 8), 12, _size(4, 24)),
    _Stream("analytics", ("backfill",), 4, (2, 2.1), 100, _size(4, 12, count="32")),
    _Stream("research/language", ("lena", "luis"), 14, (0, 7), 60, _size(16, 128, 4, where="model=A100")),
    _Stream("research/language", ("lena", "luis"), 200, (0, 8), 10, _size(2, 8)),
    _Stream("research/vision", ("vera", "viktor"), 60, (0, 8), 30, _size(6, 24, 1)),
    _Stream("research/vision", ("vera",), 6, (5, 5.5), 25, _size(4, 16, 1, count="10", preemptible="yes")),
)


def write_example(folder: Path, seed: int) -> list[Path]:
    """Writes all four files or none, and never over one that is there."""
    texts = {
        "tasks.csv": _tasks_text(seed),
        "machines.csv": _MACHINES,
        "roles.toml": _ROLES.format_map(dict.fromkeys(_PROPOSED, "")),
        "proposed.toml": _ROLES.format_map(_PROPOSED),
    }
    written: list[Path] = []
    path = folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            with (path := folder / name).open("x", encoding="utf-8") as file:
                written.append(path)
                file.write(text)
    except OSError as error:
        for each in written:
            with contextlib.suppress(OSError):
                each.unlink()
        cause = "it is already there; choose another folder" if isinstance(error, FileExistsError) else error.strerror
        raise invalid("", f"cannot write {path}: {cause}") from None
    return written


def _tasks_text(seed: int) -> str:
    rng = random.Random(seed)
    rows = [row for stream in _STREAMS for row in _rows(stream, rng)]
    return csv_text(_TASK_COLUMNS, sorted(rows, key=lambda row: int(row["arrival"])))


def _rows(stream: _Stream, rng: random.Random) -> Iterator[dict[str, str]]:
    # Only `random()` is promised to give the same numbers in every version of Python.
    first, last = stream.hours
    for _ in range(stream.rows):
        arrival = (first + (last - first) * rng.random()) * 3600
        duration = stream.minutes * 60 * (0.4 + 1.8 * rng.random() ** 2)
        owner = stream.owners[int(rng.random() * len(stream.owners))]
        times = {"arrival": f"{arrival:.0f}", "duration": f"{duration:.0f}"}
        yield {"role": stream.role, "owner": owner, **times, **stream.cells}
