"""Words a reason's remedy for whoever reads it."""

from evenhand.model import Principal, Reason, ReasonKind, TokenKind

_FOR_ADMINS = (
    ReasonKind.NO_AGENTS,
    ReasonKind.AGENTS_AWAITED,
    ReasonKind.LIMIT,
    ReasonKind.GUARANTEE,
    ReasonKind.DRAINING,
    ReasonKind.AGENT_SICK,
)


def remedy_for(reader: Principal, reason: Reason) -> str:
    """What only an admin can do becomes advice to ask one."""
    remedy = reason.remedy
    if remedy and reason.kind in _FOR_ADMINS and reader.kind is not TokenKind.ADMIN:
        return f"Ask an admin to {remedy[0].lower()}{remedy[1:]}"
    return remedy
