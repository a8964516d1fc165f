"""Runs the policies that look at waiting demand as a whole, no more often than their cost allows."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from evenhand.allocator.budget import Budget
from evenhand.allocator.policy.backfill import Backfill
from evenhand.allocator.policy.hold_planner import HoldPlanner
from evenhand.allocator.policy.holds import Holds
from evenhand.allocator.policy.preemption import Preemption
from evenhand.allocator.policy.rounds import Round
from evenhand.allocator.state.ledger import Ledger
from evenhand.allocator.state.records import Agent, Entry, Grant, Subscription

_ENTRIES_PER_CLIENT = 100
# Shared equally between the clients that have demand, with at least one each.
_ENTRIES_PER_REVIEW = 5000

_PAUSE_SECONDS = 0.25
# Evictions are urgent, and may have more of the caller's time than holds.
_TIME_FOR_EVICTIONS, _TIME_FOR_HOLDS = 0.1, 0.02


@dataclass(frozen=True, slots=True)
class ReviewSettings:
    hold_after_seconds: float
    hold_for_seconds: float
    min_runtime_seconds: float


class Reviews:
    def __init__(self, ledger: Ledger, settings: ReviewSettings) -> None:
        self._ledger = ledger
        self.settings = settings
        self.holds = Holds(ledger)
        self.preemption = Preemption(ledger, self.holds, settings.min_runtime_seconds)
        self._planner = HoldPlanner(ledger, self.holds, settings.hold_after_seconds, settings.hold_for_seconds)
        # Something has happened since the last review.
        self._is_dirty = False
        self._paused_until = -math.inf
        self._due_at = math.inf
        # The demand that the next cycle is to try on held room.
        self._to_backfill: list[Entry] = []
        self._backfill_round = Round()
        self._was_cut_short = False

    @property
    def next_at(self) -> float:
        has_subject = self._ledger.demand.asking or self.holds.waiting or self.holds.evicting
        return max(self._paused_until, -math.inf if self._is_dirty else self._due_at) if has_subject else math.inf

    @property
    def has_work(self) -> bool:
        """For the next cycle."""
        return self.holds.is_dirty or bool(self._to_backfill or self.holds.to_borrow)

    def note_change(self, only: Subscription | None = None) -> None:
        """Of agents or demand, after which some holds may have to end."""
        self._is_dirty = True
        if self.holds.waiting or self.holds.evicting:
            slots = self.holds.slots
            self.holds.end_unwanted(
                [each for each in slots if each.hold.entry.client.subscription is only] if only else slots
            )

    def note_new_bounds(self) -> None:
        self.note_change()
        self.holds.mark_dirty()

    def note_acceptance(self, offers: Sequence[Grant], results: Sequence[object]) -> None:
        self._is_dirty = True
        self.holds.note_answer(offers, results)

    def make_way_on(self, agent: Agent) -> None:
        """For a task that runs already. The next cycle gathers again."""
        self._is_dirty = True
        for slot in agent.kept_for:
            self._ledger.let_go(slot)
            self.holds.mark_dirty()

    def review(self) -> None:
        now, holds = self._ledger.now, self.holds
        self.note_change()
        self._is_dirty = False
        holds.note_withdrawn_offers()
        holds.end_spent_evictions()
        for_evictions, for_holds = Budget(), Budget()
        entries = open_entries(self._ledger, for_holds)
        self._due_at = min(self._planner.review(entries, for_holds), self.preemption.review(entries, for_evictions))
        self._to_backfill = entries if holds.waiting else []
        if not self._to_backfill:
            self._backfill_round.end_search()
        pause = for_evictions.pause_seconds(_TIME_FOR_EVICTIONS) + for_holds.pause_seconds(_TIME_FOR_HOLDS)
        self._paused_until = now + max(_PAUSE_SECONDS, pause)

    def run_cycle(self, max_steps: int) -> list[Grant]:
        """Holds come first for what has been freed, and then the demand that may use their room."""
        ledger, holds = self._ledger, self.holds
        # A cycle that only follows a review must not bring on the next, which would bring on the next such cycle.
        self._is_dirty |= bool(ledger.pool.grown or ledger.waiting.runnable)
        # Gathering wakes what has been tried, so a cycle that gathered for each of its parts might never end.
        goes_on, self._was_cut_short = self._was_cut_short and not ledger.pool.grown, True
        grants = holds.gather() if holds.is_dirty or (not goes_on and (holds.waiting or holds.evicting)) else []
        if holds.to_borrow:
            grants += ledger.run_cycle(range(max_steps), owed_only=True)
            if ledger.waiting.has_owed:
                return grants
            grants += holds.borrow()
        if self._to_backfill:
            entries, self._to_backfill, budget = self._to_backfill, [], Budget()
            grants += Backfill(ledger, holds, self._backfill_round, budget).run(entries)
            self._is_dirty |= self._backfill_round.end_search()
            self._paused_until = max(self._paused_until, ledger.now + budget.pause_seconds(_TIME_FOR_HOLDS))
        self._is_dirty |= bool(grants)
        grants += ledger.run_cycle(range(max_steps))
        self._was_cut_short = bool(ledger.waiting.runnable)
        return grants


def open_entries(ledger: Ledger, budget: Budget) -> list[Entry]:
    """The shaped demand that could run, or its front. None while tasks may be missing, as shares are then not known."""
    asking, entries = budget.over(ledger.demand.asking), list[Entry]()
    most = _most_each([min(client.unfinished_entries, _ENTRIES_PER_CLIENT) for client in asking])
    for client in asking if ledger.quota.usage_known else ():
        shaped = (each for each in client.entries if each.may_fit and each.shape_class.need and each.is_open)
        entries += itertools.islice((each for each in shaped if not each.is_too_long), most)
    return budget.over(entries)


def _most_each(counts: list[int]) -> int:
    """What those with few entries leave of their part goes to the others."""
    left = _ENTRIES_PER_REVIEW
    for done, count in enumerate(sorted(counts) if sum(counts) > left else ()):
        if count > (part := left // (len(counts) - done)):
            return max(1, part)
        left -= count
    return _ENTRIES_PER_CLIENT
