"""Offers held room to other demand, where that does not delay the hold or the demand is ahead of it."""

import math
from collections.abc import Sequence

from evenhand.allocator.budget import Budget
from evenhand.allocator.policy.holds import Holds, goes_by_limits
from evenhand.allocator.policy.openings import is_backlog
from evenhand.allocator.policy.rounds import Round
from evenhand.allocator.resources.vectors import fits, overlap
from evenhand.allocator.state.ledger import Ledger
from evenhand.allocator.state.plan import Line
from evenhand.allocator.state.quota import limits_of
from evenhand.allocator.state.records import Entry, Grant, HoldSlot
from evenhand.model.holds import HoldState


class Backfill:
    """One pass, in the one order."""

    def __init__(self, ledger: Ledger, holds: Holds, search: Round, budget: Budget) -> None:
        self._ledger = ledger
        self._holds = holds
        self._round = search
        self._budget = budget
        # The entries whose turn has come, so that all who follow are behind them.
        self._passed: set[Entry] = set()
        # Some entries are left for another pass.
        self.was_cut_short = False

    def run(self, entries: Sequence[Entry]) -> list[Grant]:
        holders = {slot.hold.entry for slot in self._holds.waiting}
        entries = [each for each in entries if each.position is not None and each.client.enabled and each.is_open]
        wanting = {entry for entry in self._round.resume(entries) if self._slots_of_use(entry)}
        grants: list[Grant] = []
        if wanting:
            taking_part = [entry for entry in entries if entry in wanting or entry in holders]
            with Line(self._ledger, taking_part, self._budget) as line:
                while wanting and self._budget.allows_more() and (entry := line.first()):
                    self._passed.add(entry)
                    if entry in wanting and entry.is_open and (grant := self._offer(entry)):
                        grants.append(grant)
                    else:
                        self._round.note_tried(entry)
                        wanting.discard(entry)
                        line.drop(entry)
        self.was_cut_short = bool(wanting) or self._round.end()
        return grants

    def _slots_of_use(self, entry: Entry) -> list[HoldSlot]:
        """Others' slots whose room, on their agent or under a limit, may be all that the entry lacks."""
        need, limits = entry.need.vector, limits_of(entry.client)
        short = {limit for limit in limits if not fits(limit.consumption + limit.held_back + need, limit.limit)}
        return [
            slot
            for slot in self._budget.over(self._holds.waiting)
            if slot.hold.entry is not entry
            and (
                (slot.agent and slot.kept.total and fits(need, slot.agent.free.total + slot.kept.total))
                or (limits and not short.isdisjoint(limits_of(slot.hold.entry.client)))
            )
        ]

    def _offer(self, entry: Entry) -> Grant | None:
        ledger = self._ledger
        slots = self._slots_of_use(entry)
        lenders = [slot for slot in slots if self._may_borrow(entry, slot)]
        usable = [slot for slot in slots if slot in lenders or self._may_use(entry, slot)]
        if not usable:
            return None
        own = [slot for slot in self._holds.slots_of(entry) if slot in self._holds.waiting]
        for slot in (*usable, *own):
            self._budget.count_change()
            ledger.let_go(slot)
        grant = None
        if room := ledger.placer.fit(entry, entry.preemptible):
            lender = next((slot for slot in lenders if slot.agent is room[0]), lenders[0] if lenders else None)
            grant = ledger.offer(entry, *room, lender.hold.entry if lender else None)
        for slot in (*usable, *own):
            if grant and slot.agent is grant.agent:
                self._holds.expect_again(slot)
            self._holds.keep(slot)
        if grant:
            self._holds.end_unwanted(self._holds.slots_of(entry))
        return grant

    def _may_use(self, entry: Entry, slot: HoldSlot) -> bool:
        return self._is_ahead(entry, slot) or self._ledger.now + self._run_time(entry, slot) <= slot.until

    def _run_time(self, entry: Entry, slot: HoldSlot) -> float:
        """The guess where the hold can afford a wrong one, and otherwise the time limit."""
        limit = entry.time_limit
        is_strict = slot.hold.state is HoldState.FIRM or (goes_by_limits(slot) and limit < math.inf)
        return limit if is_strict or (is_backlog(entry) and self._waits_for_its_like(entry, slot)) else entry.guess

    def _waits_for_its_like(self, entry: Entry, slot: HoldSlot) -> bool:
        """Whether a task like the entry's is the last in the hold's way. A later one would hardly end before it."""
        return any(
            (each.client.member, each.bundle.total, each.time_limit)
            == (entry.client.member, entry.need.vector, entry.time_limit)
            and each.is_booked
            and each.guessed_end(self._ledger.now) >= slot.until
            for each in self._budget.over(slot.awaited)
        )

    def _is_ahead(self, entry: Entry, slot: HoldSlot) -> bool:
        holder = slot.hold.entry
        if slot.overdue:
            return self._is_owed(entry) and not self._is_owed(holder)
        return holder not in self._passed

    def _may_borrow(self, entry: Entry, slot: HoldSlot) -> bool:
        """A loan must be recallable, so none goes towards a guarantee. None is made once the hold is due."""
        is_loan = entry.preemptible and not self._is_owed(entry) and not self._is_ahead(entry, slot)
        return is_loan and slot.until > self._ledger.now

    def _is_owed(self, entry: Entry) -> bool:
        return overlap(self._ledger.quota.claim(entry.client.role), entry.need.vector)
