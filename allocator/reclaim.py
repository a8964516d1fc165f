"""Takes back what preemptible tasks have borrowed, for whoever it belongs to.

docs/reference/allocation.md has the rules.
"""

import contextlib
import heapq
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from evenhand.allocator.eviction_search import Plan, Search, Tried
from evenhand.allocator.holds import HoldOutcome, Holds, penalise
from evenhand.allocator.large_tasks import hold_for_size
from evenhand.allocator.ledger import Ledger
from evenhand.allocator.records import Entry
from evenhand.allocator.victims import Outlook
from evenhand.model.holds import HoldCause

# The longest grace period that the master grants a victim, and time for the agent to report.
_EVICTION_SECONDS = 90.0

_MOST_HOLDS = 1024


class Reclaim:
    def __init__(self, ledger: Ledger, holds: Holds, min_runtime_seconds: float) -> None:
        self._ledger = ledger
        self._holds = holds
        self._min_runtime_seconds = min_runtime_seconds
        # Where a search that was cut short goes on: entries that are done, and the agents tried for the next.
        self._searched: set[Entry] = set()
        self._tried: Tried = set()
        self.steps = 0
        # The last review stopped before it had tried every claim.
        self.was_cut_short = False

    @property
    def is_at_capacity(self) -> bool:
        return len(self._holds.all) >= _MOST_HOLDS

    def review(self, now: float, entries: Sequence[Entry]) -> float:
        """`entries` is the open shaped demand. Returns when there could be more to do, if nothing else changes."""
        self.steps, self.was_cut_short = 0, False
        self._end_spent_holds(now)
        due = math.inf
        if self._could_gain(entries):
            with contextlib.closing(Outlook(self._ledger)) as outlook:
                search = Search(self._ledger, outlook, now - self._min_runtime_seconds, self._tried)
                search.foresee(self._holds)
                plans = [*search.recall_loans(self._holds), *self._claims(search, entries, now)]
            self.steps, self.was_cut_short = search.steps, search.is_long
            for plan in plans:
                self._carry_out(plan, now)
            due = now if search.is_long else search.youngest_due + self._min_runtime_seconds
            if not search.is_long:
                self._searched.clear()
                self._tried.clear()
            penalties = (entry.client.no_holds_until for entry in entries)
            due = min(due, min((time for time in penalties if time > now), default=math.inf))
        return min(due, min((hold.until for hold in self._holds.all if not hold.is_waiting), default=math.inf))

    def _could_gain(self, entries: Sequence[Entry]) -> bool:
        """Without a task to evict, only a guarantee can still claim what is held for a large task."""
        if self._ledger.preemptible.by_role or not all(hold.is_waiting for hold in self._holds.all):
            return True
        return bool(self._holds.all) and any(entry.client.role.guarantors for entry in entries)

    def _end_spent_holds(self, now: float) -> None:
        for hold in [hold for hold in self._holds.all if not hold.is_waiting]:
            if now >= hold.until:
                self._holds.end(hold, HoldOutcome.EXPIRED)
            elif not hold.still_awaited and self._ledger.doomed_tasks.keys().isdisjoint(hold.agent.tasks):
                # Its victims are gone and it is still short, so something changed meanwhile, such as a limit.
                self._holds.end(hold, HoldOutcome.UNQUALIFIED)
                penalise(hold.entry.client, now)

    def _claims(self, search: Search, entries: Sequence[Entry], now: float) -> Iterator[Plan]:
        """One task at a time, for whoever is furthest behind."""
        # Searches in vain are the costly ones, so a framework with many must not make the others wait for them all.
        failures = Counter(entry.client for entry in self._searched)

        def rank_of(entry: Entry) -> tuple[float, ...] | None:
            rank = search.rank(entry)
            return rank and (rank[0], failures[entry.client], *rank[1:])

        entries = [each for each in entries if now >= each.client.no_holds_until and each not in self._searched]
        queue = [(rank, number) for number, entry in enumerate(entries) if (rank := rank_of(entry))]
        heapq.heapify(queue)
        room = _MOST_HOLDS - len(self._holds.all)
        while queue and room > 0 and not search.is_long:
            before, number = heapq.heappop(queue)
            entry = entries[number]
            if (rank := rank_of(entry)) is None:
                continue
            if rank == before:
                if (plan := search.plan_for(entry)) is None:
                    if not search.is_spent:
                        self._searched.add(entry)
                    continue
                room -= 1
                yield plan
            heapq.heappush(queue, (rank, number))

    def _carry_out(self, plan: Plan, now: float) -> None:
        hold, until = hold_for_size(plan.entry), now + _EVICTION_SECONDS
        if plan.cause is not HoldCause.LARGE_TASK:
            if hold is not None and hold.is_waiting:
                self._holds.end(hold, HoldOutcome.SUPERSEDED)
            # It may count on room that others' victims free.
            doomed = [task for task in plan.agent.tasks if task in self._ledger.doomed_tasks]
            hold = self._holds.begin(plan.entry, plan.agent, plan.cause, now, until, [*doomed, *plan.victims])
        elif hold is not None:
            hold.until, hold.awaited = max(hold.until, until), plan.victims
        if hold is not None:
            self._holds.evict_for(hold, plan.victims)
