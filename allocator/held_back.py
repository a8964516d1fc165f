"""Which waiting demand a limit or a guarantee would stop even if there were room for it.

It leaves the quota's books charged for all the rest, so it is only for a copy that is thrown away.
"""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

from evenhand.allocator.explaining import is_open
from evenhand.allocator.ledger import Ledger
from evenhand.allocator.quota import room_under_limit
from evenhand.allocator.quota_reasons import guarantee_reasons, limit_reasons
from evenhand.allocator.records import Entry, Role
from evenhand.allocator.standing import unpaid_need
from evenhand.allocator.vectors import Vector, fits, lane_max, times
from evenhand.model.reasons import Reason, ReasonKind

# Each turn adds this fraction of what an entry has so far, so that a count of millions takes few turns.
_TURNS_PER_DOUBLING = 8


class HeldBack(NamedTuple):
    """`tasks` is infinite for an entry without a count."""

    tasks: float
    reasons: Sequence[Reason]


def held_back(ledger: Ledger, entries: Iterable[Entry]) -> Generator[None, None, dict[Entry, HeldBack]]:
    """Each piece of work is some ten microseconds."""
    found: dict[Entry, HeldBack] = {}
    rivals, reasons = list[Entry](), _Reasons(ledger)
    for entry in entries:
        client, need = entry.client, unpaid_need(ledger, entry)
        if is_open(entry) and not client.suppressed and ledger.placer.fits_an_empty_agent(entry):
            if causes := (yield from reasons.against(client.role, need, entry.preemptible)):
                found[entry] = HeldBack(entry.count - entry.offered, causes)
            elif client.role.limiters and entry.demand and entry.demand.count and _counts_in_full(ledger, entry):
                rivals.append(entry)
        yield
    left_over = yield from _share_limits(ledger, rivals)
    reasons = _Reasons(ledger)
    for entry, tasks in left_over.items():
        causes = yield from reasons.against(entry.client.role, ledger.placer.least_need(entry), entry.preemptible)
        found[entry] = HeldBack(tasks, causes)
    return found


def _counts_in_full(ledger: Ledger, entry: Entry) -> bool:
    return not any(ledger.roles.by_name[name].reservation for name in entry.client.role.lineage)


def _share_limits(ledger: Ledger, entries: Sequence[Entry]) -> Generator[None, None, dict[Entry, float]]:
    """Entries take what their limits leave in turns. Gives the tasks for which nothing is left."""
    turns, left_over = deque((entry, 0) for entry in entries), {}
    while turns:
        entry, taken = turns.popleft()
        role, need, left = entry.client.role, ledger.placer.least_need(entry), int(entry.count) - entry.offered - taken
        allowed = min(times(need, room_under_limit(each, role, entry.preemptible)) for each in role.limiters)
        units = min(left, allowed, 1 + taken // _TURNS_PER_DOUBLING)
        if not units:
            left_over[entry] = float(left)
        else:
            # Only what a limit names, or a huge count of anything else could overflow its lane.
            ledger.quota.charge(role, units * (need & _limited_lanes(role)), entry.preemptible)
            if units < left:
                turns.append((entry, taken + units))
        yield
    return left_over


def _limited_lanes(role: Role) -> int:
    unlimited = role.limiters[0].unlimited_lanes
    for limiter in role.limiters[1:]:
        unlimited &= limiter.unlimited_lanes
    return ~unlimited


class _Reasons:
    """Good until the books next change."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._known: dict[tuple[Role, Vector, bool], list[Reason]] = {}

    def against(self, role: Role, need: Vector, preemptible: bool) -> Generator[None, None, list[Reason]]:
        if (key := (role, need, preemptible)) not in self._known:
            self._known[key] = list(self._work_out(*key))
            # Naming a guarantee looks at every role.
            for _ in range(len(self._ledger.roles.by_name) // 100 if self._known[key] else 0):
                yield
        return self._known[key]

    def _work_out(self, role: Role, need: Vector, preemptible: bool) -> Iterator[Reason]:
        ledger, quota = self._ledger, self._ledger.quota
        if quota.is_on_hold(role):
            yield Reason(ReasonKind.AGENTS_AWAITED, role=role.limiters[0].name)
        free = lane_max(ledger.pool.free, need)
        if (allowance := quota.allowance(role, free, preemptible)) is not None and not fits(need, allowance):
            yield from limit_reasons(ledger, role, need, preemptible)
            if not (preemptible and quota.usage_known):
                yield from guarantee_reasons(ledger, role, need, free, has_room=False)
