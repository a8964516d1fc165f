"""Stores past use in the background, so that it outlasts the master."""

import math
from collections.abc import Mapping

from evenhand.master.core.state import Cluster
from evenhand.master.core.stored import USAGE, encode
from evenhand.master.core.stored.journal import Steps, StoredChange
from evenhand.model.errors import EvenhandError
from evenhand.model.usage import PastUse

SAVE_EVERY_SECONDS = 300.0
# So many fit one transaction of etcd, and take a millisecond or two to encode.
_RECORDS_PER_WRITE = 100
_COMPARED_PER_STEP = 500


class UsageSaver:
    """Saves a while after any time in which tasks ran. A record that has only faded is not written again.

    `stored` is by the key's name. Without `is_on`, it neither writes nor sets a timer.
    """

    def __init__(self, cluster: Cluster, stored: Mapping[str, PastUse], *, is_on: bool) -> None:
        self._cluster = cluster
        self._stored = dict(stored)
        self._is_on = is_on
        self._unsaved_since = math.inf
        self._is_saving = False

    def note_time(self) -> None:
        """To be called before the clock moves on."""
        self._unsaved_since = self._first_unsaved

    @property
    def next_save(self) -> float:
        """Infinity while a save is under way, so that they never pile up behind a slow store."""
        return math.inf if self._is_saving else self._first_unsaved + SAVE_EVERY_SECONDS

    def save(self) -> StoredChange:
        """The change that stores whatever is unsaved. It never fails: what cannot be stored is tried again later."""
        return StoredChange(USAGE, self._save(), is_bulk=True)

    @property
    def _first_unsaved(self) -> float:
        if self._is_on and self._unsaved_since == math.inf and self._cluster.allocator.has_running_tasks:
            return self._cluster.now
        return self._unsaved_since

    def _save(self) -> Steps[None]:
        if self._unsaved_since == math.inf:
            return
        self._unsaved_since, self._is_saving = math.inf, True
        try:
            yield None
            changes = yield from self._changes()
            for start in range(0, len(changes), _RECORDS_PER_WRITE):
                yield from self._write(dict(changes[start : start + _RECORDS_PER_WRITE]))
        except EvenhandError:
            self._unsaved_since = self._cluster.now
        finally:
            self._is_saving = False

    def _changes(self) -> Steps[list[tuple[str, PastUse | None]]]:
        """By name, the new record or None. Deletions come first, since a full store may still take those."""
        faded, changed = dict.fromkeys(self._stored), list[tuple[str, PastUse | None]]()
        for number, use in enumerate(self._cluster.allocator.past_use()):
            if not number % _COMPARED_PER_STEP:
                yield None
            # No role has a space in its name.
            name = f"{use.role} {use.owner}"
            faded.pop(name, None)
            if name not in self._stored or not self._has_only_faded(self._stored[name], use):
                changed.append((name, use))
        return [*faded.items(), *changed]

    def _has_only_faded(self, old: PastUse, new: PastUse) -> bool:
        left = 0.5 ** (max(0.0, new.at - old.at) / self._cluster.settings.usage_half_life_seconds)
        return all(amount <= old.usage.get(name, 0.0) * left * (1 + 1e-9) for name, amount in new.usage.items())

    def _write(self, changes: Mapping[str, PastUse | None]) -> Steps[None]:
        yield {USAGE + name: None if use is None else encode(use) for name, use in changes.items()}
        for name, use in changes.items():
            if use is None:
                del self._stored[name]
            else:
                self._stored[name] = use
