"""When room is expected to come free for a task."""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import NamedTuple

from evenhand.allocator.resources.vectors import excess, fits, lanes_of
from evenhand.allocator.state.ledger import Ledger
from evenhand.allocator.state.plan import Plan
from evenhand.allocator.state.quota import limits_of, short_limits
from evenhand.allocator.state.records import Agent, Entry, Holding

# Of the tasks under a limit, so many are looked at and so many may have to end. That bounds one step of a review.
_MOST_LOOKED_AT = 20_000
_MOST_AWAITED = 1000


class Opening(NamedTuple):
    """Room for one task at `at`, once the `awaited` have ended."""

    at: float
    agent: Agent
    awaited: list[Holding]


def expected_end(ledger: Ledger, holding: Holding, *, by_limits: bool = False) -> float:
    """With `by_limits`, a guess counts only where there is no time limit."""
    now = ledger.now
    if holding in ledger.evicting:
        return now
    if by_limits and (deadline := holding.deadline) < math.inf:
        return max(now, deadline)
    return holding.guessed_end(now)


def opening_on(ledger: Ledger, entry: Entry, agent: Agent, not_before: float, *, by_limits: bool) -> Opening | None:
    """Limits aside. None if tasks that never end are in its way. It awaits all that end by its time.

    A backlog that waited for tasks as large as its own would only ever replace those, so it looks to the smaller first.
    """
    endings = sorted(_endings(ledger, entry, [*agent.tasks, *agent.offers], by_limits), key=itemgetter(0))
    smaller = endings
    if is_backlog(entry):
        lacking = entry.need.vector & lanes_of(excess(entry.need.vector, agent.free.total))
        smaller = [each for each in endings if not fits(lacking, each[1].bundle.total)]
    at = max(ledger.now, not_before)
    opening = _first_opening(ledger, entry, agent, at, smaller)
    return opening if opening or len(smaller) == len(endings) else _first_opening(ledger, entry, agent, at, endings)


def is_backlog(entry: Entry) -> bool:
    return entry.count - entry.offered > 1


def needs_gathering(entry: Entry, awaited: Iterable[Holding]) -> bool:
    """If one task's end frees all that the entry needs, no room has to be kept idle."""
    return not any(fits(entry.need.vector, each.bundle.total) for each in awaited)


def _first_opening(
    ledger: Ledger, entry: Entry, agent: Agent, at: float, endings: list[tuple[float, Holding]]
) -> Opening | None:
    need, lineage = entry.need, entry.client.role.lineage
    only_amounts_matter = need.is_plain and not agent.total.reserved
    room, amounts, awaited = agent.free, agent.free.total, list[Holding]()
    for end, holding in [*endings, (math.inf, None)]:
        if end > at and fits(need.vector, amounts) and (only_amounts_matter or ledger.codec.draw(room, need, lineage)):
            return Opening(at, agent, awaited)
        if holding is None or end == math.inf:
            break
        at, amounts = max(at, end), amounts + holding.bundle.total
        room = room if only_amounts_matter else room + holding.bundle
        awaited.append(holding)
    return None


def within_limits(plan: Plan, entry: Entry, opening: Opening, *, by_limits: bool) -> Opening | None:
    """Puts the opening off until its limits and others' guarantees allow it too. It frees what it adds to the awaited.

    The plan must have freed those that it awaits already.
    """
    ledger, client = plan.ledger, entry.client
    if ledger.placer.fit_on(entry, opening.agent, entry.preemptible):
        return opening
    short, clients = set(short_limits(client, entry.need.vector, entry.preemptible)), ledger.roles.all_clients
    if short and not is_kept_out_by_guarantees(ledger, entry):
        clients = [each for each in plan.budget.over(clients) if not short.isdisjoint(limits_of(each))]
    holdings = (each for other in clients for each in itertools.chain(other.tasks, other.offers))
    others = [each for each in itertools.islice(holdings, _MOST_LOOKED_AT) if each not in plan.freed]
    endings = _endings(ledger, entry, plan.budget.over(others), by_limits)
    awaited = list(opening.awaited)
    for end, holding in heapq.nsmallest(_MOST_AWAITED, endings, key=itemgetter(0)):
        if end == math.inf:
            break
        plan.free(holding)
        awaited.append(holding)
        if ledger.placer.fit_on(entry, opening.agent, entry.preemptible):
            return Opening(max(opening.at, end), opening.agent, awaited)
    return None


def is_kept_out_by_guarantees(ledger: Ledger, entry: Entry) -> bool:
    quota = ledger.quota
    is_bound = bool(quota.owed) and not entry.preemptible
    return is_bound and not fits(entry.need.vector, quota.outside_guarantees(entry.client.role, ledger.pool.free))


def _endings(
    ledger: Ledger, entry: Entry, holdings: Iterable[Holding], by_limits: bool
) -> Iterator[tuple[float, Holding]]:
    """What has borrowed the entry's room can be made to end at once."""
    for holding in holdings:
        yield ledger.now if holding.lent_by is entry else expected_end(ledger, holding, by_limits=by_limits), holding
