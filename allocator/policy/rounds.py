"""Lets a search through the waiting demand go on where the last review's budget stopped it."""

from collections.abc import Iterable

from evenhand.allocator.budget import Budget
from evenhand.allocator.state.records import Client, Entry


class Round:
    """Each entry is tried once. Once a client has been tried, its new entries wait, so that every round ends."""

    def __init__(self) -> None:
        self.tried_clients: set[Client] = set()
        self._admitted: set[Entry] = set()
        self._untried: set[Entry] = set()
        self._has_postponed = self._is_cut_short = False
        # Whether the last search left entries for another.
        self.has_more = False

    def resume(self, entries: Iterable[Entry]) -> set[Entry]:
        """Returns those that are still to be tried."""
        present = set(entries)
        new = {entry for entry in present - self._admitted if entry.client not in self.tried_clients}
        self._admitted = self._admitted & present | new
        self._untried = self._untried & present | new
        self._has_postponed = len(self._admitted) < len(present)
        return set(self._untried)

    def note_tried(self, entry: Entry) -> None:
        self._untried.discard(entry)
        self.tried_clients.add(entry.client)

    def may_try(self, entry: Entry, budget: Budget) -> bool:
        """If so, it counts as tried."""
        if entry not in self._untried:
            return False
        if not budget.allows_more():
            self.cut_short()
            return False
        self.note_tried(entry)
        return True

    def cut_short(self) -> None:
        self._is_cut_short = True

    def end_search(self) -> bool:
        """The round ends with it, unless it was cut short. Returns `has_more`."""
        self.has_more = self._is_cut_short or self._has_postponed
        if not self._is_cut_short:
            self.tried_clients, self._admitted, self._untried = set(), set(), set()
        self._has_postponed = self._is_cut_short = False
        return self.has_more
