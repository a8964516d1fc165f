"""Words a reason's remedy for whoever reads it."""

from evenhand.model import Principal, Reason, ReasonKind, TokenKind

_FOR_ADMINS = (
    ReasonKind.NO_AGENTS,
    ReasonKind.AGENTS_AWAITED,
    ReasonKind.GUARANTEE,
    ReasonKind.DRAINING,
    ReasonKind.AGENT_SICK,
)
# Without `enough`, their remedy only says that no change would help.
_LIMITS = (ReasonKind.LIMIT, ReasonKind.MEMBER_LIMIT)


def remedy_for(reader: Principal, reason: Reason) -> str:
    """What only an admin can do becomes advice to ask one."""
    remedy = reason.remedy
    needs_admin = reason.kind in _FOR_ADMINS or (reason.kind in _LIMITS and reason.enough is not None)
    if remedy and needs_admin and reader.kind is not TokenKind.ADMIN:
        return f"Ask an admin to {remedy[0].lower()}{remedy[1:]}"
    return remedy
