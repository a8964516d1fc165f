"""What a framework sends on its stream. The .proto file says what each call does."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from evenhand.model.checks import MAX_IDS, MAX_ITEMS
from evenhand.model.demand import Demand
from evenhand.model.fields import AtMost
from evenhand.model.frameworks import MAX_ROLES, FrameworkSpec
from evenhand.model.tasks import TaskSpec
from evenhand.model.terms import NO_TERM, Term

_Roles = Annotated[Sequence[str], AtMost(MAX_ROLES)]
_Ids = Annotated[Sequence[str], AtMost(MAX_IDS)]


@dataclass(slots=True)
class Subscribe:
    framework: FrameworkSpec
    framework_id: str = ""
    suppressed_roles: _Roles = ()
    instance: str = ""
    reconnecting: bool = False
    term: Term = NO_TERM


@dataclass(slots=True)
class UpdateFramework:
    framework: FrameworkSpec
    suppressed_roles: _Roles = ()


@dataclass(slots=True)
class Accept:
    offer_ids: _Ids
    tasks: Annotated[Sequence[TaskSpec], AtMost(MAX_ITEMS)]
    refuse_seconds: float | None = None


@dataclass(slots=True)
class Decline:
    offer_ids: _Ids
    refuse_seconds: float | None = None
    reason: str = ""


@dataclass(slots=True)
class RequestResources:
    role: str
    entries: Sequence[Demand]


@dataclass(slots=True)
class Suppress:
    roles: _Roles = ()


@dataclass(slots=True)
class Unsuppress:
    roles: _Roles = ()


@dataclass(slots=True)
class ClearFilters:
    roles: _Roles = ()


@dataclass(slots=True)
class Revive:
    roles: _Roles = ()


@dataclass(slots=True)
class Kill:
    task_id: str
    grace_seconds: float | None = None
    launch_id: str = ""


@dataclass(slots=True)
class Acknowledge:
    """Pairs of launch id and sequence; each covers that launch's earlier updates too."""

    updates: Annotated[Sequence[tuple[str, int]], AtMost(MAX_IDS)]


@dataclass(frozen=True, slots=True)
class ExpectedTask:
    task_id: str
    agent_id: str
    launch_id: str = ""


@dataclass(slots=True)
class Reconcile:
    task_ids: _Ids = ()
    expected: Annotated[Sequence[ExpectedTask], AtMost(MAX_IDS)] = ()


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
