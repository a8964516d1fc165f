"""Agents joining, returning, draining and leaving."""

from collections import OrderedDict
from collections.abc import Sequence

from evenhand.master.core.agent_backoff import AgentBackoff
from evenhand.master.core.cluster import Cluster, remember
from evenhand.master.core.frameworks import Frameworks, spec_of_owner
from evenhand.master.core.offers import Offers
from evenhand.master.core.records import AgentLink, AgentRecord, FrameworkRecord
from evenhand.master.core.tasks import Tasks
from evenhand.model.agent_messages import Forget, KillLaunch, Launch, Register, Registered, ReportedTask
from evenhand.model.agents import AgentSpec
from evenhand.model.checks import check_name
from evenhand.model.errors import ErrorCode, EvenhandError, invalid, quoted
from evenhand.model.events import DrainNotice
from evenhand.model.tasks import DEFAULT_GRACE_SECONDS, TaskReason, TaskState, TaskUpdate

_MAX_REPORTED_TASKS = 200_000
# The allocator's name for the owner of stray tasks; no framework's id can be empty.
_NOBODY = ""


class Agents:
    def __init__(
        self, cluster: Cluster, offers: Offers, backoff: AgentBackoff, tasks: Tasks, frameworks: Frameworks
    ) -> None:
        self._cluster = cluster
        self._offers = offers
        self._backoff = backoff
        self._tasks = tasks
        self._frameworks = frameworks
        self._draining: dict[AgentRecord, None] = {}
        self._removed: OrderedDict[str, None] = OrderedDict()
        cluster.allocator.add_framework(_NOBODY, ())

    def register(self, link: AgentLink, message: Register) -> None:
        link.reported += message.tasks
        if len(link.reported) > _MAX_REPORTED_TASKS:
            raise EvenhandError(ErrorCode.OVERLOADED, f"an agent may report a maximum of {_MAX_REPORTED_TASKS} tasks")
        if not message.more_tasks:
            tasks, link.reported = link.reported, []
            self._register(link, Register(message.agent, tasks, message.rejoining))

    def _register(self, link: AgentLink, message: Register) -> None:
        cluster, spec = self._cluster, message.agent
        if spec.id in self._removed and (message.rejoining or not all(map(_has_ended, message.tasks))):
            raise _removed(spec.id)
        if message.tasks:
            self._check_tasks(message)
        agent = cluster.agents.get(spec.id)
        if agent is None:
            cluster.allocator.add_agent(spec)
            agent = cluster.agents[spec.id] = AgentRecord(spec)
            self._removed.pop(spec.id, None)
        else:
            self._take_back(agent, message)
        agent.link, link.agent = link, agent
        cluster.tell_agent(link, Registered())
        for reported in message.tasks:
            self._take_report(agent, reported)
        cluster.allocator.set_agent_active(spec.id, agent.drain_deadline is None)
        cluster.notes.append(f"agent {spec.id!r} registered with {len(message.tasks)} tasks")

    def update(self, agent: AgentRecord, update: TaskUpdate) -> None:
        if update.launch_id not in agent.strays:
            if task := agent.tasks.get(update.launch_id):
                self._tasks.update(task, update)
        elif update.state.is_terminal:
            self._cluster.allocator.release(agent.strays.pop(update.launch_id))
            self._cluster.tell_agent(agent.link, Forget(update.launch_id))

    def disconnected(self, agent: AgentRecord) -> None:
        self._detach(agent, "the agent disconnected")
        self._cluster.notes.append(f"agent {agent.spec.id!r} disconnected")

    def drain(self, agent: AgentRecord, seconds: float) -> None:
        cluster = self._cluster
        agent.drain_deadline = cluster.now + seconds
        self._draining[agent] = None
        self._stop_offers(agent, "the agent is being drained")
        cluster.wake_at(agent.drain_deadline, self._kill_stragglers, agent)
        self._announce_drain(agent)
        cluster.notes.append(f"agent {agent.spec.id!r} is draining, and its tasks have {seconds:g} s")

    def activate(self, agent: AgentRecord) -> None:
        if agent.drain_deadline is not None:
            self._end_drain(agent)
            self._cluster.allocator.set_agent_active(agent.spec.id, agent.link is not None)
            self._announce_drain(agent)
            self._cluster.notes.append(f"agent {agent.spec.id!r} is active again")

    def repeat_drain_notices(self, framework: FrameworkRecord) -> None:
        for agent in self._draining if framework.live_tasks else ():
            if any(task.framework is framework for task in agent.live_tasks):
                self._cluster.tell_framework(framework.link, DrainNotice(agent.spec.id, agent.drain_deadline))

    def remove(self, agent: AgentRecord, *, force: bool) -> None:
        if (live := len(agent.live_tasks)) and not force:
            raise EvenhandError(
                ErrorCode.CONFLICT,
                f"agent {agent.spec.id} still has {live} live tasks: drain it first, or force the removal",
            )
        remember(self._removed, agent.spec.id, None)
        self._drop(agent, TaskReason.AGENT_REMOVED, "an operator removed the agent", _removed(agent.spec.id))

    def leave(self, agent: AgentRecord) -> None:
        self._drop(agent, TaskReason.AGENT_STOPPED, "the agent was shut down", None)

    def _drop(self, agent: AgentRecord, reason: TaskReason, why: str, error: EvenhandError | None) -> None:
        cluster = self._cluster
        if agent.link is not None:
            cluster.close(agent.link, error)
        self._detach(agent, why)
        self._end_drain(agent)
        for task in agent.live_tasks:
            self._tasks.end(task, TaskState.GONE, reason, why)
        self._backoff.forget_agent(agent)
        cluster.allocator.remove_agent(agent.spec.id)
        del cluster.agents[agent.spec.id]
        cluster.notes.append(f"agent {agent.spec.id!r} is gone: {why}")

    def _check_tasks(self, message: Register) -> None:
        """Everything that could refuse a reported task, before anything changes."""
        free, seen = message.agent.resources, set()
        for index, reported in enumerate(message.tasks):
            launch = reported.launch
            try:
                check_name("launch_id", launch.launch_id)
                spec_of_owner(launch)
                known = self._cluster.tasks.get(launch.launch_id)
                if launch.launch_id in seen or (known is not None and known.agent.spec.id != message.agent.id):
                    raise invalid("launch_id", f"{quoted(launch.launch_id)} is listed twice, or is another agent's")
                seen.add(launch.launch_id)
                if not _has_ended(reported):
                    resources = launch.resources if known is None else known.launch.resources
                    if not resources or not free.contains(resources):
                        raise invalid("resources", f"the agent's resources leave no {quoted(str(resources))}")
                    free -= resources
            except EvenhandError as error:
                raise error.within(f"tasks[{index}].launch") from None

    def _take_back(self, agent: AgentRecord, message: Register) -> None:
        """Fences the agent's old stream, and ends the tasks that it no longer has."""
        if agent.link is not None:
            replaced = EvenhandError(ErrorCode.REPLACED, f"another agent has registered as {agent.spec.id}")
            self._cluster.close(agent.link, replaced)
            self._detach(agent, "the agent reconnected")
        while agent.strays:
            self._cluster.allocator.release(agent.strays.popitem()[1])
        reported = {each.launch.launch_id: each for each in message.tasks}
        for task in agent.live_tasks:
            if report := reported.get(task.launch.launch_id):
                for update in report.updates:
                    self._tasks.update(task, update)
            elif message.rejoining and task.latest.state is TaskState.STAGING:
                self._tasks.end(task, TaskState.DROPPED, TaskReason.AGENT_LOST_TASK, "it never reached its agent")
            else:
                self._tasks.end(task, TaskState.GONE, TaskReason.AGENT_LOST_TASK, "its agent returned without it")
        if message.agent != agent.spec:
            self._respecify(agent, message.agent)

    def _respecify(self, agent: AgentRecord, spec: AgentSpec) -> None:
        allocator, live = self._cluster.allocator, agent.live_tasks
        self._backoff.forget_agent(agent)
        allocator.remove_agent(spec.id)
        try:
            allocator.add_agent(spec)
            agent.spec = spec
        except EvenhandError:
            allocator.add_agent(agent.spec)
            raise
        finally:
            allocator.set_agent_active(spec.id, False)
            for task in live:
                task.allocation = allocator.adopt(task.framework.id, task.launch.role, spec.id, task.launch.resources)

    def _take_report(self, agent: AgentRecord, reported: ReportedTask) -> None:
        cluster, launch = self._cluster, reported.launch
        task, ended = cluster.tasks.get(launch.launch_id), _has_ended(reported)
        if task is not None and task.allocation is not None:
            if task.kill is not None:
                cluster.tell_agent(agent.link, task.kill)
            return
        if task is not None or self._tasks.was_settled(launch.launch_id):
            if not ended:
                self._kill_stray(agent, launch if task is None else task.launch)
            elif task is None:
                cluster.tell_agent(agent.link, Forget(launch.launch_id))
            return
        framework = self._frameworks.owner_of(launch)
        allocation = (
            None if ended else cluster.allocator.adopt(framework.id, launch.role, agent.spec.id, launch.resources)
        )
        task = self._tasks.book(launch, framework, agent, allocation)
        for update in reported.updates:
            self._tasks.update(task, update)
        if framework.removed:
            self._tasks.kill(task, TaskReason.FRAMEWORK_REMOVED)

    def _kill_stray(self, agent: AgentRecord, launch: Launch) -> None:
        """Its framework was told that it had ended, and hears no more of it. It holds its resources until it has."""
        cluster = self._cluster
        agent.strays[launch.launch_id] = cluster.allocator.adopt(_NOBODY, launch.role, agent.spec.id, launch.resources)
        cluster.tell_agent(agent.link, KillLaunch(launch.launch_id, DEFAULT_GRACE_SECONDS, TaskReason.AGENT_LOST_TASK))

    def _detach(self, agent: AgentRecord, why: str) -> None:
        if agent.link is not None:
            agent.link.agent = None
            agent.link = None
        self._stop_offers(agent, why)

    def _stop_offers(self, agent: AgentRecord, why: str) -> None:
        self._cluster.allocator.set_agent_active(agent.spec.id, False)
        self._offers.rescind(self._cluster.allocator.offers_on(agent.spec.id), why)

    def _end_drain(self, agent: AgentRecord) -> None:
        agent.drain_deadline = None
        self._draining.pop(agent, None)
        self._cluster.cancel_wake(self._kill_stragglers, agent)

    def _announce_drain(self, agent: AgentRecord) -> None:
        for framework in dict.fromkeys(task.framework for task in agent.live_tasks):
            self._cluster.tell_framework(framework.link, DrainNotice(agent.spec.id, agent.drain_deadline))

    def _kill_stragglers(self, agent: AgentRecord) -> None:
        for task in agent.live_tasks:
            self._tasks.kill(task, TaskReason.AGENT_DRAINED)


def _has_ended(reported: ReportedTask) -> bool:
    return _state_after(reported.updates).is_terminal


def _state_after(updates: Sequence[TaskUpdate]) -> TaskState:
    """Follows the updates just as booking them would."""
    state, sequence = TaskState.STAGING, 0
    for update in updates:
        if update.sequence > sequence and state.may_become(update.state):
            state, sequence = update.state, update.sequence
    return state


def _removed(agent_id: str) -> EvenhandError:
    return EvenhandError(ErrorCode.REMOVED, f"an operator removed agent {agent_id}")
