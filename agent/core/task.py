"""One launch as the core knows it, and the forms in which it is stored and reported."""

import math
from dataclasses import dataclass, field, replace

from evenhand.agent.core.records import TaskRecord
from evenhand.model import Ranges, TaskReason, TaskState, TaskUpdate
from evenhand.model.agent_messages import Launch, ReportedTask
from evenhand.model.tasks import cut_short

# With two, a master that was away still learns that a healthy task was not so all along.
_KEPT_VERDICTS = 2


@dataclass(slots=True, eq=False)
class Task:
    """`awaits` is the launch whose tree must be gone before this one starts. It stays set if this one never does."""

    launch: Launch
    updates: list[TaskUpdate] = field(default_factory=list)
    ports: Ranges = field(default_factory=Ranges)
    gpu_devices: tuple[str, ...] = ()
    kill_reason: TaskReason = TaskReason.NONE
    kill_deadline: float = math.inf
    awaits: str = ""

    @property
    def id(self) -> str:
        return self.launch.launch_id

    @property
    def state(self) -> TaskState:
        return self.updates[-1].state if self.updates else TaskState.STAGING

    @property
    def kill_message(self) -> str:
        return self.updates[-1].message if self.state is TaskState.KILLING else ""

    @property
    def next_sequence(self) -> int:
        return self.updates[-1].sequence + 1 if self.updates else 1

    @property
    def outlasts_restart(self) -> bool:
        """Its predecessor is killed for it, so a restart must not drop it as it does other unstarted launches."""
        return bool(self.launch.task.replaces) and not self.updates

    def add(self, update: TaskUpdate) -> None:
        self.updates.append(update)
        if update.healthy is not None:
            # All after the first update are verdicts.
            del self.updates[1:-_KEPT_VERDICTS]

    def as_successor(self) -> Launch:
        """The launch, replacing the one that it waits for rather than one that was itself waiting and has gone."""
        return naming(self.launch, self.awaits) if self.awaits else self.launch

    def record(self) -> TaskRecord:
        launch = self.launch if self.outlasts_restart else _brief(self.launch)
        kill = (self.kill_reason, self.kill_deadline)
        return TaskRecord(launch, self.gpu_devices, tuple(self.updates), *kill, self.awaits)

    def report(self) -> ReportedTask:
        return ReportedTask(_brief(self.as_successor()), tuple(self.updates))


def naming(launch: Launch, replaces: str) -> Launch:
    return replace(launch, task=replace(launch.task, replaces=replaces))


def _brief(launch: Launch) -> Launch:
    """Without what only starting it needed, so that a registration stays small."""
    task, argv = launch.task, launch.task.argv
    if (shown := cut_short(argv)) is not argv:
        task = replace(task, command=shown)
    if task.health is not None and (probe := cut_short([task.health.command])[0]) != task.health.command:
        task = replace(task, health=replace(task.health, command=probe))
    if task.env:
        task = replace(task, env={})
    return launch if task is launch.task else replace(launch, task=task)
