"""Quota and weights in Mesos' JSON, as its operator API takes them and as people save them."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from evenhand.model.amounts import MAX_NAMES, canonical_name, format_amount, parse_amount
from evenhand.model.errors import EvenhandError, invalid, quoted
from evenhand.model.roles import RoleChange, RolePolicy, check_role

_NUMBER = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)
_MAX_ENTRIES = 2 * MAX_NAMES
_MAX_KEYS = 16


class RoleReader:
    """As lenient as Mesos: it takes quoted numbers, a lone value for a list, and null for what is absent.

    `dropped` gathers what has no place here, and `notes` what was read otherwise than Mesos reads it.
    """

    def __init__(self) -> None:
        self.dropped: list[str] = []
        self.notes: list[str] = []

    def fields(self, place: str, value: object, *known: str) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise invalid(place, "is missing" if value is None else f"must be an object, not {quoted(value)}")
        if len(value) > _MAX_KEYS:
            raise invalid(place, f"has {len(value)} keys; the maximum is {_MAX_KEYS}")
        for key in value:
            if key in known or value[key] is None:
                continue
            # Mesos would ignore `limit` for `limits`, and so lift the very limit that was meant to be set.
            if close := difflib.get_close_matches(key[:64].lower(), known, n=1, cutoff=0.8):
                raise invalid(place, f"{quoted(key)} is not a known key: did you mean {close[0]}?")
            self.dropped.append(f"{place or 'the top level'}: the key {quoted(key)}")
        return {key: value[key] for key in known if value.get(key) is not None}

    def config(self, place: str, value: object) -> RoleChange:
        """A QuotaConfig, which replaces the role's whole quota."""
        config = self.fields(place, value, "role", "guarantees", "limits")
        role = read_role(place, config)
        guarantee = self._quantities(f"{place}.guarantees", config.get("guarantees", {}))
        limit = self._quantities(f"{place}.limits", config.get("limits", {}))
        for name, amount in guarantee.items():
            if amount > limit.get(name, amount):
                above = f"{format_amount(amount)} is above the limit of {format_amount(limit[name])}"
                raise invalid(f"{place}.guarantees.{name}", above)
        return _change(place, role, guarantee=guarantee, limit=limit)

    def old_quota(self, place: str, value: object) -> RoleChange:
        """A QuotaInfo or QuotaRequest, whose guarantee is also a limit."""
        quota = self.fields(place, value, "role", "guarantee", "force")
        role, where = read_role(place, quota), below(place, "guarantee")
        amounts: dict[str, int] = {}
        for spot, resource in entries(where, quota.get("guarantee"), _MAX_ENTRIES):
            name, amount = self._resource(spot, resource)
            amounts[name] = amounts.get(name, 0) + amount
        return _change(place, role, guarantee=amounts, limit=amounts)

    def weight(self, place: str, value: object) -> RoleChange:
        info = self.fields(place, value, "role", "weight")
        weight = float(_number(f"{place}.weight", info.get("weight")))
        return _change(place, read_role(place, info), weight=weight)

    def _quantities(self, place: str, value: object) -> dict[str, int]:
        # Some encoders write a protobuf map as a list of pairs.
        if isinstance(value, list):
            listed = [self.fields(*entry, "key", "value") for entry in entries(place, value, MAX_NAMES)]
            pairs = [(pair.get("key"), pair.get("value")) for pair in listed]
        elif isinstance(value, dict) and len(value) <= MAX_NAMES:
            pairs = [pair for pair in value.items() if pair[1] is not None]
        else:
            example = '{"cpus": {"value": 8}}'
            raise invalid(place, f"must be an object of up to {MAX_NAMES} resources, such as {example}")
        amounts: dict[str, int] = {}
        for spelling, scalar in pairs:
            name = self._name(place, spelling)
            if name in amounts:
                raise invalid(f"{place}.{name}", f"is given twice, once as {quoted(spelling)}")
            amounts[name] = _amount(f"{place}.{spelling}", name, scalar)
        return amounts

    def _resource(self, place: str, value: object) -> tuple[str, int]:
        extras = ("reservation", "reservations", "disk", "revocable", "shared")
        resource = self.fields(place, value, "name", "type", "scalar", "ranges", "set", "role", *extras)
        name = self._name(f"{place}.name", resource.get("name"))
        if resource.get("type") != "SCALAR":
            raise invalid(f"{place}.type", f"must be SCALAR in a quota, not {quoted(resource.get('type'))}")
        if resource.get("role", "*") != "*" or any(resource.get(extra, []) != [] for extra in extras):
            raise invalid(place, "must be a plain amount: a quota cannot name reserved, revocable or volume resources")
        return name, _amount(f"{place}.scalar", name, resource.get("scalar"))

    def _name(self, place: str, spelling: object) -> str:
        if not isinstance(spelling, str):
            raise invalid(place, f"must name a resource, not {quoted(spelling)}")
        try:
            name = canonical_name(spelling)
        except EvenhandError as error:
            raise error.within(place) from None
        if name == "ports":
            raise invalid(place, "there can be no quota on ports")
        if name != spelling:
            unit = ", in MiB" if name in ("mem", "disk") else ""
            self.notes.append(f"{place}: {spelling} is read as {name}{unit}; to Mesos it was a custom resource")
        return name


def below(place: str, key: str) -> str:
    return f"{place}.{key}" if place else key


def entries(place: str, value: object, most: int | None = None) -> Iterator[tuple[str, Any]]:
    """The members of a repeated field, each with its place."""
    members = [] if value is None else value if isinstance(value, list) else [value]
    if most is not None and len(members) > most:
        raise invalid(place, f"has {len(members)} entries; the maximum is {most}")
    return ((f"{place}[{index}]", member) for index, member in enumerate(members))


def read_role(place: str, fields: Mapping[str, Any]) -> str:
    if "role" not in fields:
        raise invalid(below(place, "role"), "is missing")
    check_role(below(place, "role"), fields["role"])
    return str(fields["role"])


def read_force(place: str, value: object) -> bool:
    force = value.get("force") if isinstance(value, dict) else None
    if not (force is None or isinstance(force, bool) or force in ("true", "false")):
        raise invalid(below(place, "force"), f"must be true or false, not {quoted(force)}")
    return force in (True, "true")


def check_listed_once(place: str, changes: Sequence[RoleChange]) -> None:
    seen: set[str] = set()
    for index, change in enumerate(changes):
        if change.name in seen:
            raise invalid(f"{place}[{index}].role", f"{quoted(change.name)} is listed twice")
        seen.add(change.name)


def write_config(role: str, policy: RolePolicy) -> dict[str, object]:
    guarantees, limits = (
        {name: {"value": amount / 1000} for name, amount in amounts.items()}
        for amounts in (policy.guarantee, policy.limit)
    )
    return {"role": role, "guarantees": guarantees, "limits": limits}


def write_scalars(amounts: Mapping[str, int]) -> list[dict[str, object]]:
    return [{"name": name, "type": "SCALAR", "scalar": {"value": amount / 1000}} for name, amount in amounts.items()]


def _change(place: str, role: str, **settings: Any) -> RoleChange:
    try:
        return RoleChange(role, **settings)
    except EvenhandError as error:
        raise (error.within(place) if place else error) from None


def _number(place: str, value: object) -> str:
    if value is None:
        raise invalid(place, "is missing")
    if isinstance(value, str | int | float) and _NUMBER.fullmatch(text := str(value).strip()):
        return text
    raise invalid(place, f"must be a number without a unit, not {quoted(value)}")


def _amount(place: str, name: str, scalar: object) -> int:
    place, value = (f"{place}.value", scalar.get("value")) if isinstance(scalar, dict) else (place, scalar)
    try:
        return parse_amount(name, _number(place, value))
    except EvenhandError as error:
        unit = " (Mesos counts it in MiB)" if name in ("mem", "disk") else ""
        raise invalid(place, error.message + unit) from None
