"""What operators are shown. Amounts are thousandths by name, and times are Unix seconds."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from evenhand.model.access import Principal
from evenhand.model.agents import AgentSpec
from evenhand.model.demand import Demand, DemandStatus
from evenhand.model.events import Offer
from evenhand.model.frameworks import FrameworkSpec
from evenhand.model.resources import Resources
from evenhand.model.roles import RolePolicy
from evenhand.model.tasks import TaskUpdate


@dataclass(frozen=True, slots=True)
class ClusterStatus:
    version: str
    agents: int
    frameworks: int
    tasks: int
    offers: int
    total: Mapping[str, int]
    used: Mapping[str, int]
    offered: Mapping[str, int]
    awaited_agents: int


@dataclass(frozen=True, slots=True)
class RoleStatus:
    """Figures cover the role's subtree. `waiting` sums the open demand that has a count."""

    name: str
    policy: RolePolicy
    configured: bool
    used: Mapping[str, int]
    offered: Mapping[str, int]
    reserved: Mapping[str, int]
    waiting: Mapping[str, int]
    waiting_tasks: int
    share: float
    entitlement: float
    frameworks: int


class AgentState(enum.Enum):
    ACTIVE = "active"
    DRAINING = "draining"
    DRAINED = "drained"
    AWAITED = "awaited"  # has not reported since the master started
    UNREACHABLE = "unreachable"
    SICK = "sick"  # cannot start tasks
    OTHER = "other"  # a state that only a newer master knows


@dataclass(frozen=True, slots=True)
class AgentStatus:
    spec: AgentSpec
    state: AgentState
    connected: bool
    used: Mapping[str, int]
    offered: Mapping[str, int]
    tasks: int
    drain_deadline: float | None
    shard: str = ""  # empty in the shared pool
    problem: str = ""  # why it cannot start tasks


@dataclass(frozen=True, slots=True)
class RoleDemand:
    """A framework's standing in one role. `entries` is None while it has sent no request.

    `shard` is the one whose agents it gets in this role, and is empty for the shared pool.
    """

    role: str
    suppressed: bool
    entries: Sequence[tuple[Demand, DemandStatus]] | None
    shard: str = ""


@dataclass(frozen=True, slots=True)
class FrameworkStatus:
    id: str
    spec: FrameworkSpec
    connected: bool
    used: Mapping[str, int]
    offered: Mapping[str, int]
    tasks: int
    demand: Sequence[RoleDemand]
    failover_deadline: float | None
    owner: str


@dataclass(frozen=True, slots=True)
class TaskStatus:
    """`update` is the newest one, and holds the task's ids and state."""

    update: TaskUpdate
    framework_id: str
    framework_name: str
    role: str
    command: Sequence[str]
    resources: Resources
    launched_at: float
    owner: str
    preemptible: bool = False


@dataclass(frozen=True, slots=True)
class OfferStatus:
    offer: Offer
    framework_id: str
    framework_name: str
    made_at: float
    expires_at: float


@dataclass(frozen=True, slots=True)
class TokenStatus:
    principal: Principal
    created_at: float
