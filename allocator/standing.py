"""Where waiting demand stands, with what is held for large tasks left out. Good until the books next change."""

import functools
from collections.abc import Sequence

from evenhand.allocator.ledger import Ledger
from evenhand.allocator.records import Client, Entry, Hold, Role
from evenhand.allocator.reports import kept_by
from evenhand.allocator.shares import is_below
from evenhand.allocator.vectors import excess, fits


class Standing:
    """`entries` is the open shaped demand. `steps` counts about a microsecond each."""

    def __init__(self, ledger: Ledger, entries: Sequence[Entry], holds: Sequence[Hold]) -> None:
        self._ledger = ledger
        self._entries = entries
        self._holds = holds
        self._could_run: dict[Entry, bool] = {}
        self._is_behind: dict[Role, bool] = {}
        self._first_in_line: dict[Role, set[Entry]] = {}
        self.steps = 0

    def could_run(self, entry: Entry) -> bool:
        """Whether it fits an empty agent, and its limits. Guarantees only slow a hold down, which leaves them alone."""
        if entry not in self._could_run:
            self.steps += 20
            ledger, role = self._ledger, entry.client.role
            room = ledger.quota.allowance(role, 0, preemptible=True) if role.limiters else None
            # Its reservations and its own hold are counted against the limit already.
            paid = sum(ledger.roles.by_name[name].reservation for name in role.lineage)
            paid += sum(hold.kept.vector for hold in entry.client.holds if hold.entry is entry)
            is_allowed = room is None or fits(excess(ledger.placer.least_need(entry), paid), room)
            self._could_run[entry] = is_allowed and ledger.placer.fits_an_empty_agent(entry)
        return self._could_run[entry]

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


def turn_of(ledger: Ledger, entry: Entry) -> tuple[float, float]:
    """The lowest goes first: by how much of its entitlement its role has, and then by its framework's share."""
    ranking, client = ledger.ranking, entry.client
    share = ranking.shares.dominant
    return share(client.role.node.held) / (ranking.entitlement(client.role.node) or 1), share(client.node.held)
