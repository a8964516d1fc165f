"""What a local cluster remembers of its last run."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evenhand.local.json_file import read_json_file, write_json_file
from evenhand.model.checks import check_count

_NAME = "local.json"
_VERSION = 1


@dataclass(frozen=True, slots=True)
class AgentPlan:
    """The settings of one local agent."""

    id: str
    resources: str
    gpu_devices: Sequence[str]
    attributes: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class LastRun:
    """The master's port and the agents. `agents` is empty once they have ended their tasks and left."""

    port: int = 0
    agents: Sequence[AgentPlan] = ()


def read_last_run(folder: Path) -> LastRun:
    hint = "delete it, and start with the same agents and resources as last time"
    return read_json_file(folder / _NAME, _VERSION, _read, hint=hint) or LastRun()


def write_last_run(folder: Path, run: LastRun) -> None:
    write_json_file(folder / _NAME, _VERSION, dataclasses.asdict(run))


def _read(fields: dict[str, Any]) -> LastRun:
    check_count("port", fields["port"], 65535)
    agents = [
        AgentPlan(str(row["id"]), str(row["resources"]), list(map(str, row["gpu_devices"])), dict(row["attributes"]))
        for row in fields["agents"]
    ]
    return LastRun(fields["port"], agents)
