"""Which outstanding offers have to go: after a change of policy, or because they stand in the way of demand."""

import contextlib
import functools
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence

from evenhand.allocator.bundles import Bundle, Need
from evenhand.allocator.ledger import Ledger
from evenhand.allocator.quota import over_limit, owed_over_limit
from evenhand.allocator.records import Agent, Entry, Grant, Role
from evenhand.allocator.steps import parts_of
from evenhand.allocator.trial import Trial
from evenhand.allocator.vectors import Vector, fits, times

# How many agents and offers one search may look at. What it misses is found by the next one, or expires.
_SEARCH_STEPS = 20_000
_ALTERNATIVE_AGENTS = 8
_OFFERS_PER_STEP = 100


class _Trial(Trial[Grant]):
    def give_back_until(self, candidates: Iterable[Grant], shortfall: Callable[[], Vector]) -> list[Grant]:
        """One that is no use alone may be of use with the next, so none is passed over."""
        given = []
        for grant in candidates:
            if not shortfall():
                break
            if grant not in self.returned:
                self.give_back(grant)
                given.append(grant)
        return given


def offers_over_quota(ledger: Ledger) -> Generator[None, None, list[Grant]]:
    """The offers that put a role over a limit or take guaranteed room. Given a choice, the newer ones go.

    Nothing else may use the ledger between its steps.
    """
    roles = ledger.roles.by_name.values()
    over = [role for role in reversed(roles) if role in role.limiters and owed_over_limit(role)]
    if not over and fits(ledger.quota.owed, ledger.pool.free + ledger.quota.evictable):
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
            for part in parts_of(own_offers, _OFFERS_PER_STEP):
                trial.give_back_until(part, functools.partial(owed_over_limit, role))
                yield
        # Keeping an offer on an inactive agent can only lower what is owed, so those are settled first.
        yield from _keep_harmless(trial, [grant for grant in reversed(offers) if not grant.agent.active])
        for part in parts_of(offers, _OFFERS_PER_STEP):
            trial.give_back_until((grant for grant in part if grant.agent.active), trial.owed_over_free)
            yield
        yield from _keep_harmless(trial, offers[::-1])
        return [grant for grant in offers if grant in trial.returned]


def _keep_harmless(trial: _Trial, grants: Sequence[Grant]) -> Iterator[None]:
    def shortfalls(role: Role) -> list[Vector]:
        return [trial.owed_over_free(), *map(over_limit, role.limiters), *map(owed_over_limit, role.limiters)]

    for part in parts_of([grant for grant in grants if grant in trial.returned], _OFFERS_PER_STEP):
        for grant in part:
            without = shortfalls(grant.client.role)
            trial.keep(grant)
            if not all(map(fits, shortfalls(grant.client.role), without)):
                trial.give_back(grant)
        yield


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
    overdue = [grant for grant in dict.fromkeys(overdue) if grant in grant.agent.offers]
    with contextlib.closing(_Trial(ledger)) as trial:
        for grant in overdue:
            trial.give_back(grant)
        starving = [
            (entry, need)
            for entry, need in starving
            if trial.allowed(entry, need.vector) == need.vector
            or any(name in ledger.pool.reservations for name in entry.client.role.lineage)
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

    def make_room(self, entry: Entry, need: Need) -> None:
        wanted = entry.count - entry.offered
        for candidate in self._candidates(entry, need):
            if agent := self._clear_the_way(entry, need, candidate):
                wanted -= self._promise(entry, need, agent, wanted)
                if wanted <= 0:
                    return

    def _candidates(self, entry: Entry, need: Need) -> Iterator[Agent]:
        """Agents that have room already, if only the quota is in the way; then those that overdue offers fill."""
        pool = self._ledger.pool
        if self._steps > 0 and (agent := self._ledger.placer.best_unreserved_fit(entry, need, entry.scope)):
            yield agent
        for agent in pool.reserved_for(entry.client.role.lineage, entry.scope, pool.free_reservations):
            self._steps -= 1
            if self._steps <= 0:
                return
            if fits(need.vector, agent.free.total):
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

    def _clear_the_way(self, entry: Entry, need: Need, candidate: Agent) -> Agent | None:
        """Returns the overdue offers that it takes for one unit to be granted, and tells on which agent."""
        trial, role = self._trial, entry.client.role

        def draw(agent: Agent) -> Bundle | None:
            return self._ledger.codec.draw(trial.free_on(agent), need, role.lineage)

        def shortfall(agent: Agent = candidate) -> Vector:
            drawn = draw(agent)
            return need.vector if drawn is None else drawn.vector - trial.allowed(entry, drawn.vector)

        given = trial.give_back_until(self._others(entry, self._on_agent.get(candidate, ())), shortfall)
        if draw(candidate) is not None:
            given += trial.give_back_until(self._others(entry, self._overdue), shortfall)
        if shortfall():
            for grant in given:
                trial.keep(grant)
            return None
        # An offer that goes for the quota's sake frees its own agent too, and the unit may cost fewer offers there.
        freed = dict.fromkeys([candidate, *(grant.agent for grant in given[:_ALTERNATIVE_AGENTS])])
        agents = [agent for agent in freed if agent.active and entry.scope.admits(agent.slot)]
        for grant in reversed(given):
            trial.keep(grant)
            if all(map(shortfall, agents)):
                trial.give_back(grant)
        return next(agent for agent in agents if not shortfall(agent))

    def _promise(self, entry: Entry, need: Need, agent: Agent, wanted: float) -> int:
        """Sets aside as many units as the agent would take, so that the next entry does not count on them too."""
        role = entry.client.role
        room = self._trial.free_on(agent).usable_by(role.lineage)
        within_reach = room.total - room.vector + self._trial.allowed(entry, room.vector)
        units = int(min(wanted, times(need.vector, within_reach))) if need.is_plain else 1
        many = Need(Bundle(need.named.vector * units), need.ports * units) if units > 1 else need
        drawn = self._ledger.codec.draw(room, many, role.lineage)
        assert drawn is not None
        self._trial.take(role, agent, drawn, entry.preemptible)
        return units

    def _others(self, entry: Entry, grants: Iterable[Grant]) -> Iterator[Grant]:
        for grant in grants:
            self._steps -= 1
            if self._steps <= 0:
                return
            if grant.client.framework is not entry.client.framework:
                yield grant
