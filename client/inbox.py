"""Events that wait for the framework's code.

The stream is always read, or a reply could be stuck behind events and deadlock a caller. What bounds the inbox
instead is that it drops whatever went stale unread: it holds at most the live offers, the unacknowledged updates
and one notice per agent.
"""

from collections import OrderedDict
from collections.abc import Hashable

from evenhand.client.events import ConnectionChanged, Event
from evenhand.model import DrainNotice, Offer, Rescinded, TaskUpdate


class Inbox:
    def __init__(self) -> None:
        self._waiting: OrderedDict[Hashable, tuple[Event, bool]] = OrderedDict()

    def take(self) -> tuple[Event, bool] | None:
        """The oldest event, and whether to show it."""
        return self._waiting.popitem(last=False)[1] if self._waiting else None

    def add_offer(self, offer: Offer) -> None:
        self._put((Offer, offer.id), offer)

    def add_rescinded(self, rescinded: Rescinded) -> None:
        if self._waiting.pop((Offer, rescinded.offer_id), None) is None:
            self._put((Rescinded, rescinded.offer_id), rescinded)

    def add_update(self, update: TaskUpdate) -> None:
        # Launches that were never booked have no id to tell them apart, and each is owed its ending.
        launch = object() if update.state.is_terminal and not update.launch_id else update.launch_id
        self._put((update.task_id, launch, update.sequence, update.state), update)

    def add_duplicate(self, update: TaskUpdate) -> None:
        """It is never shown, but keeps its place so that it is acknowledged no sooner than the original."""
        self._put((update.launch_id, update.sequence), update, shown=False)

    def add_drain(self, notice: DrainNotice) -> None:
        self._put((DrainNotice, notice.agent_id), notice)

    def add_connection_change(self, *, connected: bool) -> None:
        if connected or self._waiting.pop(ConnectionChanged(True), None) is None:
            self._put(ConnectionChanged(connected), ConnectionChanged(connected))

    def _put(self, key: Hashable, event: Event, *, shown: bool = True) -> None:
        self._waiting[key] = (event, shown)
        self._waiting.move_to_end(key)
