"""Resources in the allocator's own form: a packed vector, with ports and reservations beside it."""

import functools
from collections.abc import Iterable, Mapping, Sequence

from evenhand.allocator.resources.vectors import MAX_LANES, Lanes, Vector, fits, lane_min
from evenhand.model.errors import invalid
from evenhand.model.ranges import Ranges
from evenhand.model.resources import NOTHING, Resources, assemble

_CACHED_VALUES = 4096
_UNRESERVED: "Mapping[str, Bundle]" = {}


class Bundle:
    """Immutable. `vector` and `members` (ranges and sets) are the unreserved part; `total` counts everything."""

    __slots__ = ("members", "reserved", "total", "unpacked", "vector")

    def __init__(
        self, vector: Vector, members: Resources = NOTHING, reserved: "Mapping[str, Bundle]" = _UNRESERVED
    ) -> None:
        self.vector = vector
        self.members = members
        self.reserved = reserved
        self.unpacked: Resources | None = None
        self.total: Vector = vector + sum(part.vector for part in reserved.values()) if reserved else vector

    def contains(self, other: "Bundle") -> bool:
        return self is other or (
            fits(other.vector, self.vector)
            and (other.members is NOTHING or self.members.contains(other.members))
            and all(self.reserved.get(role, EMPTY).contains(part) for role, part in other.reserved.items())
        )

    def __add__(self, other: "Bundle") -> "Bundle":
        if not self.total:
            return other
        reserved = self.reserved
        if other.reserved:
            added = {role: reserved.get(role, EMPTY) + part for role, part in other.reserved.items()}
            reserved = {**reserved, **added}
        members = self.members if other.members is NOTHING else self.members + other.members
        return Bundle(self.vector + other.vector, members, reserved)

    def __sub__(self, other: "Bundle") -> "Bundle":
        """`other` must be contained in this one."""
        if self.total == other.total:
            return EMPTY
        reserved = self.reserved
        if other.reserved:
            left = {role: part - other.reserved.get(role, EMPTY) for role, part in reserved.items()}
            reserved = {role: part for role, part in left.items() if part.total}
        members = self.members if other.members is NOTHING else (self.members - other.members) or NOTHING
        return Bundle(self.vector - other.vector, members, reserved)

    def usable_by(self, lineage: Sequence[str]) -> "Bundle":
        """Without the reservations of roles outside `lineage`."""
        usable = {role: self.reserved[role] for role in lineage if role in self.reserved}
        return self if len(usable) == len(self.reserved) else Bundle(self.vector, self.members, usable)


EMPTY = Bundle(0)


class Need:
    """What one task needs, reserved or not: `named` exactly, and `ports` more ports of any number."""

    __slots__ = ("is_plain", "named", "ports", "vector")

    def __init__(self, named: Bundle, ports: int) -> None:
        self.named = named
        self.ports = ports
        self.vector: Vector = named.vector + ports * 1000
        # Whether it fits wherever its vector does.
        self.is_plain = named.members is NOTHING


class Codec:
    """Converts between Resources and bundles."""

    def __init__(self, lanes: Lanes | None = None) -> None:
        self.lanes = lanes or Lanes()
        self.pack = functools.lru_cache(maxsize=_CACHED_VALUES)(self._pack)
        self._unpack_part = functools.lru_cache(maxsize=_CACHED_VALUES)(self._unpack_part_uncached)

    def learn(self, resources: Resources, total: Vector) -> bool:
        """Gives each new name in an agent's resources a lane, and tells whether there were any.

        The lanes in which the cluster's `total` has nothing go first, since their agents have left.
        """
        if self.pack(resources) is not None:
            return False
        everything, lanes = resources.flattened(), self.lanes
        names = [(name, False) for name in everything.scalars]
        names += [(name, True) for name in (*everything.ranges, *everything.sets)]
        shifts = {(name, counted): (lanes.counted if counted else lanes.scalar).get(name) for name, counted in names}
        new = [key for key, shift in shifts.items() if shift is None]
        unused = [shift for shift in lanes.unused(total) if shift not in shifts.values()]
        if len(lanes) - len(unused) + len(new) > MAX_LANES:
            raise invalid("resources", f"the cluster would have more than the maximum of {MAX_LANES} resource names")
        for name, counted in new:
            lanes.add(name, counted=counted, shift=unused.pop(0) if unused else None)
        self.pack.cache_clear()
        self._unpack_part.cache_clear()
        return True

    def need(self, resources: Resources, ports: int) -> Need | None:
        named = self.pack(resources)
        return None if named is None else Need(named, ports)

    def minimum(self, alternatives: Iterable[Mapping[str, int]]) -> tuple[Vector, ...]:
        """The alternatives that some agent could meet. No alternative at all admits anything."""
        shifts = self.lanes.counted | self.lanes.scalar
        wanted = [{name: amount for name, amount in each.items() if amount} for each in alternatives] or [{}]
        return tuple(
            sum(amount << shifts[name] for name, amount in each.items())
            for each in wanted
            if each.keys() <= shifts.keys()
        )

    def unpack(self, bundle: Bundle) -> Resources:
        if bundle.unpacked is None:
            bundle.unpacked = self._unpack_part(bundle.vector, bundle.members)
            if bundle.reserved:
                reserved = {role: self.unpack(part) for role, part in bundle.reserved.items()}
                bundle.unpacked += assemble({}, {}, {}, reserved)
        return bundle.unpacked

    def draw(self, source: Bundle, need: Need, lineage: Sequence[str]) -> Bundle | None:
        """What `need` takes of `source`: reservations along `lineage` first, and the lowest ports."""
        if not source.reserved:
            if not fits(need.vector, source.vector):
                return None
            if need.is_plain and not need.ports:
                return need.named
            return self._draw_members(source, need)
        parts = [(role, source.reserved[role]) for role in lineage if role in source.reserved]
        return self._draw_across([*parts, ("", source)], need)

    def _draw_members(self, source: Bundle, need: Need) -> Bundle | None:
        named = need.named.members
        if not source.members.contains(named):
            return None
        if not need.ports:
            return need.named
        return Bundle(need.vector, named + as_ports((source.members.ports - named.ports).lowest(need.ports)))

    def _draw_across(self, parts: Sequence[tuple[str, Bundle]], need: Need) -> Bundle | None:
        amounts = need.named.vector - self._count(need.named.members)
        named, ports = need.named.members, need.ports
        taken: dict[str, Bundle] = {}
        for role, part in parts:
            vector = lane_min(amounts, part.vector)
            members = named - (named - part.members)
            any_ports = (part.members.ports - members.ports).lowest(ports)
            amounts, named, ports = amounts - vector, named - members, ports - any_ports.size
            members = (members + as_ports(any_ports)) or NOTHING
            if vector or members:
                taken[role] = Bundle(vector + self._count(members), members)
        if amounts or named or ports:
            return None
        unreserved = taken.pop("", EMPTY)
        return Bundle(unreserved.vector, unreserved.members, taken)

    def _pack(self, resources: Resources) -> Bundle | None:
        """None if it names something that has no lane."""
        lanes = self.lanes
        if resources.scalars.keys() - lanes.scalar or (resources.ranges.keys() | resources.sets) - lanes.counted.keys():
            return None
        reserved = {}
        for role, part in resources.reserved.items():
            if (packed := self._pack(part)) is None:
                return None
            reserved[role] = packed
        members = assemble({}, dict(resources.ranges), dict(resources.sets), {}) or NOTHING
        return Bundle(lanes.pack(resources.scalars) + self._count(members), members, reserved)

    def _count(self, members: Resources) -> Vector:
        sizes = [(name, spans.size) for name, spans in members.ranges.items()]
        sizes += [(name, len(names)) for name, names in members.sets.items()]
        return sum(size * 1000 << self.lanes.counted[name] for name, size in sizes)

    def _unpack_part_uncached(self, vector: Vector, members: Resources) -> Resources:
        return assemble(self.lanes.unpack(vector), {}, {}, {}) + members


def as_ports(ports: Ranges) -> Resources:
    return assemble({}, {"ports": ports}, {}, {}) if ports else NOTHING
