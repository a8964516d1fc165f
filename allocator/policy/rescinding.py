"""Which outstanding offers have to go: after a change of policy, or because they stand in the way of demand."""

import functools
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence

from evenhand.allocator.budget import parts_of
from evenhand.allocator.resources.bundles import Bundle
from evenhand.allocator.resources.vectors import Vector, excess, fits, times
from evenhand.allocator.state.ledger import Ledger
from evenhand.allocator.state.plan import Line, Plan
from evenhand.allocator.state.quota import Limit, limits_of, over_limit, owed_over_limit
from evenhand.allocator.state.records import Agent, Entry, Grant, with_their_gangs

_ALTERNATIVE_AGENTS = 8
_OFFERS_PER_STEP = 100


def offers_over_quota(ledger: Ledger) -> Generator[None, None, list[Grant]]:
    """The offers that pass a limit or take guaranteed room. Given a choice, the newer ones go.

    Nothing else may use the ledger between its steps.
    """
    roles = ledger.roles.by_name.values()
    limits: list[Limit] = [limit for role in roles for limit in role.limits_by_owner.values()]
    limits += (role for role in reversed(roles) if role in role.limiters)
    under: dict[Limit, list[Grant]] = {limit: [] for limit in limits if owed_over_limit(limit)}
    if not under and not _owed_over_free(ledger):
        return []
    offers = [grant for client in ledger.roles.all_clients for grant in client.offers]
    offers.sort(key=lambda grant: -grant.serial)
    for grant in offers:
        for limit in limits_of(grant.client):
            if limit in under:
                under[limit].append(grant)
    with Plan(ledger) as plan:
        plan.release(list(ledger.keeping))
        for limit, own_offers in under.items():
            for part in parts_of(own_offers, _OFFERS_PER_STEP):
                _free_until(plan, part, functools.partial(owed_over_limit, limit))
                yield
        # Keeping an offer on an inactive agent can only lower what is owed, so those are settled first.
        yield from _keep_harmless(plan, [grant for grant in reversed(offers) if not grant.agent.active])
        for part in parts_of(offers, _OFFERS_PER_STEP):
            _free_until(plan, (grant for grant in part if grant.agent.active), lambda: _owed_over_free(ledger))
            yield
        yield from _keep_harmless(plan, offers[::-1])
        return list(with_their_gangs(grant for grant in offers if grant in plan.freed))


def offers_in_the_way(ledger: Ledger, overdue: Collection[Grant]) -> list[Grant]:
    """Those of `overdue` whose return would let another framework's open shaped demand be served.

    The search has a budget. What it misses is found by the next one, or expires.
    """
    entries = (entry for client in ledger.demand.asking for entry in client.entries)
    starving = [entry for entry in entries if entry.shape_class.need and entry.is_open and not entry.is_too_long]
    if not starving:
        return []
    asked, overdue = overdue, with_their_gangs(grant for grant in overdue if grant.is_booked)
    if ledger.quota.owed or any(limits_of(entry.client) for entry in starving):
        with Plan(ledger) as plan:
            for grant in overdue:
                plan.free(grant)
            starving = [entry for entry in starving if _may_be_allowed(ledger, entry)]
    with Plan(ledger) as plan, Line(plan, starving) as line:
        search = _Search(plan, overdue)
        while plan.budget.allows_more() and (entry := line.first()):
            search.make_room(entry)
            line.drop(entry)
        in_the_way = with_their_gangs(grant for grant in overdue if grant in plan.freed)
        return [grant for grant in dict.fromkeys(asked) if grant in in_the_way]


def _may_be_allowed(ledger: Ledger, entry: Entry) -> bool:
    has_reservations = any(name in ledger.pool.reservations for name in entry.client.role.lineage)
    return has_reservations or not ledger.placer.not_allowed(entry, Bundle(entry.whole))


def _owed_over_free(ledger: Ledger) -> Vector:
    return excess(ledger.quota.owed, ledger.pool.free + ledger.quota.evictable)


def _free_until(plan: Plan, candidates: Iterable[Grant], shortfall: Callable[[], Vector]) -> list[Grant]:
    """One that is no use alone may be of use with the next, so none is passed over."""
    freed = []
    for grant in candidates:
        if not shortfall():
            break
        if grant not in plan.freed:
            plan.free(grant)
            freed.append(grant)
    return freed


def _keep_harmless(plan: Plan, grants: Sequence[Grant]) -> Iterator[None]:
    def shortfalls(limits: Sequence[Limit]) -> list[Vector]:
        return [_owed_over_free(plan.ledger), *map(over_limit, limits), *map(owed_over_limit, limits)]

    for part in parts_of([grant for grant in grants if grant in plan.freed], _OFFERS_PER_STEP):
        for grant in part:
            without = shortfalls(limits := limits_of(grant.client))
            plan.restore(grant)
            if not all(map(fits, shortfalls(limits), without)):
                plan.free(grant)
        yield


class _Search:
    def __init__(self, plan: Plan, overdue: Collection[Grant]) -> None:
        self._plan, self._ledger, self._budget = plan, plan.ledger, plan.budget
        self._overdue = overdue
        self._on_agent: dict[Agent, list[Grant]] = {}
        for grant in overdue:
            self._on_agent.setdefault(grant.agent, []).append(grant)
        # Agents by what would be free on them, so that a shape that fits none is dismissed at once.
        self._by_room: dict[Vector, list[Agent]] = {}
        for agent, grants in self._on_agent.items():
            room = agent.free.total + sum(grant.bundle.total for grant in grants)
            self._by_room.setdefault(room, []).append(agent)

    def make_room(self, entry: Entry) -> None:
        if entry.is_gang:
            self._make_room_for_gang(entry)
            return
        wanted = entry.count - entry.offered
        for candidate in self._budget.each(self._candidates(entry)):
            is_usable = candidate.active and entry.scope.admits(candidate.slot)
            if is_usable and (agent := self._clear_the_way(entry, candidate)):
                wanted -= self._promise(entry, agent, wanted)
                if wanted <= 0:
                    return

    def _make_room_for_gang(self, entry: Entry) -> None:
        """Frees the offers that all of it needs, or none."""
        plan, placer = self._plan, self._ledger.placer
        others = (grant for grant in self._overdue if grant.client.framework is not entry.client.framework)
        freed = [grant for grant in others if grant not in plan.freed]
        for grant in freed:
            plan.free(grant)
        room = placer.fit(entry, entry.preemptible)
        places = {agent: bundle.total // entry.need.vector for agent, bundle in (room or {}).items()}
        unneeded = [grant for grant in freed if grant.agent not in places]
        for grant in unneeded:
            plan.restore(grant)
        if room:
            _free_until(plan, unneeded, lambda: not placer.fit_in(entry, places, entry.preemptible))
            plan.place(entry, room, self._ledger.now, preemptible=entry.preemptible)

    def _candidates(self, entry: Entry) -> Iterator[Agent]:
        """Agents that have room already, if only the quota is in the way; then those that overdue offers fill."""
        pool, need = self._ledger.pool, entry.need
        if agent := self._ledger.placer.best_unreserved_fit(entry, need, entry.scope):
            yield agent
        reserved = list(pool.reserved_for(entry.client.role.lineage, entry.scope, pool.free_reservations))
        yield from (agent for agent in self._budget.over(reserved) if fits(need.vector, agent.free.total))
        for room, agents in self._budget.over(self._by_room).items():
            yield from agents if fits(need.vector, room) else ()

    def _clear_the_way(self, entry: Entry, candidate: Agent) -> Agent | None:
        """Frees the overdue offers that it takes for one unit to be granted, and tells on which agent."""
        plan, placer = self._plan, self._ledger.placer

        def shortfall(agent: Agent = candidate) -> Vector:
            drawn = placer.cut(entry, agent)
            return entry.need.vector if drawn is None else placer.not_allowed(entry, drawn)

        freed = _free_until(plan, self._others(entry, self._on_agent.get(candidate, ())), shortfall)
        if placer.cut(entry, candidate):
            freed += _free_until(plan, self._others(entry, self._overdue), shortfall)
        if shortfall():
            for grant in freed:
                plan.restore(grant)
            return None
        # An offer that goes for the quota's sake frees its own agent too, and the unit may cost fewer offers there.
        nearby = dict.fromkeys([candidate, *(grant.agent for grant in freed[:_ALTERNATIVE_AGENTS])])
        agents = [agent for agent in nearby if agent.active and entry.scope.admits(agent.slot)]
        for grant in reversed(freed):
            plan.restore(grant)
            if all(map(shortfall, agents)):
                plan.free(grant)
        return next(agent for agent in agents if not shortfall(agent))

    def _promise(self, entry: Entry, agent: Agent, wanted: float) -> int:
        """Sets aside as many units as the agent would take, so that the next entry does not count on them too."""
        need = entry.need
        room = entry.usable(agent, agent.free)
        within_reach = room.total - self._ledger.placer.not_allowed(entry, room)
        units = int(min(wanted, times(need.vector, within_reach), need.places_in(room))) if need.is_plain else 1
        drawn = self._ledger.placer.draw(entry, agent, units)
        assert drawn is not None
        self._plan.place(entry, {agent: drawn}, self._ledger.now, preemptible=entry.preemptible)
        return units

    def _others(self, entry: Entry, grants: Iterable[Grant]) -> Iterator[Grant]:
        return (grant for grant in self._budget.each(grants) if grant.client.framework is not entry.client.framework)
