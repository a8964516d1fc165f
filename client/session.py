"""A framework's side of the protocol, across any number of streams. It does no I/O.

Calls, the master's events and the fate of the stream go in. Out come calls to send (`take_outgoing`), results for
those who wait (`take_finished`) and events for the framework's code (`next_event`).

A call that the stream lost is sent again on the next, since repeating it is harmless. ACCEPT is the exception: its
offers died with the stream, and reconciliation tells whether its tasks were booked.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from evenhand.client.events import Event
from evenhand.client.inbox import Inbox
from evenhand.client.task_book import KnownTask, TaskBook
from evenhand.client.wishes import Order, Request, Wishes
from evenhand.model import (
    Demand,
    DrainNotice,
    ErrorCode,
    EvenhandError,
    FrameworkSpec,
    LaunchResult,
    Offer,
    Rescinded,
    TaskReason,
    TaskSpec,
    TaskState,
    TaskUpdate,
    calls,
    events,
)
from evenhand.model.errors import invalid, quoted

_MAX_UNANSWERED_CALLS = 100_000
_MAX_ACKNOWLEDGEMENTS_PER_CALL = 10_000
_PASSING = (ErrorCode.UNAVAILABLE, ErrorCode.OVERLOADED, ErrorCode.INTERNAL)

RoleCall = calls.Suppress | calls.Unsuppress | calls.ClearFilters | calls.Revive


@dataclass(slots=True, eq=False)
class Ticket:
    """A call on its way, and then its `result` or `error`."""

    order: Order
    # Made by the session for the present stream, and so not repeated on the next.
    own: bool = False
    result: Any = None
    error: EvenhandError | None = None
    # For ACCEPT: what it spends, and the request it was charged to, with that request's revision.
    offers: Sequence[Offer] = ()
    charged: tuple[Request, int] | None = None
    # For ACCEPT, the tasks it launches. For RECONCILE, those that it has yet to mention.
    tasks: dict[str, KnownTask] = field(default_factory=dict)
    # For RECONCILE: the agents of `tasks` are connected, so a task that is not mentioned does not exist.
    conclusive: bool = False


class Session:
    def __init__(self, spec: FrameworkSpec, framework_id: str, instance: str, clock: Callable[[], float]) -> None:
        self.framework_id = framework_id
        self.connected = False
        self.ended = False
        self.error: EvenhandError | None = None
        self._instance = instance
        self._clock = clock
        # Every role is suppressed until the framework shows whether it wants classic offers.
        self._undecided_roles = set(spec.roles)
        self._classic: bool | None = None
        self._confirmed = Wishes(spec, set(spec.roles))
        self._intended = self._confirmed.copy()
        self._book = TaskBook()
        self._inbox = Inbox()
        self._offers: dict[str, Offer] = {}
        self._call_ids = itertools.count(1)
        self._unanswered: dict[int, Ticket] = {}
        self._outgoing: list[tuple[int, calls.Call]] = []
        self._finished: list[Ticket] = []
        self._acknowledgements: list[tuple[str, int]] = []
        # By call id, the reconciliations between their reply and their end. They may overlap.
        self._reconciling: dict[int, Ticket] = {}
        self._in_hand: Event | None = None
        # By launch id, the newest update that would have been acknowledged but for a hold.
        self._held: dict[str, int] = {}
        self._was_connected = False

    @property
    def spec(self) -> FrameworkSpec:
        return self._intended.spec

    @property
    def has_outgoing(self) -> bool:
        return bool(self._outgoing)

    @property
    def all_answered(self) -> bool:
        return not self._unanswered

    def take_outgoing(self) -> list[tuple[int, calls.Call]]:
        outgoing, self._outgoing, self._acknowledgements = self._outgoing, [], []
        return outgoing

    def take_finished(self) -> list[Ticket]:
        finished, self._finished = self._finished, []
        return finished

    # The framework's calls

    def check_open(self) -> None:
        if self.ended:
            raise self.error or invalid("", "the framework has left the cluster")
        if len(self._unanswered) >= _MAX_UNANSWERED_CALLS:
            raise EvenhandError(ErrorCode.OVERLOADED, f"{_MAX_UNANSWERED_CALLS} calls already wait for the master")

    def request(self, role: str | None, entries: Sequence[Demand]) -> Ticket:
        request = Request(self._intended.checked_role("role", role), entries)
        self._classic = False
        return self._submit(Ticket(request))

    def select_roles(self, call: RoleCall) -> Ticket:
        for index, role in enumerate(call.roles):
            self._intended.checked_role(f"roles[{index}]", role)
        if not isinstance(call, calls.ClearFilters):
            self._undecided_roles.difference_update(call.roles or self.spec.roles)
        return self._submit(Ticket(call))

    def update(self, spec: FrameworkSpec) -> Ticket:
        added = set() if self._classic else set(spec.roles).difference(self.spec.roles)
        self._undecided_roles |= added
        suppressed = [role for role in spec.roles if role in self._intended.suppressed or role in added]
        return self._submit(Ticket(calls.UpdateFramework(spec, suppressed)))

    def accept(self, offers: Sequence[Offer], tasks: Sequence[TaskSpec], refuse_seconds: float | None) -> Ticket:
        if not offers:
            raise invalid("offers", "must not be empty")
        ticket = Ticket(calls.Accept([offer.id for offer in offers], tasks, refuse_seconds))
        for index, task in enumerate(tasks):
            if task.id in self._book.live or task.id in ticket.tasks:
                raise EvenhandError(ErrorCode.CONFLICT, f"{quoted(task.id)} is already in use", f"tasks[{index}].id")
            ticket.tasks[task.id] = KnownTask(task.id, offers[0].agent_id)
        self._book.live.update(ticket.tasks)
        if any(offer.id not in self._offers for offer in offers):
            self.decline(offers, 0)
            return self._drop_launches(ticket)
        ticket.offers = offers
        for offer in offers:
            self._offers.pop(offer.id, None)
        for known in ticket.tasks.values():
            known.launching = True
        if request := self._intended.requests.get(offers[0].role):
            for known, charge in zip(ticket.tasks.values(), request.charge(offers, tasks), strict=True):
                known.charge = charge
            ticket.charged = (request, request.revision)
        return self._submit(ticket)

    def decline(self, offers: Sequence[Offer], refuse_seconds: float | None) -> Ticket:
        live = [offer for offer in offers if self._offers.pop(offer.id, None)]
        ticket = Ticket(calls.Decline([offer.id for offer in live], refuse_seconds), offers=live)
        return self._submit(ticket) if live else self._finish(ticket)

    def kill(self, call: calls.Kill) -> Ticket:
        if task := self._book.live.get(call.task_id):
            task.kill = call
        return self._submit(Ticket(call))

    def abandon(self, task_id: str) -> None:
        task = self._book.live.get(task_id)
        if task is None or self.ended:
            return
        if task.launching:
            raise EvenhandError(ErrorCode.CONFLICT, f"the launch of {quoted(task_id)} is unanswered", "task_id")
        # Only this once is it killed by its id, which a later launch may take.
        self._enqueue(Ticket(calls.Kill(task_id, None), own=True))
        self._report(task, TaskState.GONE, TaskReason.NONE, "its framework gave it up")
        self._book.add_abandoned(task)

    def reconcile(self, task_ids: Sequence[str]) -> Ticket:
        """Its result is every answer that arrives meanwhile, by task id."""
        return self._submit(Ticket(calls.Reconcile(task_ids)))

    def teardown(self) -> Ticket:
        return self._submit(Ticket(calls.Teardown()))

    # The framework's events

    def next_event(self) -> Event | None:
        """Asking also says that the previous event has been handled."""
        self.mark_handled()
        if self._classic is None:
            self._classic = True
            if roles := [role for role in self.spec.roles if role in self._undecided_roles]:
                self._submit(Ticket(calls.Unsuppress(roles)))
        while taken := self._inbox.take():
            self._in_hand, shown = taken
            if shown:
                return self._in_hand
            self.mark_handled()
        return None

    def mark_handled(self) -> None:
        event, self._in_hand = self._in_hand, None
        if isinstance(event, TaskUpdate):
            self._acknowledge(event.launch_id, event.sequence)

    def hold(self, launch_id: str) -> None:
        self._held.setdefault(launch_id, 0)

    def release(self, launch_id: str) -> None:
        self._acknowledge(launch_id, self._held.pop(launch_id, 0))

    def _acknowledge(self, launch_id: str, sequence: int) -> None:
        if self.ended or not sequence:
            return
        if launch_id in self._held:
            self._held[launch_id] = max(self._held[launch_id], sequence)
            return
        if not 0 < len(self._acknowledgements) < _MAX_ACKNOWLEDGEMENTS_PER_CALL:
            self._acknowledgements = []
            self._submit(Ticket(calls.Acknowledge(self._acknowledgements)))
        # This list belongs to a call that has not been sent yet.
        self._acknowledgements.append((launch_id, sequence))

    # The stream

    def stream_opened(self) -> None:
        repeated = list(self._unanswered.values())
        self._unanswered, self._outgoing = {}, []
        subscription = self._confirmed.subscription(self.framework_id, self._instance, reconnecting=self._was_connected)
        self._enqueue(Ticket(subscription, own=True))
        for order in self._confirmed.restatement(self._confirmed.spec.roles):
            self._enqueue(Ticket(order, own=True))
        if self.framework_id:
            self._enqueue(Ticket(calls.Reconcile(), own=True, tasks=dict(self._book.live)))
        # A master that has restarted may have taken a kill without passing it on.
        for task in self._book.live.values():
            self._repeat_kill(task)
        for ticket in repeated:
            self._enqueue(ticket)

    def stream_lost(self) -> None:
        if self.connected:
            self._inbox.add_connection_change(connected=False)
        self.connected, self._reconciling = False, {}
        for offer_id in list(self._offers):
            self._rescind(Rescinded(offer_id, "the connection to the master was lost"))
        for call_id, ticket in list(self._unanswered.items()):
            if isinstance(ticket.order, calls.Accept):
                for task in ticket.tasks.values():
                    task.launching = False
                ticket.result = [LaunchResult(task_id) for task_id in ticket.tasks]
            if ticket.own or isinstance(ticket.order, calls.Accept | calls.Decline):
                self._finish(self._unanswered.pop(call_id))

    def end(self, error: EvenhandError | None = None) -> None:
        """Nothing more is sent or received. Without an error, the framework left by its own choice."""
        if self.ended:
            return
        tickets, self._unanswered, self._outgoing = list(self._unanswered.values()), {}, []
        leaving = any(isinstance(ticket.order, calls.Teardown) for ticket in tickets)
        # The master's answer to a TEARDOWN that is repeated, because its reply was lost, is REMOVED.
        removed_on_request = leaving and error is not None and error.code is ErrorCode.REMOVED
        self.ended, self.connected, self.error = True, False, None if removed_on_request else error
        for ticket in tickets:
            if not (removed_on_request and isinstance(ticket.order, calls.Teardown)):
                ticket.error = error or invalid("", "the framework left before the master answered")
            self._finish(ticket)

    def receive(self, event: events.Event) -> None:
        """Raises EvenhandError if this stream is over but another may do."""
        if self.ended:
            return
        match event:
            case TaskUpdate():
                self._receive_update(event)
            case events.Reply():
                self._receive_reply(event)
            case Offer():
                self._offers[event.id] = event
                self._inbox.add_offer(event)
            case Rescinded():
                self._rescind(event)
            case DrainNotice():
                self._inbox.add_drain(event)
            case events.Reconciled():
                self._receive_reconciled(event.call_id)
            case events.Closed() if event.error.code in (ErrorCode.REPLACED, ErrorCode.REMOVED):
                self.end(event.error)
            case events.Closed():
                raise event.error

    # Tasks that the master has no record of

    def has_missing_tasks(self) -> bool:
        return any(task.missing for task in self._book.live.values())

    def abandoned_tasks(self) -> list[KnownTask]:
        """Those that may still be running."""
        return [task for tasks in self._book.abandoned.values() for task in tasks]

    def launches_to_kill(self, abandoned: Sequence[KnownTask], live: Sequence[TaskUpdate]) -> list[str]:
        """`live` is all that the connected agents of these tasks run for the framework. The rest are forgotten."""
        for update in live:
            self._book.recognize_abandoned(update)
        running = {update.launch_id for update in live}
        for task in abandoned:
            if task.launch_id not in running:
                self._book.forget_abandoned(task)
        return [task.launch_id for task in abandoned if task.launch_id in running]

    def agents_connected(self, agent_ids: Collection[str]) -> None:
        """These agents have reported their tasks to the master that is at the other end of the present stream."""
        tasks = {task.id: task for task in self._book.live.values() if task.missing and task.agent_id in agent_ids}
        if tasks:
            self._enqueue(Ticket(calls.Reconcile(), own=True, tasks=tasks, conclusive=True))

    def _receive_reconciled(self, call_id: int) -> None:
        ticket = self._reconciling.pop(call_id, None)
        if ticket is None:
            return
        del self._unanswered[call_id]
        refunded_roles: dict[str, None] = {}
        for task in [task for task in ticket.tasks.values() if self._book.live.get(task.id) is task]:
            if not ticket.conclusive:
                self._report(task, TaskState.UNKNOWN, TaskReason.NONE, "the master has no record of it")
            elif task.state is not TaskState.STAGING:
                self._report(task, TaskState.GONE, TaskReason.AGENT_LOST_TASK, "its agent no longer has it")
            else:
                if task.charge and self._intended.requests.get(task.charge.request.role) is task.charge.request:
                    task.charge.refund()
                    task.charge.request.revision += 1
                    refunded_roles[task.charge.request.role] = None
                reason = TaskReason.AGENT_LOST_TASK if task.launch_id else TaskReason.OFFER_GONE
                self._report(task, TaskState.DROPPED, reason, "its launch was lost on the way to the agent")
        for order in self._intended.restatement(list(refunded_roles)):
            self._enqueue(Ticket(order, own=True))
        self._finish(ticket)

    # Replies and updates

    def _receive_reply(self, reply: events.Reply) -> None:
        ticket = self._unanswered.get(reply.call_id)
        if ticket is None:
            return
        if isinstance(ticket.order, calls.Reconcile) and reply.error is None:
            ticket.result, self._reconciling[reply.call_id] = {}, ticket
            return
        del self._unanswered[reply.call_id]
        self._finish(ticket)
        if reply.error is not None:
            self._refused(ticket, reply.error)
            return
        if not ticket.own:
            self._confirmed.apply(ticket.order)
        match ticket.order:
            case calls.Subscribe():
                if self._was_connected:
                    self._inbox.add_connection_change(connected=True)
                self.framework_id, self.connected, self._was_connected = reply.framework_id, True, True
            case calls.Accept():
                self._launched(ticket, reply)
            case Request():
                ticket.result = list(reply.demand)
            case calls.Teardown():
                self.end()

    def _refused(self, ticket: Ticket, error: EvenhandError) -> None:
        ticket.error = error
        if isinstance(ticket.order, calls.Subscribe):
            if error.code in _PASSING:
                raise error
            self.end(error)
        elif isinstance(ticket.order, calls.Accept | calls.Decline):
            self._offers.update((offer.id, offer) for offer in ticket.offers)
            for task in ticket.tasks.values():
                del self._book.live[task.id]
                if task.charge:
                    task.charge.refund()
        else:
            self._intended = self._confirmed.copy()
            for later in self._unanswered.values():
                if not later.own:
                    self._intended.apply(later.order)

    def _launched(self, ticket: Ticket, reply: events.Reply) -> None:
        ticket.result = list(reply.launches)
        for launch in reply.launches:
            task = ticket.tasks[launch.task_id]
            if launch.error is not None and task.charge:
                task.charge.refund()
            task.launching, task.launch_id, task.charge = False, launch.launch_id, None
        if ticket.charged:
            request, revision = ticket.charged
            # The master's figures are the last word, unless later calls have already moved them.
            if request.revision == revision:
                request.correct(reply.demand)

    def _receive_update(self, update: TaskUpdate) -> None:
        self._book.recognize_abandoned(update)
        task = self._book.subject_of(update)
        for ticket in self._reconciling.values():
            if not update.sequence:
                ticket.result[update.task_id] = update
            if task is not None and update.state is not TaskState.UNKNOWN:
                ticket.tasks.pop(task.id, None)
        was_missing = task is not None and task.missing
        if self._book.record(update):
            self._inbox.add_update(update)
        elif update.sequence:
            self._inbox.add_duplicate(update)
        if task is not None and was_missing and not task.missing:
            self._repeat_kill(task)

    def _repeat_kill(self, task: KnownTask) -> None:
        if task.kill is not None and not task.state.is_terminal:
            self._enqueue(Ticket(task.kill, own=True))

    def _drop_launches(self, ticket: Ticket) -> Ticket:
        error = EvenhandError(ErrorCode.OFFER_GONE, "the offer was rescinded or already answered")
        for task in ticket.tasks.values():
            self._report(task, TaskState.DROPPED, TaskReason.OFFER_GONE, error.message)
        ticket.result = [LaunchResult(task_id, error=error) for task_id in ticket.tasks]
        return self._finish(ticket)

    def _report(self, task: KnownTask, state: TaskState, reason: TaskReason, message: str) -> None:
        update = TaskUpdate(task.id, state, task.launch_id, 0, task.agent_id, self._clock(), reason, message)
        if self._book.record(update):
            self._inbox.add_update(update)

    def _rescind(self, rescinded: Rescinded) -> None:
        if self._offers.pop(rescinded.offer_id, None):
            self._inbox.add_rescinded(rescinded)

    def _submit(self, ticket: Ticket) -> Ticket:
        self._intended.apply(ticket.order)
        self._enqueue(ticket)
        return ticket

    def _enqueue(self, ticket: Ticket) -> None:
        call_id = next(self._call_ids)
        self._unanswered[call_id] = ticket
        self._outgoing.append((call_id, ticket.order.as_call() if isinstance(ticket.order, Request) else ticket.order))

    def _finish(self, ticket: Ticket) -> Ticket:
        self._finished.append(ticket)
        return ticket
