"""A session's calls, from when they are made until whoever waits for them has been told."""

import itertools

from evenhand.client.ticket import Ticket
from evenhand.client.wishes import Request
from evenhand.model import calls


class Outbox:
    def __init__(self) -> None:
        # By call id, in the order of sending.
        self.unanswered: dict[int, Ticket] = {}
        self._call_ids = itertools.count(1)
        self._unsent: list[tuple[int, calls.Call]] = []
        self._finished: list[Ticket] = []

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def add(self, ticket: Ticket) -> Ticket:
        call_id = next(self._call_ids)
        self.unanswered[call_id] = ticket
        self._unsent.append((call_id, ticket.order.as_call() if isinstance(ticket.order, Request) else ticket.order))
        return ticket

    def finish(self, ticket: Ticket) -> Ticket:
        self._finished.append(ticket)
        return ticket

    def take_unsent(self) -> list[tuple[int, calls.Call]]:
        unsent, self._unsent = self._unsent, []
        return unsent

    def take_unanswered(self) -> list[Ticket]:
        """Including those that are yet to be sent."""
        tickets, self.unanswered, self._unsent = list(self.unanswered.values()), {}, []
        return tickets

    def take_finished(self) -> list[Ticket]:
        finished, self._finished = self._finished, []
        return finished
