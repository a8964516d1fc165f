"""When room is expected to come free for a task."""

import heapq
import itertools
import math
from collections.abc import Collection, Iterable, Iterator
from operator import itemgetter
from typing import NamedTuple

from evenhand.allocator.placement.gangs import groups_of, pack
from evenhand.allocator.placement.placer import only_amounts_matter
from evenhand.allocator.resources.vectors import excess, fits, lanes_of, times
from evenhand.allocator.state.ledger import Ledger
from evenhand.allocator.state.plan import Plan
from evenhand.allocator.state.quota import limits_of, short_limits
from evenhand.allocator.state.records import Agent, Entry, Holding, HoldSlot, Places
from evenhand.model.gangs import MAX_GANG_SIZE
from evenhand.model.holds import HoldState

# Of the tasks under a limit, so many are looked at and so many may have to end. That bounds one step of a review.
_MOST_LOOKED_AT = 20_000
_MOST_AWAITED = 1000

_Ending = tuple[float, Holding]
# When an agent gains places for a gang, and how many.
_Gain = tuple[float, Agent, int]
_TIME = itemgetter(0)


class Opening(NamedTuple):
    """Room for one task or gang at `at`, once the `awaited` have ended."""

    at: float
    places: Places
    awaited: list[Holding]
    # For a gang, the agents that its places were chosen from.
    compared: Collection[Agent] = ()

    @property
    def agent(self) -> Agent:
        """The first of them."""
        return next(iter(self.places))


def expected_end(ledger: Ledger, holding: Holding, *, by_limits: bool = False) -> float:
    """With `by_limits`, a guess counts only where there is no time limit."""
    now = ledger.now
    if holding in ledger.evicting:
        return now
    if by_limits and (deadline := holding.deadline) < math.inf:
        return max(now, deadline)
    return holding.guessed_end(now)


class Openings:
    """Good while no time passes and no task or offer comes or goes."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        # The soonest first: by guesses, and by time limits.
        self._endings: tuple[dict[Agent, list[_Ending]], ...] = ({}, {})
        self._gains: dict[object, dict[Agent, list[_Gain]]] = {}

    def on(self, agent: Agent, entry: Entry, not_before: float, *, by_limits: bool) -> Opening | None:
        """Limits aside. None if tasks that never end are in its way. It awaits all that end by its time.

        A backlog that waited for tasks as large as its own would only replace those, so it looks to the smaller first.
        """
        ledger, need = self._ledger, entry.need.vector
        endings, at = self._endings_on(agent, entry, by_limits), max(ledger.now, not_before)
        if is_backlog(entry):
            lacking = need & lanes_of(excess(need, agent.free.total))
            smaller = (each for each in endings if not fits(lacking, each[1].bundle.total))
            if opening := _first_opening(ledger, entry, agent, at, smaller):
                return opening
        return _first_opening(ledger, entry, agent, at, endings)

    def for_gang(self, agents: Collection[Agent], slot: HoldSlot, not_before: float) -> Opening | None:
        """Like `on`, for the soonest that all of a gang has places among these agents.

        Of those that it would have by then, it takes the last to come free, which keeps least idle. A firm hold no
        longer counts on guesses, so it takes the first.
        """
        entry, by_limits, at = slot.hold.entry, goes_by_limits(slot), max(self._ledger.now, not_before)
        most = entry.demand.per_agent if entry.demand and entry.demand.per_agent else MAX_GANG_SIZE
        # Gangs of one shape share them, whatever their sizes. So no agent may be asked for once a plan has changed it.
        is_special = (
            self._ledger.pool.reservations
            or self._ledger.quota.has_preemptible
            or not entry.need.is_plain
            or self._ledger.pool.is_picky(entry)
        )
        known = self._gains.setdefault((entry if is_special else entry.shape_class, most, at, by_limits), {})
        gains = []
        for group in groups_of(entry, agents):
            known |= {agent: self._gains_on(agent, entry, most, at, by_limits) for agent in group if agent not in known}
            gains.append(sorted(itertools.chain(*map(known.__getitem__, group)), key=_TIME))
        soonest = [_time_of_enough(each, entry.size) for each in gains]
        if (at := min(soonest, default=math.inf)) == math.inf:
            return None
        places: dict[Agent, int] = {}
        for time, agent, more in gains[soonest.index(at)]:
            if time > at:
                break
            places[agent] = places.pop(agent, 0) + more
        chosen = pack(entry, places if slot.hold.state is HoldState.FIRM else dict(reversed(places.items())))
        assert chosen is not None
        endings = (each for agent in chosen for each in self._endings_on(agent, entry, by_limits))
        return Opening(at, chosen, [holding for end, holding in endings if end <= at], agents)

    def _gains_on(self, agent: Agent, entry: Entry, most: int, at: float, by_limits: bool) -> list[_Gain]:
        need, places_on = entry.need, self._ledger.placer.gangs.places_on
        is_simple = only_amounts_matter(need, agent)
        room, amounts = agent.free, agent.free.total
        had = min(times(need.vector, amounts), most) if is_simple else places_on(entry, agent, room)
        gains = [(at, agent, had)] if had else []
        for end, holding in self._endings_on(agent, entry, by_limits):
            if end == math.inf or had == most:
                break
            amounts += holding.bundle.total
            room = room if is_simple else room + holding.bundle
            if (has := min(times(need.vector, amounts), most) if is_simple else places_on(entry, agent, room)) > had:
                gains.append((end if end > at else at, agent, has - had))
                had = has
        return gains

    def _endings_on(self, agent: Agent, entry: Entry, by_limits: bool) -> list[_Ending]:
        ledger, known = self._ledger, self._endings[by_limits]
        if ledger.quota.has_preemptible and any(each.lent_by is entry for each in (*agent.tasks, *agent.offers)):
            return sorted(_endings(ledger, entry, [*agent.tasks, *agent.offers], by_limits), key=_TIME)
        if (endings := known.get(agent)) is None:
            endings = known[agent] = []
            for each in (*agent.tasks, *agent.offers):
                endings.append((expected_end(ledger, each, by_limits=by_limits), each))
            endings.sort(key=_TIME)
        return endings


def _time_of_enough(gains: list[_Gain], size: int) -> float:
    for time, _, more in gains:
        size -= more
        if size <= 0:
            return time
    return math.inf


def goes_by_limits(slot: HoldSlot) -> bool:
    """Whether a task's time limit counts for it in place of the guess, where there is one."""
    return slot.overdue or slot.hold.state is HoldState.FIRM


def is_backlog(entry: Entry) -> bool:
    return entry.count - entry.offered > 1


def needs_gathering(entry: Entry, awaited: Iterable[Holding]) -> bool:
    """If one task's end frees all that the entry needs, no room has to be kept idle."""
    need = entry.whole
    for each in awaited:  # noqa: SIM110 - runs for every agent that is compared, and all() takes twice as long
        if fits(need, each.bundle.total):
            return False
    return True


def _first_opening(ledger: Ledger, entry: Entry, agent: Agent, at: float, endings: Iterable[_Ending]) -> Opening | None:
    need = entry.need
    is_simple = only_amounts_matter(need, agent)
    room, amounts, awaited = agent.free, agent.free.total, []

    def has_room() -> bool:
        return is_simple or ledger.placer.has_room_in(entry, agent, room)

    for end, holding in endings:
        if end > at:
            if end == math.inf or (fits(need.vector, amounts) and has_room()):
                break
            at = end
        amounts += holding.bundle.total
        room = room if is_simple else room + holding.bundle
        awaited.append(holding)
    return Opening(at, {agent: 1}, awaited) if fits(need.vector, amounts) and has_room() else None


def within_limits(plan: Plan, entry: Entry, opening: Opening, *, by_limits: bool) -> Opening | None:
    """Puts the opening off until its limits and others' guarantees allow it too. It frees what it adds to the awaited.

    The plan must have freed those that it awaits already.
    """
    ledger, client = plan.ledger, entry.client
    if ledger.placer.fit_in(entry, opening.places, entry.preemptible):
        return opening
    short, clients = set(short_limits(client, entry.whole, entry.preemptible)), ledger.roles.all_clients
    if short and not is_kept_out_by_guarantees(ledger, entry):
        clients = [each for each in plan.budget.over(clients) if not short.isdisjoint(limits_of(each))]
    holdings = (each for other in clients for each in itertools.chain(other.tasks, other.offers))
    others = [each for each in itertools.islice(holdings, _MOST_LOOKED_AT) if each not in plan.freed]
    endings = _endings(ledger, entry, plan.budget.over(others), by_limits)
    awaited = list(opening.awaited)
    for end, holding in heapq.nsmallest(_MOST_AWAITED, endings, key=_TIME):
        if end == math.inf:
            break
        plan.free(holding)
        awaited.append(holding)
        if ledger.placer.fit_in(entry, opening.places, entry.preemptible):
            return Opening(max(opening.at, end), opening.places, awaited)
    return None


def is_kept_out_by_guarantees(ledger: Ledger, entry: Entry) -> bool:
    quota = ledger.quota
    is_bound = bool(quota.owed) and not entry.preemptible
    return is_bound and not fits(
        entry.whole, quota.outside_guarantees(entry.client.role, ledger.placer.free_beside_guarantees(entry))
    )


def _endings(ledger: Ledger, entry: Entry, holdings: Iterable[Holding], by_limits: bool) -> Iterator[_Ending]:
    """What has borrowed the entry's room can be made to end at once."""
    for holding in holdings:
        yield (
            ledger.now if holding.lent_by is entry else expected_end(ledger, holding, by_limits=by_limits),
            holding,
        )
