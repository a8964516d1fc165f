"""A framework's launches: which one an update is about, whether it is news, and what to ask or kill because of it."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from evenhand.client.session.demand import Charge
from evenhand.model import ErrorCode, EvenhandError, TaskReason, TaskSpec, TaskState, TaskUpdate, calls
from evenhand.model.errors import quoted

_REMEMBERED_ENDINGS = 50_000
_REFUSALS = (TaskState.DROPPED, TaskState.ERROR)
# What the master says in place of a state that it does not know.
_STAND_INS = (TaskState.UNKNOWN, TaskState.UNREACHABLE)

# A health check's result, with its time, since a task may have been unhealthy unseen between two passes.
_Verdict = tuple[bool, float] | None


def _verdict_in(update: TaskUpdate) -> _Verdict:
    return None if update.healthy is None else (update.healthy, update.time)


@dataclass(slots=True, eq=False)
class KnownTask:
    """One launch as its framework knows it. Only this module changes one."""

    id: str
    agent_id: str
    # Empty until the launch is known to be booked.
    launch_id: str = ""
    # Its last true state, and what the framework was shown in place of it since.
    state: TaskState = TaskState.STAGING
    stand_in: TaskState | None = None
    sequence: int = 0
    # The last verdict of its health check that the framework knows.
    verdict: _Verdict = None
    # Its ACCEPT is unanswered, so whatever arrives under its id is about an earlier launch.
    launching: bool = False
    # Its state came from a reconciliation, and the numbered update for that state may still follow.
    reconciled: bool = False
    # It was a predecessor's and its true state has not been seen, so it may have run although it is STAGING here.
    inherited: bool = False
    # The present stream owes a firm answer about it.
    awaits_answer: bool = False
    # What its launch took from the demand, until the launch is known to be booked.
    charge: Charge | None = None
    # The last kill that was asked for, and the last that the master did not refuse.
    kill: calls.Kill | None = None
    accepted_kill: calls.Kill | None = None

    @property
    def in_doubt(self) -> bool:
        """Whether a kill may have missed it."""
        return self.awaits_answer or self.stand_in is not None or not self.launch_id

    def advance(self, update: TaskUpdate) -> TaskUpdate | None:
        """The update as the framework is to see it, if it is news."""
        if update.launch_id:
            self.launch_id, self.charge = update.launch_id, None
        if update.state in _STAND_INS:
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
        unheard_of = self.awaits_answer and not update.sequence and update.reason is TaskReason.AGENT_LOST_TASK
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
            is_news = is_news or _verdict_in(update) != self.verdict
            self.verdict = _verdict_in(update)
        self.stand_in, self.awaits_answer, self.inherited = None, False, False
        if is_news or update.sequence:
            self.reconciled = not update.sequence
        if moves:
            self.state = update.state
        if not is_news:
            return None
        return update if update.state is self.state else dataclasses.replace(update, state=self.state)


class TaskTracker:
    """The launches that may be running, and the latest that have ended.

    It calls `queue_question` for a task that the master must be asked about, and `queue_kill` for one whose kill must
    be sent again.
    """

    def __init__(self, queue_question: Callable[[KnownTask], None], queue_kill: Callable[[KnownTask], None]) -> None:
        self._queue_question = queue_question
        self._queue_kill = queue_kill
        self._live: dict[str, KnownTask] = {}
        # By launch id, a predecessor's launches that turned up when their task id was in use again.
        self._with_reused_id: dict[str, KnownTask] = {}
        # By task id, those that were reported GONE and may yet be running.
        self._abandoned: dict[str, list[KnownTask]] = {}
        # By launch id, the task for which the master may answer with that earlier launch until it is acknowledged.
        self._hidden_behind: dict[str, KnownTask] = {}
        self._ended_launches = _Recent()
        self._ended_tasks = _Recent()

    def live(self, task_id: str) -> KnownTask | None:
        return self._live.get(task_id)

    def launches(self) -> Iterator[KnownTask]:
        """All launches that may be running."""
        yield from (task for task in self._live.values() if not task.launching)
        yield from self._with_reused_id.values()
        for tasks in self._abandoned.values():
            yield from tasks

    def inherit(self, last: TaskUpdate) -> None:
        """Takes over what a predecessor last knew of a launch."""
        if last.state.is_terminal:
            self._remember_ending(last)
            if _is_presumed_gone(last):
                self._keep_abandoned(KnownTask(last.task_id, last.agent_id, last.launch_id))
            return
        # A stand-in says nothing of whether it had started.
        state, inherited = (TaskState.STAGING, True) if last.state in _STAND_INS else (last.state, False)
        self._live[last.task_id] = KnownTask(
            last.task_id, last.agent_id, last.launch_id, state, verdict=_verdict_in(last), inherited=inherited
        )

    def prepare_launches(self, agent_ids: Sequence[str], specs: Sequence[TaskSpec]) -> list[KnownTask]:
        """Refuses an id that is in use. The tasks are not tracked until `launch_sent`."""
        tasks: dict[str, KnownTask] = {}
        for index, (agent_id, spec) in enumerate(zip(agent_ids, specs, strict=True)):
            if spec.id in self._live or spec.id in tasks:
                raise EvenhandError(ErrorCode.CONFLICT, f"{quoted(spec.id)} is already in use", f"tasks[{index}].id")
            tasks[spec.id] = KnownTask(spec.id, agent_id, launching=True)
        return list(tasks.values())

    def launch_sent(self, task: KnownTask, charge: Charge | None) -> None:
        task.charge, self._live[task.id] = charge, task

    def launch_answered(self, task: KnownTask, launch_id: str) -> None:
        task.launching, task.launch_id, task.charge = False, launch_id, None

    def launch_refused(self, task: KnownTask) -> None:
        del self._live[task.id]

    def launch_reply_lost(self, task: KnownTask) -> None:
        task.launching = False

    def kill_sent(self, task: KnownTask, call: calls.Kill) -> calls.Kill:
        """Returns the call, aimed at this launch alone."""
        task.kill = dataclasses.replace(call, launch_id=task.launch_id)
        return task.kill

    def kill_accepted(self, task: KnownTask, call: calls.Kill) -> None:
        task.accepted_kill = call

    def kill_refused(self, task: KnownTask, call: calls.Kill) -> None:
        if task.kill is call and self._live.get(task.id) is task:
            task.kill = task.accepted_kill

    def abandon(self, task: KnownTask) -> None:
        """Has a task killed that the framework gave up, once `end` has ended it."""
        self._keep_abandoned(task)
        self._queue_kill(task)
        self.ask_about(task)

    def stream_opened(self) -> None:
        self._hidden_behind.clear()
        for task in self.launches():
            task.awaits_answer = False
        # A master that has restarted may have taken a kill without passing it on.
        for task in self._live.values():
            if task.kill:
                self._queue_kill(task)

    def ask_about(self, task: KnownTask) -> None:
        """Asks the master once on each stream, since it answers again when its answer changes."""
        if not task.awaits_answer:
            task.awaits_answer = True
            self._queue_question(task)

    def acknowledged(self, updates: Iterable[tuple[str, int]]) -> None:
        for launch_id, _ in updates if self._hidden_behind else ():
            task = self._hidden_behind.pop(launch_id, None)
            if task is not None and task.awaits_answer:
                self._queue_question(task)

    def record(self, update: TaskUpdate) -> tuple[KnownTask | None, TaskUpdate | None]:
        """The launch that the update is about, and what the framework is to see of it."""
        if update.state is TaskState.UNKNOWN and not update.agent_id:
            return None, self._record_unknown_id(update)
        if task := self._subject_of(update):
            return task, self._advance(task, update)
        later = self._live.get(update.task_id)
        if later and update.launch_id and not (later.launch_id or later.launching):
            self._hidden_behind[update.launch_id] = later
        if task := self._abandoned_subject_of(update):
            self._record_abandoned(task, update)
            return task, None
        return None, self._record_untracked(update)

    def end(self, task: KnownTask, update: TaskUpdate) -> None:
        if self._live.get(task.id) is task:
            del self._live[task.id]
        self._with_reused_id.pop(task.launch_id, None)
        self._remember_ending(update)

    def _keep_abandoned(self, task: KnownTask) -> None:
        """Keeps a task whose end the framework was shown, to kill it unseen should it reappear."""
        task.state, task.kill = TaskState.UNKNOWN, task.kill or calls.Kill(task.id)
        self._abandoned.setdefault(task.id, []).append(task)
        if len(self._abandoned) > _REMEMBERED_ENDINGS:
            del self._abandoned[next(iter(self._abandoned))]

    def _subject_of(self, update: TaskUpdate) -> KnownTask | None:
        task = self._with_reused_id.get(update.launch_id) or self._live.get(update.task_id)
        if task is None or task.launching or update.launch_id in self._ended_launches:
            return None
        if task.launch_id:
            return task if task.launch_id == update.launch_id else None
        if not update.launch_id and update.state in _REFUSALS:
            return task
        return task if task.agent_id == update.agent_id and (update.launch_id or task.awaits_answer) else None

    def _advance(self, task: KnownTask, update: TaskUpdate) -> TaskUpdate | None:
        was_in_doubt = task.in_doubt
        news = task.advance(update)
        if news is not None and news.state.is_terminal:
            self.end(task, news)
            if _is_presumed_gone(update):
                self._keep_abandoned(task)
        elif update.state is TaskState.UNKNOWN:
            self.ask_about(task)
        elif task.kill and was_in_doubt and not task.in_doubt:
            self._queue_kill(task)
        return news

    def _abandoned_subject_of(self, update: TaskUpdate) -> KnownTask | None:
        tasks = [task for task in self._abandoned.get(update.task_id, ()) if task.agent_id == update.agent_id]
        for task in tasks:
            if task.launch_id == update.launch_id:
                return task
        if update.launch_id in self._ended_launches:
            return None
        return next((task for task in tasks if not task.launch_id), None)

    def _record_abandoned(self, task: KnownTask, update: TaskUpdate) -> None:
        if update.launch_id:
            task.launch_id = update.launch_id
            self._ended_launches.add(update.launch_id)
        if update.state in _STAND_INS or _is_presumed_gone(update):
            return
        if not update.state.is_terminal:
            self._queue_kill(task)
            return
        task.state = update.state
        if others := [other for other in self._abandoned.pop(task.id) if other is not task]:
            self._abandoned[task.id] = others

    def _record_unknown_id(self, update: TaskUpdate) -> TaskUpdate | None:
        """Takes the vague answer to a kill, or to a question by id alone. For a task of ours a firm one can be had."""
        task = self._live.get(update.task_id)
        if task is None:
            return None if update.task_id in self._ended_tasks else update
        if not task.launching and update.launch_id in ("", task.launch_id):
            self.ask_about(task)
        return None

    def _record_untracked(self, update: TaskUpdate) -> TaskUpdate | None:
        if not update.launch_id or update.launch_id in self._ended_launches:
            return None
        if update.state.is_terminal:
            self._remember_ending(update)
            return update
        task = KnownTask(update.task_id, update.agent_id, inherited=True)
        if task.id in self._live:
            self._with_reused_id[update.launch_id] = task
        else:
            self._live[task.id] = task
        return task.advance(update)

    def _remember_ending(self, update: TaskUpdate) -> None:
        self._ended_tasks.add(update.task_id)
        if update.launch_id:
            self._ended_launches.add(update.launch_id)


def _is_presumed_gone(update: TaskUpdate) -> bool:
    """Whether the master knows only that the agent is no member, which does not stop a task."""
    return update.state is TaskState.GONE and update.reason is TaskReason.AGENT_REMOVED and not update.sequence


class _Recent:
    """A set that forgets its oldest ids."""

    def __init__(self) -> None:
        self._ids: OrderedDict[str, None] = OrderedDict()

    def __contains__(self, id: str) -> bool:
        return id in self._ids

    def add(self, id: str) -> None:
        self._ids[id] = None
        self._ids.move_to_end(id)
        if len(self._ids) > _REMEMBERED_ENDINGS:
            self._ids.popitem(last=False)
