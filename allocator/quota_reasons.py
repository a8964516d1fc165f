"""Which limit or guarantee keeps an amount from a role, and what it would have to be."""

from collections.abc import Iterator

from evenhand.allocator.ledger import Ledger
from evenhand.allocator.quota import room_needed_under, room_under_limit
from evenhand.allocator.records import Role
from evenhand.allocator.vectors import Vector, excess, lane_min
from evenhand.model.reasons import Reason, ReasonKind


def limit_reasons(ledger: Ledger, role: Role, need: Vector, preemptible: bool) -> Iterator[Reason]:
    """A limit that has room but for others' guarantees under it comes after the largest of those."""
    lanes = ledger.codec.lanes
    for limiter in role.limiters:
        enough = limiter.consumption + (need if preemptible else room_needed_under(limiter, role, need))
        for resource in lanes.unpack(excess(need, room_under_limit(limiter, role, preemptible))):
            needed, held, bound = (lanes.amount(each, resource) for each in (need, limiter.consumption, limiter.limit))
            if held + needed <= bound and (owed := _most_owed(ledger, role, resource, limiter)):
                yield _kept_for(ledger, owed, resource, needed, None)
            yield Reason(
                ReasonKind.LIMIT,
                role=limiter.name,
                resource=resource,
                needed=needed,
                held=held,
                bound=bound,
                enough=lanes.amount(enough, resource),
            )


def guarantee_reasons(ledger: Ledger, role: Role, need: Vector, free: Vector, *, has_room: bool) -> Iterator[Reason]:
    """For what is kept back over the whole cluster. What is not free at all is for the agents to explain."""
    lanes, quota = ledger.codec.lanes, ledger.quota
    kept = excess(lane_min(need, free), quota.outside_guarantees(role, free)) if quota.owed else 0
    for resource in lanes.unpack(kept):
        if owed := _most_owed(ledger, role, resource, None):
            too_much = lanes.amount(excess(need + quota.owed, quota.claim(role) + free + quota.evictable), resource)
            # Where guarantees are nested, lowering one frees nothing, or is refused.
            is_lone = len(owed.guarantors) == 1 and not _has_guarantees_below(ledger, owed)
            would_do = has_room and is_lone and too_much <= lanes.amount(owed.owed, resource)
            enough = lanes.amount(owed.guarantee, resource) - too_much if would_do else None
            yield _kept_for(ledger, owed, resource, lanes.amount(need, resource), enough)


def _kept_for(ledger: Ledger, owed: Role, resource: str, needed: int, enough: int | None) -> Reason:
    held, bound = (ledger.codec.lanes.amount(each, resource) for each in (owed.consumption, owed.guarantee))
    return Reason(
        ReasonKind.GUARANTEE, role=owed.name, resource=resource, needed=needed, held=held, bound=bound, enough=enough
    )


def _most_owed(ledger: Ledger, role: Role, resource: str, under: Role | None) -> Role | None:
    others = [each for each in ledger.roles.by_name.values() if each.guarantee and each not in role.guarantors]
    others = [each for each in others if under is None or under.name in each.lineage]
    return max(others, key=lambda each: ledger.codec.lanes.amount(each.owed - each.owed_below, resource), default=None)


def _has_guarantees_below(ledger: Ledger, role: Role) -> bool:
    return any(role in each.guarantors[1:] for each in ledger.roles.by_name.values() if each.guarantee)
