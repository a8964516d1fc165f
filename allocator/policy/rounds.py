"""Lets a search through the waiting demand go on where the last review's budget stopped it."""

from collections.abc import Iterable

from evenhand.allocator.state.records import Client, Entry


class Round:
    """Each entry is tried once. Once a client has been tried, its new entries wait, so that every round ends."""

    def __init__(self) -> None:
        self.tried_clients: set[Client] = set()
        self._admitted: set[Entry] = set()
        self._untried: set[Entry] = set()
        self._has_postponed = False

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

    def end(self) -> bool:
        """Returns whether entries wait for the next round."""
        has_postponed, self._has_postponed = self._has_postponed, False
        self.tried_clients, self._admitted, self._untried = set(), set(), set()
        return has_postponed
