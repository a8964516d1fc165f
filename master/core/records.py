"""What the master knows of each stream, framework, agent and task."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from evenhand.allocator import Allocation, Grant
from evenhand.master.core.stored import AGENT, FRAMEWORK, StoredAgent, StoredFramework
from evenhand.master.core.tokens import Holder
from evenhand.model.agent_messages import KillLaunch, Launch, ReportedTask, ToAgent
from evenhand.model.agents import AgentSpec
from evenhand.model.calls import ExpectedTask
from evenhand.model.events import Event
from evenhand.model.frameworks import FrameworkSpec
from evenhand.model.reasons import Waiting
from evenhand.model.tasks import TaskUpdate


@dataclass(slots=True, eq=False, repr=False)
class FrameworkLink:
    """One scheduler stream. Whoever drives the core sends what is in `outbox`, and passes nothing in while `busy`."""

    holder: Holder
    peer: object = None
    # The peer is on the master's own machine.
    is_local: bool = False
    outbox: list[Event] = field(default_factory=list)
    closed: bool = False
    # Its last call waits for the store.
    busy: bool = False
    framework: FrameworkRecord | None = None
    # Long answers, such as a reconciliation. Each step of an iterator sends a little.
    backlog: deque[Iterator[None]] = field(default_factory=deque)
    # By agent id, the tasks that it asked about and that only the agent can tell of.
    questions: dict[str, dict[ExpectedTask, None]] = field(default_factory=dict)
    open_questions: int = 0
    # Questions that have a new answer.
    reopened: deque[ExpectedTask] = field(default_factory=deque)
    # The shards that it has been told it is a member of, and the latest version of each.
    shards: dict[str, int] = field(default_factory=dict)


@dataclass(slots=True, eq=False, repr=False)
class AgentLink:
    """One agent stream; see FrameworkLink."""

    holder: Holder
    peer: object = None
    # The peer is on the master's own machine.
    is_local: bool = False
    outbox: list[ToAgent] = field(default_factory=list)
    closed: bool = False
    busy: bool = False
    agent: AgentRecord | None = None
    is_stopping: bool = False
    # Why the agent cannot start tasks.
    problem: str = ""
    # From the earlier parts of a Register.
    reported: list[ReportedTask] = field(default_factory=list)


Link = FrameworkLink | AgentLink


@dataclass(slots=True, eq=False, repr=False)
class FrameworkRecord:
    id: str
    spec: FrameworkSpec
    owner: str
    created_at: float
    link: FrameworkLink | None = None
    # The run of its scheduler that subscribed last.
    instance: str = ""
    # While it is away, the deadline that a later master is to keep to.
    deadline: float | None = None
    stored: StoredFramework | None = None
    # It has been connected to this master, and gone away.
    was_lost: bool = False
    # A removed framework is kept until its tasks have ended.
    removed: bool = False
    # By offer id, oldest first.
    offers: OrderedDict[str, OfferRecord] = field(default_factory=OrderedDict)
    # Tasks that are live or have unacknowledged updates, by launch id and by their own id.
    tasks: dict[str, TaskRecord] = field(default_factory=dict)
    tasks_by_id: dict[str, TaskRecord] = field(default_factory=dict)
    live_tasks: int = 0
    unacknowledged: dict[TaskRecord, None] = field(default_factory=dict)
    redeliveries: int = 0
    allowance_seconds: float = 0.0
    pauses: int = 0
    pause_seconds: float = 0.0
    paused_at: float = float("-inf")
    # When it made the first request that no offer has followed.
    asked_at: float | None = None
    # By role and entry id, its demand that was open at the last look. The history cannot push these out.
    waits: dict[tuple[str, str], WatchedWait] = field(default_factory=dict)
    # The reason that it last gave for declining, until it launches.
    declined: str = ""

    def __str__(self) -> str:
        return f"framework {self.spec.name!r} ({self.id})"

    @property
    def key(self) -> str:
        return FRAMEWORK + self.id

    def to_store(self) -> StoredFramework:
        return StoredFramework(self.spec, self.owner, self.created_at, self.instance, self.deadline)


@dataclass(slots=True, eq=False, repr=False)
class AgentRecord:
    spec: AgentSpec
    key_digest: str
    # When its id last passed to an agent that does not know what ran under it before.
    reborn_at: float = 0.0
    link: AgentLink | None = None
    stored: StoredAgent | None = None
    # The allocator does not have it, or its tasks. That is so until it has first been admitted, too.
    unreachable: bool = True
    # To this master, so its tasks are known.
    has_reported: bool = False
    # It has stored this master's term, and so takes no launch from an earlier one.
    knows_term: bool = False
    removed: bool = False
    # Of its last registration, by its clock and by the master's.
    sent_at: float = 0.0
    registered_at: float = 0.0
    # Tasks that are live or have unacknowledged updates, by launch id.
    tasks: dict[str, TaskRecord] = field(default_factory=dict)
    # Tasks that it still runs although the master had written them off, by launch id.
    strays: dict[str, Launch] = field(default_factory=dict)
    # What its tasks and strays hold, by `Launch.room_id`.
    rooms: dict[str, Room] = field(default_factory=dict)
    drain_deadline: float | None = None
    # What was last returned on it has been offered again.
    on_offer: bool = False
    waits: dict[FrameworkRecord, Wait] = field(default_factory=dict)
    # Waits whose time is up, and that last only until the agent has been to everyone else.
    passed: list[Wait] = field(default_factory=list)

    @property
    def is_stopping(self) -> bool:
        return self.link is not None and self.link.is_stopping

    @property
    def problem(self) -> str:
        return "" if self.link is None else self.link.problem

    @property
    def live_tasks(self) -> list[TaskRecord]:
        return [task for task in self.tasks.values() if not task.latest.state.is_terminal]

    @property
    def key(self) -> str:
        return AGENT + self.spec.id

    def to_store(self) -> StoredAgent:
        return StoredAgent(self.spec, self.key_digest, self.reborn_at, self.drain_deadline, self.unreachable)


@dataclass(slots=True, eq=False, repr=False)
class OfferRecord:
    id: str
    grant: Grant
    framework: FrameworkRecord
    agent: AgentRecord
    made_at: float


@dataclass(slots=True, eq=False, repr=False)
class TaskRecord:
    launch: Launch
    framework: FrameworkRecord
    agent: AgentRecord
    launched_at: float
    latest: TaskUpdate
    unacknowledged: tuple[TaskUpdate, ...] = ()
    sent_on: FrameworkLink | None = None
    sent_at: float = 0.0
    kill: KillLaunch | None = None
    kills: int = 0


@dataclass(slots=True, eq=False, repr=False)
class Room:
    """The resources of one launch, or of several that replace each other."""

    tenants: tuple[Launch, ...]
    # None while its agent is unreachable.
    allocation: Allocation | None
    # Set if its only tenant has ended.
    kept_for: TaskRecord | None = None
    # Kept on an agent's word alone. An earlier master may have freed it, and let the role use its limit elsewhere.
    inherited: bool = False
    # When its first tenant started. A replacement does not make it young again, or it could dodge eviction so.
    since: float = 0.0
    # Its tenants are being evicted.
    condemned: bool = False


@dataclass(slots=True, eq=False, repr=False)
class Wait:
    """One framework's back-off from one agent."""

    framework: FrameworkRecord
    agent: AgentRecord
    step: int
    ends_at: float
    forget_at: float = 0.0
    over: bool = False


@dataclass(slots=True)
class WatchedWait:
    since: float
    # The gist of the reasons that its framework was last sent.
    told: str = ""
    latest: Waiting | None = None
    explained_at: float = 0.0
