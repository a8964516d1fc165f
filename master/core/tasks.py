"""The life of a task: booked, updated by its agent, and settled once its last update is acknowledged."""

import dataclasses
from collections import OrderedDict
from collections.abc import Iterator, Sequence

from evenhand.allocator import Allocation
from evenhand.master.core.agent_backoff import AgentBackoff
from evenhand.master.core.cluster import Cluster, remember
from evenhand.master.core.records import AgentRecord, FrameworkLink, FrameworkRecord, TaskRecord
from evenhand.master.core.seals import seal_of
from evenhand.model.access import Principal
from evenhand.model.agent_messages import Forget, KillLaunch, Launch
from evenhand.model.status import TaskStatus
from evenhand.model.tasks import SHOWN_CHARACTERS, TaskReason, TaskSpec, TaskState, TaskUpdate, cut_short

_FIRST_REDELIVERY_SECONDS = 10.0
_LONGEST_REDELIVERY_SECONDS = 600.0
# The agent stores each kill that shortens the grace period, so a flood of them would hold up its other tasks.
_PROMPT_KILLS = 3
_LATER_KILLS_SECONDS = 1.0
_LONGEST_IMPOSED_GRACE_SECONDS = 60.0


class Tasks:
    def __init__(self, cluster: Cluster, backoff: AgentBackoff) -> None:
        self._cluster = cluster
        self._backoff = backoff
        self._id_prefix = f"t-{cluster.epoch}-"
        self._launches = 0
        # The latest settled tasks, by launch id and by framework and task id.
        self.ended: OrderedDict[str, TaskStatus] = OrderedDict()
        self._ended_by_name: OrderedDict[tuple[str, str], TaskStatus] = OrderedDict()

    def launch(
        self, framework: FrameworkRecord, agent: AgentRecord, spec: TaskSpec, allocation: Allocation, owner: Principal
    ) -> Launch:
        self._launches += 1
        launch = Launch(
            f"{self._id_prefix}{self._launches}",
            framework.id,
            framework.spec.name,
            framework.spec.failover_seconds,
            allocation.role,
            spec,
            allocation.resources,
            owner.name,
            owner.user,
            framework.owner,
        )
        launch.seal = seal_of(self._cluster.secret, launch, agent.spec.id)
        task = self.book(launch, framework, agent, allocation)
        self._cluster.history.add_task(task.launched_at, task.latest, launch)
        self._cluster.tell_agent(agent.link, launch)
        return launch

    def book(
        self, launch: Launch, framework: FrameworkRecord, agent: AgentRecord, allocation: Allocation | None
    ) -> TaskRecord:
        now, launch_id = self._cluster.now, launch.launch_id
        staging = TaskUpdate(launch.task.id, TaskState.STAGING, launch_id, 0, agent.spec.id, now)
        task = TaskRecord(launch, framework, agent, allocation, now, staging)
        self._cluster.tasks[launch_id] = framework.tasks[launch_id] = agent.tasks[launch_id] = task
        # After a restart, an agent may report an ended launch again beside a later one of the same task id.
        namesake = framework.tasks_by_id.setdefault(launch.task.id, task)
        if namesake is not task and allocation is not None and namesake.latest.state.is_terminal:
            framework.tasks_by_id[launch.task.id] = task
        framework.live_tasks += 1
        return task

    def was_settled(self, launch_id: str) -> bool:
        """For a launch that is not on the books: whether it was once."""
        return launch_id.startswith(self._id_prefix) or launch_id in self.ended

    def holds_its_id(self, task: TaskRecord) -> bool:
        """Not so an earlier master's ended launch, which its framework may have acknowledged to that master."""
        return not task.latest.state.is_terminal or task.launch.launch_id.startswith(self._id_prefix)

    def update(self, task: TaskRecord, update: TaskUpdate, *, is_news: bool = True) -> None:
        """Takes the task's next update. A repeat, or a step that the state table forbids, is passed over."""
        latest, framework = task.latest, task.framework
        if update.sequence <= latest.sequence or not latest.state.may_become(update.state):
            return
        if (update.task_id, update.launch_id, update.agent_id) != (latest.task_id, latest.launch_id, latest.agent_id):
            update = dataclasses.replace(
                update, task_id=latest.task_id, launch_id=latest.launch_id, agent_id=latest.agent_id
            )
        if len(update.message) > SHOWN_CHARACTERS:
            update = dataclasses.replace(update, message=update.message[:SHOWN_CHARACTERS])
        task.latest = update
        if is_news:
            self._cluster.history.add_task(self._cluster.now, update, task.launch)
        if update.state.is_terminal:
            self._cluster.stats.ended_tasks[update.state] += 1
            framework.live_tasks -= 1
            if task.allocation is not None:
                self._cluster.allocator.release(task.allocation)
                task.allocation = None
                self._backoff.resources_returned(task.agent)
        if framework.removed:
            self._settle_if_ended(task)
            return
        if not framework.unacknowledged:
            self._watch_acknowledgements(framework)
        task.unacknowledged += (update,)
        framework.unacknowledged[task] = None
        if task.sent_on is framework.link:
            self._cluster.tell_framework(framework.link, update)
        else:
            self._deliver(task)

    def end(self, task: TaskRecord, state: TaskState, reason: TaskReason, message: str) -> None:
        """Ends a task that its agent will say no more about."""
        latest = task.latest
        ids = (latest.launch_id, latest.sequence + 1, latest.agent_id)
        self.update(task, TaskUpdate(latest.task_id, state, *ids, self._cluster.now, reason, message))

    def acknowledge(self, framework: FrameworkRecord, updates: Sequence[tuple[str, int]]) -> None:
        for launch_id, sequence in updates:
            task = framework.tasks.get(launch_id)
            if task is None or not task.unacknowledged or sequence < task.unacknowledged[0].sequence:
                continue
            framework.redelivery_seconds = 0.0
            if sequence < task.latest.sequence:
                task.unacknowledged = tuple(each for each in task.unacknowledged if each.sequence > sequence)
            else:
                self._all_acknowledged(task)

    def kill(self, task: TaskRecord, reason: TaskReason, grace_seconds: float | None = None) -> None:
        """The order is kept, and sent again if the agent reconnects."""
        if task.latest.state.is_terminal:
            return
        grace = grace_of(task, reason) if grace_seconds is None else grace_seconds
        if task.kill is not None and grace >= task.kill.grace_seconds:
            return
        task.kill = KillLaunch(task.launch.launch_id, grace, reason)
        task.kills += 1
        if task.kills <= _PROMPT_KILLS:
            self._send_kill(task)
        else:
            self._cluster.wake_by(self._cluster.now + _LATER_KILLS_SECONDS, self._send_kill, task)

    def abandon(self, framework: FrameworkRecord) -> None:
        """Kills the tasks of a removed framework, which will acknowledge nothing more."""
        self._cluster.cancel_wake(self._redeliver_later, framework)
        for task in list(framework.tasks.values()):
            self.kill(task, TaskReason.FRAMEWORK_REMOVED)
            self._all_acknowledged(task)
        self._drop_if_spent(framework)

    def last_update(self, framework_id: str, task_id: str, launch_id: str) -> TaskUpdate | None:
        """Of a settled task that is still remembered."""
        status = self.ended.get(launch_id) if launch_id else self._ended_by_name.get((framework_id, task_id))
        return status.update if status is not None and status.framework_id == framework_id else None

    def announce(self, task: TaskRecord) -> None:
        """Its agent has become unreachable, or is back."""
        self._cluster.history.add_task(self._cluster.now, _shown_state(task), task.launch)
        self.restate(task)

    def restate(self, task: TaskRecord) -> None:
        """Tells the framework the task's state, after the numbered updates that its stream has not had."""
        if task.sent_on is not task.framework.link:
            self._deliver(task)
        self._cluster.tell_framework(task.framework.link, dataclasses.replace(_shown_state(task), sequence=0))

    def redeliver(self, link: FrameworkLink, sent_before: float) -> Iterator[None]:
        """Sends the unacknowledged updates that this stream has not had since `sent_before`."""
        for task in list(link.framework.unacknowledged) if link.framework else ():
            if task.sent_on is not link or task.sent_at <= sent_before:
                self._deliver(task)
            yield

    def status(self, task: TaskRecord) -> TaskStatus:
        launch = task.launch
        command = cut_short(launch.task.argv)
        name = task.framework.spec.name
        booking = (launch.resources, task.launched_at, launch.owner)
        return TaskStatus(_shown_state(task), launch.framework_id, name, launch.role, command, *booking)

    def _send_kill(self, task: TaskRecord) -> None:
        if task.kill is not None:
            self._cluster.tell_agent(task.agent.link, task.kill)

    def _deliver(self, task: TaskRecord) -> None:
        task.sent_on, task.sent_at = task.framework.link, self._cluster.now
        for update in task.unacknowledged:
            self._cluster.tell_framework(task.sent_on, update)
        if task.unacknowledged and (shown := _shown_state(task)) is not task.latest:
            self._cluster.tell_framework(task.sent_on, shown)

    def _watch_acknowledgements(self, framework: FrameworkRecord) -> None:
        wait = framework.redelivery_seconds or _FIRST_REDELIVERY_SECONDS
        self._cluster.wake_by(self._cluster.now + wait, self._redeliver_later, framework)

    def _redeliver_later(self, framework: FrameworkRecord) -> None:
        if not framework.unacknowledged:
            return
        link, waited = framework.link, framework.redelivery_seconds or _FIRST_REDELIVERY_SECONDS
        sent_before = self._cluster.now - waited
        if link is not None and not link.backlog and next(iter(framework.unacknowledged)).sent_at <= sent_before:
            link.backlog.append(self.redeliver(link, sent_before))
            self._cluster.ready_links[link] = None
            framework.redelivery_seconds = min(2 * waited, _LONGEST_REDELIVERY_SECONDS)
        self._watch_acknowledgements(framework)

    def _all_acknowledged(self, task: TaskRecord) -> None:
        task.unacknowledged, task.sent_on = (), None
        task.framework.unacknowledged.pop(task, None)
        self._settle_if_ended(task)

    def _settle_if_ended(self, task: TaskRecord) -> None:
        if not task.latest.state.is_terminal:
            return
        framework, launch_id, task_id = task.framework, task.launch.launch_id, task.launch.task.id
        del self._cluster.tasks[launch_id], framework.tasks[launch_id], task.agent.tasks[launch_id]
        if framework.tasks_by_id.get(task_id) is task:
            del framework.tasks_by_id[task_id]
        status = self.status(task)
        remember(self.ended, launch_id, status)
        remember(self._ended_by_name, (framework.id, task_id), status)
        self._cluster.tell_agent_lazily(task.agent.link, Forget(launch_id))
        if framework.removed:
            self._drop_if_spent(framework)

    def _drop_if_spent(self, framework: FrameworkRecord) -> None:
        if not framework.tasks and framework.id in self._cluster.frameworks:
            del self._cluster.frameworks[framework.id]
            self._cluster.allocator.remove_framework(framework.id)


def grace_of(task: TaskRecord, reason: TaskReason) -> float:
    """A task's own grace period may be a year, which binds only its framework."""
    own = task.launch.task.grace_seconds
    return own if reason is TaskReason.KILLED_BY_FRAMEWORK else min(own, _LONGEST_IMPOSED_GRACE_SECONDS)


def _shown_state(task: TaskRecord) -> TaskUpdate:
    if not task.agent.unreachable or task.latest.state.is_terminal:
        return task.latest
    state, reason = TaskState.UNREACHABLE, TaskReason.AGENT_UNREACHABLE
    return dataclasses.replace(task.latest, state=state, sequence=0, reason=reason, message="its agent is unreachable")
