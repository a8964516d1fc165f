"""What the core asks to have stored, which is all that a restarted core knows."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from evenhand.model import AgentSpec, TaskReason, TaskUpdate
from evenhand.model.agent_messages import Launch
from evenhand.model.agents import gpus_of
from evenhand.model.errors import invalid, quoted
from evenhand.model.resources import NOTHING, without_gpus
from evenhand.model.terms import NO_TERM, Term


@dataclass(frozen=True, slots=True)
class TaskRecord:
    """What is stored of one task.

    `launch` is cut short and has no environment, unless it replaces another and has yet to start.

    With `awaits`, it has no process: it waits, or did until it ended, for that launch's tree to be gone.
    The time limit of a launch that replaces another counts from `arrived_at`.

    `gpu_uuids` says which card each of its device ids stood for when it started, for those that have a UUID.
    """

    launch: Launch
    updates: tuple[TaskUpdate, ...] = ()
    kill_reason: TaskReason = TaskReason.NONE
    kill_deadline: float = math.inf
    awaits: str = ""
    arrived_at: float = 0.0
    gpu_uuids: Mapping[str, str] = field(default_factory=dict)

    @property
    def ended(self) -> bool:
        return bool(self.updates) and self.updates[-1].state.is_terminal


@dataclass(frozen=True, slots=True)
class StoreTask:
    """Stores the record, in place of any earlier one of the launch."""

    record: TaskRecord


@dataclass(frozen=True, slots=True)
class DropTask:
    """Moves the launch among the forgotten ones. It need not be durable: a record that comes back is reported again."""

    launch: Launch


@dataclass(frozen=True, slots=True)
class StoreTerm:
    """Stores the latest leader term that the agent has seen."""

    term: Term


StoreEffect = StoreTask | DropTask | StoreTerm


@dataclass(slots=True)
class Stored:
    """All that an agent has stored.

    `forgotten` has the oldest first. With `apply`, this is a whole store for a simulation.
    """

    term: Term = NO_TERM
    tasks: dict[str, TaskRecord] = field(default_factory=dict)
    forgotten: list[str] = field(default_factory=list)

    def apply(self, effect: StoreEffect) -> None:
        if isinstance(effect, StoreTask):
            self.tasks[effect.record.launch.launch_id] = effect.record
        elif isinstance(effect, DropTask):
            self.tasks.pop(effect.launch.launch_id, None)
            self.forgotten.append(effect.launch.launch_id)
        else:
            self.term = effect.term


def gpus_held_by(records: Iterable[TaskRecord]) -> dict[str, str]:
    """The ids of the tasks' devices, each with its UUID. That is empty where none is known."""
    held: dict[str, str] = {}
    for record in records:
        held |= {device: record.gpu_uuids.get(device) or held.get(device, "") for device in record.launch.gpus}
    return held


def check_still_offered(spec: AgentSpec, running: Iterable[TaskRecord]) -> None:
    """Refuses a restart that takes away what running tasks hold."""
    held, devices = NOTHING, set[str]()
    for record in running:
        held += record.launch.resources
        devices.update(record.launch.gpus)
    hint = "start the agent with its earlier resources, and take them away once those tasks have ended"
    if missing := without_gpus(held) - spec.resources:
        raise invalid("resources", f"running tasks hold {quoted(str(missing))} more than is now given: {hint}")
    if gone := sorted(devices.difference(gpu.id for gpu in gpus_of(spec))):
        raise invalid("resources", f"running tasks hold GPU {', '.join(gone)}, which is no longer given: {hint}")
