"""Which agents a gang goes on: the fewest, within its bound for each agent and one value of its attribute."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import itemgetter

from evenhand.allocator.placement.agent_sets import AgentSet, Scope
from evenhand.allocator.placement.fit_index import Pick
from evenhand.allocator.placement.pool import Pool
from evenhand.allocator.resources.bundles import Bundle, Codec
from evenhand.allocator.resources.vectors import fits, lanes_of, times
from evenhand.allocator.state.records import Agent, Entry, Places
from evenhand.model.agents import constraint_values

_LOOKS_AT_ONE_TIME = 100_000


class GangPlacer:
    """It leaves limits to its caller."""

    def __init__(self, codec: Codec, pool: Pool) -> None:
        self._codec = codec
        self._pool = pool
        # The agents that all searches have looked at, which a caller may count as work.
        self.looks = 0
        self._last_look = _LOOKS_AT_ONE_TIME

    def places_in(self, entry: Entry, bundle: Bundle) -> int:
        """How many of its tasks one agent could take, if that had `bundle` free for it."""
        need, lineage = entry.need, entry.client.role.lineage
        if not need.is_plain:
            return int(self._codec.draw(bundle, need, lineage) is not None)
        return min(need.places_in(bundle.usable_by(lineage) if bundle.reserved else bundle), most_per_agent(entry))

    def places_on(self, entry: Entry, agent: Agent, bundle: Bundle | None = None) -> int:
        """In what is free there, or in `bundle`."""
        return self.places_in(entry, entry.usable(agent, bundle or agent.free))

    def choices(self, entry: Entry, scope: Scope) -> Iterator[Places]:
        """Where it fits now: on as much of its reservations as can be, on agents without GPUs, and on any."""
        if not self._pool.free_reservations and not fits(entry.whole, self._pool.free):
            return
        free = self._free(entry, scope)
        reserved = self._pool.reserved_for(entry.client.role.lineage, scope, self._pool.free_reservations)
        own = {each: min(free[each], _reserved_places(entry, each)) for each in reserved}
        if own and (places := pack(entry, free, own)):
            yield places
        without_gpus = {each: free[each] for each in free if not each.has_gpus}
        if len(without_gpus) < len(free) and (places := pack(entry, without_gpus)):
            yield places
        if places := pack(entry, free):
            yield places

    def free_places(self, entry: Entry, scope: Scope) -> int:
        return _most_together(entry, self._free(entry, scope))

    def most_places(self, entry: Entry) -> int:
        """If every agent were empty."""
        pool, scope = self._pool, Scope(entry.scope.within)
        if entry.most_places[1] != pool.changes:
            places = self._find(
                entry,
                scope,
                pool.by_total.find,
                pool.reservations,
                lambda agent: agent.total.without(entry.never_uses(agent)),
            )
            entry.most_places = _most_together(entry, places), pool.changes
        return entry.most_places[0]

    def might_fit(self, entry: Entry) -> bool:
        """If every agent were empty. Of a flood of new gangs, the later are taken to, and left to paced searches."""
        is_spent = entry.most_places[1] != self._pool.changes and self.looks > self._last_look
        return is_spent or self.most_places(entry) >= entry.size

    def note_time(self) -> None:
        self._last_look = self.looks + _LOOKS_AT_ONE_TIME

    def could_ever_take(self, entry: Entry, agents: Iterable[Agent]) -> bool:
        """Whether some of them have places for all of it beside the tasks that never end."""

        def places(agent: Agent) -> int:
            return self.places_on(entry, agent, agent.total - agent.used_for_good)

        totals = (total for group in groups_of(entry, agents) for total in itertools.accumulate(map(places, group)))
        return any(total >= entry.size for total in totals)

    def _free(self, entry: Entry, scope: Scope) -> dict[Agent, int]:
        return self._find(
            entry,
            scope,
            self._pool.best_fit,
            self._pool.free_reservations,
            lambda agent: entry.usable(agent, agent.free),
        )

    def _find(
        self,
        entry: Entry,
        scope: Scope,
        search: Callable[[int, Pick], object],
        reservations: dict[str, AgentSet],
        bundle_of: Callable[[Agent], Bundle],
    ) -> dict[Agent, int]:
        """The places on each agent, tightest first. It leaves out agents that could not improve the choice."""
        pool, need, most = self._pool, entry.need, most_per_agent(entry)
        found: dict[Agent, int] = {}
        goes_by_index = need.is_plain and not pool.is_picky(entry)
        wants_all, on_ample_agents = bool(same_of(entry)) or not goes_by_index, 0

        def note(group: AgentSet) -> int | None:
            nonlocal on_ample_agents
            slots = scope.each(group) if wants_all else itertools.islice(scope.each(group), entry.size)
            if not (agents := [pool.by_slot[slot] for slot in slots]):
                return None
            if not goes_by_index:
                found.update({agent: self.places_in(entry, bundle_of(agent)) for agent in agents})
                return None
            places = min(times(need.vector, bundle_of(agents[0]).for_one_task), most)
            found.update(dict.fromkeys(agents, places))
            on_ample_agents += most * len(agents) if places == most and not wants_all else 0
            return agents[0].slot if on_ample_agents >= entry.size else None

        search(need.vector, note)
        for agent in pool.reserved_for(entry.client.role.lineage, scope, reservations):
            found[agent] = self.places_in(entry, bundle_of(agent))
        self.looks += len(found)
        return found


def most_per_agent(entry: Entry) -> int:
    assert entry.demand is not None
    return min(entry.demand.per_agent or entry.size, entry.size) if entry.need.is_plain else 1


def same_of(entry: Entry) -> str:
    return entry.demand.same if entry.demand else ""


def groups_of(entry: Entry, agents: Iterable[Agent]) -> list[list[Agent]]:
    """The agents that may be in its gang together."""
    if not (key := same_of(entry)):
        return [list(agents)]
    groups: dict[str | None, list[Agent]] = {}
    for agent in agents:
        value = agent.spec.attributes.get(key) or constraint_values(agent.spec).get(key)
        groups.setdefault(value, []).append(agent)
    return [group for value, group in groups.items() if value is not None]


def pack(entry: Entry, places: Mapping[Agent, int], first: Mapping[Agent, int] | None = None) -> Places | None:
    """The fewest agents, in the group with the least to spare. Of agents that are alike, the earlier are taken.

    As many as can be of the places in `first` are taken before any other.
    """
    ranked = []
    for group in groups_of(entry, places):
        if (total := sum([places[each] for each in group])) >= entry.size:
            chosen = Counter(_fill(entry.size, [each for each in group if first.get(each)], first) if first else ())
            rest = {each: places[each] - chosen[each] for each in group} if chosen else places
            left = entry.size - chosen.total()
            chosen.update(_fill(left, group, rest) if left else ())
            ranked.append(((left, len(chosen), total), chosen))
    return dict(min(ranked, key=itemgetter(0))[1]) if ranked else None


def _reserved_places(entry: Entry, agent: Agent) -> int:
    """As far as the resources go that are reserved there."""
    usable = agent.free.usable_by(entry.client.role.lineage)
    reserved = usable.total - usable.vector
    return times(need, reserved) if (need := entry.need.vector & lanes_of(reserved)) else 0


def _fill(size: int, agents: list[Agent], places: Mapping[Agent, int]) -> Places:
    agents, chosen = sorted(agents, key=places.__getitem__, reverse=True), {}
    for index, agent in enumerate(agents):
        if places[agent] >= size:
            # The rest goes where it leaves least, so that roomier agents stay whole.
            enough = [each for each in agents[index:] if places[each] >= size]
            chosen[min(enough, key=places.__getitem__)] = size
            break
        chosen[agent], size = places[agent], size - places[agent]
    return chosen


def _most_together(entry: Entry, places: Mapping[Agent, int]) -> int:
    return max((sum([places[each] for each in group]) for group in groups_of(entry, places)), default=0)
