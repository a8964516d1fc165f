"""Agents, frameworks, tasks and roles as Mesos lists them. These are generators, run in the engine's steps."""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from evenhand.master.core.machine import MasterCore
from evenhand.master.mesos.resources import Json, summarize_amounts, summarize_resources, write_resources
from evenhand.master.mesos.state_stream import Text, json_array, json_object
from evenhand.model.access import Principal
from evenhand.model.status import AgentState, AgentStatus, FrameworkStatus, RoleStatus, TaskStatus
from evenhand.model.tasks import TaskState
from evenhand.wire.mesos_roles import write_scalars

_Member = TypeVar("_Member")

_SORTED_PER_STEP = 1000


@dataclass(frozen=True, slots=True)
class TaskQuery:
    """An empty id matches all, and so does a negative limit."""

    limit: int
    offset: int
    ascending: bool
    task_id: str
    framework_id: str


def list_agents(core: MasterCore, agent_id: str) -> Text:
    awaited: list[AgentStatus] = []

    def registered() -> Iterator[Json | None]:
        for agent in core.views.agents():
            if agent is None or agent_id not in ("", agent.spec.id) or agent.state is AgentState.UNREACHABLE:
                yield None
            elif agent.state is AgentState.AWAITED:
                awaited.append(agent)
                yield None
            else:
                yield _agent(agent, core.cluster.agents[agent.spec.id].registered_at)

    recovered = (_agent_info(agent) for agent in awaited)
    yield from json_object({}, slaves=json_array(registered()), recovered_slaves=json_array(recovered))


def list_frameworks(core: MasterCore, caller: Principal, framework_id: str) -> Text:
    tasks: defaultdict[tuple[str, str], deque[TaskStatus]] = defaultdict(deque)
    for task in core.views.tasks(caller, framework_id, "", "", include_ended=True):
        if task is not None:
            tasks[task.framework_id, _list_of(task.update.state)].append(task)
        yield b""

    def described(framework: FrameworkStatus | None) -> Text | None:
        if framework is None or framework_id not in ("", framework.id):
            return None
        lists = {
            name: json_array(map(_task, _drained(tasks[framework.id, name])))
            for name in ("tasks", "unreachable_tasks", "completed_tasks")
        }
        return json_object(_framework(framework, core.cluster.frameworks[framework.id].created_at), **lists)

    frameworks = json_array(map(described, core.views.frameworks(with_demand=False)))
    yield from json_object({"completed_frameworks": [], "unregistered_frameworks": []}, frameworks=frameworks)


def list_tasks(core: MasterCore, caller: Principal, query: TaskQuery) -> Text:
    """The tasks by time of launch, sorted in short runs and merged, since one sort would be a long step."""
    end = None if query.limit < 0 else query.offset + query.limit
    runs: list[deque[TaskStatus]] = []
    run: list[TaskStatus] = []

    def key(task: TaskStatus) -> tuple[float, str]:
        return task.launched_at, task.update.launch_id

    def close_run() -> None:
        runs.append(deque(sorted(run, key=key, reverse=not query.ascending)[:end]))
        run.clear()

    for task in core.views.tasks(caller, "", "", "", include_ended=True):
        if task and query.task_id in ("", task.update.task_id) and query.framework_id in ("", task.framework_id):
            run.append(task)
            if len(run) == _SORTED_PER_STEP:
                close_run()
        yield b""
    close_run()

    def page() -> Iterator[Json | None]:
        for index, task in enumerate(heapq.merge(*map(_drained, runs), key=key, reverse=not query.ascending)):
            if index == end:
                return
            yield _task(task) if index >= query.offset else None

    yield from json_object({}, tasks=json_array(page()))


def list_roles(core: MasterCore, write: Callable[[RoleStatus, list[str]], Json]) -> Text:
    """An array. `write` also gets the ids of the frameworks in exactly that role."""
    members = yield from _frameworks_by_role(core)
    yield from json_array(write(role, members.get(role.name, [])) for role in core.cluster.allocator.roles())


def role_summary(role: RoleStatus, framework_ids: list[str]) -> Json:
    quota = {
        "role": role.name,
        "guarantee": summarize_amounts(role.policy.guarantee),
        # A limit of 0 forbids, so absent names are not filled in.
        "limit": {name: amount / 1000 for name, amount in role.policy.limit.items()},
        "consumed": summarize_amounts(role.used),
    }
    return {
        "name": role.name,
        "weight": role.policy.weight,
        "frameworks": framework_ids,
        "quota": quota,
        "resources": summarize_amounts(_held(role)),
        "allocated": summarize_amounts(role.used),
        "offered": summarize_amounts(role.offered),
        "reserved": summarize_amounts(role.reserved),
    }


def role_message(role: RoleStatus, framework_ids: list[str]) -> Json:
    return {
        "name": role.name,
        "weight": role.policy.weight,
        "frameworks": [{"value": each} for each in framework_ids],
        "resources": write_scalars(_held(role)),
    }


def _frameworks_by_role(core: MasterCore) -> Generator[bytes, None, Mapping[str, list[str]]]:
    members = defaultdict(list)
    for framework in list(core.cluster.frameworks.values()):
        for role in () if framework.removed else framework.spec.roles:
            members[role].append(framework.id)
        yield b""
    return members


def _drained(members: deque[_Member]) -> Iterator[_Member]:
    """Frees each as it goes, which would otherwise be one long step at the end."""
    while members:
        yield members.popleft()


def _held(holder: RoleStatus | FrameworkStatus) -> Mapping[str, int]:
    return Counter(holder.used) + Counter(holder.offered)


def _list_of(state: TaskState) -> str:
    if state is TaskState.UNREACHABLE:
        return "unreachable_tasks"
    return "completed_tasks" if state.is_terminal else "tasks"


def _agent_info(agent: AgentStatus) -> Json:
    spec = agent.spec
    # Agents listen on no port.
    return {"id": spec.id, "hostname": spec.hostname, "port": 0, "attributes": dict(spec.attributes)}


def _agent(agent: AgentStatus, registered_at: float) -> Json:
    resources = agent.spec.resources
    return {
        **_agent_info(agent),
        "pid": f"slave(1)@{agent.spec.hostname}:0",
        "registered_time": registered_at,
        "active": agent.connected and agent.state is AgentState.ACTIVE,
        "deactivated": agent.draining,
        **({"drain_info": {"state": agent.state.name}} if agent.draining else {}),
        "capabilities": ["MULTI_ROLE", "HIERARCHICAL_ROLE"],
        "resources": summarize_resources(resources),
        "used_resources": summarize_amounts(agent.used),
        "offered_resources": summarize_amounts(agent.offered),
        "reserved_resources": {role: summarize_resources(part) for role, part in resources.reserved.items()},
        "unreserved_resources": summarize_resources(resources.unreserved()),
        "reserved_resources_full": {
            role: [entry | {"role": role} for entry in write_resources(part)]
            for role, part in resources.reserved.items()
        },
        "unreserved_resources_full": write_resources(resources.unreserved()),
    }


def _framework(framework: FrameworkStatus, created_at: float) -> Json:
    spec = framework.spec
    return {
        "id": framework.id,
        "name": spec.name,
        "principal": framework.owner,
        "user": framework.owner,
        "roles": spec.roles,
        **({"role": spec.roles[0]} if len(spec.roles) == 1 else {}),
        "active": framework.connected,
        "connected": framework.connected,
        "recovered": False,
        "checkpoint": True,
        "failover_timeout": spec.failover_seconds,
        "registered_time": created_at,
        "unregistered_time": 0.0,
        "hostname": "",
        "webui_url": "",
        "capabilities": [],
        "resources": summarize_amounts(_held(framework)),
        "used_resources": summarize_amounts(framework.used),
        "offered_resources": summarize_amounts(framework.offered),
        "offers": [],
        "executors": [],
    }


def _task(task: TaskStatus) -> Json:
    update = task.update
    state = f"TASK_{update.state.name}"
    status: Json = {"state": state, "timestamp": update.time or task.launched_at}
    if update.message:
        status["message"] = update.message
    if update.healthy is not None:
        status["healthy"] = update.healthy
    return {
        "id": update.task_id,
        "name": update.task_id,
        "framework_id": task.framework_id,
        "executor_id": "",
        "slave_id": update.agent_id,
        "state": state,
        "role": task.role,
        "resources": summarize_resources(task.resources),
        "statuses": [status],
    }
