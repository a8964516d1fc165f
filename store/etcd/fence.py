"""Transactions that land only for the leader, at most once, and in order."""

import contextlib
import logging

from evenhand.store.etcd import messages
from evenhand.store.etcd.endpoints import Endpoints, Full, NoAnswer, Refused
from evenhand.store.etcd.layout import Layout, head_value
from evenhand.store.etcd.lease import Lease
from evenhand.store.etcd.messages import Message
from evenhand.store.records import not_leader, not_stored

log = logging.getLogger("evenhand.store")


class Fence:
    """Makes one leader's transactions.

    Each moves the head on from where the last left it. So of all its attempts one can land, and only before the next
    transaction does; and the head tells whether one has.
    """

    def __init__(self, endpoints: Endpoints, layout: Layout, lease: Lease) -> None:
        self._endpoints = endpoints
        self._layout = layout
        self._lease = lease
        self._count = 0

    def transact(self, operations: list[Message]) -> None:
        """Applies the operations. Raises NOT_STORED only when no attempt has landed or still can."""
        layout = self._layout
        next_head = head_value(self._lease.id, self._count + 1)
        request = messages.transaction(
            self._conditions(), [*operations, messages.put(layout.head, next_head)], [messages.get(layout.head)]
        )
        may_yet_land = warned = False
        for endpoint, timeout_seconds in self._endpoints.attempts():
            self._check_lease()
            try:
                response = endpoint.call(messages.TRANSACTION, request, timeout_seconds)
            except NoAnswer:
                may_yet_land = True
                continue
            except (Full, Refused) as refusal:
                if self._has_landed(next_head):
                    break
                if not may_yet_land:
                    raise not_stored(refusal.message) from None
                if not warned:
                    log.warning("Writes wait until one that went unanswered can be repeated: %s", refusal)
                    warned = True
                continue
            if not response.succeeded:
                self._check_head(response, next_head)
            break
        self._count += 1

    def tidy(self, deletions: list[Message]) -> None:
        """One attempt, at deletions that nothing depends on. It leaves the head alone, so a full etcd allows it."""
        endpoint, timeout_seconds = next(self._endpoints.attempts())
        with contextlib.suppress(NoAnswer, Full, Refused):
            endpoint.call(
                messages.TRANSACTION, messages.transaction(self._conditions(), deletions, []), timeout_seconds
            )

    def _conditions(self) -> list[Message]:
        return [
            messages.has_lease(self._layout.leader, self._lease.id),
            messages.has_value(self._layout.head, head_value(self._lease.id, self._count)),
        ]

    def _has_landed(self, next_head: bytes) -> bool:
        request = messages.transaction(self._conditions(), [], [messages.get(self._layout.head)])
        while True:
            self._check_lease()
            with contextlib.suppress(NoAnswer):
                response = self._endpoints.call(messages.TRANSACTION, request, lambda: self._lease.is_held)
                if not response.succeeded:
                    self._check_head(response, next_head)
                return not response.succeeded

    def _check_head(self, failure: Message, next_head: bytes) -> None:
        """Raises NOT_LEADER, unless the conditions failed because an earlier attempt had landed."""
        if messages.entries(failure)[0].value != next_head:
            raise not_leader(f"this process no longer leads {self._layout.url}")

    def _check_lease(self) -> None:
        if not self._lease.is_held:
            raise not_leader(f"this process no longer leads {self._layout.url}")
