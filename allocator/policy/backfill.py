"""Offers held room to other demand, where that does not delay the hold or the demand is ahead of it."""

import itertools
import math
from collections.abc import Sequence
from operator import attrgetter

from evenhand.allocator.budget import Budget
from evenhand.allocator.policy.holds import Holds
from evenhand.allocator.policy.openings import goes_by_limits, is_backlog
from evenhand.allocator.policy.rounds import Round
from evenhand.allocator.resources.bundles import Bundle
from evenhand.allocator.resources.devices import largest_task
from evenhand.allocator.resources.vectors import Vector, fits, with_gpus
from evenhand.allocator.state.ledger import Ledger
from evenhand.allocator.state.plan import Line
from evenhand.allocator.state.quota import limits_of
from evenhand.allocator.state.records import Agent, Allocation, Entry, Grant, HoldSlot
from evenhand.model.holds import HoldState

_GUESS = attrgetter("guess")
# A guess does not count if the owner's longest tasks would put the hold off by more than this.
_LONGEST_PUT_OFF_SECONDS = 86400.0


class Backfill:
    """One pass: first what is ahead of a hold, and then the rest, shortest first. Ties go by the one order."""

    def __init__(self, ledger: Ledger, holds: Holds, search: Round, budget: Budget) -> None:
        self._ledger = ledger
        self._holds = holds
        self._round = search
        self._whole_budget, self._budget = budget, budget.part()
        # The entries whose turn has come, so that all who follow are behind them.
        self._passed: set[Entry] = set()
        self._grants: list[Grant] = []
        self._most_free: Vector | None = None
        # What one task could have on each slot's agents, until room next changes hands.
        self._rooms: dict[HoldSlot, set[Vector]] = {}

    def run(self, entries: Sequence[Entry]) -> list[Grant]:
        entries = [each for each in entries if each.position is not None and each.client.enabled and each.is_open]
        if wanting := {entry for entry in self._round.resume(entries) if self._slots_of_use(entry)}:
            behind = self._serve_ahead(entries, wanting)
            # With a budget of its own, so that every pass settles some.
            self._budget = self._whole_budget.part()
            for _, alike in itertools.groupby(sorted(behind, key=_GUESS), key=_GUESS):
                self._serve_behind(list(alike))
        return self._grants

    def _serve_ahead(self, entries: Sequence[Entry], wanting: set[Entry]) -> list[Entry]:
        """Returns those that are behind every hold whose room they could use."""
        holders, behind = {slot.hold.entry for slot in self._holds.waiting}, []
        taking_part = [entry for entry in entries if entry in wanting or entry in holders]
        with Line(self._ledger, taking_part, self._budget) as line:
            while wanting and self._has_budget() and (entry := line.first()):
                self._passed.add(entry)
                if entry in wanting and not any(self._is_ahead(entry, each) for each in self._slots_of_use(entry)):
                    behind.append(entry)
                elif entry in wanting and self._try(entry):
                    continue
                wanting.discard(entry)
                line.drop(entry)
        return behind

    def _serve_behind(self, entries: Sequence[Entry]) -> None:
        if len(entries) == 1:
            # That is the usual case, and it needs no line.
            while self._has_budget() and self._try(entries[0]):
                pass
            return
        with Line(self._ledger, entries, self._budget) as line:
            while self._has_budget() and (entry := line.first()):
                if not self._try(entry):
                    line.drop(entry)

    def _has_budget(self) -> bool:
        if not self._budget.allows_more():
            self._round.cut_short()
        return not self._budget.is_spent

    def _try(self, entry: Entry) -> bool:
        if entry.is_open and (grant := self._offer(entry)):
            self._grants.append(grant)
            return True
        self._round.note_tried(entry)
        return False

    def _slots_of_use(self, entry: Entry) -> list[HoldSlot]:
        """Others' slots whose room, on their agent or under a limit, may be all that the entry lacks."""
        task, need, limits = entry.need.vector, entry.whole, limits_of(entry.client)
        if entry.is_gang and not self._ledger.pool.reservations and not fits(need, self._free_or_kept()):
            return []
        short = {limit for limit in limits if not fits(limit.consumption + limit.held_back + need, limit.limit)}
        return [
            slot
            for slot in self._budget.over(self._holds.waiting)
            if slot.hold.entry is not entry
            and (
                self._has_room_for_a_task(slot, task)
                or (limits and not short.isdisjoint(limits_of(slot.hold.entry.client)))
            )
        ]

    def _has_room_for_a_task(self, slot: HoldSlot, need: Vector) -> bool:
        if (rooms := self._rooms.get(slot)) is None:
            rooms = self._rooms[slot] = {_for_one_task(agent, kept) for agent, kept in slot.kept.items() if kept.total}
        for room in rooms:  # noqa: SIM110 - runs for every entry and slot, and any() is slower
            if fits(need, room):
                return True
        return False

    def _free_or_kept(self) -> Vector:
        """No offer adds to it, so it is worked out once."""
        if self._most_free is None:
            kept = (each.vector for slot in self._holds.waiting for each in self._budget.over(slot.kept).values())
            self._most_free = self._ledger.pool.free + sum(kept)
        return self._most_free

    def _offer(self, entry: Entry) -> Grant | None:
        ledger = self._ledger
        slots = self._slots_of_use(entry)
        lenders = [slot for slot in slots if self._may_borrow(entry, slot)]
        usable = [slot for slot in slots if slot in lenders or self._may_use(entry, slot)]
        if not usable:
            return None
        own = [slot for slot in self._holds.slots_of(entry) if slot in self._holds.waiting]
        for slot in (*usable, *own):
            self._budget.count_change(len(slot.kept) or 1)
            ledger.let_go(slot)
        grant = None
        self._rooms.clear()
        if room := ledger.placer.fit(entry, entry.preemptible):
            grant = ledger.offer(entry, room, lenders)
        for slot in (*usable, *own):
            if room and room.keys() & (slot.compared or slot.places):
                self._holds.expect_again(slot)
            self._holds.keep(slot)
        if grant:
            self._holds.end_unwanted(self._holds.slots_of(entry))
        return grant

    def _may_use(self, entry: Entry, slot: HoldSlot) -> bool:
        left = slot.until - self._ledger.now
        if self._is_ahead(entry, slot) or self._ledger.now + entry.time_limit <= slot.until:
            return True
        return entry.guess <= left and self._can_afford_a_guess(entry, slot) and not self._belies_its_guess(entry, slot)

    def _can_afford_a_guess(self, entry: Entry, slot: HoldSlot) -> bool:
        now, limit = self._ledger.now, entry.time_limit
        if slot.hold.state is HoldState.FIRM or (goes_by_limits(slot) and limit < math.inf):
            return False
        at_worst = min(limit, entry.client.member.account.run_times.longest_lately(now))
        return now + at_worst <= slot.until + _LONGEST_PUT_OFF_SECONDS

    def _belies_its_guess(self, entry: Entry, slot: HoldSlot) -> bool:
        """Whether the last task in the hold's way is its owner's, and has put the hold off or is like its backlog."""
        now, kind = self._ledger.now, (entry.need.vector, entry.time_limit)
        for each in self._budget.over(slot.awaited):
            if each.client.member is entry.client.member and each.is_booked and each.guessed_end(now) >= slot.until:
                has_put_off = isinstance(each, Allocation) and slot.since < each.started_at < now - each.guess
                if has_put_off or (is_backlog(entry) and (each.bundle.total, each.time_limit) == kind):
                    return True
        return False

    def _is_ahead(self, entry: Entry, slot: HoldSlot) -> bool:
        holder = slot.hold.entry
        if slot.overdue:
            return self._ledger.quota.is_owed(entry) and not self._ledger.quota.is_owed(holder)
        return holder not in self._passed

    def _may_borrow(self, entry: Entry, slot: HoldSlot) -> bool:
        """A loan must be recallable, so none goes towards a guarantee. None is made once the hold is due."""
        is_loan = entry.preemptible and not self._ledger.quota.is_owed(entry) and not self._is_ahead(entry, slot)
        return is_loan and slot.until > self._ledger.now


def _for_one_task(agent: Agent, kept: Bundle) -> Vector:
    amounts = agent.free.total + kept.total
    return with_gpus(amounts, largest_task(agent.free.all_devices + kept.all_devices)) if agent.has_gpus else amounts
