"""Which limit or guarantee keeps an amount from a role."""

from collections.abc import Iterator

from evenhand.allocator.ledger import Ledger
from evenhand.allocator.quota import room_under_limit
from evenhand.allocator.records import Role
from evenhand.allocator.vectors import Vector, excess, lane_min
from evenhand.model.reasons import Reason, ReasonKind


def quota_reasons(ledger: Ledger, role: Role, need: Vector) -> Iterator[Reason]:
    """One for each bound in `Quota.allowance` that `need` does not fit under."""
    lanes = ledger.codec.lanes
    for limiter in role.limiters:
        if short := excess(need, excess(limiter.limit | limiter.unlimited_lanes, limiter.consumption)):
            for resource in lanes.unpack(short):
                needed, held, bound = (
                    lanes.amount(each, resource) for each in (need, limiter.consumption, limiter.limit)
                )
                yield Reason(
                    ReasonKind.LIMIT, role=limiter.name, resource=resource, needed=needed, held=held, bound=bound
                )
        elif kept := excess(need, room_under_limit(limiter, role)):
            yield from _kept_for(ledger, role, need, kept, limiter)
    if ledger.quota.owed:
        # What is not free at all is for the agents to explain.
        free = ledger.pool.free
        wanted = lane_min(need, free)
        if kept := excess(wanted, ledger.quota.outside_guarantees(role, free)):
            yield from _kept_for(ledger, role, need, kept, None)


def _kept_for(ledger: Ledger, role: Role, need: Vector, kept: Vector, under: Role | None) -> Iterator[Reason]:
    """Names the role that is owed most of each resource."""
    lanes = ledger.codec.lanes
    owed = [each for each in ledger.roles.by_name.values() if each.guarantee and each not in role.guarantors]
    owed = [each for each in owed if under is None or under.name in each.lineage]
    for resource in lanes.unpack(kept):
        if owed:
            most = max(owed, key=lambda each: lanes.amount(each.owed - each.owed_below, resource))
            needed, held, bound = (lanes.amount(each, resource) for each in (need, most.consumption, most.guarantee))
            yield Reason(ReasonKind.GUARANTEE, role=most.name, resource=resource, needed=needed, held=held, bound=bound)
