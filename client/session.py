"""A framework's side of the protocol, across any number of streams. It does no I/O.

Calls, the master's events and the fate of the stream go in. Out come calls to send (`take_outgoing`), results for
those who wait (`take_finished`) and events for the framework's code (`next_event`).

A call that the stream lost is sent again on the next, since repeating it is harmless. ACCEPT is the exception: its
offers died with the stream, and reconciliation tells whether its tasks were booked.

The session's own calls that the master turns away for the moment are postponed. Whoever drives the session calls
`retry_postponed` a little after `has_postponed` turns true.
"""

import dataclasses
from collections.abc import Callable, Sequence

from evenhand.client.chores import Chores
from evenhand.client.events import Event
from evenhand.client.inbox import Inbox
from evenhand.client.known_task import KnownTask
from evenhand.client.outbox import Outbox
from evenhand.client.stance import RoleCall, Stance
from evenhand.client.task_book import TaskBook
from evenhand.client.ticket import Ticket
from evenhand.client.wishes import Request, Wishes
from evenhand.model import (
    Demand,
    DrainNotice,
    ErrorCode,
    EvenhandError,
    FrameworkSpec,
    LaunchResult,
    Offer,
    Rescinded,
    ShardChanged,
    TaskReason,
    TaskSpec,
    TaskState,
    TaskUpdate,
    Waiting,
    calls,
    events,
)
from evenhand.model.errors import invalid, quoted
from evenhand.model.terms import NO_TERM

_MAX_UNANSWERED_CALLS = 100_000
_PASSING = (ErrorCode.UNAVAILABLE, ErrorCode.OVERLOADED, ErrorCode.INTERNAL, ErrorCode.NOT_STORED)
_FINAL = (ErrorCode.REPLACED, ErrorCode.REMOVED, ErrorCode.UNAUTHENTICATED, ErrorCode.FORBIDDEN)


class Session:
    def __init__(self, spec: FrameworkSpec, framework_id: str, instance: str, clock: Callable[[], float]) -> None:
        self.framework_id = framework_id
        self.connected = False
        self.ended = False
        self.error: EvenhandError | None = None
        self._instance = instance
        self._clock = clock
        self._term = NO_TERM
        self._stance = Stance(spec)
        self._start_of_classic_offers: Ticket | None = None
        self._due, self._postponed = Chores(), Chores()
        self._book = TaskBook(self._due)
        self._inbox = Inbox(self._due)
        self._outbox = Outbox()
        self._offers: dict[str, Offer] = {}
        # By call id, the reconciliations between their reply and their end. They may overlap.
        self._reconciling: dict[int, Ticket] = {}
        self._was_connected = False

    @property
    def spec(self) -> FrameworkSpec:
        return self._stance.intended.spec

    @property
    def has_outgoing(self) -> bool:
        return not self.ended and bool(self._outbox.has_unsent or self._due)

    @property
    def has_postponed(self) -> bool:
        return not self.ended and bool(self._postponed)

    @property
    def all_answered(self) -> bool:
        return not (self._outbox.unanswered or self._due or self._postponed)

    def retry_postponed(self) -> None:
        self._due.take_all(self._postponed)

    def take_outgoing(self) -> list[tuple[int, calls.Call]]:
        self._enqueue_chores(self._stance.intended)
        return self._outbox.take_unsent()

    def take_finished(self) -> list[Ticket]:
        return self._outbox.take_finished()

    # The framework's calls

    def inherit(self, last: TaskUpdate) -> None:
        """Before the first stream."""
        self._book.inherit(last)

    def check_open(self) -> None:
        if self.ended:
            raise self.error or invalid("", "the framework has left the cluster")
        if len(self._outbox.unanswered) >= _MAX_UNANSWERED_CALLS:
            raise EvenhandError(ErrorCode.OVERLOADED, f"{_MAX_UNANSWERED_CALLS} calls already wait for the master")

    def request(self, role: str | None, entries: Sequence[Demand]) -> Ticket:
        return self._submit(Ticket(self._stance.request(role, entries)))

    def select_roles(self, call: RoleCall) -> Ticket:
        return self._submit(Ticket(self._stance.select_roles(call)))

    def update(self, spec: FrameworkSpec) -> Ticket:
        return self._submit(Ticket(self._stance.update(spec)))

    def accept(self, offers: Sequence[Offer], tasks: Sequence[TaskSpec], refuse_seconds: float | None) -> Ticket:
        if not offers:
            raise invalid("offers", "must not be empty")
        return self._launch(offers[0].agent_id, offers, tasks, refuse_seconds)

    def replace(self, old: TaskUpdate, task: TaskSpec, offers: Sequence[Offer]) -> Ticket:
        return self._launch(old.agent_id, offers, [dataclasses.replace(task, replaces=old.launch_id)], None)

    def _launch(
        self, agent_id: str, offers: Sequence[Offer], tasks: Sequence[TaskSpec], refuse_seconds: float | None
    ) -> Ticket:
        ticket = Ticket(calls.Accept([offer.id for offer in offers], tasks, refuse_seconds))
        launched: dict[str, KnownTask] = {}
        for index, task in enumerate(tasks):
            if task.id in self._book.live or task.id in launched:
                raise EvenhandError(ErrorCode.CONFLICT, f"{quoted(task.id)} is already in use", f"tasks[{index}].id")
            launched[task.id] = KnownTask(task.id, agent_id, launching=True)
        ticket.tasks = dict.fromkeys(launched.values())
        if any(offer.id not in self._offers for offer in offers):
            self.decline(offers, 0)
            error = EvenhandError(ErrorCode.OFFER_GONE, "the offer was rescinded or already answered")
            return self._drop_launches(ticket, TaskReason.OFFER_GONE, error)
        if not offers and not self.connected:
            error = EvenhandError(ErrorCode.UNAVAILABLE, "the framework is not connected to a master")
            return self._drop_launches(ticket, TaskReason.NOTHING_TO_REPLACE, error)
        ticket.offers = offers
        for offer in offers:
            self._offers.pop(offer.id, None)
        # Demand that is restated ahead of this call must not count these launches yet.
        self._enqueue_prerequisites()
        self._book.live.update(launched)
        if offers and (request := self._stance.intended.requests.get(offers[0].role)):
            for known, charge in zip(ticket.tasks, request.charge(offers, tasks), strict=True):
                known.charge = charge
            ticket.charged = (request, request.revision)
        return self._submit(ticket)

    def decline(self, offers: Sequence[Offer], refuse_seconds: float | None, reason: str = "") -> Ticket:
        live = [offer for offer in offers if self._offers.pop(offer.id, None)]
        ticket = Ticket(calls.Decline([offer.id for offer in live], refuse_seconds, reason), offers=live)
        return self._submit(ticket) if live else self._outbox.finish(ticket)

    def kill(self, call: calls.Kill) -> Ticket:
        task = self._book.live.get(call.task_id)
        if task is None:
            return self._submit(Ticket(call))
        task.kill = dataclasses.replace(call, launch_id=task.launch_id)
        return self._submit(Ticket(task.kill, tasks={task: None}))

    def abandon(self, task_id: str) -> None:
        task = self._book.live.get(task_id)
        if task is None or self.ended:
            return
        if task.launching:
            raise EvenhandError(ErrorCode.CONFLICT, f"the launch of {quoted(task_id)} is unanswered", "task_id")
        self._end_task(task, TaskState.GONE, TaskReason.NONE, "its framework gave it up")
        self._book.abandon(task)
        self._due.kills[task] = None
        self._book.ask_about(task)

    def reconcile(self, task_ids: Sequence[str]) -> Ticket:
        """Its result is every answer that arrives meanwhile, by task id."""
        return self._submit(Ticket(calls.Reconcile(task_ids)))

    def teardown(self) -> Ticket:
        return self._submit(Ticket(calls.Teardown()))

    # The framework's events

    def next_event(self) -> Event | None:
        """Asking also says that the previous event has been handled."""
        if not self.ended and (call := self._stance.start_reading()):
            self._start_of_classic_offers = self._submit(Ticket(call))
        return self._inbox.take()

    def mark_handled(self) -> None:
        self._inbox.mark_handled()

    def hold(self, launch_id: str) -> None:
        self._inbox.hold(launch_id)

    def release(self, launch_id: str) -> None:
        self._inbox.release(launch_id)

    # The stream

    def stream_opened(self) -> None:
        self._void_own_calls()
        repeated, confirmed = self._outbox.take_unanswered(), self._stance.confirmed
        subscription = confirmed.subscription(self.framework_id, self._instance, self._term)
        subscription.reconnecting = self._was_connected
        self._outbox.add(Ticket(subscription, own=True))
        self._due.restate(confirmed.requests)
        self._due.full_reconciliation = bool(self.framework_id)
        self._book.stream_opened()
        self._enqueue_chores(confirmed)
        for ticket in repeated:
            self._outbox.add(ticket)

    def stream_lost(self, error: EvenhandError | None = None) -> None:
        """Ends the session if the error rules out another stream."""
        if error is not None and error.code in _FINAL:
            self.end(error)
            return
        if self.connected:
            self._inbox.add_connection_change(connected=False)
        self.connected, self._reconciling = False, {}
        self._inbox.keep_reasons_of_roles(())
        for offer_id in list(self._offers):
            self._rescind(Rescinded(offer_id, "the connection to the master was lost"))
        self._void_own_calls()
        for call_id, ticket in list(self._outbox.unanswered.items()):
            if isinstance(ticket.order, calls.Accept):
                for task in ticket.tasks:
                    task.launching = False
                ticket.result = [LaunchResult(task.id) for task in ticket.tasks]
            if isinstance(ticket.order, calls.Accept | calls.Decline):
                self._outbox.finish(self._outbox.unanswered.pop(call_id))

    def end(self, error: EvenhandError | None = None) -> None:
        """Nothing more is sent or received. Without an error, the framework left by its own choice."""
        if self.ended:
            return
        tickets = self._outbox.take_unanswered()
        leaving = any(isinstance(ticket.order, calls.Teardown) for ticket in tickets)
        # The master's answer to a TEARDOWN that is repeated, because its reply was lost, is REMOVED.
        removed_on_request = leaving and error is not None and error.code is ErrorCode.REMOVED
        self.ended, self.connected, self.error = True, False, None if removed_on_request else error
        for ticket in tickets:
            if not (removed_on_request and isinstance(ticket.order, calls.Teardown)):
                ticket.error = error or invalid("", "the framework left before the master answered")
            self._outbox.finish(ticket)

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
            case ShardChanged():
                self._inbox.add_shard_change(event)
            case Waiting():
                self._inbox.add_reason(event)
            case events.Reconciled():
                self._receive_reconciled(event.call_id)
            case events.Closed() if event.error.code in _FINAL:
                self.end(event.error)
            case events.Closed():
                raise event.error

    # Replies and updates

    def _receive_reply(self, reply: events.Reply) -> None:
        ticket = self._outbox.unanswered.get(reply.call_id)
        if ticket is None:
            return
        if reply.error is not None and reply.error.code is ErrorCode.NOT_LEADER:
            raise reply.error
        if isinstance(ticket.order, calls.Reconcile) and reply.error is None:
            ticket.result, self._reconciling[reply.call_id] = {}, ticket
            return
        del self._outbox.unanswered[reply.call_id]
        self._outbox.finish(ticket)
        if reply.error is not None:
            self._refused(ticket, reply.error)
            return
        if not ticket.own:
            self._stance.confirmed.apply(ticket.order)
        match ticket.order:
            case calls.Subscribe():
                if self._was_connected:
                    self._inbox.add_connection_change(connected=True)
                self.framework_id, self.connected, self._was_connected = reply.framework_id, True, True
                self._term = reply.term
            case calls.Acknowledge():
                self._book.acknowledged(ticket.order.updates)
            case calls.Accept():
                self._launched(ticket, reply)
            case calls.Kill():
                for task in ticket.tasks:
                    task.taken_kill = ticket.order
            case Request():
                ticket.result = list(reply.demand)
                self._inbox.keep_reasons_of_entries(ticket.order.role, ticket.order.wanted_ids)
            case calls.UpdateFramework():
                self._inbox.keep_reasons_of_roles(ticket.order.framework.roles)
            case calls.Teardown():
                self.end()

    def _refused(self, ticket: Ticket, error: EvenhandError) -> None:
        ticket.error = error
        if isinstance(ticket.order, calls.Subscribe):
            if error.code in _PASSING:
                raise error
            self.end(error)
        elif ticket.own:
            if isinstance(ticket.order, Request):
                # The master's counts are now behind ours, and must not correct them.
                ticket.order.revision += 1
            if error.code in _PASSING:
                self._postponed.add_again(ticket)
        elif isinstance(ticket.order, calls.Accept | calls.Decline):
            self._offers.update((offer.id, offer) for offer in ticket.offers)
            for task in ticket.tasks:
                del self._book.live[task.id]
                self._refund(task)
        elif isinstance(ticket.order, calls.Kill):
            for task in ticket.tasks:
                if task.kill is ticket.order and self._book.live.get(task.id) is task:
                    task.kill = task.taken_kill
        elif ticket is self._start_of_classic_offers:
            self._stance.confirmed.apply(ticket.order)
            self._postponed.add_again(ticket)
        else:
            pending = self._outbox.unanswered.values()
            self._stance.after_refusal(later.order for later in pending if not later.own)
            for later in pending:
                # Such a call may restate what has just been refused.
                if later.own and isinstance(later.order, Request | calls.Suppress | calls.Unsuppress):
                    self._postponed.add_again(later)

    def _launched(self, ticket: Ticket, reply: events.Reply) -> None:
        ticket.result = list(reply.launches)
        for task, launch in zip(ticket.tasks, reply.launches, strict=True):
            if launch.error is not None:
                self._refund(task)
            task.launching, task.launch_id, task.charge = False, launch.launch_id, None
        if ticket.charged:
            request, revision = ticket.charged
            # The master's figures are the last word, unless later calls have already moved them.
            if request.revision == revision:
                request.correct(reply.demand)

    def _receive_update(self, update: TaskUpdate) -> None:
        task, news = self._book.record(update)
        for ticket in () if update.sequence else self._reconciling.values():
            if not ticket.own and (task is self._book.live.get(update.task_id) or update.task_id not in ticket.result):
                ticket.result[update.task_id] = update
            if task is not None and update.state is not TaskState.UNKNOWN:
                ticket.tasks.pop(task, None)
        if news is None:
            if update.sequence:
                self._inbox.add_duplicate(update)
            return
        self._inbox.add_update(news)
        if task is not None and news.state is TaskState.DROPPED:
            self._refund(task)

    def _receive_reconciled(self, call_id: int) -> None:
        ticket = self._reconciling.pop(call_id, None)
        if ticket is not None:
            for task in ticket.tasks if ticket.order == calls.Reconcile() else ():
                self._book.ask_about(task)
            self._outbox.finish(self._outbox.unanswered.pop(call_id))

    def _refund(self, task: KnownTask) -> None:
        """The master has to be told if it was ever given counts that were lowered for this launch."""
        if task.charge is None:
            return
        request = task.charge.request
        task.charge.refund()
        if task.charge.was_stated and self._stance.intended.requests.get(request.role) is request:
            request.revision += 1
            self._due.restate([request.role])

    def _drop_launches(self, ticket: Ticket, reason: TaskReason, error: EvenhandError) -> Ticket:
        for task in ticket.tasks:
            self._end_task(task, TaskState.DROPPED, reason, error.message)
        ticket.result = [LaunchResult(task.id, error=error) for task in ticket.tasks]
        return self._outbox.finish(ticket)

    def _end_task(self, task: KnownTask, state: TaskState, reason: TaskReason, message: str) -> None:
        update = TaskUpdate(task.id, state, task.launch_id, 0, task.agent_id, self._clock(), reason, message)
        self._book.end(task, update)
        self._inbox.add_update(update)

    def _rescind(self, rescinded: Rescinded) -> None:
        if self._offers.pop(rescinded.offer_id, None):
            self._inbox.add_rescinded(rescinded)

    def _submit(self, ticket: Ticket) -> Ticket:
        self._enqueue_prerequisites()
        self._stance.intended.apply(ticket.order)
        return self._outbox.add(ticket)

    def _enqueue_prerequisites(self) -> None:
        self._due.take_prerequisites(self._postponed)
        self._enqueue_chores(self._stance.intended)

    def _enqueue_chores(self, wishes: Wishes) -> None:
        if self._due and not self.ended:
            for ticket in self._due.take_tickets(wishes, self._book.launches()):
                self._outbox.add(ticket)

    def _void_own_calls(self) -> None:
        """A new stream starts with all that it needs, except for acknowledgements."""
        for call_id, ticket in list(self._outbox.unanswered.items()):
            if ticket.own:
                self._due.add_again(self._outbox.unanswered.pop(call_id))
        self._due.take_all(self._postponed)
        self._due.keep_only_acknowledgements()
