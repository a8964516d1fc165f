"""Links: the core's end of each scheduler's and agent's stream, and what waits to be sent on it."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from evenhand.master.core.stored.journal import StoredChange
from evenhand.master.core.tokens import Holder
from evenhand.model.agent_messages import ReportedTask, ToAgent
from evenhand.model.errors import EvenhandError
from evenhand.model.events import Closed, Event

if TYPE_CHECKING:
    from evenhand.master.core.state import AgentRecord, Cluster, FrameworkRecord

_LAZY_SEND_SECONDS = 10.0
_LAZY_ORDERS = 256


@dataclass(slots=True, eq=False, repr=False)
class FrameworkLink:
    """One scheduler's stream. Whoever drives the core empties `outbox`, and passes nothing in while `busy`."""

    holder: Holder
    peer: object = None
    # The peer is on the master's own machine.
    is_local: bool = False

    # Written by Links.
    outbox: list[Event] = field(default_factory=list)
    closed: bool = False
    # Its last call waits for the store.
    busy: bool = False
    # Long answers, such as a reconciliation. Each step of an iterator sends a little.
    backlog: deque[Iterator[None]] = field(default_factory=deque)

    # Written by Frameworks.
    framework: FrameworkRecord | None = None


@dataclass(slots=True, eq=False, repr=False)
class AgentLink:
    """One agent's stream; see FrameworkLink."""

    holder: Holder
    peer: object = None
    is_local: bool = False

    # Written by Links.
    outbox: list[ToAgent] = field(default_factory=list)
    closed: bool = False
    busy: bool = False

    # Written by Agents.
    agent: AgentRecord | None = None
    is_stopping: bool = False
    # Why the agent cannot start tasks.
    problem: str = ""
    # From the earlier parts of a Register.
    reported: list[ReportedTask] = field(default_factory=list)


Link = FrameworkLink | AgentLink


class Links:
    """Sends on links and closes them, and lists those that need their driver's attention."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._ready: dict[Link, None] = {}

    @property
    def ready_count(self) -> int:
        return len(self._ready)

    def take_ready(self) -> list[Link]:
        links = list(self._ready)
        self._ready.clear()
        return links

    def open(self, link: Link, end: Callable[[EvenhandError], None]) -> None:
        """Counts a new link. `end` is called if its token is revoked."""
        link.holder.add_stream(link, end)
        self._cluster.isolation.opened(link)

    def close(self, link: Link, error: EvenhandError | None = None) -> None:
        if not link.closed:
            if error is not None:
                link.outbox.append(Closed(error))
            link.closed = True
            link.holder.remove_stream(link)
            self._cluster.isolation.closed(link, self._cluster.now)
            self._ready[link] = None

    def tell_framework(self, link: FrameworkLink | None, event: Event) -> None:
        if link is not None and not link.closed:
            link.outbox.append(event)
            self._ready[link] = None

    def tell_agent(self, link: AgentLink | None, order: ToAgent) -> None:
        if link is not None and not link.closed:
            link.outbox.append(order)
            self._ready[link] = None

    def tell_agent_lazily(self, link: AgentLink | None, order: ToAgent) -> None:
        """Lets the order ride with the next one, since a message costs far more than what it holds."""
        if link is not None and not link.closed:
            if not link.outbox:
                self._cluster.wake_by(self._cluster.now + _LAZY_SEND_SECONDS, self._flush, link)
            link.outbox.append(order)
            if len(link.outbox) >= _LAZY_ORDERS:
                self._ready[link] = None

    def add_backlog(self, link: FrameworkLink, answer: Iterator[None]) -> None:
        link.backlog.append(answer)
        self._ready[link] = None

    def continue_backlog(self, link: FrameworkLink, steps: int) -> None:
        if link.backlog and len(list(itertools.islice(link.backlog[0], steps))) < steps:
            link.backlog.popleft()

    def drop_backlog(self, link: FrameworkLink) -> None:
        link.backlog.clear()

    def run_change(self, link: Link, change: StoredChange, finish: Callable[[EvenhandError | None], None]) -> None:
        """Runs a stored change, and keeps the link busy meanwhile, so that its calls stay in order."""

        def resume(error: EvenhandError | None) -> None:
            link.busy = False
            self._ready[link] = None
            finish(error)

        link.busy = True
        self._cluster.journal.run(change, resume)

    def _flush(self, link: AgentLink) -> None:
        if link.outbox and not link.closed:
            self._ready[link] = None
