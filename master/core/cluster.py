"""The state that the core's parts share, and the effects they leave behind."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

from evenhand.allocator import Allocator
from evenhand.allocator.deadlines import Deadlines
from evenhand.master.core.records import AgentLink, AgentRecord, FrameworkLink, FrameworkRecord, Link, TaskRecord
from evenhand.master.core.settings import MasterSettings
from evenhand.model.agent_messages import ToAgent
from evenhand.model.errors import EvenhandError
from evenhand.model.events import Closed, Event

_Subject = TypeVar("_Subject")
_Key = TypeVar("_Key")
_Value = TypeVar("_Value")

_LAZY_SEND_SECONDS = 10.0
_LAZY_ORDERS = 256
_REMEMBERED = 10_000


class Cluster:
    def __init__(self, settings: MasterSettings, epoch: str, now: float) -> None:
        self.settings = settings
        # Part of every id, so that none is used again after a restart.
        self.epoch = epoch
        self.now = now
        self.allocator = Allocator(min_offer=settings.min_offer)
        self.agents: dict[str, AgentRecord] = {}
        self.frameworks: dict[str, FrameworkRecord] = {}
        self.tasks: dict[str, TaskRecord] = {}
        self.timers: Deadlines[tuple[Callable[[Any], None], Any]] = Deadlines()
        self.ready_links: dict[Link, None] = {}
        self.notes: list[str] = []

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
            self.ready_links[link] = None

    def wake_at(self, time: float, action: Callable[[_Subject], None], subject: _Subject) -> None:
        """Calls `action(subject)` at `time`, in place of any such call that was due before."""
        self.timers.set((action, subject), time)

    def wake_by(self, time: float, action: Callable[[_Subject], None], subject: _Subject) -> None:
        """Like `wake_at`, but an earlier call stands."""
        self.timers.bring_forward((action, subject), time)

    def cancel_wake(self, action: Callable[[_Subject], None], subject: _Subject) -> None:
        self.timers.cancel((action, subject))

    def _flush(self, link: AgentLink) -> None:
        if link.outbox and not link.closed:
            self.ready_links[link] = None


def remember(recent: OrderedDict[_Key, _Value], key: _Key, value: _Value) -> None:
    """Keeps the latest few thousand."""
    recent[key] = value
    recent.move_to_end(key)
    if len(recent) > _REMEMBERED:
        recent.popitem(last=False)
