"""The two directions of a framework's stream: calls and events."""

from collections.abc import Iterable, Sequence

from evenhand.model import calls, events
from evenhand.model.demand import MAX_ENTRIES, Demand, check_pattern_count, patterns_in
from evenhand.model.errors import invalid
from evenhand.model.reasons import Waiting
from evenhand.model.tasks import TaskUpdate
from evenhand.v1 import scheduler_pb2 as pb
from evenhand.v1 import types_pb2
from evenhand.wire.codec import OneOf, read_list
from evenhand.wire.values import codec


def _fill_entries(message: pb.RequestResources, entries: Sequence[Demand]) -> None:
    for entry in entries:
        codec.fill(message.entries.add(), entry)


def _read_entries(message: pb.RequestResources) -> list[Demand]:
    patterns: set[str] = set()

    def read_entry(entry: types_pb2.Demand) -> Demand:
        # Counted as they come, since reading a pattern compiles it.
        demand = codec.read(Demand, entry)
        if demand.constraints:
            patterns.update(patterns_in(demand))
            check_pattern_count("constraints", len(patterns))
        return demand

    return read_list("entries", read_entry, message.entries, MAX_ENTRIES)


def _fill_update_id(message: pb.UpdateId, update: tuple[str, int]) -> None:
    message.launch_id, message.sequence = update


codec.give_field(calls.RequestResources, "entries", _fill_entries, _read_entries)
codec.give(tuple[str, int], _fill_update_id, lambda message: (message.launch_id, message.sequence))

_CALLS = OneOf[calls.Call](
    codec,
    pb.Call,
    subscribe=calls.Subscribe,
    update_framework=calls.UpdateFramework,
    accept=calls.Accept,
    decline=calls.Decline,
    request_resources=calls.RequestResources,
    suppress=calls.Suppress,
    unsuppress=calls.Unsuppress,
    clear_filters=calls.ClearFilters,
    revive=calls.Revive,
    kill=calls.Kill,
    acknowledge=calls.Acknowledge,
    reconcile=calls.Reconcile,
    teardown=calls.Teardown,
)
_EVENTS = OneOf[events.Event](
    codec,
    pb.Event,
    reply=events.Reply,
    offer=events.Offer,
    rescinded=events.Rescinded,
    update=TaskUpdate,
    reconciled=events.Reconciled,
    drain=events.DrainNotice,
    waiting=Waiting,
    shard_changed=events.ShardChanged,
    closed=events.Closed,
)


def write_calls(numbered_calls: Iterable[tuple[int, calls.Call]]) -> pb.ScheduleRequest:
    request = pb.ScheduleRequest()
    for call_id, call in numbered_calls:
        _CALLS.fill(request.calls.add(id=call_id), call)
    return request


def read_call(message: pb.Call) -> calls.Call:
    """Raises EvenhandError, naming the field, if the call is malformed."""
    call = _CALLS.read(message)
    if call is None:
        raise invalid("kind", "the call is empty, or of a kind that this master does not know")
    return call


def write_events(batch: Iterable[events.Event]) -> pb.ScheduleResponse:
    response = pb.ScheduleResponse()
    add = response.events.add
    for event in batch:
        _EVENTS.fill(add(), event)
    return response


def read_events(response: pb.ScheduleResponse) -> list[events.Event]:
    """Events of a kind that only a newer master knows are left out."""
    return [event for event in map(_EVENTS.read, response.events) if event is not None]
