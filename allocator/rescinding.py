"""Which outstanding offers have to go: after a change of policy, or because they stand in the way of demand."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator

from evenhand.allocator.bundles import Bundle, Need
from evenhand.allocator.ledger import Ledger
from evenhand.allocator.quota import over_limit
from evenhand.allocator.records import Agent, Entry, Grant, Role
from evenhand.allocator.vectors import Vector, excess, fits, times

# How many agents and offers one search may look at. What it misses is found by the next one, or expires.
_SEARCH_STEPS = 20_000


class _Trial:
    """Returns offers in the quota's books alone, to see what that would allow, and puts everything back."""

    def __init__(self, ledger: Ledger) -> None:
        self._quota = ledger.quota
        self._charges: dict[Role, Vector] = {}
        self.free = ledger.pool.free
        self.returned: dict[Grant, None] = {}

    def charge(self, role: Role, amount: Vector) -> None:
        self._quota.charge(role, amount)
        self._charges[role] = self._charges.get(role, 0) + amount
        self.free -= amount

    def give_back(self, grant: Grant) -> None:
        self.charge(grant.client.role, -grant.bundle.vector)
        self.returned[grant] = None

    def keep(self, grant: Grant) -> None:
        self.charge(grant.client.role, grant.bundle.vector)
        del self.returned[grant]

    def lacking(self, role: Role, amount: Vector) -> Vector:
        allowance = self._quota.allowance(role, self.free)
        return 0 if allowance is None else excess(amount, allowance)

    def relieve(self, candidates: Iterable[Grant], shortfall: Callable[[], Vector]) -> list[Grant]:
        """Returns candidates, in order, until `shortfall()` is as small as they can make it, and none needlessly."""
        chosen = []
        left = shortfall()
        for grant in candidates:
            if not left:
                break
            if grant not in self.returned:
                self.give_back(grant)
                if (after := shortfall()) == left:
                    self.keep(grant)
                else:
                    chosen.append(grant)
                    left = after
        for grant in reversed(chosen[:-1]):
            self.keep(grant)
            if shortfall() != left:
                self.give_back(grant)
        return [grant for grant in chosen if grant in self.returned]

    def close(self) -> None:
        for role, amount in self._charges.items():
            self._quota.charge(role, -amount)


def offers_over_quota(ledger: Ledger) -> list[Grant]:
    """The offers that put a role over a limit or take guaranteed room, newest first."""
    roles = ledger.roles.by_name.values()
    over = [role for role in reversed(roles) if role in role.limiters and over_limit(role)]
    if not over and fits(ledger.quota.owed, ledger.pool.free):
        return []
    offers = [grant for role in roles for client in role.clients for grant in client.offers]
    offers.sort(key=lambda grant: -grant.serial)
    under: dict[Role, list[Grant]] = {role: [] for role in over}
    for grant in offers:
        for limiter in grant.client.role.limiters:
            if limiter in under:
                under[limiter].append(grant)
    with contextlib.closing(_Trial(ledger)) as trial:
        for role, own_offers in under.items():
            trial.relieve(own_offers, functools.partial(over_limit, role))
        trial.relieve(offers, lambda: excess(ledger.quota.owed, trial.free))
        return list(trial.returned)


def offers_in_the_way(ledger: Ledger, overdue: Collection[Grant]) -> list[Grant]:
    """Those of `overdue` whose return would let another framework's open shaped demand be served."""
    starving = [
        (entry, entry.want.need)
        for role in ledger.roles.by_name.values()
        for client in role.clients
        if client.enabled and client.requested
        for entry in client.entries
        if entry.want.need is not None and entry.offered < entry.count
    ]
    if not starving:
        return []
    with contextlib.closing(_Trial(ledger)) as trial:
        for grant in overdue:
            trial.give_back(grant)
        starving = [
            (entry, need)
            for entry, need in starving
            if ledger.pool.reservations or not trial.lacking(entry.client.role, need.vector)
        ]
    starving.sort(key=lambda pair: ledger.ranking.shares.dominant(pair[0].client.node.held))
    with contextlib.closing(_Trial(ledger)) as trial:
        search = _Search(ledger, trial, overdue)
        for entry, need in starving:
            search.make_room(entry, need)
        return list(trial.returned)


class _Search:
    def __init__(self, ledger: Ledger, trial: _Trial, overdue: Collection[Grant]) -> None:
        self._ledger = ledger
        self._trial = trial
        self._overdue = overdue
        self._steps = _SEARCH_STEPS
        self._on_agent: dict[Agent, list[Grant]] = {}
        for grant in overdue:
            self._on_agent.setdefault(grant.agent, []).append(grant)
        # Agents by what would be free on them, so that a shape that fits none is dismissed at once.
        self._by_room: dict[Vector, list[Agent]] = {}
        for agent, grants in self._on_agent.items():
            room = agent.free.total + sum(grant.bundle.total for grant in grants)
            self._by_room.setdefault(room, []).append(agent)
        self._promised: dict[Agent, Bundle] = {}

    def make_room(self, entry: Entry, need: Need) -> None:
        wanted = entry.count - entry.offered
        for agent in self._candidates(entry, need):
            room, given = self._clear_agent(entry, need, agent)
            drawn = self._ledger.codec.draw(room, need, entry.client.role.lineage)
            if drawn is not None:
                given += self._trial.relieve(self._others(entry, self._overdue), self._shortfall(entry, drawn))
            if drawn is None or self._shortfall(entry, drawn)():
                for grant in given:
                    self._trial.keep(grant)
                continue
            wanted -= self._promise(entry, need, agent, room, wanted)
            if wanted <= 0:
                return

    def _candidates(self, entry: Entry, need: Need) -> Iterator[Agent]:
        """An agent that has room already, if only the quota is in the way; then those that overdue offers fill."""
        if self._steps > 0 and (agent := self._ledger.placer.best_unreserved_fit(entry, need)):
            yield agent
        for room, agents in self._by_room.items():
            self._steps -= 1
            for agent in agents if fits(need.vector, room) else ():
                self._steps -= 1
                if self._steps <= 0:
                    return
                if agent.active and entry.scope.admits(agent.slot):
                    yield agent
            if self._steps <= 0:
                return

    def _clear_agent(self, entry: Entry, need: Need, agent: Agent) -> tuple[Bundle, list[Grant]]:
        """Returns overdue offers on the agent until the need fits or there are no more."""
        grants = self._on_agent.get(agent, ())
        room = sum((grant.bundle for grant in grants if grant in self._trial.returned), agent.free)
        if agent in self._promised:
            room -= self._promised[agent]
        given = []
        for grant in self._others(entry, grants):
            if self._ledger.codec.draw(room, need, entry.client.role.lineage):
                break
            if grant not in self._trial.returned:
                self._trial.give_back(grant)
                given.append(grant)
                room += grant.bundle
        return room, given

    def _promise(self, entry: Entry, need: Need, agent: Agent, room: Bundle, wanted: float) -> int:
        """Sets aside as many units as the agent would take, so that the next entry does not count on them too."""
        role, codec = entry.client.role, self._ledger.codec
        units = int(min(wanted, times(need.vector, room.usable_by(role.lineage).total))) if need.is_plain else 1
        many = Need(Bundle(need.named.vector * units), need.ports * units) if units > 1 else need
        drawn = codec.draw(room, many, role.lineage)
        assert drawn is not None
        self._trial.charge(role, drawn.vector)
        self._promised[agent] = self._promised[agent] + drawn if agent in self._promised else drawn
        return units

    def _shortfall(self, entry: Entry, drawn: Bundle) -> Callable[[], Vector]:
        return lambda: self._trial.lacking(entry.client.role, drawn.vector)

    def _others(self, entry: Entry, grants: Iterable[Grant]) -> Iterator[Grant]:
        for grant in grants:
            self._steps -= 1
            if self._steps <= 0:
                return
            if grant.client.framework is not entry.client.framework:
                yield grant
