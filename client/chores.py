"""The calls that a session owes the master on its own account.

They are kept as intentions and become calls only when sent, so one that is tried again says what is true by then.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from evenhand.client.known_task import KnownTask
from evenhand.client.ticket import Ticket
from evenhand.client.wishes import Request, Wishes
from evenhand.model import calls

_MAX_ITEMS_PER_CALL = 10_000

_Item = TypeVar("_Item")


@dataclass(slots=True)
class Chores:
    # By launch id, the newest sequence to acknowledge.
    acknowledgements: dict[str, int] = field(default_factory=dict)
    roles_to_restate: dict[str, None] = field(default_factory=dict)
    full_reconciliation: bool = False
    questions: dict[KnownTask, None] = field(default_factory=dict)
    kills: dict[KnownTask, None] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(
            self.acknowledgements or self.roles_to_restate or self.full_reconciliation or self.questions or self.kills
        )

    def acknowledge(self, updates: Iterable[tuple[str, int]]) -> None:
        for launch_id, sequence in updates:
            self.acknowledgements[launch_id] = max(sequence, self.acknowledgements.get(launch_id, 0))

    def restate(self, roles: Iterable[str]) -> None:
        self.roles_to_restate.update(dict.fromkeys(roles))

    def add_again(self, ticket: Ticket) -> None:
        match order := ticket.order:
            case calls.Acknowledge():
                self.acknowledge(order.updates)
            case Request():
                self.restate([order.role])
            case calls.Suppress() | calls.Unsuppress():
                self.restate(order.roles)
            case calls.Reconcile(expected=()):
                self.full_reconciliation = True
            case calls.Reconcile():
                self.questions.update(ticket.tasks)
            case calls.Kill():
                self.kills.update(ticket.tasks)

    def take_prerequisites(self, other: "Chores") -> None:
        """Takes over what a framework's next call may rely on: that a task id is free, and that demand is known."""
        self.acknowledge(other.acknowledgements.items())
        self.restate(other.roles_to_restate)
        other.acknowledgements, other.roles_to_restate = {}, {}

    def take_all(self, other: "Chores") -> None:
        self.take_prerequisites(other)
        self.full_reconciliation |= other.full_reconciliation
        self.questions.update(other.questions)
        self.kills.update(other.kills)
        other.keep_only_acknowledgements()

    def keep_only_acknowledgements(self) -> None:
        self.roles_to_restate, self.full_reconciliation, self.questions, self.kills = {}, False, {}, {}

    def take_tickets(self, wishes: Wishes, tasks: Iterable[KnownTask]) -> list[Ticket]:
        """`tasks` are those that a full reconciliation should mention."""
        tickets = [Ticket(calls.Acknowledge(part), own=True) for part in _parts(list(self.acknowledgements.items()))]
        tickets += [Ticket(order, own=True) for order in wishes.restatement(self.roles_to_restate)]
        if self.full_reconciliation:
            tickets.append(Ticket(calls.Reconcile(), own=True, tasks=dict.fromkeys(tasks)))
        for part in _parts([task for task in self.questions if not task.state.is_terminal]):
            expected = [calls.ExpectedTask(task.id, task.agent_id, task.launch_id) for task in part]
            tickets.append(Ticket(calls.Reconcile(expected=expected), own=True, tasks=dict.fromkeys(part)))
        for task in self.kills:
            # Only ever by launch id, since the task id may be another launch's.
            if task.kill is not None and task.launch_id and not task.state.is_terminal:
                kill = dataclasses.replace(task.kill, launch_id=task.launch_id)
                tickets.append(Ticket(kill, own=True, tasks={task: None}))
        self.acknowledgements = {}
        self.keep_only_acknowledgements()
        return tickets


def _parts(items: Sequence[_Item]) -> Iterator[Sequence[_Item]]:
    return (items[start : start + _MAX_ITEMS_PER_CALL] for start in range(0, len(items), _MAX_ITEMS_PER_CALL))
