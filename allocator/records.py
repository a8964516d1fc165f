"""The allocator's mutable records. They refer to each other, so they stand together; the logic is elsewhere."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from evenhand.allocator.agent_sets import AgentSet, Scope
from evenhand.allocator.bundles import EMPTY, Bundle, Codec, Need
from evenhand.allocator.filters import Filters
from evenhand.allocator.ranking import Node
from evenhand.allocator.selectors import Selector
from evenhand.allocator.vectors import Vector, lanes_of
from evenhand.model.agents import AgentSpec
from evenhand.model.demand import Demand
from evenhand.model.holds import HoldCause
from evenhand.model.resources import Resources
from evenhand.model.roles import RolePolicy

# Dicts stand in for sets wherever the order of iteration could change an outcome.
Waitlist = dict["Entry", None]


@dataclass(slots=True, eq=False, repr=False)
class Agent:
    slot: int
    spec: AgentSpec
    total: Bundle
    has_gpus: bool
    free: Bundle = EMPTY
    active: bool = False
    used: Vector = 0
    offers: dict[Grant, None] = field(default_factory=dict)
    tasks: dict[Allocation, None] = field(default_factory=dict)
    holds: tuple[Hold, ...] = ()
    # The ledger's count of ended tasks when one last ended here.
    last_ending: int = 0
    shard: str = ""
    # Where the pool has filed it.
    shelf: AgentSet | None = None
    indexed_as: Vector = 0
    # Classic entries that found nothing here, and need not look again while `free` stays within `ceiling`.
    hiders: set[Entry] | None = None
    ceiling: Bundle = EMPTY


@dataclass(slots=True, eq=False, repr=False)
class Role:
    name: str
    parent: Role | None
    node: Node[Client]
    # Its name, then its ancestors': the reservations that it may use, nearest first.
    lineage: tuple[str, ...]
    policy: RolePolicy | None = None
    group: Node[Client] | None = None
    clients: dict[Client, None] = field(default_factory=dict)
    reservation: Vector = 0
    # Among itself and its ancestors, nearest first: those with a limit, with a guarantee, and with either.
    limiters: tuple[Role, ...] = ()
    guarantors: tuple[Role, ...] = ()
    bounds: tuple[Role, ...] = ()
    # These are kept only for a role with a limit or a guarantee.
    limit: Vector = 0
    unlimited_lanes: Vector = 0
    guarantee: Vector = 0
    consumption: Vector = 0
    owed: Vector = 0
    owed_below: Vector = 0
    # What preemptible holdings under it could give up: with every guarantee from it down kept, and those below it.
    evictable: Vector = 0
    evictable_below: Vector = 0
    # The ledger's count of ended tasks when one last ended under its limit.
    last_ending: int = 0
    stopped_by_limit: Waitlist = field(default_factory=dict)
    claimants: Waitlist = field(default_factory=dict)


@dataclass(slots=True, eq=False, repr=False)
class Framework:
    id: str
    name: str = ""
    min_offer: Sequence[Mapping[str, int]] | None = None
    minimum: tuple[Vector, ...] = ()
    paused: bool = False
    withheld: AgentSet = field(default_factory=AgentSet)
    clients: dict[str, Client] = field(default_factory=dict)


@dataclass(slots=True, eq=False, repr=False)
class Client:
    """A framework in one role. It outlives its subscription to the role while it holds anything there."""

    framework: Framework
    role: Role
    node: Node[Client] = field(init=False)
    subscribed: bool = False
    suppressed: bool = False
    enabled: bool = False
    requested: bool = False
    entries: list[Entry] = field(default_factory=list)
    # Its entries, and withdrawn ones that still have units on offer.
    entries_by_id: dict[str, Entry] = field(default_factory=dict)
    unfinished_entries: int = 0
    offered_units: int = 0
    # Heaps of positions in `entries`: those worth trying, and of them those worth trying in the first pass.
    awake: list[int] = field(default_factory=list)
    owed: list[int] = field(default_factory=list)
    # And those that are worth trying on other shards' agents, once nobody else is waiting.
    borrowing: list[int] = field(default_factory=list)
    shard: str = ""
    # None without shards.
    own_agents: AgentSet | None = None
    used: Vector = 0
    used_unreserved: Vector = 0
    # The part of that which preemptible tasks use.
    used_preemptible: Vector = 0
    offers: dict[Grant, None] = field(default_factory=dict)
    tasks: dict[Allocation, None] = field(default_factory=dict)
    holds: dict[Hold, None] = field(default_factory=dict)
    # Launching from this offer lifts the penalty.
    offer_from_hold: Grant | None = None
    penalty_seconds: float = 0.0
    no_holds_until: float = -math.inf
    # Another role has reclaimed one of its tasks, and none has ended by itself since.
    was_evicted: bool = False


@dataclass(slots=True, eq=False, repr=False)
class Want:
    """What some entries have in common: one shape, or (with `shape` None) whatever is free."""

    shape: Resources | None
    ports: int = 0
    # None while the shape names something that has no lane.
    need: Need | None = None
    takes_scraps: bool = False
    users: int = 0
    awake: int = 0
    # No agent's unreserved free resources fit the shape.
    full: bool = False
    parked: Waitlist = field(default_factory=dict)


@dataclass(slots=True, eq=False, repr=False)
class Entry:
    """One entry of a client's demand. A client that never sent a request has one, with no `demand`."""

    client: Client
    demand: Demand | None
    want: Want
    scope: Scope
    selector: Selector | None = None
    # Its index in the client's entries, or None once withdrawn.
    position: int | None = None
    count: float = math.inf
    offered: int = 0
    # Only offers with a later serial can leave it a filter.
    since: int = 0
    filters: Filters = field(default_factory=Filters)
    # Some agents are hidden only because offers were cut to this allowance.
    cut_to: Vector | None = None
    # Some agent would have served it, if empty, when it was first woken.
    may_fit: bool = False
    is_awake: bool = False
    is_owed: bool = False
    is_borrowing: bool = False
    preemptible: bool = False


@dataclass(slots=True, eq=False, repr=False)
class Hold:
    """Room on one agent that is being gathered for one task of an entry."""

    entry: Entry
    agent: Agent
    cause: HoldCause
    since: float
    until: float
    # The tasks whose eviction is to complete it.
    awaited: Sequence[Allocation] = ()
    kept: Bundle = EMPTY
    # The serials of the offers in which it has lent room.
    loans: set[int] = field(default_factory=set)
    # A limit or a guarantee kept it from some of what was free, so any change may let it have more.
    is_capped: bool = False

    @property
    def is_waiting(self) -> bool:
        """For tasks to end by themselves. Any other hold is about to be served."""
        return self.cause is HoldCause.LARGE_TASK and not self.awaited

    @property
    def is_idle(self) -> bool:
        """It has none yet of something that it needs. What it has of the rest was merely lying about."""
        need = self.entry.want.need
        return (
            self.is_waiting
            and not self.loans
            and need is not None
            and lanes_of(self.kept.total) != lanes_of(need.vector)
        )

    @property
    def still_awaited(self) -> list[Allocation]:
        return [task for task in self.awaited if task in task.agent.tasks]


class Holding:
    """Resources that one framework holds in one role on one agent."""

    __slots__ = ("_codec", "agent", "bundle", "client", "preemptible")

    _codec: Codec
    agent: Agent
    bundle: Bundle
    client: Client
    preemptible: bool

    @property
    def framework_id(self) -> str:
        return self.client.framework.id

    @property
    def role(self) -> str:
        return self.client.role.name

    @property
    def agent_id(self) -> str:
        return self.agent.spec.id

    @property
    def resources(self) -> Resources:
        return self._codec.unpack(self.bundle)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.resources} on {self.agent_id} for {self.framework_id} in {self.role}>"


class Grant(Holding):
    """An outstanding offer. Its public attributes are `serial`, `framework_id`, `role`, `agent_id`, `resources`,
    `entries` and `preemptible`.
    """

    __slots__ = ("_first_entry", "_first_units", "_other_units", "classic", "serial")

    def __init__(
        self, codec: Codec, client: Client, agent: Agent, bundle: Bundle, serial: int, preemptible: bool
    ) -> None:
        self._codec = codec
        self.client = client
        self.agent = agent
        self.bundle = bundle
        self.serial = serial
        self.preemptible = preemptible
        self.classic = False
        # Nearly every offer serves at most one entry, and a dict would be larger than all the rest of it.
        self._first_entry: Entry | None = None
        self._first_units = 0
        self._other_units: dict[Entry, int] | None = None

    def add_units(self, entry: Entry, units: int) -> None:
        if self._first_entry is None or self._first_entry is entry:
            self._first_entry = entry
            self._first_units += units
        else:
            others = self._other_units = self._other_units or {}
            others[entry] = others.get(entry, 0) + units

    @property
    def units(self) -> dict[Entry, int]:
        return {} if self._first_entry is None else {self._first_entry: self._first_units, **(self._other_units or {})}

    @property
    def entries(self) -> dict[str, int]:
        """Units by the id of each shaped entry that it serves."""
        if self._first_entry is None:
            return {}
        return {entry.demand.id: units for entry, units in self.units.items() if entry.demand}


class Allocation(Holding):
    """What one task uses. Its public attributes are `framework_id`, `role`, `agent_id`, `resources` and
    `preemptible`.
    """

    __slots__ = ("offer_serial", "started_at")

    def __init__(
        self, codec: Codec, client: Client, agent: Agent, bundle: Bundle, preemptible: bool, started_at: float
    ) -> None:
        self.preemptible = preemptible
        self.started_at = started_at
        # Of the offer that it came from.
        self.offer_serial = 0
        self._codec = codec
        self.client = client
        self.agent = agent
        self.bundle = bundle
