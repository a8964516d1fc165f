"""What a simulation replays."""

from collections.abc import Sequence
from dataclasses import dataclass

from evenhand.model import AgentSpec, Constraint, Resources


@dataclass(frozen=True, slots=True)
class Task:
    """`copies` like tasks, each on one machine. `arrival` counts seconds from the workload's first task."""

    role: str
    arrival: float
    duration: float
    shape: Resources
    copies: int = 1
    constraints: tuple[Constraint, ...] = ()
    preemptible: bool = False


@dataclass(frozen=True, slots=True)
class Skipped:
    """Rows of one file that could not be used, for one cause. `lines` has the first few of their line numbers."""

    file: str
    cause: str
    rows: int
    lines: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Workload:
    """`tasks` are in order of arrival. `notes` are sentences on how the rows were read, such as what was rounded."""

    machines: Sequence[AgentSpec]
    tasks: Sequence[Task]
    notes: Sequence[str] = ()
    skipped: Sequence[Skipped] = ()
