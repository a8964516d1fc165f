"""Squares the books with what an agent says that it runs."""

from collections.abc import Sequence

from evenhand.master.core.cluster import Cluster
from evenhand.master.core.frameworks import Frameworks, spec_of_owner
from evenhand.master.core.records import AgentRecord
from evenhand.master.core.seals import is_sealed
from evenhand.master.core.tasks import Tasks
from evenhand.model.agent_messages import Forget, KillLaunch, Launch, Register, ReportedTask
from evenhand.model.checks import check_name
from evenhand.model.errors import EvenhandError, invalid, quoted
from evenhand.model.roles import DEFAULT_ROLE
from evenhand.model.tasks import DEFAULT_GRACE_SECONDS, TaskReason, TaskState, TaskUpdate

# The allocator's name for the owner of stray tasks; no framework's id can be empty.
_NOBODY = ""


class ReportedTasks:
    def __init__(self, cluster: Cluster, tasks: Tasks, frameworks: Frameworks) -> None:
        self._cluster = cluster
        self._tasks = tasks
        self._frameworks = frameworks
        cluster.allocator.add_framework(_NOBODY, ())

    def check(self, message: Register) -> None:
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
                if not has_ended(reported):
                    resources = launch.resources if known is None else known.launch.resources
                    if not resources or not free.contains(resources):
                        raise invalid("resources", f"the agent's resources leave no {quoted(str(resources))}")
                    free -= resources
            except EvenhandError as error:
                raise error.within(f"tasks[{index}].launch") from None

    def catch_up(self, agent: AgentRecord, reports: Sequence[ReportedTask], *, remembers: bool) -> None:
        """For the tasks on the books. With `remembers`, the agent would know of any task that it had started."""
        while agent.strays:
            self._cluster.allocator.release(agent.strays.popitem()[1])
        reported = {each.launch.launch_id: each for each in reports}
        for task in agent.live_tasks:
            report = reported.get(task.launch.launch_id)
            for update in report.updates if report else ():
                self._tasks.update(task, update)
            if report is None and remembers and task.latest.state is TaskState.STAGING:
                self._tasks.end(task, TaskState.DROPPED, TaskReason.AGENT_LOST_TASK, "it never reached its agent")
            elif report is None or has_ended(report):
                self._tasks.end(task, TaskState.GONE, TaskReason.AGENT_LOST_TASK, "its agent returned without it")

    def take(self, agent: AgentRecord, reported: ReportedTask) -> None:
        cluster, launch = self._cluster, reported.launch
        task, ended = cluster.tasks.get(launch.launch_id), has_ended(reported)
        if task is not None and not task.latest.state.is_terminal:
            if task.kill is not None:
                cluster.tell_agent(agent.link, task.kill)
        elif task is not None:
            # The agent may have left and joined again, and it is this one that is to be told Forget.
            agent.tasks[launch.launch_id], task.agent = task.agent.tasks.pop(launch.launch_id), agent
            if not ended:
                self._kill_stray(agent, task.launch, task.launch.role)
        elif not is_sealed(cluster.secret, launch, agent.spec.id):
            self._disown(agent, launch, DEFAULT_ROLE, ended)
        elif self._tasks.was_settled(launch.launch_id):
            self._disown(agent, launch, launch.role, ended)
        else:
            self._adopt(agent, reported, ended)

    def update(self, agent: AgentRecord, update: TaskUpdate) -> None:
        if update.launch_id not in agent.strays:
            if task := agent.tasks.get(update.launch_id):
                self._tasks.update(task, update)
        elif update.state.is_terminal:
            self._cluster.allocator.release(agent.strays.pop(update.launch_id))
            self._cluster.tell_agent(agent.link, Forget(update.launch_id))

    def _adopt(self, agent: AgentRecord, reported: ReportedTask, ended: bool) -> None:
        launch, allocator = reported.launch, self._cluster.allocator
        framework = self._frameworks.owner_of(launch)
        allocation = None if ended else allocator.adopt(framework.id, launch.role, agent.spec.id, launch.resources)
        task = self._tasks.book(launch, framework, agent, allocation)
        # That it started was an earlier master's news.
        for update in reported.updates:
            self._tasks.update(task, update, is_news=update.state.is_terminal)
        if framework.removed:
            self._tasks.kill(task, TaskReason.FRAMEWORK_REMOVED)

    def _disown(self, agent: AgentRecord, launch: Launch, role: str, ended: bool) -> None:
        if ended:
            self._cluster.tell_agent(agent.link, Forget(launch.launch_id))
        else:
            self._kill_stray(agent, launch, role)

    def _kill_stray(self, agent: AgentRecord, launch: Launch, role: str) -> None:
        """No framework hears of it. It holds its resources until it has ended."""
        cluster = self._cluster
        agent.strays[launch.launch_id] = cluster.allocator.adopt(_NOBODY, role, agent.spec.id, launch.resources)
        cluster.tell_agent(agent.link, KillLaunch(launch.launch_id, DEFAULT_GRACE_SECONDS, TaskReason.AGENT_LOST_TASK))


def has_ended(reported: ReportedTask) -> bool:
    """Follows the updates just as booking them would."""
    state, sequence = TaskState.STAGING, 0
    for update in reported.updates:
        if update.sequence > sequence and state.may_become(update.state):
            state, sequence = update.state, update.sequence
    return state.is_terminal
