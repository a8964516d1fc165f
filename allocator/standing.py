"""Where waiting demand stands, with what is held for large tasks left out. Good until the books next change."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from evenhand.allocator.ledger import Ledger
from evenhand.allocator.quota import room_under_limit
from evenhand.allocator.records import Client, Entry, Hold, Role
from evenhand.allocator.reports import kept_by
from evenhand.allocator.shares import is_below
from evenhand.allocator.vectors import Vector, excess, fits, lane_max, lane_min


@dataclass(slots=True)
class _Kept:
    """What the quota's books would show for a subtree if no task ran."""

    reserved: Vector = 0
    owed: Vector = 0
    owed_below: Vector = 0


class Standing:
    """`entries` is the open shaped demand, each with the ledger's count of ended tasks when its wait began.

    `steps` counts about a microsecond each.
    """

    def __init__(self, ledger: Ledger, entries: Mapping[Entry, int], holds: Sequence[Hold]) -> None:
        self._ledger = ledger
        self._entries = entries
        self._holds = holds
        self._could_run: dict[Entry, bool] = {}
        self._is_behind: dict[Role, bool] = {}
        self._first_in_line: dict[Role, set[Entry]] = {}
        self.steps = 0

    def could_run(self, entry: Entry) -> bool:
        """Whether a hold could ever be complete, as far as agents, limits and others' guarantees go."""
        if entry not in self._could_run:
            self.steps += 20
            placer, role = self._ledger.placer, entry.client.role
            self._could_run[entry] = (
                fits(placer.least_need(entry), self._beside_guarantees(role))
                and all(self._limit_would_allow(entry, limiter) for limiter in role.limiters)
                and placer.fits_an_empty_agent(entry)
            )
        return self._could_run[entry]

    def _limit_would_allow(self, entry: Entry, limiter: Role) -> bool:
        """A limit that is used up by tasks that come and go is gathered like an agent's room."""
        ledger = self._ledger
        if limiter.last_ending <= self._entries[entry] and lacking_under(ledger, limiter, entry):
            return False
        most = self._left_by_others(entry.client.role, limiter, limiter.limit | limiter.unlimited_lanes)
        outside_limit = sum(ledger.roles.by_name[name].reservation for name in limiter.lineage[1:])
        return fits(excess(ledger.placer.least_need(entry), outside_limit), most)

    def _beside_guarantees(self, role: Role) -> Vector:
        total = self._ledger.pool.total
        return self._left_by_others(role, None, total) if None in self._kept else total

    def _left_by_others(self, role: Role, top: Role | None, whole: Vector) -> Vector:
        """The most that `role` can have of `whole` while the others under `top` have what is kept for them."""
        by_name, kept = self._ledger.roles.by_name, self._kept
        path = [by_name[name] for name in role.lineage[: len(role.lineage) - (len(top.lineage) if top else 0)]]
        claim = sum(kept[each].owed - kept[each].owed_below for each in path if each in kept)
        usable = sum(each.reservation for each in path) + (top.reservation if top else 0)
        under_top = kept.get(top) or _Kept()
        whole = excess(whole, under_top.reserved - usable)
        # Guarantees may add up to more than there is, and its own is then as good as any.
        return lane_max(excess(whole, under_top.owed_below - claim), lane_min(whole, claim + usable))

    @functools.cached_property
    def _kept(self) -> dict[Role | None, _Kept]:
        """By subtree, and under None for the whole cluster. One without guarantees or reservations is left out."""
        kept: dict[Role | None, _Kept] = {}
        for role in reversed(self._ledger.roles.by_name.values()):
            if role.guarantee or role.reservation or role in kept:
                own, above = kept.setdefault(role, _Kept()), kept.setdefault(role.parent, _Kept())
                own.reserved += role.reservation
                own.owed = lane_max(excess(role.guarantee, own.reserved), own.owed_below)
                above.reserved += own.reserved
                above.owed_below += own.owed
        return kept

    def is_behind(self, role: Role) -> bool:
        if role not in self._is_behind:
            ranking = self._ledger.ranking
            kept = kept_by(hold for hold in self._holds if role.name in hold.entry.client.role.lineage)
            share = ranking.shares.dominant(role.node.held - kept)
            self._is_behind[role] = is_below(share, ranking.entitlement(role.node))
        return self._is_behind[role]

    @functools.cached_property
    def has_role_behind(self) -> bool:
        """Whether any role is below its entitlement and waits."""
        return any(self.is_behind(entry.client.role) and self.could_run(entry) for entry in self._entries)

    @property
    def has_several_roles(self) -> bool:
        return len(self._by_role) > 1

    def is_first_in_line(self, entry: Entry) -> bool:
        """The first entry that could run, of a framework with the lowest share in its role among those with one."""
        role = entry.client.role
        if role not in self._first_in_line:
            firsts: dict[Client, Entry] = {}
            for other in self._by_role[role]:
                if other.client not in firsts and self.could_run(other):
                    firsts[other.client] = other
            shares = {client: self._share_of(client) for client in firsts}
            lowest = min(shares.values(), default=0.0)
            self._first_in_line[role] = {firsts[each] for each in firsts if not is_below(lowest, shares[each])}
        return entry in self._first_in_line[role]

    @functools.cached_property
    def _by_role(self) -> dict[Role, list[Entry]]:
        by_role: dict[Role, list[Entry]] = {}
        for entry in self._entries:
            by_role.setdefault(entry.client.role, []).append(entry)
        return by_role

    def _share_of(self, client: Client) -> float:
        return self._ledger.ranking.shares.dominant(client.node.held - kept_by(client.holds))


def lacking_under(ledger: Ledger, limiter: Role, entry: Entry) -> Vector:
    return excess(unpaid_need(ledger, entry), room_under_limit(limiter, entry.client.role, preemptible=True))


def unpaid_need(ledger: Ledger, entry: Entry) -> Vector:
    """The least that one more task adds to consumption, which has its reservations and its own hold already."""
    paid = sum(ledger.roles.by_name[name].reservation for name in entry.client.role.lineage)
    paid += sum(hold.kept.vector for hold in entry.client.holds if hold.entry is entry)
    return excess(ledger.placer.least_need(entry), paid)


def turn_of(ledger: Ledger, entry: Entry, without: Vector = 0) -> tuple[float, float]:
    """The lowest goes first: by how much of its entitlement its role has, and then by its framework's share."""
    ranking, client = ledger.ranking, entry.client
    of_role, own = (ranking.shares.dominant(node.held - without) for node in (client.role.node, client.node))
    return of_role / (ranking.entitlement(client.role.node) or 1), own
