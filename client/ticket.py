"""A call on its way to the master."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from evenhand.client.known_task import KnownTask
from evenhand.client.wishes import Order, Request
from evenhand.model import EvenhandError, Offer


@dataclass(slots=True, eq=False)
class Ticket:
    """Once it is finished it has a `result` or an `error`."""

    order: Order
    # Made by the session for the present stream, and so not repeated on the next.
    own: bool = False
    result: Any = None
    error: EvenhandError | None = None
    # For ACCEPT: what it spends, and the request it was charged to, with that request's revision.
    offers: Sequence[Offer] = ()
    charged: tuple[Request, int] | None = None
    # What it launches, kills or asks about. A full reconciliation keeps those that it has yet to mention.
    tasks: dict[KnownTask, None] = field(default_factory=dict)
