"""The codec of the model's values, with the fields that it cannot derive."""

from collections.abc import Mapping, Sequence

from evenhand.model.agent_messages import Launch
from evenhand.model.amounts import MAX_NAMES
from evenhand.model.errors import ErrorCause, ErrorCode, invalid, quoted
from evenhand.model.events import Offer
from evenhand.model.holds import HoldCause, HoldState
from evenhand.model.ranges import Ranges
from evenhand.model.reasons import ReasonKind, StartBasis, SubjectKind, Waiting
from evenhand.model.resources import Resources
from evenhand.model.role_previews import DemandEffect, RolesPreview
from evenhand.model.shards import ShardMode, ShardSpec, ShardStatus
from evenhand.model.status import AgentState, DemandEntry, GpuState, RoleDemand
from evenhand.model.tasks import LogStream, OutputMode, TaskReason, TaskSpec, TaskUpdate
from evenhand.v1 import operator_pb2, reasons_pb2
from evenhand.v1 import types_pb2 as pb
from evenhand.wire import handwritten
from evenhand.wire.codec import Codec, check_length
from evenhand.wire.resources import fill_ranges, fill_resources, read_ranges, read_resources

codec = Codec(
    open_enums=[
        *(AgentState.OTHER, DemandEffect.OTHER, HoldCause.OTHER, HoldState.OTHER, ReasonKind.OTHER, StartBasis.OTHER),
        *(ErrorCause.NONE, ErrorCode.INTERNAL, GpuState.OTHER, LogStream.STDOUT, OutputMode.WHOLE, TaskReason.NONE),
    ]
)
codec.give(Resources, fill_resources, read_resources)
codec.give(Ranges, fill_ranges, read_ranges)
codec.give(Offer, handwritten.fill_offer, handwritten.read_offer)
codec.give(Launch, handwritten.fill_launch, handwritten.read_launch)
codec.give(TaskSpec, handwritten.fill_task, handwritten.read_task)
codec.give(TaskUpdate, handwritten.fill_update, handwritten.read_update)

LOG_STREAMS = codec.enum(LogStream, pb.LogStream.DESCRIPTOR)
SUBJECT_KINDS = codec.enum(SubjectKind, reasons_pb2.SubjectKind.DESCRIPTOR)
_REASON_KINDS = codec.enum(ReasonKind, reasons_pb2.ReasonKind.DESCRIPTOR)
_SHARD_MODES = codec.enum(ShardMode, operator_pb2.ShardMode.DESCRIPTOR)


def _fill_amounts(message: pb.Amounts, amounts: Mapping[str, int]) -> None:
    message.scalars.update(amounts)


def _read_amounts(message: pb.Amounts) -> dict[str, int]:
    return dict(message.scalars)


def _fill_amount_changes(message: operator_pb2.AmountChanges, changes: Mapping[str, int | None]) -> None:
    for name, amount in changes.items():
        if amount is None:
            message.lifted.append(name)
        else:
            message.amounts[name] = amount


def _read_amount_changes(message: operator_pb2.AmountChanges) -> dict[str, int | None]:
    check_length("amounts", message.amounts, MAX_NAMES)
    check_length("lifted", message.lifted, MAX_NAMES)
    if both := [name for name in message.lifted if name in message.amounts]:
        raise invalid("lifted", f"{quoted(both[0])} is also given an amount")
    return {**message.amounts, **dict.fromkeys(message.lifted)}


def _fill_minimum(message: pb.MinOffer, alternatives: Sequence[Mapping[str, int]]) -> None:
    for amounts in alternatives:
        _fill_amounts(message.alternatives.add(), amounts)


def _read_minimum(message: pb.MinOffer) -> list[dict[str, int]]:
    return [_read_amounts(amounts) for amounts in message.alternatives]


def _fill_ruled_out(message: reasons_pb2.Waiting, ruled_out: Mapping[ReasonKind, int]) -> None:
    for kind, agents in ruled_out.items():
        message.ruled_out.add(kind=_REASON_KINDS.number(kind), agents=agents)


def _read_ruled_out(message: reasons_pb2.Waiting) -> dict[ReasonKind, int]:
    return {_REASON_KINDS.member("kind", each.kind): each.agents for each in message.ruled_out}


def _fill_entries(message: operator_pb2.RoleDemand, entries: Sequence[DemandEntry]) -> None:
    message.requested = True
    for entry in entries:
        codec.fill(message.entries.add(), entry)


def _read_entries(message: operator_pb2.RoleDemand) -> list[DemandEntry] | None:
    return [codec.read(DemandEntry, entry) for entry in message.entries] if message.requested else None


def _fill_utilization(message: operator_pb2.ShardSpec, ends: tuple[float, float]) -> None:
    message.min_utilization, message.max_utilization = ends


def _read_utilization(message: operator_pb2.ShardSpec) -> tuple[float, float]:
    return message.min_utilization, message.max_utilization if message.HasField("max_utilization") else 1.0


def _fill_mode(message: operator_pb2.ShardSpec, mode: ShardMode) -> None:
    message.mode = _SHARD_MODES.number(mode)


def _read_mode(message: operator_pb2.ShardSpec) -> ShardMode:
    return _SHARD_MODES.member("mode", message.mode) if message.mode else ShardMode.HARD


codec.give(Mapping[str, int], _fill_amounts, _read_amounts)
codec.give(Mapping[str, int | None], _fill_amount_changes, _read_amount_changes)
codec.give(Sequence[Mapping[str, int]], _fill_minimum, _read_minimum)
codec.give_field(Waiting, "ruled_out", _fill_ruled_out, _read_ruled_out)
codec.give_field(RoleDemand, "entries", _fill_entries, _read_entries)
codec.give_field(ShardSpec, "utilization", _fill_utilization, _read_utilization)
codec.give_field(ShardSpec, "mode", _fill_mode, _read_mode)
codec.give_field(
    ShardStatus, "agents", lambda to, agents: to.agents.update(agents), lambda of: dict(sorted(of.agents.items()))
)
codec.give_field(RolesPreview, "changed", lambda to, roles: to.changed.extend(roles), lambda of: list(of.changed))
