"""The allocator's state as plain values."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from evenhand.allocator.resources.vectors import Vector
from evenhand.allocator.state.ledger import Ledger
from evenhand.allocator.state.records import Entry, Role, Subscription
from evenhand.model.demand import DemandStatus
from evenhand.model.roles import DEFAULT_POLICY
from evenhand.model.status import DemandEntry, RoleDemand, RoleStatus


@dataclass(frozen=True, slots=True)
class Usage:
    """Thousandths by name."""

    used: dict[str, int]
    offered: dict[str, int]


@dataclass(slots=True)
class _Subtree:
    held: Vector
    used: Vector = 0
    reserved: Vector = 0
    waiting: dict[str, int] = field(default_factory=dict)
    waiting_tasks: int = 0


def usage(ledger: Ledger, used: Vector, held: Vector) -> Usage:
    return Usage(ledger.codec.lanes.unpack(used), ledger.codec.lanes.unpack(held - used))


def entry_status(entry: Entry, fits_no_agent: bool = False) -> DemandStatus:
    assert entry.demand is not None
    if entry.count == math.inf:
        return DemandStatus(entry.demand.id, None, None, fits_no_agent)
    count = int(entry.count)
    return DemandStatus(entry.demand.id, count * entry.size, max(0, count - entry.offered) * entry.size, fits_no_agent)


def demand_statuses(ledger: Ledger, subscription: Subscription) -> list[DemandStatus]:
    return [entry_status(entry, not ledger.placer.fits_an_empty_agent(entry)) for entry in subscription.entries]


def role_demand(ledger: Ledger, subscription: Subscription) -> RoleDemand:
    if not subscription.requested:
        return RoleDemand(subscription.role.name, subscription.suppressed, None)
    entries = [
        DemandEntry(replace(demand, count=status.count), status)
        for entry, status in zip(subscription.entries, demand_statuses(ledger, subscription), strict=True)
        if (demand := entry.demand) is not None
    ]
    return RoleDemand(subscription.role.name, subscription.suppressed, entries)


def role_statuses(ledger: Ledger, top: str = "") -> Iterator[RoleStatus]:
    """In the order of the tree. The amounts are those of this moment; describing them is left until they are read."""
    roles = [role for role in ledger.roles.by_name.values() if not top or top in role.lineage]
    subtrees = {role: _own_figures(role) for role in roles}
    for role in reversed(roles):
        if role.parent is not None and role.name != top:
            own, above = subtrees[role], subtrees[role.parent]
            above.used += own.used
            above.reserved += own.reserved
            above.waiting_tasks += own.waiting_tasks
            for name, amount in own.waiting.items():
                above.waiting[name] = above.waiting.get(name, 0) + amount
    in_order = sorted(roles, key=lambda role: role.name.split("/"))
    return (_role_status(ledger, role, subtrees[role]) for role in in_order)


def _role_status(ledger: Ledger, role: Role, subtree: _Subtree) -> RoleStatus:
    unpack = ledger.codec.lanes.unpack
    return RoleStatus(
        name=role.name,
        policy=role.policy or DEFAULT_POLICY,
        configured=role.policy is not None,
        used=unpack(subtree.used),
        offered=unpack(subtree.held - subtree.used),
        reserved=unpack(subtree.reserved),
        # A billion tasks of the largest shape would not fit the API's 64 bits.
        waiting={name: min(amount, 2**63 - 1) for name, amount in subtree.waiting.items()},
        waiting_tasks=subtree.waiting_tasks,
        share=ledger.order.shares.dominant(subtree.held),
        entitlement=ledger.order.entitlement(role.node),
        frameworks=len({client.framework for client in role.clients if client.subscription.subscribed}),
        usage=ledger.usage.share_of(role.node, ledger.pool.total, ledger.now),
        scaled_weight=role.node.weight if role.node.active else role.node.base_weight,
    )


def _own_figures(role: Role) -> _Subtree:
    figures = _Subtree(role.node.held, reserved=role.reservation)
    for client in role.clients:
        figures.used += client.used
        for entry in () if client.subscription.suppressed else client.entries:
            if entry.shape_class.shape is not None and entry.offered < entry.count < math.inf:
                tasks = (int(entry.count) - entry.offered) * entry.size
                figures.waiting_tasks += tasks
                for name, amount in entry.shape_class.shape.scalars.items():
                    figures.waiting[name] = figures.waiting.get(name, 0) + amount * tasks
    return figures
