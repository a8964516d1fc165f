"""The answer of PreviewRoles."""

from evenhand.model.role_previews import DemandEffect, DemandPreview, RolesPreview
from evenhand.v1 import operator_pb2 as pb
from evenhand.wire import operator, values
from evenhand.wire.fields import EnumCodec
from evenhand.wire.reasons import read_reason, write_reason

_EFFECTS = EnumCodec(DemandEffect, pb.DemandEffect, "DEMAND_EFFECT_", DemandEffect.OTHER)

# These have the same name and type on both sides.
_PREVIEW_FIELDS = ("more_rescinded", "more_evicted", "more_starting", "more_stopping", "cut_short")
_DEMAND_FIELDS = ("framework_id", "framework_name", "role", "tasks", "summary")


def write_roles_preview(preview: RolesPreview) -> pb.PreviewRolesResponse:
    return pb.PreviewRolesResponse(
        changed=preview.changed,
        rescinded=map(operator.write_offer, preview.rescinded),
        evicted=map(operator.write_task, preview.evicted),
        starting=map(_write_demand, preview.starting),
        stopping=map(_write_demand, preview.stopping),
        **{name: getattr(preview, name) for name in _PREVIEW_FIELDS},
    )


def read_roles_preview(message: pb.PreviewRolesResponse) -> RolesPreview:
    return RolesPreview(
        changed=list(message.changed),
        rescinded=list(map(operator.read_offer, message.rescinded)),
        evicted=list(map(operator.read_task, message.evicted)),
        starting=list(map(_read_demand, message.starting)),
        stopping=list(map(_read_demand, message.stopping)),
        **{name: getattr(message, name) for name in _PREVIEW_FIELDS},
    )


def _write_demand(preview: DemandPreview) -> pb.DemandPreview:
    message = pb.DemandPreview(
        effect=_EFFECTS.number(preview.effect),
        amounts=preview.amounts,
        reasons=map(write_reason, preview.reasons),
        **{name: getattr(preview, name) for name in _DEMAND_FIELDS},
    )
    if preview.demand is not None:
        values.fill_demand(message.demand, preview.demand)
    return message


def _read_demand(message: pb.DemandPreview) -> DemandPreview:
    return DemandPreview(
        demand=values.read_demand(message.demand) if message.HasField("demand") else None,
        effect=_EFFECTS.member("effect", message.effect),
        amounts=dict(message.amounts),
        reasons=list(map(read_reason, message.reasons)),
        **{name: getattr(message, name) for name in _DEMAND_FIELDS},
    )
