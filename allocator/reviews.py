"""Runs the policies that look at waiting demand as a whole, no more often than their cost allows."""

import itertools
import math

from evenhand.allocator.holds import Holds
from evenhand.allocator.large_tasks import LargeTasks
from evenhand.allocator.ledger import Ledger
from evenhand.allocator.reclaim import Reclaim
from evenhand.allocator.records import Entry, Grant

_ENTRIES_PER_CLIENT = 100
# Shared equally between the clients that have demand, with at least one each.
_ENTRIES_PER_REVIEW = 5000

_REST_SECONDS = 0.25
# A step takes about a microsecond. Evictions are urgent, and may have a tenth of the time; the rest gets a fiftieth.
_REST_SECONDS_PER_STEP = 0.00005
_REST_SECONDS_PER_RECLAIM_STEP = 0.00001
_STEPS_PER_ENTRY = 4
_PASSED_OVER_PER_STEP = 50


class Reviews:
    def __init__(
        self, ledger: Ledger, hold_after_seconds: float, hold_for_seconds: float, min_runtime_seconds: float
    ) -> None:
        self._ledger = ledger
        self.settings = hold_after_seconds, hold_for_seconds, min_runtime_seconds
        self.holds = Holds(ledger)
        self.large_tasks = LargeTasks(ledger, self.holds, hold_after_seconds, hold_for_seconds)
        self.reclaim = Reclaim(ledger, self.holds, min_runtime_seconds)
        # Something has happened since the last review.
        self.is_stirred = False
        self._rested_at = -math.inf
        self._due_at = math.inf

    @property
    def next_at(self) -> float:
        has_subject = self._ledger.demand.shapes or self.holds.all or self.large_tasks.watched
        return max(self._rested_at, -math.inf if self.is_stirred else self._due_at) if has_subject else math.inf

    def review(self, now: float) -> None:
        self.is_stirred = False
        self.holds.end_unwanted(self.holds.all)
        entries, looking = self._open_entries()
        self._due_at = min(self.reclaim.review(now, entries), self.large_tasks.review(now, entries))
        steps = looking + _STEPS_PER_ENTRY * len(entries) + self.large_tasks.steps
        rest = _REST_SECONDS_PER_STEP * steps + _REST_SECONDS_PER_RECLAIM_STEP * self.reclaim.steps
        self._rested_at = now + max(_REST_SECONDS, rest)

    def before_cycle(self, now: float) -> list[Grant]:
        """Holds come first for what has been freed."""
        # A cycle that only tries loans must not bring on the next review, which would bring on the next such cycle.
        self.is_stirred |= bool(self._ledger.pool.grown or self._ledger.waiting.hopeful)
        if self.large_tasks.watched and self._ledger.pool.grown:
            self.large_tasks.note_growth(now)
        grants = self.holds.gather(now) if self.holds.all else []
        if self.large_tasks.borrowers:
            grants += self.large_tasks.lend()
        return grants

    def _open_entries(self) -> tuple[list[Entry], int]:
        """With the steps that finding them took. None while tasks may be missing, since shares are then not known."""
        ledger = self._ledger
        clients = [client for role in ledger.roles.by_name.values() for client in role.clients]
        entries: list[Entry] = []
        asking = [client for client in clients if client.enabled and client.requested and client.unfinished_entries]
        most = _most_each([min(client.unfinished_entries, _ENTRIES_PER_CLIENT) for client in asking])
        for client in asking if ledger.quota.usage_known else ():
            shaped = (each for each in client.entries if each.may_fit and each.want.need and each.offered < each.count)
            entries += itertools.islice(shaped, most)
        return entries, len(clients) + sum(len(client.entries) for client in asking) // _PASSED_OVER_PER_STEP


def _most_each(counts: list[int]) -> int:
    """What those with few entries leave of their part goes to the others."""
    left = _ENTRIES_PER_REVIEW
    for done, count in enumerate(sorted(counts)):
        if count > (part := left // (len(counts) - done)):
            return max(1, part)
        left -= count
    return _ENTRIES_PER_CLIENT
