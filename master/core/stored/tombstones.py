"""The latest frameworks or agents that were removed, so that none of them comes back."""

from collections import OrderedDict
from collections.abc import Mapping

from evenhand.master.core.stored import Removal, encode

_KEPT = 10_000


class Tombstones:
    def __init__(self, prefix: str, stored: Mapping[str, Removal]) -> None:
        self._prefix = prefix
        self._kept: OrderedDict[str, Removal] = OrderedDict()
        # Dropped from memory; the next write drops them from the store.
        self._expired: list[str] = []
        for name, removal in sorted(stored.items(), key=lambda item: item[1]):
            self.add(name, removal)

    def __contains__(self, name: str) -> bool:
        return name in self._kept

    def get(self, name: str) -> Removal | None:
        return self._kept.get(name)

    def records(self, name: str, removal: Removal | None) -> dict[str, bytes | None]:
        """What to write before `add`, or with None before `discard`."""
        expired, self._expired = self._expired, []
        records: dict[str, bytes | None] = {self._prefix + each: None for each in expired if each not in self._kept}
        if removal is not None or name in self._kept:
            records[self._prefix + name] = None if removal is None else encode(removal)
        return records

    def add(self, name: str, removal: Removal) -> None:
        self._kept[name] = removal
        self._kept.move_to_end(name)
        if len(self._kept) > _KEPT:
            self._expired.append(self._kept.popitem(last=False)[0])

    def discard(self, name: str) -> None:
        self._kept.pop(name, None)
