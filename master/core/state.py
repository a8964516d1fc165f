"""The state that the core's parts share, and the effects they leave behind."""

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from evenhand.allocator import Allocator
from evenhand.allocator.deadlines import Deadlines
from evenhand.master.core.events.history import History
from evenhand.master.core.isolation import Isolation
from evenhand.master.core.records import AgentLink, AgentRecord, FrameworkLink, FrameworkRecord, Link, TaskRecord
from evenhand.master.core.rights import OVERSEERS
from evenhand.master.core.settings import MasterSettings
from evenhand.master.core.shards.map import ShardBook
from evenhand.master.core.stats import Stats
from evenhand.master.core.stored import REMOVED_AGENT, StoredState
from evenhand.master.core.stored.journal import Journal, Steps, StoredChange
from evenhand.master.core.stored.tombstones import Tombstones
from evenhand.master.core.tokens import Tokens
from evenhand.model.access import Principal
from evenhand.model.agent_messages import ToAgent
from evenhand.model.errors import ErrorCode, EvenhandError
from evenhand.model.events import Closed, Event
from evenhand.model.terms import Term

_Subject = TypeVar("_Subject")
_Key = TypeVar("_Key")
_Value = TypeVar("_Value")

_LAZY_SEND_SECONDS = 10.0
_LAZY_ORDERS = 256
_REMEMBERED = 10_000
_SAVE_AGAIN_SECONDS = 5.0


class Cluster:
    def __init__(self, settings: MasterSettings, stored: StoredState, epoch: str, now: float) -> None:
        self.settings = settings
        # Part of every id, so that none is used again after a restart.
        self.epoch = epoch
        self.now = now
        # When it last went on after a pause that kept a timer waiting.
        self.resumed_at = -math.inf
        self.isolation = Isolation(2 * settings.ping_seconds)
        # After an old backup is restored, agents and frameworks that it lacks may be on their way until then.
        self.strangers_expected_until = now + settings.agent_timeout_seconds
        self.term, self.secret = stored.cluster.term, stored.cluster.secret
        self.journal = Journal()
        self.tokens = Tokens(stored.tokens, settings.max_calls_per_second)
        self.allocator = Allocator(
            min_offer=settings.min_offer,
            hold_after_seconds=settings.hold_after_seconds,
            hold_for_seconds=settings.hold_for_seconds,
            min_runtime_seconds=settings.min_runtime_seconds,
        )
        self.allocator.set_policies(stored.roles, force=True)
        self.shards = ShardBook(stored, now)
        self.agents: dict[str, AgentRecord] = {}
        # Those from the store that have neither reported nor timed out.
        self.awaited: dict[AgentRecord, None] = {}
        self.removed_agents = Tombstones(REMOVED_AGENT, stored.removed_agents)
        self.frameworks: dict[str, FrameworkRecord] = {}
        self.tasks: dict[str, TaskRecord] = {}
        self.timers: Deadlines[tuple[Callable[[Any], None], Any]] = Deadlines()
        self.ready_links: dict[Link, None] = {}
        self.history = History(epoch)
        self.stats = Stats()

    def record(
        self,
        kind: str,
        message: str,
        subject: FrameworkRecord | AgentRecord | None = None,
        details: Mapping[str, str] | None = None,
        **about: str,
    ) -> None:
        """Adds an event. `about` has further fields of ClusterEvent."""
        if isinstance(subject, FrameworkRecord):
            about |= {"framework_id": subject.id, "framework_name": subject.spec.name}
            about.setdefault("role", subject.spec.roles[0])
        elif subject is not None:
            about["agent_id"], details = subject.spec.id, {"hostname": subject.spec.hostname, **(details or {})}
        self.history.add(self.now, kind, message, details or {}, about)

    def may_see_task(self, caller: Principal, owner: str | None, framework_id: str) -> bool:
        if caller.kind in OVERSEERS or owner == caller.name:
            return True
        framework = self.frameworks.get(framework_id)
        return framework is not None and framework.owner == caller.name

    def tell_framework(self, link: FrameworkLink | None, event: Event) -> None:
        if link is not None and not link.closed:
            link.outbox.append(event)
            self.ready_links[link] = None

    def tell_agent(self, link: AgentLink | None, order: ToAgent) -> None:
        if link is not None and not link.closed:
            link.outbox.append(order)
            self.ready_links[link] = None

    def tell_agent_lazily(self, link: AgentLink | None, order: ToAgent) -> None:
        """Lets the order ride with the next one, since a message costs far more than what it holds."""
        if link is not None and not link.closed:
            if not link.outbox:
                self.wake_by(self.now + _LAZY_SEND_SECONDS, self._flush, link)
            link.outbox.append(order)
            if len(link.outbox) >= _LAZY_ORDERS:
                self.ready_links[link] = None

    def close(self, link: Link, error: EvenhandError | None = None) -> None:
        if not link.closed:
            if error is not None:
                link.outbox.append(Closed(error))
            link.closed = True
            link.holder.streams.pop(link, None)
            self.isolation.closed(link, self.now)
            self.ready_links[link] = None

    def check_term(self, seen: Term) -> None:
        """The peer is not believed so far as to step down for it; the store says when to."""
        if self.term.precedes(seen):
            raise EvenhandError(ErrorCode.NOT_LEADER, "a later master has taken over from this one")

    def run_for(self, link: Link, change: StoredChange, finish: Callable[[EvenhandError | None], None]) -> None:
        """Keeps the link busy meanwhile, so that its calls stay in order."""

        def resume(error: EvenhandError | None) -> None:
            link.busy = False
            self.ready_links[link] = None
            finish(error)

        link.busy = True
        self.journal.run(change, resume)

    def save_soon(self, record: AgentRecord | FrameworkRecord) -> None:
        """For what has happened whether or not it can be stored, such as a disconnection. Tries until it can."""
        if record.to_store() != record.stored:
            self.journal.run(StoredChange(record.key, self._save(record), is_bulk=True))

    def wake_at(self, time: float, action: Callable[[_Subject], None], subject: _Subject) -> None:
        """Calls `action(subject)` at `time`, in place of any such call that was due before."""
        self.timers.set((action, subject), time)

    def wake_by(self, time: float, action: Callable[[_Subject], None], subject: _Subject) -> None:
        """Like `wake_at`, but an earlier call stands."""
        self.timers.bring_forward((action, subject), time)

    def cancel_wake(self, action: Callable[[_Subject], None], subject: _Subject) -> None:
        self.timers.cancel((action, subject))

    def _save(self, record: Any) -> Steps[None]:
        if not record.removed and (row := record.to_store()) != record.stored:
            try:
                yield {record.key: row.encoded()}
                record.stored = row
            except EvenhandError:
                self.wake_by(self.now + _SAVE_AGAIN_SECONDS, self.save_soon, record)

    def _flush(self, link: AgentLink) -> None:
        if link.outbox and not link.closed:
            self.ready_links[link] = None


def remember(recent: OrderedDict[_Key, _Value], key: _Key, value: _Value) -> None:
    """Keeps the latest few thousand."""
    recent[key] = value
    recent.move_to_end(key)
    if len(recent) > _REMEMBERED:
        recent.popitem(last=False)
