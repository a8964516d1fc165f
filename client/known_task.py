"""One launch as its framework knows it, and which updates are news about it."""

import dataclasses
from dataclasses import dataclass

from evenhand.client.wishes import Charge
from evenhand.model import TaskReason, TaskState, TaskUpdate, calls

# What the master says in place of a state that it does not know.
STAND_INS = (TaskState.UNKNOWN, TaskState.UNREACHABLE)

# With its time, since a task may have been unhealthy unseen between two passes.
Verdict = tuple[bool, float] | None


def verdict_in(update: TaskUpdate) -> Verdict:
    return None if update.healthy is None else (update.healthy, update.time)


@dataclass(slots=True, eq=False)
class KnownTask:
    id: str
    agent_id: str
    # Empty until the launch is known to be booked.
    launch_id: str = ""
    # Its last true state, and what the framework was shown in place of it since.
    state: TaskState = TaskState.STAGING
    stand_in: TaskState | None = None
    sequence: int = 0
    # The last verdict of its health check that the framework knows.
    verdict: Verdict = None
    # Its ACCEPT is unanswered, so whatever arrives under its id is about an earlier launch.
    launching: bool = False
    # Its state came from a reconciliation, and the numbered update for that state may still follow.
    reconciled: bool = False
    # It was a predecessor's and its true state has not been seen, so it may have run although it is STAGING here.
    inherited: bool = False
    # The present stream owes a firm answer about it.
    in_question: bool = False
    # What its launch took from the demand, until the launch is known to be booked.
    charge: Charge | None = None
    # The last kill that was asked for, and the last that the master did not refuse.
    kill: calls.Kill | None = None
    taken_kill: calls.Kill | None = None

    @property
    def in_doubt(self) -> bool:
        """Whether a kill may have missed it."""
        return self.in_question or self.stand_in is not None or not self.launch_id

    def advance(self, update: TaskUpdate) -> TaskUpdate | None:
        """The update as the framework is to see it, if it is news."""
        if update.launch_id:
            self.launch_id, self.charge = update.launch_id, None
        if update.state in STAND_INS:
            shown, self.stand_in = self.stand_in, update.state
            return None if shown is update.state else update
        if update.state.is_terminal:
            update = self._ending(update)
            self.state = update.state
            return update
        return self._progress(update)

    def _ending(self, update: TaskUpdate) -> TaskUpdate:
        if not self.state.may_become(update.state):
            return dataclasses.replace(update, state=TaskState.GONE)
        # An agent keeps a task until its end is acknowledged, so one that it lacks and nobody saw start never did.
        unheard_of = self.in_question and not update.sequence and update.reason is TaskReason.AGENT_LOST_TASK
        if unheard_of and self.state is TaskState.STAGING and not self.inherited:
            reason = TaskReason.AGENT_LOST_TASK if self.launch_id else TaskReason.OFFER_GONE
            message = "its launch was lost on the way to the agent"
            return dataclasses.replace(update, state=TaskState.DROPPED, reason=reason, message=message)
        return update

    def _progress(self, update: TaskUpdate) -> TaskUpdate | None:
        moves = update.state is not self.state and self.state.may_become(update.state)
        is_next = update.state is self.state and update.sequence > self.sequence
        self.sequence = max(self.sequence, update.sequence)
        # A redelivery does not show that the agent is back.
        if update.sequence and not (moves or is_next):
            return None
        is_news = moves or self.stand_in is not None or self.inherited or (is_next and not self.reconciled)
        if update.state is TaskState.RUNNING and (moves or self.state is TaskState.RUNNING):
            is_news = is_news or verdict_in(update) != self.verdict
            self.verdict = verdict_in(update)
        self.stand_in, self.in_question, self.inherited = None, False, False
        if is_news or update.sequence:
            self.reconciled = not update.sequence
        if moves:
            self.state = update.state
        if not is_news:
            return None
        return update if update.state is self.state else dataclasses.replace(update, state=self.state)
