"""Limits and guarantees: what each role consumes, what it is owed, and so how much it may still be given."""

from collections.abc import Collection

from evenhand.allocator.records import Role
from evenhand.allocator.vectors import LANE_MAX, Lanes, Vector, excess, lane_max, lane_min


class Quota:
    def __init__(self) -> None:
        # What is kept back, over the whole cluster.
        self.owed: Vector = 0
        # If not, consumption may be higher than it shows.
        self.usage_known = True

    def rebuild(self, roles: Collection[Role], lanes: Lanes) -> None:
        """Starts afresh from the policies and holdings. `roles` has parents before their children."""
        self.owed = 0
        for role in roles:
            _read_policy(role, lanes)
        for role in roles:
            if role.bounds:
                offered = sum(grant.bundle.vector for client in role.clients for grant in client.offers)
                used = sum(client.used_unreserved for client in role.clients)
                self.charge(role, role.reservation + offered + used)

    def charge(self, role: Role, amount: Vector) -> None:
        """Changes the consumption of `role` and its ancestors; `amount` may be negated."""
        change = 0
        for bound in role.bounds:
            bound.consumption += amount
            if bound.guarantee:
                bound.owed_below += change
                owed = excess(bound.guarantee, bound.consumption)
                if bound.owed_below:
                    owed = lane_max(owed, bound.owed_below)
                change = owed - bound.owed
                bound.owed = owed
            elif change:
                bound.owed = bound.owed_below = bound.owed_below + change
        self.owed += change

    def is_on_hold(self, role: Role) -> bool:
        """Whether it is under a limit that it may have reached unseen."""
        return not self.usage_known and bool(role.limiters)

    def claim(self, role: Role) -> Vector:
        """How much a grant to `role` could take off what is owed."""
        claim = 0
        for guarantor in role.guarantors:
            claim += guarantor.owed - guarantor.owed_below
        return claim

    def outside_guarantees(self, role: Role, free: Vector) -> Vector:
        """How much `role` can take of `free` and leave enough for what everyone else is owed."""
        if not self.usage_known:
            # Its own claim may be met already, so that does not entitle it to room that others are short of.
            return excess(free, self.owed - self.claim(role))
        return self.claim(role) + excess(free, self.owed)

    def allowance(self, role: Role, free: Vector) -> Vector | None:
        """The most unreserved resources that `role` may be given, or None if nothing bounds them."""
        allowance = self.outside_guarantees(role, free) if self.owed else None
        for limiter in role.limiters:
            room = room_under_limit(limiter, role)
            allowance = room if allowance is None else lane_min(allowance, room)
        return allowance


def room_under_limit(limiter: Role, role: Role) -> Vector:
    """What the limit leaves for `role`, which is at or below it, after the guarantees of others under it."""
    room = excess(limiter.limit | limiter.unlimited_lanes, limiter.consumption)
    if limiter.owed_below:
        room = lane_min(room, _claim_under(limiter, role) + excess(room, limiter.owed))
    return room | limiter.unlimited_lanes


def room_needed_under(limiter: Role, role: Role, need: Vector) -> Vector:
    """What must be left of the limit for `room_under_limit` to reach `need`."""
    return need + limiter.owed - _claim_under(limiter, role) if limiter.owed_below else need


def _claim_under(limiter: Role, role: Role) -> Vector:
    claim = 0
    for guarantor in role.guarantors:
        if len(guarantor.lineage) >= len(limiter.lineage):
            claim += guarantor.owed - guarantor.owed_below
    return claim


def over_limit(role: Role) -> Vector:
    return excess(role.consumption, role.limit | role.unlimited_lanes)


def owed_over_limit(role: Role) -> Vector:
    """By how much the role would be over its limit if all that is owed under it were taken up."""
    return excess(role.consumption + role.owed, role.limit | role.unlimited_lanes)


def _read_policy(role: Role, lanes: Lanes) -> None:
    parent, policy = role.parent, role.policy
    role.limiters, role.guarantors, role.bounds = (
        (parent.limiters, parent.guarantors, parent.bounds) if parent else ((), (), ())
    )
    role.limit = role.guarantee = role.consumption = role.owed = role.owed_below = 0
    role.stopped_by_limit.clear()
    role.claimants.clear()
    if policy is None:
        return
    if policy.limit:
        role.limit = lanes.pack(policy.limit)
        role.unlimited_lanes = lanes.unlimited - lanes.pack(dict.fromkeys(policy.limit, LANE_MAX))
        role.limiters = (role, *role.limiters)
    role.guarantee = lanes.pack(policy.guarantee)
    if role.guarantee:
        role.guarantors = (role, *role.guarantors)
    if policy.limit or role.guarantee:
        role.bounds = (role, *role.bounds)
