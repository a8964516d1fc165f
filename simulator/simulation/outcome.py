"""What a simulation is asked, and what happened in it."""

import enum
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from evenhand.allocator.resources.devices import Devices
from evenhand.master.core.settings import MasterSettings
from evenhand.model import Constraint, Demand, Reason, ReasonKind, Resources, RolePolicy
from evenhand.simulator.workload import Gang, Task

_OF_A_ROLE = (
    ReasonKind.LIMIT,
    ReasonKind.MEMBER_LIMIT,
    ReasonKind.TIME_LIMIT,
    ReasonKind.GUARANTEE,
    ReasonKind.RESERVED,
)


class OfferStyle(enum.Enum):
    REQUESTS = "requests"
    CLASSIC = "classic"


@dataclass(frozen=True, slots=True)
class Policy:
    """What one run tries. `name` heads its column."""

    name: str
    roles: Mapping[str, RolePolicy] = field(default_factory=dict)
    offers: OfferStyle = OfferStyle.REQUESTS
    settings: MasterSettings = field(default_factory=MasterSettings)


class Kind(NamedTuple):
    """What interchangeable tasks have in common."""

    role: str
    shape: Resources
    constraints: tuple[Constraint, ...]
    preemptible: bool
    owner: str
    time_limit: float
    gang: Gang | None

    @property
    def members(self) -> int:
        return self.gang.size if self.gang else 1

    def demand(self, entry_id: str, count: int, owner: str = "") -> Demand:
        """The entry for so many of them, or for one gang. `owner` is the name by which the master knows theirs."""
        count, per_agent, same = self.gang or (count, 0, "")
        return Demand(
            entry_id,
            self.shape,
            count,
            constraints=self.constraints,
            preemptible=self.preemptible,
            owner=owner,
            time_limit_seconds=self.time_limit,
            gang=self.gang is not None,
            per_agent=per_agent,
            same=same,
        )

    @staticmethod
    def of(task: Task) -> "Kind":
        return Kind(task.role, task.shape, task.constraints, task.preemptible, task.owner, task.time_limit, task.gang)


class Cause(NamedTuple):
    """A reason without its figures. `role` is the one whose limit, guarantee or reservation it is."""

    kind: ReasonKind
    role: str = ""
    resource: str = ""

    @staticmethod
    def of(reason: Reason) -> "Cause":
        is_a_roles = reason.kind in _OF_A_ROLE
        is_one_machines = reason.kind in (ReasonKind.FRAGMENTED, ReasonKind.HOLDING)
        return Cause(reason.kind, reason.role if is_a_roles else "", "" if is_one_machines else reason.resource)


@dataclass(slots=True, eq=False)
class Attempt:
    """One stay of a task or a gang in the queue and on machines. An evicted one gets another, and starts afresh."""

    kind: Kind
    duration: float
    # Its place in the order of arrival, which an eviction does not change.
    number: int
    queued_at: float
    waited_before: float = 0.0
    # Of each member.
    machines: Sequence[str] = ()
    # For each member that has GPUs, its machine and how much it has of each device there.
    gpus: tuple[tuple[str, Devices], ...] = ()
    started_at: float = math.inf
    ended_at: float = math.inf
    evicted: bool = False
    timed_out: bool = False

    @property
    def waited(self) -> float:
        return self.waited_before + self.started_at - self.queued_at

    @property
    def ran(self) -> float:
        return self.ended_at - self.started_at


@dataclass(frozen=True, slots=True)
class Outcome:
    """What happened in one run. By role, `wait_causes` has seconds of waiting and `never_started` has tasks."""

    policy: Policy
    attempts: Sequence[Attempt]
    offers: int
    wait_causes: Mapping[str, Mapping[Cause, float]]
    never_started: Mapping[str, Counter[Cause]]
