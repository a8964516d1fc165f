"""The exact, immutable value that agents have, offers hold and tasks use."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import TypeVar

from evenhand.model.amounts import (
    MAX_NAMES,
    MAX_UNITS,
    SCALAR_NAMES,
    canonical_name,
    checked_amounts,
    display_order,
    format_amount,
    parse_amount,
)
from evenhand.model.checks import check_name
from evenhand.model.errors import invalid, quoted
from evenhand.model.gpus import WHOLE_GPU, check_task_gpus
from evenhand.model.ranges import Ranges
from evenhand.model.resource_text import Item, read_items
from evenhand.model.roles import check_role

MAX_PORT = 65535
MAX_PIECES = 4096

_Value = TypeVar("_Value")


class Resources:
    """Scalars in thousandths, ranges and sets, plus further resources reserved for roles.

    Build one with `Resources.of(cpus=1, mem="2Gi")` or `Resources.parse("cpus:1;mem:2Gi")`. Memory and disk
    count in MiB. Empty entries are dropped, so equal values compare and hash alike.
    """

    __slots__ = ("_hash", "_ranges", "_reserved", "_scalars", "_sets")

    _scalars: dict[str, int]
    _ranges: dict[str, Ranges]
    _sets: dict[str, frozenset[str]]
    _reserved: "dict[str, Resources]"
    _hash: int | None

    def __new__(
        cls,
        *,
        scalars: Mapping[str, int] | None = None,
        ranges: Mapping[str, Ranges] | None = None,
        sets: Mapping[str, Iterable[str]] | None = None,
        reserved: "Mapping[str, Resources] | None" = None,
    ) -> "Resources":
        resources = assemble(
            _without_empty(checked_amounts(scalars or {})),
            _checked_by_name(ranges or {}, _checked_ranges),
            _checked_by_name({name: list(members) for name, members in (sets or {}).items()}, _checked_set),
            _checked_reservations(reserved or {}),
        )
        _check_one_kind_per_name(resources)
        return resources

    @staticmethod
    def of(**amounts: str | float) -> "Resources":
        """Scalars in whole units or as text: `Resources.of(cpus=0.5, mem="8Gi")`."""
        return Resources(scalars={name: parse_amount(canonical_name(name), value) for name, value in amounts.items()})

    @staticmethod
    def parse(text: str) -> "Resources":
        """Reads `cpus:4;mem:8Gi;ports:[31000-32000];cpus(ads):2`. Repeated entries add up."""
        total = functools.reduce(operator.add, map(_from_item, read_items(text)), NOTHING)
        for part in total._reserved.values():
            checked_amounts(part._scalars)
        return Resources(scalars=total._scalars, ranges=total._ranges, sets=total._sets, reserved=total._reserved)

    @property
    def scalars(self) -> Mapping[str, int]:
        """Unreserved amounts, in thousandths."""
        return MappingProxyType(self._scalars)

    @property
    def ranges(self) -> Mapping[str, Ranges]:
        return MappingProxyType(self._ranges)

    @property
    def sets(self) -> Mapping[str, frozenset[str]]:
        return MappingProxyType(self._sets)

    @property
    def reserved(self) -> "Mapping[str, Resources]":
        """By role, what is reserved on top of the unreserved part."""
        return MappingProxyType(self._reserved)

    @property
    def ports(self) -> Ranges:
        return self._ranges.get("ports", _NO_RANGES)

    def amount(self, name: str) -> float:
        """The unreserved scalar `name` in whole units, for display; `scalars` is exact."""
        return self._scalars.get(canonical_name(name), 0) / 1000

    def unreserved(self) -> "Resources":
        return assemble(self._scalars, self._ranges, self._sets, {}) if self._reserved else self

    def flattened(self) -> "Resources":
        """Everything, with the reservations counted as unreserved."""
        return sum(self._reserved.values(), self.unreserved())

    def contains(self, other: "Resources") -> bool:
        return self is other or (
            all(amount <= self._scalars.get(name, 0) for name, amount in other._scalars.items())
            and all(spans <= self._ranges.get(name, _NO_RANGES) for name, spans in other._ranges.items())
            and all(members <= self._sets.get(name, frozenset()) for name, members in other._sets.items())
            and all(self._reserved.get(role, NOTHING).contains(part) for role, part in other._reserved.items())
        )

    def __add__(self, other: "Resources") -> "Resources":
        if other is NOTHING or self is NOTHING:
            return self if other is NOTHING else other
        return assemble(
            _joined(self._scalars, other._scalars, operator.add),
            _joined(self._ranges, other._ranges, operator.or_),
            _joined(self._sets, other._sets, operator.or_),
            _joined(self._reserved, other._reserved, operator.add),
        )

    def __sub__(self, other: "Resources") -> "Resources":
        """What is left; an entry that reaches zero or less is dropped."""
        if other is NOTHING:
            return self
        return assemble(
            _reduced(self._scalars, other._scalars, lambda have, take: max(0, have - take)),
            _reduced(self._ranges, other._ranges, operator.sub),
            _reduced(self._sets, other._sets, operator.sub),
            _reduced(self._reserved, other._reserved, operator.sub),
        )

    def __bool__(self) -> bool:
        return bool(self._scalars or self._ranges or self._sets or self._reserved)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Resources) and (
            self._scalars == other._scalars
            and self._ranges == other._ranges
            and self._sets == other._sets
            and self._reserved == other._reserved
        )

    def __hash__(self) -> int:
        if self._hash is None:
            parts = (self._scalars, self._ranges, self._sets, self._reserved)
            self._hash = hash(tuple(frozenset(part.items()) for part in parts))
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return assemble, (self._scalars, self._ranges, self._sets, self._reserved)

    def __str__(self) -> str:
        parts = [("", self), *((f"({role})", self._reserved[role]) for role in sorted(self._reserved))]
        return ";".join(f"{name}{tag}:{text}" for tag, part in parts for name, text in part._texts())

    def __repr__(self) -> str:
        return f"Resources.parse({str(self)!r})"

    def _texts(self) -> list[tuple[str, str]]:
        texts = {name: format_amount(amount) for name, amount in self._scalars.items()}
        texts |= {name: str(spans) for name, spans in self._ranges.items()}
        texts |= {name: "{" + ",".join(sorted(members)) + "}" for name, members in self._sets.items()}
        return [(name, texts[name]) for name in sorted(texts, key=display_order)]


def assemble(
    scalars: dict[str, int],
    ranges: dict[str, Ranges],
    sets: dict[str, frozenset[str]],
    reserved: dict[str, Resources],
) -> Resources:
    """Resources from parts known to be valid and without empty entries, which it takes over unchecked."""
    resources = object.__new__(Resources)
    resources._scalars = scalars
    resources._ranges = ranges
    resources._sets = sets
    resources._reserved = reserved
    resources._hash = None
    return resources


NOTHING = assemble({}, {}, {}, {})
_NO_RANGES = Ranges()


def check_request(field: str, resources: Resources) -> None:
    """What a task or a shape asks for names no reservation: the master picks them."""
    if not isinstance(resources, Resources):
        raise invalid(field, f"must be Resources, such as Resources.of(cpus=1), not {quoted(resources)}")
    if resources._reserved:
        raise invalid(field, "cannot name a reservation: ask for plain amounts, and reserved ones are used first")
    if gpus := resources._scalars.get("gpus"):
        check_task_gpus(f"{field}.gpus" if field else "gpus", gpus)
    if resources._ranges or resources._sets:
        check_pieces(field, resources)


def count_gpus(resources: Resources) -> int:
    """The whole ones, reserved or not."""
    return resources.flattened().scalars.get("gpus", 0) // WHOLE_GPU


def without_gpus(resources: Resources) -> Resources:
    scalars = {name: amount for name, amount in resources._scalars.items() if name != "gpus"}
    reserved = {role: without_gpus(part) for role, part in resources._reserved.items()}
    return assemble(scalars, resources._ranges, resources._sets, _without_empty(reserved))


def check_pieces(field: str, resources: Resources) -> None:
    """Bounds what users write. An offer may be in more pieces, once tasks have taken ports from its middle."""
    pieces = {name: len(ranges.spans) for name, ranges in resources._ranges.items()}
    for name, count in (pieces | {name: len(members) for name, members in resources._sets.items()}).items():
        if count > MAX_PIECES:
            raise invalid(f"{field}.{name}", f"has {count} ranges or members; the maximum is {MAX_PIECES}")


def _joined(
    left: dict[str, _Value], right: dict[str, _Value], join: Callable[[_Value, _Value], _Value]
) -> dict[str, _Value]:
    if not left or not right:
        return left or right
    return left | {name: join(left[name], value) if name in left else value for name, value in right.items()}


def _reduced(
    left: dict[str, _Value], right: dict[str, _Value], reduce: Callable[[_Value, _Value], _Value]
) -> dict[str, _Value]:
    if not left or not right:
        return left
    return _without_empty(
        {name: reduce(value, right[name]) if name in right else value for name, value in left.items()}
    )


def _without_empty(values: Mapping[str, _Value]) -> dict[str, _Value]:
    return {name: value for name, value in values.items() if value}


def _from_item(item: Item) -> Resources:
    name, role, value = item
    if isinstance(value, int):
        part = Resources(scalars={name: value})
    elif isinstance(value, Ranges):
        part = Resources(ranges={name: value})
    else:
        part = Resources(sets={name: value})
    return part if role is None else Resources(reserved={role: part})


_Checked = TypeVar("_Checked")


def _checked_by_name(values: Mapping[str, _Value], check: Callable[[str, _Value], _Checked]) -> dict[str, _Checked]:
    if len(values) > MAX_NAMES:
        raise invalid("", f"names {len(values)} resources; the maximum is {MAX_NAMES}")
    checked: dict[str, _Checked] = {}
    for spelling, value in values.items():
        name = canonical_name(spelling)
        if name in SCALAR_NAMES:
            raise invalid(name, "must be an amount, not a range or a set")
        if name in checked:
            raise invalid(name, f"is given twice, once as {quoted(spelling)}")
        checked[name] = check(name, value)
    return _without_empty(checked)


def _checked_ranges(name: str, ranges: Ranges) -> Ranges:
    if ranges.size > MAX_UNITS:
        raise invalid(name, f"has {ranges.size} members; the maximum is {MAX_UNITS}")
    if name == "ports" and ranges and ranges.spans[-1][1] > MAX_PORT:
        raise invalid(name, f"{ranges.spans[-1][1]} is not a port: the maximum is {MAX_PORT}")
    return ranges


def _checked_set(name: str, members: list[str]) -> frozenset[str]:
    if name == "ports":
        raise invalid(name, "must be a range, such as ports:[31000-32000], not a set")
    for member in members:
        check_name(name, member)
        if member != member.strip() or any(mark in member for mark in ",;{}"):
            raise invalid(name, f"the member {quoted(member)} holds one of ,;{{}} or has a space at an end")
    return frozenset(members)


def _checked_reservations(reserved: Mapping[str, Resources]) -> dict[str, Resources]:
    if len(reserved) > MAX_NAMES:
        raise invalid("reserved", f"names {len(reserved)} roles; the maximum is {MAX_NAMES}")
    for role, part in reserved.items():
        check_role("reserved", role)
        if role == "*":
            raise invalid("reserved", "nothing can be reserved for the role *")
        if part._reserved:
            raise invalid("reserved", f"the reservation for {role} holds another reservation")
    return _without_empty(reserved)


def _check_one_kind_per_name(resources: Resources) -> None:
    kinds: dict[str, str] = {}
    for part in (resources, *resources._reserved.values()):
        for kind, names in (("an amount", part._scalars), ("a range", part._ranges), ("a set", part._sets)):
            for name in names:
                if kinds.setdefault(name, kind) != kind:
                    raise invalid(name, f"is given both as {kinds[name]} and as {kind}")
