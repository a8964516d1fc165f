"""Limits and guarantees: what each role consumes, what it is owed, and so how much it may still be given."""

from collections.abc import Collection

from evenhand.allocator.records import Role
from evenhand.allocator.vectors import LANE_MAX, Lanes, Vector, excess, lane_max, lane_min


class Quota:
    def __init__(self) -> None:
        # What is kept back, over the whole cluster.
        self.owed: Vector = 0
        # What evictions could free without taking any role below its guarantee. It counts as kept for those owed.
        self.evictable: Vector = 0
        self.has_preemptible = False
        # If not, consumption may be higher than it shows.
        self.usage_known = True

    def rebuild(self, roles: Collection[Role], lanes: Lanes) -> None:
        """Starts afresh from the policies and holdings. `roles` has parents before their children."""
        self.owed = self.evictable = 0
        for role in roles:
            _read_policy(role, lanes)
        for role in roles:
            if role.bounds or self.has_preemptible:
                total, preemptible = role.reservation, 0
                for client in role.clients:
                    total += client.used_unreserved + sum(grant.bundle.vector for grant in client.offers)
                    total += sum(hold.kept.vector for hold in client.holds)
                    preemptible += client.used_preemptible
                    preemptible += sum(grant.bundle.vector for grant in client.offers if grant.preemptible)
                self.charge(role, total - preemptible)
                if preemptible:
                    self.charge(role, preemptible, True)

    def charge(self, role: Role, amount: Vector, preemptible: bool = False) -> None:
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
        if preemptible or self.has_preemptible:
            self.has_preemptible = True
            self._recount_evictable(role, amount if preemptible else 0)

    def _recount_evictable(self, role: Role, change: Vector) -> None:
        for bound in role.bounds:
            bound.evictable_below += change
            evictable = lane_min(bound.evictable_below, excess(bound.consumption, bound.guarantee))
            change, bound.evictable = evictable - bound.evictable, evictable
        self.evictable += change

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
        return self.claim(role) + excess(free + self.evictable, self.owed)

    def allowance(self, role: Role, free: Vector, preemptible: bool = False) -> Vector | None:
        """The most unreserved resources that `role` may be given, or None if nothing bounds them.

        What is preemptible may borrow what others are owed, except while that is not known.
        """
        allowance = (
            self.outside_guarantees(role, free) if self.owed and not (preemptible and self.usage_known) else None
        )
        for limiter in role.limiters:
            room = room_under_limit(limiter, role, preemptible)
            allowance = room if allowance is None else lane_min(allowance, room)
        return allowance


def room_under_limit(limiter: Role, role: Role, preemptible: bool = False) -> Vector:
    """What the limit leaves for `role`, which is at or below it, after the guarantees of others under it."""
    room = excess(limiter.limit | limiter.unlimited_lanes, limiter.consumption)
    if limiter.owed_below and not preemptible:
        room = lane_min(room, _claim_under(limiter, role) + excess(room, _still_to_keep(limiter)))
    return room | limiter.unlimited_lanes


def room_needed_under(limiter: Role, role: Role, need: Vector) -> Vector:
    """What must be left of the limit for `room_under_limit` to reach `need`."""
    return need + excess(_still_to_keep(limiter), _claim_under(limiter, role)) if limiter.owed_below else need


def _still_to_keep(limiter: Role) -> Vector:
    return excess(limiter.owed, limiter.evictable_below)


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
    return excess(role.consumption + _still_to_keep(role), role.limit | role.unlimited_lanes)


def _read_policy(role: Role, lanes: Lanes) -> None:
    parent, policy = role.parent, role.policy
    role.limiters, role.guarantors, role.bounds = (
        (parent.limiters, parent.guarantors, parent.bounds) if parent else ((), (), ())
    )
    role.limit = role.guarantee = role.consumption = role.owed = role.owed_below = 0
    role.evictable = role.evictable_below = 0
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
