"""Tells which of a framework's launches an update is about, and what must be asked or killed because of it."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator

from evenhand.client.chores import Chores
from evenhand.client.known_task import STAND_INS, KnownTask, verdict_in
from evenhand.model import TaskReason, TaskState, TaskUpdate, calls

_REMEMBERED_ENDINGS = 50_000
_REFUSALS = (TaskState.DROPPED, TaskState.ERROR)


class TaskBook:
    def __init__(self, chores: Chores) -> None:
        self.live: dict[str, KnownTask] = {}
        self._chores = chores
        # By launch id, a predecessor's launches that turned up when their task id was in use again.
        self._namesakes: dict[str, KnownTask] = {}
        # By task id, those that were reported GONE and may yet be running.
        self._abandoned: dict[str, list[KnownTask]] = {}
        # By launch id, the task for which the master may answer with that earlier launch until it is acknowledged.
        self._hidden_behind: dict[str, KnownTask] = {}
        self._ended_launches = _Recent()
        self._ended_tasks = _Recent()

    def launches(self) -> Iterator[KnownTask]:
        """All that may be running."""
        yield from (task for task in self.live.values() if not task.launching)
        yield from self._namesakes.values()
        for tasks in self._abandoned.values():
            yield from tasks

    def inherit(self, last: TaskUpdate) -> None:
        """What a predecessor last knew of a launch."""
        if last.state.is_terminal:
            self._remember_ending(last)
            if _is_presumed_gone(last):
                self.abandon(KnownTask(last.task_id, last.agent_id, last.launch_id))
            return
        # A stand-in says nothing of whether it had started.
        state, inherited = (TaskState.STAGING, True) if last.state in STAND_INS else (last.state, False)
        self.live[last.task_id] = KnownTask(
            last.task_id, last.agent_id, last.launch_id, state, verdict=verdict_in(last), inherited=inherited
        )

    def stream_opened(self) -> None:
        self._hidden_behind.clear()
        for task in self.launches():
            task.in_question = False
        # A master that has restarted may have taken a kill without passing it on.
        self._chores.kills.update((task, None) for task in self.live.values() if task.kill)

    def ask_about(self, task: KnownTask) -> None:
        """Once is enough on a stream, as the master answers again when its answer changes."""
        if not task.in_question:
            task.in_question = True
            self._chores.questions[task] = None

    def acknowledged(self, updates: Iterable[tuple[str, int]]) -> None:
        for launch_id, _ in updates if self._hidden_behind else ():
            task = self._hidden_behind.pop(launch_id, None)
            if task is not None and task.in_question:
                self._chores.questions[task] = None

    def record(self, update: TaskUpdate) -> tuple[KnownTask | None, TaskUpdate | None]:
        """The launch that the update is about, and what the framework is to see of it."""
        if update.state is TaskState.UNKNOWN and not update.agent_id:
            return None, self._record_no_record(update)
        if task := self._subject_of(update):
            return task, self._advance(task, update)
        if (heir := self.live.get(update.task_id)) and update.launch_id and not (heir.launch_id or heir.launching):
            self._hidden_behind[update.launch_id] = heir
        if task := self._abandoned_subject_of(update):
            self._pursue(task, update)
            return task, None
        return None, self._record_stranger(update)

    def end(self, task: KnownTask, update: TaskUpdate) -> None:
        if self.live.get(task.id) is task:
            del self.live[task.id]
        self._namesakes.pop(task.launch_id, None)
        self._remember_ending(update)

    def abandon(self, task: KnownTask) -> None:
        """For a task whose end the framework was shown: it is killed, and stays hidden, should it reappear."""
        task.state, task.kill = TaskState.UNKNOWN, task.kill or calls.Kill(task.id)
        self._abandoned.setdefault(task.id, []).append(task)
        if len(self._abandoned) > _REMEMBERED_ENDINGS:
            del self._abandoned[next(iter(self._abandoned))]

    def _subject_of(self, update: TaskUpdate) -> KnownTask | None:
        task = self._namesakes.get(update.launch_id) or self.live.get(update.task_id)
        if task is None or task.launching or update.launch_id in self._ended_launches:
            return None
        if task.launch_id:
            return task if task.launch_id == update.launch_id else None
        if not update.launch_id and update.state in _REFUSALS:
            return task
        return task if task.agent_id == update.agent_id and (update.launch_id or task.in_question) else None

    def _advance(self, task: KnownTask, update: TaskUpdate) -> TaskUpdate | None:
        was_in_doubt = task.in_doubt
        news = task.advance(update)
        if news is not None and news.state.is_terminal:
            self.end(task, news)
            if _is_presumed_gone(update):
                self.abandon(task)
        elif update.state is TaskState.UNKNOWN:
            self.ask_about(task)
        elif task.kill and was_in_doubt and not task.in_doubt:
            self._chores.kills[task] = None
        return news

    def _abandoned_subject_of(self, update: TaskUpdate) -> KnownTask | None:
        tasks = [task for task in self._abandoned.get(update.task_id, ()) if task.agent_id == update.agent_id]
        for task in tasks:
            if task.launch_id == update.launch_id:
                return task
        if update.launch_id in self._ended_launches:
            return None
        return next((task for task in tasks if not task.launch_id), None)

    def _pursue(self, task: KnownTask, update: TaskUpdate) -> None:
        if update.launch_id:
            task.launch_id = update.launch_id
            self._ended_launches.add(update.launch_id)
        if update.state in STAND_INS or _is_presumed_gone(update):
            return
        if not update.state.is_terminal:
            self._chores.kills[task] = None
            return
        task.state = update.state
        if others := [other for other in self._abandoned.pop(task.id) if other is not task]:
            self._abandoned[task.id] = others

    def _record_no_record(self, update: TaskUpdate) -> TaskUpdate | None:
        """The answer to a kill, or to a question by id alone. For a task of ours a firm one can be had."""
        task = self.live.get(update.task_id)
        if task is None:
            return None if update.task_id in self._ended_tasks else update
        if not task.launching and update.launch_id in ("", task.launch_id):
            self.ask_about(task)
        return None

    def _record_stranger(self, update: TaskUpdate) -> TaskUpdate | None:
        if not update.launch_id or update.launch_id in self._ended_launches:
            return None
        if update.state.is_terminal:
            self._remember_ending(update)
            return update
        task = KnownTask(update.task_id, update.agent_id, inherited=True)
        if task.id in self.live:
            self._namesakes[update.launch_id] = task
        else:
            self.live[task.id] = task
        return task.advance(update)

    def _remember_ending(self, update: TaskUpdate) -> None:
        self._ended_tasks.add(update.task_id)
        if update.launch_id:
            self._ended_launches.add(update.launch_id)


def _is_presumed_gone(update: TaskUpdate) -> bool:
    """The master knows only that the agent is no member, which does not stop a task."""
    return update.state is TaskState.GONE and update.reason is TaskReason.AGENT_REMOVED and not update.sequence


class _Recent:
    def __init__(self) -> None:
        self._ids: OrderedDict[str, None] = OrderedDict()

    def __contains__(self, id: str) -> bool:
        return id in self._ids

    def add(self, id: str) -> None:
        self._ids[id] = None
        self._ids.move_to_end(id)
        if len(self._ids) > _REMEMBERED_ENDINGS:
            self._ids.popitem(last=False)
