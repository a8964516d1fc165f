"""What a framework has told the master that a new subscription forgets: its demand and its suppression."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from evenhand.model import Demand, DemandStatus, FrameworkSpec, Offer, Resources, TaskSpec, calls
from evenhand.model.demand import check_entries
from evenhand.model.errors import invalid, quoted
from evenhand.model.terms import Term


class Request:
    """One role's demand, with counts that fall as launches are sent and rise again if those are not booked."""

    def __init__(self, role: str, entries: Sequence[Demand]) -> None:
        check_entries(entries)
        self.role = role
        self.revision = 0
        self.times_stated = 0
        self._entries = {entry.id: entry for entry in entries}
        self._counts = {entry.id: entry.count for entry in entries if entry.count is not None}

    @property
    def wanted_ids(self) -> list[str]:
        return [entry.id for entry in self._entries.values() if entry.count != 0]

    def as_call(self) -> calls.RequestResources:
        self.times_stated += 1
        entries = [
            dataclasses.replace(entry, count=self._counts[entry.id]) if entry.count is not None else entry
            for entry in self._entries.values()
        ]
        return calls.RequestResources(self.role, entries)

    def charge(self, offers: Sequence[Offer], tasks: Sequence[TaskSpec]) -> Iterator["Charge | None"]:
        """Lowers the counts as the master will, and yields what each task took."""
        self.revision += 1
        units: Counter[str] = Counter()
        for offer in offers:
            units.update(offer.entries)
        for task in tasks:
            entry_id = task.demand_id or self._served_entry(units, task.resources)
            units[entry_id] -= 1
            if self._counts.get(entry_id):
                self._counts[entry_id] -= 1
                yield Charge(self, entry_id, self.times_stated)
            else:
                yield None

    def refund(self, entry_id: str) -> None:
        self._counts[entry_id] += 1

    def correct(self, statuses: Sequence[DemandStatus]) -> None:
        for status in statuses:
            if status.count is not None and status.id in self._counts:
                self._counts[status.id] = status.count

    def _served_entry(self, units: Counter[str], resources: Resources) -> str:
        served = [entry_id for entry_id, left in units.items() if left > 0 and entry_id in self._entries]
        if len(served) > 1:
            served = [entry_id for entry_id in self._entries if units[entry_id] > 0]
        same_shape = (entry_id for entry_id in served if self._entries[entry_id].shape == resources)
        return next(same_shape, served[0] if served else "")


@dataclass(frozen=True, slots=True)
class Charge:
    request: Request
    entry_id: str
    times_stated: int

    @property
    def was_stated(self) -> bool:
        return self.request.times_stated > self.times_stated

    def refund(self) -> None:
        self.request.refund(self.entry_id)


Order = calls.Call | Request


@dataclass(slots=True)
class Wishes:
    spec: FrameworkSpec
    suppressed: set[str]
    requests: dict[str, Request] = field(default_factory=dict)

    def copy(self) -> "Wishes":
        return Wishes(self.spec, set(self.suppressed), dict(self.requests))

    def apply(self, order: Order) -> None:
        match order:
            case Request():
                self.requests[order.role] = order
                self.suppressed.discard(order.role)
            case calls.Suppress():
                self.suppressed.update(order.roles or self.spec.roles)
            case calls.Unsuppress() | calls.Revive():
                self.suppressed.difference_update(order.roles or self.spec.roles)
            case calls.UpdateFramework():
                self.spec = order.framework
                self.suppressed = set(order.suppressed_roles)
                self.requests = {role: self.requests[role] for role in self.spec.roles if role in self.requests}

    def subscription(self, framework_id: str, instance: str, term: Term) -> calls.Subscribe:
        """Roles with a request start suppressed, or they would get classic offers until it arrives."""
        quiet = [role for role in self.spec.roles if role in self.suppressed or role in self.requests]
        return calls.Subscribe(self.spec, framework_id, quiet, instance, term=term)

    def restatement(self, roles: Iterable[str]) -> list[Order]:
        orders: list[Order] = []
        for role in (role for role in roles if role in self.spec.roles):
            if role in self.requests:
                orders.append(self.requests[role])
            if role in self.suppressed:
                orders.append(calls.Suppress([role]))
            elif role not in self.requests:
                orders.append(calls.Unsuppress([role]))
        return orders

    def checked_role(self, field: str, role: str | None) -> str:
        roles = self.spec.roles
        if role is None and len(roles) > 1:
            raise invalid(field, f"must be given, since the framework has several: {quoted(roles)}")
        if role is not None and role not in roles:
            raise invalid(field, f"{quoted(role)} is not one of the framework's roles, {quoted(roles)}")
        return role or roles[0]
