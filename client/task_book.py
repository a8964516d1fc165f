"""What a framework knows of its tasks, and which updates are news to it."""

from collections import OrderedDict
from dataclasses import dataclass

from evenhand.client.wishes import Charge
from evenhand.model import TaskState, TaskUpdate, calls

_REMEMBERED_ENDINGS = 50_000


@dataclass(slots=True, eq=False)
class KnownTask:
    id: str
    agent_id: str
    state: TaskState = TaskState.STAGING
    launch_id: str = ""
    sequence: int = 0
    # Its ACCEPT is unanswered, so whatever arrives under its id is about an earlier launch.
    launching: bool = False
    # Its state came from a reconciliation, and the numbered update for that state may still follow.
    reconciled: bool = False
    # The master has no record of it, which may only mean that its agent is not back yet.
    missing: bool = False
    # What its launch took from the demand, until the launch is known to be booked.
    charge: Charge | None = None
    kill: calls.Kill | None = None


class TaskBook:
    def __init__(self) -> None:
        self.live: dict[str, KnownTask] = {}
        # By task id, those that were reported GONE and may yet be running.
        self.abandoned: dict[str, list[KnownTask]] = {}
        self._ended_launches = _Recent()
        self._ended_tasks = _Recent()

    def subject_of(self, update: TaskUpdate) -> KnownTask | None:
        """The live task that the update is about, as opposed to another launch under the same id."""
        task = self.live.get(update.task_id)
        if task is None or task.launching or update.launch_id in self._ended_launches:
            return None
        return None if task.launch_id and update.launch_id not in ("", task.launch_id) else task

    def record(self, update: TaskUpdate) -> bool:
        """Whether the update is news."""
        task = self.subject_of(update)
        if task is None:
            return self._record_stranger(update)
        if update.state is TaskState.UNKNOWN:
            was_missing, task.missing = task.missing, True
            return not was_missing
        if update.launch_id:
            task.launch_id, task.charge = update.launch_id, None
        is_news = task.state.may_become(update.state)
        if update.state is task.state:
            is_news = task.missing or (update.sequence > task.sequence and not task.reconciled)
            task.reconciled = task.reconciled and not update.sequence
        task.sequence = max(task.sequence, update.sequence)
        if is_news:
            task.state, task.missing, task.reconciled = update.state, False, not update.sequence
        if task.state.is_terminal:
            del self.live[task.id]
            self._remember_ending(update)
        return is_news

    def add_abandoned(self, task: KnownTask) -> None:
        self.abandoned.setdefault(task.id, []).append(task)
        if len(self.abandoned) > _REMEMBERED_ENDINGS:
            del self.abandoned[next(iter(self.abandoned))]

    def forget_abandoned(self, task: KnownTask) -> None:
        if others := [other for other in self.abandoned.pop(task.id, ()) if other is not task]:
            self.abandoned[task.id] = others

    def recognize_abandoned(self, update: TaskUpdate) -> None:
        """Keeps an abandoned launch from being news, even one whose launch id was lost with its reply."""
        if update.task_id not in self.abandoned or not update.launch_id or update.launch_id in self._ended_launches:
            return
        heir = self.live.get(update.task_id)
        if heir and heir.agent_id == update.agent_id and heir.launch_id in ("", update.launch_id):
            return
        for task in self.abandoned[update.task_id]:
            if task.agent_id == update.agent_id and task.launch_id in ("", update.launch_id):
                task.launch_id = update.launch_id
                self._ended_launches.add(update.launch_id)
                return

    def _record_stranger(self, update: TaskUpdate) -> bool:
        if not update.launch_id:
            return update.task_id not in self.live and update.task_id not in self._ended_tasks
        if update.launch_id in self._ended_launches:
            return False
        if update.state.is_terminal:
            self._remember_ending(update)
        elif update.task_id not in self.live:
            self.live[update.task_id] = KnownTask(
                update.task_id,
                update.agent_id,
                update.state,
                update.launch_id,
                update.sequence,
                reconciled=not update.sequence,
            )
        return True

    def _remember_ending(self, update: TaskUpdate) -> None:
        self._ended_tasks.add(update.task_id)
        if update.launch_id:
            self._ended_launches.add(update.launch_id)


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
