"""Answers frameworks' questions about their tasks, including those that the master has no record of."""

import dataclasses
from collections.abc import Iterator

from evenhand.master.core.records import FrameworkLink, FrameworkRecord, TaskRecord
from evenhand.master.core.state import Cluster
from evenhand.master.core.tasks.lifecycle import Tasks
from evenhand.model.calls import ExpectedTask, Reconcile
from evenhand.model.events import Reconciled
from evenhand.model.tasks import TaskReason, TaskState, TaskUpdate

# Past this, a stream's questions are still answered, but not a second time.
_MAX_OPEN_QUESTIONS = 500_000

_Verdict = tuple[TaskState, TaskReason, str]
_NO_RECORD: _Verdict = (TaskState.UNKNOWN, TaskReason.NONE, "the master has no record of this task")
_AWAITED: _Verdict = (TaskState.UNKNOWN, TaskReason.AGENT_AWAITED, "the master has yet to hear from its agent")
_UNREACHABLE: _Verdict = (TaskState.UNREACHABLE, TaskReason.AGENT_UNREACHABLE, "its agent is unreachable")
_LOST: _Verdict = (TaskState.GONE, TaskReason.AGENT_LOST_TASK, "its agent does not have it")
_REMOVED: _Verdict = (TaskState.GONE, TaskReason.AGENT_REMOVED, "its agent has left the cluster")


class Reconciliation:
    def __init__(self, cluster: Cluster, tasks: Tasks) -> None:
        self._cluster = cluster
        self._tasks = tasks
        # By agent id, the streams that have open questions about it.
        self._askers: dict[str, dict[FrameworkLink, None]] = {}
        cluster.wake_at(cluster.strangers_expected_until, Reconciliation._give_up_on_strangers, self)

    def reconcile(self, link: FrameworkLink, framework: FrameworkRecord, id: int, call: Reconcile) -> Iterator[None]:
        for task_id in call.task_ids:
            self.answer(framework, task_id)
            yield
        for expected in call.expected:
            self._answer_firmly(link, framework, expected)
            yield
        for task in () if call.task_ids or call.expected else list(framework.tasks.values()):
            self._tasks.restate(task)
            yield
        self._cluster.tell_framework(link, Reconciled(id))

    def answer(self, framework: FrameworkRecord, task_id: str, launch_id: str = "") -> None:
        """Tells the framework the state of one task, whether or not there is such a task."""
        if task := find(framework, task_id, launch_id):
            self._tasks.restate(task)
        elif last := self._tasks.last_update(framework.id, task_id, launch_id):
            self._cluster.tell_framework(framework.link, dataclasses.replace(last, sequence=0))
        else:
            verdict = _AWAITED if self._cluster.awaited else _NO_RECORD
            self._give(framework.link, ExpectedTask(task_id, "", launch_id), verdict)

    def agent_changed(self, agent_id: str) -> None:
        """It has reported, timed out or gone."""
        for link in self._askers.pop(agent_id, ()):
            link.open_questions -= len(questions := link.questions.pop(agent_id))
            if not link.reopened:
                link.backlog.append(self._answer_again(link))
                self._cluster.ready_links[link] = None
            link.reopened += questions

    def forget(self, link: FrameworkLink) -> None:
        for agent_id in link.questions:
            del self._askers[agent_id][link]
            if not self._askers[agent_id]:
                del self._askers[agent_id]
        link.questions.clear()

    def _give_up_on_strangers(self) -> None:
        for agent_id in [each for each in self._askers if each not in self._cluster.agents]:
            self.agent_changed(agent_id)

    def _answer_again(self, link: FrameworkLink) -> Iterator[None]:
        while link.reopened and link.framework is not None:
            self._answer_firmly(link, link.framework, link.reopened.popleft())
            yield

    def _answer_firmly(self, link: FrameworkLink, framework: FrameworkRecord, expected: ExpectedTask) -> None:
        if task := self._find_expected(framework, expected):
            self._tasks.restate(task)
        elif expected.launch_id and self._tasks.last_update(framework.id, expected.task_id, expected.launch_id):
            self.answer(framework, expected.task_id, expected.launch_id)
        else:
            verdict = self._verdict(framework, expected.agent_id)
            self._give(link, expected, verdict)
            if not verdict[0].is_terminal and link.open_questions < _MAX_OPEN_QUESTIONS:
                questions = link.questions.setdefault(expected.agent_id, {})
                link.open_questions += expected not in questions
                questions[expected] = None
                self._askers.setdefault(expected.agent_id, {})[link] = None

    def _find_expected(self, framework: FrameworkRecord, expected: ExpectedTask) -> TaskRecord | None:
        if expected.launch_id:
            return framework.tasks.get(expected.launch_id)
        # Not by the framework's index, which holds only one of the launches that share a task id.
        agent = self._cluster.agents.get(expected.agent_id)
        tasks = agent.tasks.values() if agent else ()
        named = [task for task in tasks if task.framework is framework and task.launch.task.id == expected.task_id]
        return min(named, key=lambda task: task.latest.state.is_terminal, default=None)

    def _verdict(self, framework: FrameworkRecord, agent_id: str) -> _Verdict:
        agent = self._cluster.agents.get(agent_id)
        if agent is None:
            may_come = self._cluster.now < self._cluster.strangers_expected_until
            return _AWAITED if may_come and agent_id not in self._cluster.removed_agents else _REMOVED
        if agent.knows_term:
            # LOST promises that the agent would know, had it started the task.
            return _REMOVED if agent.reborn_at > framework.created_at else _LOST
        return _UNREACHABLE if agent.unreachable else _AWAITED

    def _give(self, link: FrameworkLink | None, about: ExpectedTask, verdict: _Verdict) -> None:
        state, reason, message = verdict
        update = TaskUpdate(
            about.task_id, state, about.launch_id, 0, about.agent_id, self._cluster.now, reason, message
        )
        self._cluster.tell_framework(link, update)


def find(framework: FrameworkRecord, task_id: str, launch_id: str) -> TaskRecord | None:
    return framework.tasks.get(launch_id) if launch_id else framework.tasks_by_id.get(task_id)
