"""Which waiting demand a limit or a guarantee would stop even if there were room for it.

It leaves the quota's books charged for all the rest, so it is only for a copy that is thrown away.
"""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

from evenhand.allocator.explain.quota_reasons import guarantee_reasons, limit_reasons, policy_reasons
from evenhand.allocator.resources.vectors import Vector, excess, fits, lane_max, lanes_of, times
from evenhand.allocator.state.ledger import Ledger
from evenhand.allocator.state.quota import limits_of, room_under
from evenhand.allocator.state.records import Client, Entry
from evenhand.model.reasons import Reason

# Each turn adds this fraction of what an entry has so far, so that a count of millions takes few turns.
_TURNS_PER_DOUBLING = 8


class HeldBack(NamedTuple):
    """`tasks` is infinite for an entry without a count."""

    tasks: float
    reasons: Sequence[Reason]


def held_back(ledger: Ledger, entries: Iterable[Entry]) -> Generator[None, None, dict[Entry, HeldBack]]:
    """Each piece of work is some ten microseconds."""
    for slot in list(ledger.keeping):
        ledger.let_go(slot)
    found: dict[Entry, HeldBack] = {}
    rivals, reasons = list[Entry](), _Reasons(ledger)
    for entry in entries:
        client, need = entry.client, _unpaid_need(ledger, entry)
        if entry.is_open and not client.subscription.suppressed and ledger.placer.fits_an_empty_agent(entry):
            if causes := (yield from reasons.against(entry, need)):
                found[entry] = HeldBack((entry.count - entry.offered) * entry.size, causes)
            elif limits_of(client) and entry.demand and entry.demand.count and _counts_in_full(ledger, entry):
                rivals.append(entry)
        yield
    left_over = yield from _share_limits(ledger, rivals)
    reasons = _Reasons(ledger)
    for entry, tasks in left_over.items():
        causes = yield from reasons.against(entry, ledger.placer.least_whole(entry))
        found[entry] = HeldBack(tasks * entry.size, causes)
    return found


def _counts_in_full(ledger: Ledger, entry: Entry) -> bool:
    return not any(ledger.roles.by_name[name].reservation for name in entry.client.role.lineage)


def _share_limits(ledger: Ledger, entries: Sequence[Entry]) -> Generator[None, None, dict[Entry, float]]:
    """Entries take what their limits leave in turns. Gives the tasks for which nothing is left."""
    turns, left_over = deque((entry, 0) for entry in entries), {}
    while turns:
        entry, taken = turns.popleft()
        role, need, left = entry.client.role, ledger.placer.least_whole(entry), int(entry.count) - entry.offered - taken
        allowed = min(times(need, room_under(each, role, entry.preemptible)) for each in limits_of(entry.client))
        units = min(left, allowed, 1 + taken // _TURNS_PER_DOUBLING)
        if not units:
            left_over[entry] = float(left)
        else:
            # Only what a limit names, or a huge count of anything else could overflow its lane.
            amount = units * (need & _limited_lanes(ledger, entry.client))
            ledger.quota.charge(entry.client, amount, amount, entry.preemptible)
            if units < left:
                turns.append((entry, taken + units))
        yield
    return left_over


def _unpaid_need(ledger: Ledger, entry: Entry) -> Vector:
    """The least that one more task adds to its role's consumption, which has its reservations already."""
    paid = sum(ledger.roles.by_name[name].reservation for name in entry.client.role.lineage)
    return excess(ledger.placer.least_whole(entry), paid)


def _limited_lanes(ledger: Ledger, client: Client) -> int:
    lanes = 0
    for limit in limits_of(client):
        lanes |= lanes_of(ledger.codec.lanes.unlimited - limit.limit)
    return lanes


class _Reasons:
    """Good until the books next change."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._known: dict[object, list[Reason]] = {}

    def against(self, entry: Entry, need: Vector) -> Generator[None, None, list[Reason]]:
        client, least = entry.client, self._ledger.placer.least_whole(entry)
        if (
            key := (client.role, client.member_limits, need, least, entry.preemptible, entry.is_too_long)
        ) not in self._known:
            self._known[key] = list(self._work_out(entry, need))
            # Naming a guarantee looks at every role.
            for _ in range(len(self._ledger.roles.by_name) // 100 if self._known[key] else 0):
                yield
        return self._known[key]

    def _work_out(self, entry: Entry, need: Vector) -> Iterator[Reason]:
        ledger, quota, client, role = self._ledger, self._ledger.quota, entry.client, entry.client.role
        yield from policy_reasons(ledger, entry)
        free = lane_max(ledger.placer.free_beside_guarantees(entry), need)
        if (allowance := quota.allowance(role, free, entry.preemptible)) is not None and not fits(need, allowance):
            yield from limit_reasons(ledger, client, role.limiters, need, entry.preemptible)
            if not (entry.preemptible and quota.may_borrow(role)):
                yield from guarantee_reasons(ledger, role, need, free, has_room=False)
        yield from limit_reasons(ledger, client, client.member_limits, ledger.placer.least_whole(entry), False)
