"""Reads the calls of a subscribed Mesos framework."""

import asyncio
import dataclasses
import hashlib
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field

from evenhand.master.mesos.framework_info import FrameworkInfo, own_roles, read_framework
from evenhand.master.mesos.reading import Fields
from evenhand.master.mesos.resources import read_resources
from evenhand.master.mesos.task_info import read_grace, read_task
from evenhand.master.mesos.update_ids import UpdateId
from evenhand.model import calls
from evenhand.model.access import Principal
from evenhand.model.checks import YEAR_SECONDS, check_name
from evenhand.model.constraints import Constraint, ConstraintTest
from evenhand.model.demand import MAX_ENTRIES, Demand
from evenhand.model.errors import EvenhandError, invalid, quoted
from evenhand.model.frameworks import FrameworkSpec
from evenhand.model.tasks import TaskSpec

_ITEMS_PER_TURN = 16
_UNSUPPORTED_CALLS = {
    "MESSAGE": "custom executors",
    "SHUTDOWN": "custom executors",
    "ACCEPT_INVERSE_OFFERS": "inverse offers",
    "DECLINE_INVERSE_OFFERS": "inverse offers",
    "ACKNOWLEDGE_OPERATION_STATUS": "operations other than LAUNCH",
    "RECONCILE_OPERATIONS": "operations other than LAUNCH",
}


@dataclass(slots=True)
class Launch:
    """An ACCEPT. `tasks` pairs each with the agent that it names, and `refused` pairs task ids with causes."""

    offer_ids: Sequence[str]
    refuse_seconds: float | None
    tasks: list[tuple[TaskSpec, str]] = field(default_factory=list)
    refused: list[tuple[str, str]] = field(default_factory=list)
    # For an operation that has no task to carry the news.
    error: str = ""


@dataclass(frozen=True, slots=True)
class Request:
    by_role: Mapping[str, Sequence[Demand]]


@dataclass(frozen=True, slots=True)
class Unsupported:
    message: str


MesosCall = calls.Call | Launch | Request | UpdateId | FrameworkInfo | Unsupported


async def read_call(call: Fields, caller: Principal, spec: FrameworkSpec) -> MesosCall:
    kind = call.text("type")
    if kind in _UNSUPPORTED_CALLS:
        return Unsupported(f"{kind} is refused: Evenhand does not support {_UNSUPPORTED_CALLS[kind]}")
    match kind:
        case "ACCEPT":
            return await _read_accept(call.child("accept", required=True), caller)
        case "DECLINE":
            body = call.child("decline", required=True)
            return calls.Decline(_offer_ids(body), _refuse_seconds(body))
        case "ACKNOWLEDGE":
            return UpdateId.read(call.child("acknowledge", required=True))
        case "KILL":
            body = call.child("kill", required=True)
            return calls.Kill(_name(body, "task_id"), read_grace(body))
        case "RECONCILE":
            return await _read_reconcile(call.child("reconcile"))
        case "REVIVE":
            return calls.Revive(_roles(call.child("revive"), spec))
        case "SUPPRESS":
            return calls.Suppress(_roles(call.child("suppress"), spec))
        case "REQUEST":
            # mesoshttp puts the list at the top.
            return await _read_request(call if "requests" in call else call.child("request", required=True), spec)
        case "UPDATE_FRAMEWORK":
            info = read_framework(call.child("update_framework", required=True), caller)
            if info.id not in ("", call.id("framework_id")):
                raise invalid("framework_id", "differs from update_framework.framework_info.id")
            return info
        case "TEARDOWN":
            return calls.Teardown()
    raise invalid("type", f"{quoted(kind)} is not a call of the scheduler API")


async def _paced(parent: Fields, name: str) -> AsyncIterator[Fields]:
    """A long list must not keep the loop to itself."""
    for count, child in enumerate(parent.children(name), start=1):
        if count % _ITEMS_PER_TURN == 0:
            await asyncio.sleep(0)
        yield child


async def _read_accept(body: Fields, caller: Principal) -> Launch:
    launch = Launch(_offer_ids(body), _refuse_seconds(body))
    unsupported = ""
    async for operation in _paced(body, "operations"):
        kind = operation.text("type")
        if kind == "LAUNCH":
            async for task in _paced(operation.child("launch", required=True), "task_infos"):
                task_id = task.id("task_id")
                try:
                    launch.tasks.append((read_task(task, caller), _agent_id(task)))
                except EvenhandError as error:
                    launch.refused.append((task_id, str(error)))
            continue
        unsupported = f"Evenhand does not support the operation {quoted(kind)}, only LAUNCH"
        group = operation.child("launch_group").child("task_group").children("tasks")
        launch.refused += [(task.id("task_id"), unsupported) for task in group]
        launch.error = launch.error if group else unsupported
    if launch.error:
        # They may count on the reservation or the volume.
        launch.refused += [(task.id, launch.error) for task, _ in launch.tasks]
        launch.tasks.clear()
    return launch


async def _read_reconcile(body: Fields) -> calls.Reconcile:
    task_ids, expected = [], []
    async for task in _paced(body, "tasks"):
        if agent_id := _agent_id(task):
            expected.append(calls.ExpectedTask(_name(task, "task_id"), agent_id))
        else:
            task_ids.append(_name(task, "task_id"))
    return calls.Reconcile(task_ids, expected)


async def _read_request(body: Fields, spec: FrameworkSpec) -> Request:
    """Reads REQUEST. Each request stands for one task, and equal ones become one entry with a count.

    One without resources, as in Mesos' own example, asks for whatever is free.
    """
    counts: Counter[tuple[str, Demand]] = Counter()
    async for request in _paced(body, "requests"):
        shape = read_resources(request) if request.is_filled("resources") else None
        agent_id = _agent_id(request)
        if shape is not None and not shape.scalars:
            raise invalid(request.path_of("resources"), "must hold an amount of something, such as cpus")
        # An entry that is asked for again keeps its id, and with that its place in the queue.
        entry_id = "request-" + hashlib.sha256(f"{shape} {agent_id}".encode()).hexdigest()[:12]
        constraints = [Constraint("id", ConstraintTest.EQUALS, (agent_id,))] if agent_id else []
        with request.blamed():
            entry = Demand(entry_id, shape, constraints=constraints)
        for role in spec.roles if shape is None else [_role_of_request(request, spec)]:
            counts[role, entry] += 1
        if len(counts) > MAX_ENTRIES:
            raise invalid(body.path_of("requests"), f"may ask for a maximum of {MAX_ENTRIES} different things")
    by_role: dict[str, list[Demand]] = {}
    for (role, entry), count in counts.items():
        by_role.setdefault(role, []).append(entry if entry.shape is None else dataclasses.replace(entry, count=count))
    return Request(by_role)


def _role_of_request(request: Fields, spec: FrameworkSpec) -> str:
    entries = request.children("resources")
    roles = {role for each in entries for role in own_roles(each.child("allocation_info"), "role", spec)}
    roles = roles or {each.text("role", "") for each in entries}.intersection(spec.roles) or set(spec.roles)
    if len(roles) > 1:
        raise invalid(request.path_of("resources"), "must name one role in allocation_info, as there are several")
    return roles.pop()


def _roles(body: Fields, spec: FrameworkSpec) -> list[str]:
    """Mesos 1.2 had one `role` here."""
    return own_roles(body, "roles" if "roles" in body else "role", spec)


def _offer_ids(body: Fields) -> list[str]:
    return [each.text("value") for each in body.children("offer_ids")]


def _refuse_seconds(body: Fields) -> float | None:
    """The filter's time. As in Mesos, a negative one means the default."""
    seconds = body.child("filters").number("refuse_seconds", -1)
    return None if seconds < 0 else min(seconds, YEAR_SECONDS)


def _agent_id(parent: Fields) -> str:
    return _name(parent, "agent_id") if parent.id("agent_id", "") else ""


def _name(parent: Fields, field: str) -> str:
    check_name(parent.path_of(field), name := parent.id(field))
    return name
