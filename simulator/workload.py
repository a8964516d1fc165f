"""What a simulation replays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from evenhand.model import AgentSpec, Constraint, Resources
from evenhand.model.roles import is_within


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

    def compressed(self, factor: float) -> "Workload":
        """Tasks arrive `factor` times as fast, and last as long as before. With infinity, all arrive at once."""
        how = "All tasks arrive at once" if math.isinf(factor) else f"Tasks arrive {factor:g} times as fast as recorded"
        tasks = [replace(task, arrival=task.arrival / factor) for task in self.tasks]
        return replace(self, tasks=tasks, notes=[*self.notes, f"{how}, and last as long."])

    def with_preemptible(self, role: str) -> "Workload":
        """Marks the tasks of a role and of its sub-roles."""
        tasks = [replace(task, preemptible=True) if is_within(task.role, role) else task for task in self.tasks]
        return replace(self, tasks=tasks, notes=[*self.notes, f"The tasks of {role} are preemptible."])
