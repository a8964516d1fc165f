"""The calls and events of scheduler.proto."""

from collections.abc import Callable, Iterable

from evenhand.model import calls
from evenhand.model.demand import Demand, check_pattern_count, patterns_in
from evenhand.model.errors import invalid
from evenhand.model.events import (
    Closed,
    DrainNotice,
    Event,
    LaunchResult,
    Offer,
    Reconciled,
    Reply,
    Rescinded,
    ShardChanged,
)
from evenhand.model.frameworks import MAX_ROLES
from evenhand.model.reasons import Waiting
from evenhand.model.tasks import TaskUpdate
from evenhand.model.terms import NO_TERM
from evenhand.v1 import scheduler_pb2 as pb
from evenhand.v1 import types_pb2
from evenhand.wire import values
from evenhand.wire.fields import MAX_IDS, read_field, read_list, read_texts
from evenhand.wire.reasons import read_waiting, write_waiting


def write_calls(numbered_calls: Iterable[tuple[int, calls.Call]]) -> pb.ScheduleRequest:
    request = pb.ScheduleRequest()
    for call_id, call in numbered_calls:
        _fill_call(request.calls.add(id=call_id), call)
    return request


def read_call(message: pb.Call) -> calls.Call:
    """Raises EvenhandError, naming the field, if the call is malformed."""
    read = _CALL_READERS.get(message.WhichOneof("kind"))
    if read is None:
        raise invalid("kind", "the call is empty, or of a kind that this master does not know")
    return read(message)


def write_events(events: Iterable[Event]) -> pb.ScheduleResponse:
    response = pb.ScheduleResponse()
    add = response.events.add
    for event in events:
        fill_event(add(), event)
    return response


def fill_event(message: pb.Event, event: Event) -> None:
    if isinstance(event, Offer):
        values.fill_offer(message.offer, event)
    elif isinstance(event, TaskUpdate):
        values.fill_update(message.update, event)
    elif isinstance(event, Reply):
        _fill_reply(message.reply, event)
    elif isinstance(event, Rescinded):
        message.rescinded.offer_id = event.offer_id
        message.rescinded.message = event.message
    elif isinstance(event, Reconciled):
        message.reconciled.call_id = event.call_id
    elif isinstance(event, DrainNotice):
        message.drain.CopyFrom(pb.DrainNotice(agent_id=event.agent_id, deadline=event.deadline))
    elif isinstance(event, Waiting):
        message.waiting.CopyFrom(write_waiting(event))
    elif isinstance(event, ShardChanged):
        message.shard_changed.CopyFrom(_write_shard_changed(event))
    else:
        values.fill_error(message.closed, event.error)


def read_events(response: pb.ScheduleResponse) -> list[Event]:
    """Events of a kind that only a newer master knows are left out."""
    return [read(event) for event in response.events if (read := _EVENT_READERS.get(event.WhichOneof("kind")))]


def _fill_call(message: pb.Call, call: calls.Call) -> None:
    match call:
        case calls.Accept():
            message.accept.CopyFrom(pb.Accept(offer_ids=call.offer_ids, refuse_seconds=call.refuse_seconds))
            for task in call.tasks:
                values.fill_task_spec(message.accept.tasks.add(), task)
        case calls.Decline():
            message.decline.CopyFrom(pb.Decline(offer_ids=call.offer_ids, refuse_seconds=call.refuse_seconds))
            message.decline.reason = call.reason
        case calls.Acknowledge():
            message.acknowledge.SetInParent()
            for launch_id, sequence in call.updates:
                message.acknowledge.updates.add(launch_id=launch_id, sequence=sequence)
        case calls.RequestResources():
            message.request_resources.role = call.role
            for entry in call.entries:
                values.fill_demand(message.request_resources.entries.add(), entry)
        case calls.Subscribe():
            values.fill_framework_spec(message.subscribe.framework, call.framework)
            message.subscribe.framework_id = call.framework_id
            message.subscribe.suppressed_roles.extend(call.suppressed_roles)
            message.subscribe.instance = call.instance
            message.subscribe.reconnecting = call.reconnecting
            values.fill_term(message.subscribe.term, call.term)
        case calls.UpdateFramework():
            values.fill_framework_spec(message.update_framework.framework, call.framework)
            message.update_framework.suppressed_roles.extend(call.suppressed_roles)
        case calls.Suppress():
            message.suppress.CopyFrom(pb.RoleSelection(roles=call.roles))
        case calls.Unsuppress():
            message.unsuppress.CopyFrom(pb.RoleSelection(roles=call.roles))
        case calls.ClearFilters():
            message.clear_filters.CopyFrom(pb.RoleSelection(roles=call.roles))
        case calls.Revive():
            message.revive.CopyFrom(pb.RoleSelection(roles=call.roles))
        case calls.Kill():
            message.kill.CopyFrom(pb.Kill(task_id=call.task_id, grace_seconds=call.grace_seconds))
            message.kill.launch_id = call.launch_id
        case calls.Reconcile():
            message.reconcile.CopyFrom(pb.Reconcile(task_ids=call.task_ids))
            for each in call.expected:
                message.reconcile.expected.add(task_id=each.task_id, agent_id=each.agent_id, launch_id=each.launch_id)
        case calls.Teardown():
            message.teardown.SetInParent()


def _refuse_seconds(message: pb.Accept | pb.Decline) -> float | None:
    return message.refuse_seconds if message.HasField("refuse_seconds") else None


def _read_request(message: pb.RequestResources) -> calls.RequestResources:
    patterns: set[str] = set()

    def read_entry(entry: types_pb2.Demand) -> Demand:
        # Counted as they come, since reading a pattern compiles it.
        demand = values.read_demand(entry)
        if demand.constraints:
            patterns.update(patterns_in(demand))
            check_pattern_count("constraints", len(patterns))
        return demand

    return calls.RequestResources(message.role, read_list("entries", read_entry, message.entries))


def _read_update_id(message: pb.UpdateId) -> tuple[str, int]:
    return message.launch_id, message.sequence


def _read_expected(message: pb.ExpectedTask) -> calls.ExpectedTask:
    return calls.ExpectedTask(message.task_id, message.agent_id, message.launch_id)


_CALL_READERS: dict[str | None, Callable[[pb.Call], calls.Call]] = {
    "subscribe": lambda call: calls.Subscribe(
        read_field("framework", values.read_framework_spec, call.subscribe.framework),
        call.subscribe.framework_id,
        read_texts("suppressed_roles", call.subscribe.suppressed_roles, MAX_ROLES),
        call.subscribe.instance,
        call.subscribe.reconnecting,
        values.read_term(call.subscribe.term),
    ),
    "update_framework": lambda call: calls.UpdateFramework(
        read_field("framework", values.read_framework_spec, call.update_framework.framework),
        read_texts("suppressed_roles", call.update_framework.suppressed_roles, MAX_ROLES),
    ),
    "accept": lambda call: calls.Accept(
        read_texts("offer_ids", call.accept.offer_ids),
        read_list("tasks", values.read_task_spec, call.accept.tasks),
        _refuse_seconds(call.accept),
    ),
    "decline": lambda call: calls.Decline(
        read_texts("offer_ids", call.decline.offer_ids), _refuse_seconds(call.decline), call.decline.reason
    ),
    "request_resources": lambda call: _read_request(call.request_resources),
    "suppress": lambda call: calls.Suppress(read_texts("roles", call.suppress.roles, MAX_ROLES)),
    "unsuppress": lambda call: calls.Unsuppress(read_texts("roles", call.unsuppress.roles, MAX_ROLES)),
    "clear_filters": lambda call: calls.ClearFilters(read_texts("roles", call.clear_filters.roles, MAX_ROLES)),
    "revive": lambda call: calls.Revive(read_texts("roles", call.revive.roles, MAX_ROLES)),
    "kill": lambda call: calls.Kill(
        call.kill.task_id, call.kill.grace_seconds if call.kill.HasField("grace_seconds") else None, call.kill.launch_id
    ),
    "acknowledge": lambda call: calls.Acknowledge(
        read_list("updates", _read_update_id, call.acknowledge.updates, MAX_IDS)
    ),
    "reconcile": lambda call: calls.Reconcile(
        read_texts("task_ids", call.reconcile.task_ids),
        read_list("expected", _read_expected, call.reconcile.expected, MAX_IDS),
    ),
    "teardown": lambda call: calls.Teardown(),
}


def _fill_reply(message: pb.Reply, reply: Reply) -> None:
    message.call_id = reply.call_id
    if reply.error is not None:
        values.fill_error(message.error, reply.error)
    if reply.framework_id:
        message.framework_id = reply.framework_id
    values.fill_term(message.term, reply.term)
    for launch in reply.launches:
        result = message.launches.add(task_id=launch.task_id, launch_id=launch.launch_id)
        if launch.resources is not None:
            values.fill_resources(result.resources, launch.resources)
        if launch.error is not None:
            values.fill_error(result.error, launch.error)
    for status in reply.demand:
        values.fill_demand_status(message.demand.add(), status)


def _read_reply(message: pb.Reply) -> Reply:
    return Reply(
        message.call_id,
        values.read_error(message.error) if message.HasField("error") else None,
        message.framework_id,
        [_read_launch_result(result) for result in message.launches],
        [values.read_demand_status(status) for status in message.demand],
        values.read_term(message.term) if message.HasField("term") else NO_TERM,
    )


def _read_launch_result(message: pb.LaunchResult) -> LaunchResult:
    if message.HasField("error"):
        return LaunchResult(message.task_id, error=values.read_error(message.error))
    return LaunchResult(message.task_id, message.launch_id, values.read_resources(message.resources))


def _write_shard_changed(event: ShardChanged) -> pb.ShardChanged:
    return pb.ShardChanged(
        shard=event.shard, version=event.version, added=event.added, removed=event.removed, complete=event.complete
    )


def _read_shard_changed(message: pb.ShardChanged) -> ShardChanged:
    return ShardChanged(message.shard, message.version, tuple(message.added), tuple(message.removed), message.complete)


_EVENT_READERS: dict[str | None, Callable[[pb.Event], Event]] = {
    "reply": lambda event: _read_reply(event.reply),
    "offer": lambda event: values.read_offer(event.offer),
    "rescinded": lambda event: Rescinded(event.rescinded.offer_id, event.rescinded.message),
    "update": lambda event: values.read_update(event.update),
    "reconciled": lambda event: Reconciled(event.reconciled.call_id),
    "drain": lambda event: DrainNotice(
        event.drain.agent_id, event.drain.deadline if event.drain.HasField("deadline") else None
    ),
    "waiting": lambda event: read_waiting(event.waiting),
    "shard_changed": lambda event: _read_shard_changed(event.shard_changed),
    "closed": lambda event: Closed(values.read_error(event.closed)),
}
