"""Answers frameworks' questions about their tasks, including those that the master has no record of."""

import dataclasses
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from evenhand.master.core.links import FrameworkLink
from evenhand.master.core.state import Cluster, FrameworkRecord, TaskRecord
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


@dataclass(slots=True, eq=False)
class _Questions:
    """The tasks that one stream has asked about, and that only their agents can tell of."""

    by_agent: dict[str, dict[ExpectedTask, None]] = field(default_factory=dict)
    count: int = 0
    # Those that have a new answer.
    reopened: deque[ExpectedTask] = field(default_factory=deque)


class Reconciliation:
    def __init__(self, cluster: Cluster, tasks: Tasks) -> None:
        self._cluster = cluster
        self._tasks = tasks
        self._questions: dict[FrameworkLink, _Questions] = {}
        # By agent id, the streams that have open questions about it.
        self._askers: dict[str, dict[FrameworkLink, None]] = {}
        cluster.wake_at(cluster.unknown_peers_expected_until, Reconciliation._give_up_on_unknown_agents, self)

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
        self._cluster.links.tell_framework(link, Reconciled(id))

    def answer(self, framework: FrameworkRecord, task_id: str, launch_id: str = "") -> None:
        """Tells the framework the state of one task, whether or not there is such a task."""
        if task := find(framework, task_id, launch_id):
            self._tasks.restate(task)
        elif last := self._tasks.last_update(framework.id, task_id, launch_id):
            self._cluster.links.tell_framework(framework.link, dataclasses.replace(last, sequence=0))
        else:
            verdict = _AWAITED if self._cluster.awaited else _NO_RECORD
            self._give(framework.link, ExpectedTask(task_id, "", launch_id), verdict)

    def agent_changed(self, agent_id: str) -> None:
        """Answers again the questions about an agent that has reported, timed out or gone."""
        for link in self._askers.pop(agent_id, ()):
            questions = self._questions[link]
            questions.count -= len(about_agent := questions.by_agent.pop(agent_id))
            if not questions.reopened:
                self._cluster.links.add_backlog(link, self._answer_again(link, questions.reopened))
            questions.reopened += about_agent

    def forget(self, link: FrameworkLink) -> None:
        for agent_id in self._questions.pop(link).by_agent if link in self._questions else ():
            del self._askers[agent_id][link]
            if not self._askers[agent_id]:
                del self._askers[agent_id]

    def _give_up_on_unknown_agents(self) -> None:
        for agent_id in [each for each in self._askers if each not in self._cluster.agents]:
            self.agent_changed(agent_id)

    def _answer_again(self, link: FrameworkLink, reopened: deque[ExpectedTask]) -> Iterator[None]:
        while reopened and link.framework is not None:
            self._answer_firmly(link, link.framework, reopened.popleft())
            yield

    def _answer_firmly(self, link: FrameworkLink, framework: FrameworkRecord, expected: ExpectedTask) -> None:
        if task := self._find_expected(framework, expected):
            self._tasks.restate(task)
        elif expected.launch_id and self._tasks.last_update(framework.id, expected.task_id, expected.launch_id):
            self.answer(framework, expected.task_id, expected.launch_id)
        else:
            verdict = self._verdict(framework, expected.agent_id)
            self._give(link, expected, verdict)
            if not verdict[0].is_terminal:
                self._keep_open(link, expected)

    def _keep_open(self, link: FrameworkLink, expected: ExpectedTask) -> None:
        if link not in self._questions:
            self._questions[link] = _Questions()
        questions = self._questions[link]
        if questions.count < _MAX_OPEN_QUESTIONS:
            about_agent = questions.by_agent.setdefault(expected.agent_id, {})
            questions.count += expected not in about_agent
            about_agent[expected] = None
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
            may_come = self._cluster.now < self._cluster.unknown_peers_expected_until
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
        self._cluster.links.tell_framework(link, update)


def find(framework: FrameworkRecord, task_id: str, launch_id: str) -> TaskRecord | None:
    return framework.tasks.get(launch_id) if launch_id else framework.tasks_by_id.get(task_id)
