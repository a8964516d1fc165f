"""What a framework sends on its stream. The .proto file says what each call does."""

from collections.abc import Sequence
from dataclasses import dataclass

from evenhand.model.demand import Demand
from evenhand.model.frameworks import FrameworkSpec
from evenhand.model.tasks import TaskSpec
from evenhand.model.terms import NO_TERM, Term


@dataclass(slots=True)
class Subscribe:
    framework: FrameworkSpec
    framework_id: str = ""
    suppressed_roles: Sequence[str] = ()
    instance: str = ""
    reconnecting: bool = False
    term: Term = NO_TERM


@dataclass(slots=True)
class UpdateFramework:
    framework: FrameworkSpec
    suppressed_roles: Sequence[str] = ()


@dataclass(slots=True)
class Accept:
    offer_ids: Sequence[str]
    tasks: Sequence[TaskSpec]
    refuse_seconds: float | None = None


@dataclass(slots=True)
class Decline:
    offer_ids: Sequence[str]
    refuse_seconds: float | None = None
    reason: str = ""


@dataclass(slots=True)
class RequestResources:
    role: str
    entries: Sequence[Demand]


@dataclass(slots=True)
class Suppress:
    roles: Sequence[str] = ()


@dataclass(slots=True)
class Unsuppress:
    roles: Sequence[str] = ()


@dataclass(slots=True)
class ClearFilters:
    roles: Sequence[str] = ()


@dataclass(slots=True)
class Revive:
    roles: Sequence[str] = ()


@dataclass(slots=True)
class Kill:
    task_id: str
    grace_seconds: float | None = None
    launch_id: str = ""


@dataclass(slots=True)
class Acknowledge:
    """Pairs of launch id and sequence; each covers that launch's earlier updates too."""

    updates: Sequence[tuple[str, int]]


@dataclass(frozen=True, slots=True)
class ExpectedTask:
    task_id: str
    agent_id: str
    launch_id: str = ""


@dataclass(slots=True)
class Reconcile:
    task_ids: Sequence[str] = ()
    expected: Sequence[ExpectedTask] = ()


@dataclass(slots=True)
class Teardown:
    pass


Call = (
    Subscribe
    | UpdateFramework
    | Accept
    | Decline
    | RequestResources
    | Suppress
    | Unsuppress
    | ClearFilters
    | Revive
    | Kill
    | Acknowledge
    | Reconcile
    | Teardown
)
