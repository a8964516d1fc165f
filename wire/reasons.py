"""The messages of reasons.proto, and the events of operator.proto."""

import dataclasses

from evenhand.model.history import ClusterEvent
from evenhand.model.reasons import Explanation, NearestMiss, Reason, ReasonKind, SubjectKind, Waiting
from evenhand.v1 import operator_pb2
from evenhand.v1 import reasons_pb2 as pb
from evenhand.wire import values
from evenhand.wire.fields import EnumCodec

REASON_KINDS = EnumCodec(ReasonKind, pb.ReasonKind, "REASON_KIND_", ReasonKind.OTHER)
SUBJECT_KINDS = EnumCodec(SubjectKind, pb.SubjectKind, "SUBJECT_KIND_")

# These have the same name and type on both sides.
_REASON_FIELDS = [field.name for field in dataclasses.fields(Reason) if field.name != "kind"]
_EVENT_FIELDS = [field.name for field in dataclasses.fields(ClusterEvent) if field.name != "details"]
_WAITING_FIELDS = ("framework_id", "framework_name", "role", "agents", "agents_with_room", "declined", "summary")


def write_waiting(waiting: Waiting) -> pb.Waiting:
    message = pb.Waiting(since=waiting.since, **{name: getattr(waiting, name) for name in _WAITING_FIELDS})
    if waiting.demand is not None:
        values.fill_demand(message.demand, waiting.demand)
    message.reasons.extend(map(write_reason, waiting.reasons))
    for kind, agents in waiting.ruled_out.items():
        message.ruled_out.add(kind=REASON_KINDS.number(kind), agents=agents)
    if miss := waiting.nearest_miss:
        message.nearest_miss.CopyFrom(pb.NearestMiss(agent_id=miss.agent_id, hostname=miss.hostname, lacks=miss.lacks))
    return message


def read_waiting(message: pb.Waiting) -> Waiting:
    miss = message.nearest_miss
    return Waiting(
        demand=values.read_demand(message.demand) if message.HasField("demand") else None,
        reasons=[read_reason(reason) for reason in message.reasons],
        ruled_out={REASON_KINDS.member("kind", each.kind): each.agents for each in message.ruled_out},
        nearest_miss=NearestMiss(miss.agent_id, miss.hostname, dict(miss.lacks)) if miss.agent_id else None,
        since=message.since if message.HasField("since") else None,
        **{name: getattr(message, name) for name in _WAITING_FIELDS},
    )


def write_explanation(explanation: Explanation) -> pb.Explanation:
    return pb.Explanation(
        kind=SUBJECT_KINDS.number(explanation.kind),
        id=explanation.id,
        name=explanation.name,
        summary=explanation.summary,
        reasons=map(write_reason, explanation.reasons),
        waiting=map(write_waiting, explanation.waiting),
        more=explanation.more,
    )


def read_explanation(message: pb.Explanation) -> Explanation:
    reasons, waiting = list(map(read_reason, message.reasons)), list(map(read_waiting, message.waiting))
    kind = SUBJECT_KINDS.member("kind", message.kind)
    return Explanation(kind, message.id, message.name, message.summary, reasons, waiting, message.more)


def write_event(event: ClusterEvent) -> operator_pb2.ClusterEvent:
    return operator_pb2.ClusterEvent(details=event.details, **{name: getattr(event, name) for name in _EVENT_FIELDS})


def read_event(message: operator_pb2.ClusterEvent) -> ClusterEvent:
    return ClusterEvent(details=dict(message.details), **{name: getattr(message, name) for name in _EVENT_FIELDS})


def write_reason(reason: Reason) -> pb.Reason:
    fields = {name: getattr(reason, name) for name in _REASON_FIELDS}
    return pb.Reason(kind=REASON_KINDS.number(reason.kind), **fields)


def read_reason(message: pb.Reason) -> Reason:
    unset = [name for name in ("enough", "until") if not message.HasField(name)]
    fields = {name: getattr(message, name) for name in _REASON_FIELDS if name not in unset}
    return Reason(REASON_KINDS.member("kind", message.kind), **fields)
