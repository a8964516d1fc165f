"""The reports and orders of agent.proto."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from evenhand.model.agent_messages import (
    Condition,
    Confirm,
    EndedLaunch,
    FindLaunches,
    Forget,
    FromAgent,
    InputTaken,
    KillLaunch,
    Launch,
    LaunchesFound,
    Leave,
    LogChunk,
    ReadLog,
    Register,
    Registered,
    ReportedTask,
    Stopping,
    ToAgent,
    WriteInput,
)
from evenhand.model.errors import EvenhandError, invalid
from evenhand.model.events import Closed
from evenhand.model.tasks import TaskUpdate
from evenhand.v1 import agent_pb2 as pb
from evenhand.v1 import types_pb2
from evenhand.wire import values
from evenhand.wire.fields import read_field, read_list

_TASKS_PER_MESSAGE = 200
# The master numbers an update of its own after the agent's last, and that must still fit the field.
_MAX_SEQUENCE = 2**31

_Answer = TypeVar("_Answer", pb.LogChunk, pb.InputTaken, pb.LaunchesFound)


def write_reports(reports: Iterable[FromAgent]) -> Iterator[pb.AttachRequest]:
    """One message, unless a Register has so many tasks that it must go in parts."""
    request = pb.AttachRequest()
    for report in reports:
        while isinstance(report, Register) and len(report.tasks) > _TASKS_PER_MESSAGE:
            part = dataclasses.replace(report, tasks=report.tasks[:_TASKS_PER_MESSAGE], more_tasks=True)
            _fill_register(request.reports.add().register, part)
            yield request
            request, report = pb.AttachRequest(), dataclasses.replace(report, tasks=report.tasks[_TASKS_PER_MESSAGE:])
        message = request.reports.add()
        if isinstance(report, TaskUpdate):
            values.fill_update(message.update, report)
        elif isinstance(report, Register):
            _fill_register(message.register, report)
        elif isinstance(report, LogChunk):
            _fill_log_chunk(message.log_chunk, report)
        elif isinstance(report, InputTaken):
            taken = pb.InputTaken(request_id=report.request_id, offset=report.offset, closed=report.closed)
            message.input_taken.CopyFrom(_with_error(taken, report.error))
        elif isinstance(report, LaunchesFound):
            launches = [pb.EndedLaunch(**launch._asdict()) for launch in report.launches]
            found = pb.LaunchesFound(request_id=report.request_id, launches=launches)
            message.launches_found.CopyFrom(_with_error(found, report.error))
        elif isinstance(report, Condition):
            message.condition.problem = report.problem
        elif isinstance(report, Confirm):
            message.confirm.SetInParent()
        elif isinstance(report, Stopping):
            message.stopping.SetInParent()
        else:
            message.leave.SetInParent()
    yield request


def read_report(message: pb.AgentReport) -> FromAgent:
    """Raises EvenhandError, naming the field, if the report is malformed."""
    read = _REPORT_READERS.get(message.WhichOneof("kind"))
    if read is None:
        raise invalid("kind", "the report is empty, or of a kind that this master does not know")
    return read(message)


def fill_order(message: pb.AgentOrder, order: ToAgent) -> None:
    if isinstance(order, Launch):
        _fill_launch(message.launch, order)
    elif isinstance(order, Forget):
        message.forget.launch_id = order.launch_id
    elif isinstance(order, KillLaunch):
        message.kill.launch_id = order.launch_id
        message.kill.grace_seconds = order.grace_seconds
        message.kill.reason = values.TASK_REASONS.number(order.reason)
        message.kill.message = order.message
    elif isinstance(order, ReadLog):
        _fill_log_query(message.log_query, order)
    elif isinstance(order, WriteInput):
        message.input_chunk.CopyFrom(pb.InputChunk(**dataclasses.asdict(order)))
    elif isinstance(order, FindLaunches):
        message.launch_query.CopyFrom(pb.LaunchQuery(**dataclasses.asdict(order)))
    elif isinstance(order, Registered):
        message.registered.SetInParent()
        values.fill_term(message.registered.term, order.term)
    else:
        values.fill_error(message.closed, order.error)


def write_orders(orders: Iterable[ToAgent]) -> pb.AttachResponse:
    response = pb.AttachResponse()
    for order in orders:
        fill_order(response.orders.add(), order)
    return response


def read_orders(response: pb.AttachResponse) -> list[ToAgent]:
    """Orders of a kind that only a newer master knows are left out."""
    return [read(order) for order in response.orders if (read := _ORDER_READERS.get(order.WhichOneof("kind")))]


def _fill_launch(message: pb.Launch, launch: Launch) -> None:
    message.launch_id = launch.launch_id
    message.framework_id = launch.framework_id
    message.framework_name = launch.framework_name
    message.failover_seconds = launch.failover_seconds
    message.role = launch.role
    values.fill_task_spec(message.task, launch.task)
    values.fill_resources(message.resources, launch.resources)
    message.owner = launch.owner
    message.user = launch.user
    message.framework_owner = launch.framework_owner
    message.seal = launch.seal
    if launch.room:
        message.room = launch.room
    if launch.preemptible:
        message.preemptible = True


def _read_launch(message: pb.Launch) -> Launch:
    return Launch(
        message.launch_id,
        message.framework_id,
        message.framework_name,
        message.failover_seconds,
        message.role,
        read_field("task", values.read_task_spec, message.task),
        read_field("resources", values.read_resources, message.resources),
        message.owner,
        message.user,
        message.framework_owner,
        message.seal,
        message.room,
        message.preemptible,
    )


def _fill_register(message: pb.Register, register: Register) -> None:
    values.fill_agent_spec(message.agent, register.agent)
    message.rejoining = register.rejoining
    message.more_tasks = register.more_tasks
    message.key = register.key
    message.sent_at = register.sent_at
    message.problem = register.problem
    values.fill_term(message.term, register.term)
    for task in register.tasks:
        reported = message.tasks.add()
        _fill_launch(reported.launch, task.launch)
        for update in task.updates:
            values.fill_update(reported.updates.add(), update)


def _read_register(message: pb.Register) -> Register:
    agent = read_field("agent", values.read_agent_spec, message.agent)
    tasks = read_list("tasks", _read_reported_task, message.tasks)
    term = values.read_term(message.term)
    return Register(
        agent, tasks, message.rejoining, message.more_tasks, message.key, term, message.sent_at, message.problem
    )


def _read_reported_task(message: pb.ReportedTask) -> ReportedTask:
    launch = read_field("launch", _read_launch, message.launch)
    return ReportedTask(launch, read_list("updates", _read_update, message.updates))


def _read_update(message: types_pb2.TaskUpdate) -> TaskUpdate:
    if message.sequence > _MAX_SEQUENCE:
        raise invalid("sequence", f"is {message.sequence}; the maximum is {_MAX_SEQUENCE}")
    return values.read_update(message)


def _fill_log_query(message: pb.LogQuery, query: ReadLog) -> None:
    message.request_id = query.request_id
    message.launch_id = query.launch_id
    message.stream = values.LOG_STREAMS.number(query.stream)
    message.offset = query.offset
    message.max_bytes = query.max_bytes
    message.wait_seconds = query.wait_seconds
    message.reader = query.reader
    if query.released is not None:
        message.released = query.released


def _read_log_query(message: pb.LogQuery) -> ReadLog:
    stream = values.LOG_STREAMS.member("stream", message.stream)
    return ReadLog(
        message.request_id,
        message.launch_id,
        stream,
        message.offset,
        message.max_bytes,
        message.wait_seconds,
        message.reader,
        message.released if message.HasField("released") else None,
    )


def _fill_log_chunk(message: pb.LogChunk, chunk: LogChunk) -> None:
    message.request_id = chunk.request_id
    message.data = chunk.data
    message.offset = chunk.offset
    message.complete = chunk.complete
    message.more = chunk.more
    message.held = chunk.held
    _with_error(message, chunk.error)


def _read_log_chunk(message: pb.LogChunk) -> LogChunk:
    error = _error_in(message)
    return LogChunk(
        message.request_id, message.data, message.offset, message.complete, error, message.more, message.held
    )


def _read_input_chunk(message: pb.InputChunk) -> WriteInput:
    return WriteInput(
        message.request_id, message.launch_id, message.offset, message.data, message.end, message.wait_seconds
    )


def _read_input_taken(message: pb.InputTaken) -> InputTaken:
    return InputTaken(message.request_id, message.offset, message.closed, _error_in(message))


def _read_launch_query(message: pb.LaunchQuery) -> FindLaunches:
    return FindLaunches(message.request_id, message.name, message.reader)


def _read_launches_found(message: pb.LaunchesFound) -> LaunchesFound:
    launches = [EndedLaunch(each.launch_id, each.framework_id, each.time) for each in message.launches]
    return LaunchesFound(message.request_id, launches, _error_in(message))


def _with_error(message: _Answer, error: EvenhandError | None) -> _Answer:
    if error is not None:
        values.fill_error(message.error, error)
    return message


def _error_in(message: _Answer) -> EvenhandError | None:
    return values.read_error(message.error) if message.HasField("error") else None


_REPORT_READERS: dict[str | None, Callable[[pb.AgentReport], FromAgent]] = {
    "register": lambda report: _read_register(report.register),
    "update": lambda report: _read_update(report.update),
    "log_chunk": lambda report: _read_log_chunk(report.log_chunk),
    "input_taken": lambda report: _read_input_taken(report.input_taken),
    "launches_found": lambda report: _read_launches_found(report.launches_found),
    "condition": lambda report: Condition(report.condition.problem),
    "confirm": lambda report: Confirm(),
    "stopping": lambda report: Stopping(),
    "leave": lambda report: Leave(),
}

_ORDER_READERS: dict[str | None, Callable[[pb.AgentOrder], ToAgent]] = {
    "registered": lambda order: Registered(values.read_term(order.registered.term)),
    "launch": lambda order: _read_launch(order.launch),
    "kill": lambda order: KillLaunch(
        order.kill.launch_id,
        order.kill.grace_seconds,
        values.TASK_REASONS.member("reason", order.kill.reason),
        order.kill.message,
    ),
    "forget": lambda order: Forget(order.forget.launch_id),
    "log_query": lambda order: _read_log_query(order.log_query),
    "input_chunk": lambda order: _read_input_chunk(order.input_chunk),
    "launch_query": lambda order: _read_launch_query(order.launch_query),
    "closed": lambda order: Closed(values.read_error(order.closed)),
}
