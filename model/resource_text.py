"""Reads Mesos' resource syntax: `cpus:4;mem:8Gi;ports:[31000-32000];zones:{a,b};cpus(ads):2`."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from evenhand.model.amounts import canonical_name, checked_amounts, parse_amount
from evenhand.model.errors import EvenhandError, invalid, quoted
from evenhand.model.ranges import Ranges

_LABEL = re.compile(r"(?P<name>[^():]*)(?:\((?P<role>.*?)\)\s*)?:(?P<value>.*)")
_LIFTED = re.compile(r"(?P<name>[^():]*):\s*none", re.IGNORECASE)
_SPAN = re.compile(r"(\d{1,30})(?:\s*-\s*(\d{1,30}))?", re.ASCII)


class Item(NamedTuple):
    name: str
    role: str | None
    value: int | Ranges | frozenset[str]


def read_items(text: str) -> Iterator[Item]:
    return map(_read_item, _parts(text))


def parse_amounts(text: str) -> dict[str, int]:
    """Thousandths by name, for a limit or a guarantee: `cpus:8;gpus:0`. Zeros are kept."""
    amounts: dict[str, int] = {}
    for name, role, value in read_items(text):
        if role is not None:
            raise invalid(name, "cannot name a reservation here")
        if not isinstance(value, int):
            raise invalid(name, "must be an amount here, not a range or a set")
        if name in amounts:
            raise invalid(name, "is given twice")
        amounts[name] = value
    return checked_amounts(amounts)


def parse_amount_changes(text: str) -> tuple[bool, dict[str, int | None]]:
    """Whether the text starts from nothing, and then what it sets or lifts (None), as in `cpus:8;gpus:none`.

    It starts from nothing if it is empty, or its first item is `none`.
    """
    parts = _parts(text)
    clears = not parts or parts[0].lower() == "none"
    parts = parts[clears:]
    changes: dict[str, int | None] = {**parse_amounts(";".join(itertools.filterfalse(_LIFTED.fullmatch, parts)))}
    for match in filter(None, map(_LIFTED.fullmatch, parts)):
        if (name := canonical_name(match["name"].strip())) in changes:
            raise invalid(name, "is given twice")
        changes[name] = None
    return clears, changes


def _parts(text: str) -> list[str]:
    return [part for part in map(str.strip, re.split(r"[;\r\n]", text)) if part]


def _read_item(part: str) -> Item:
    match = _LABEL.fullmatch(part)
    if match is None:
        raise invalid("", f"{quoted(part)} is not NAME:VALUE, as in cpus:4")
    name = canonical_name(match["name"].strip())
    role = "*" if match["role"] is None else match["role"].strip()
    return Item(name, None if role == "*" else role, _read_value(name, match["value"].strip()))


def _read_value(name: str, text: str) -> int | Ranges | frozenset[str]:
    if ":" in text and not text.startswith("{"):
        raise invalid(name, f"{quoted(text)} is not one value: separate resources with ';'")
    if text.startswith("[") and text.endswith("]"):
        return _read_ranges(name, text[1:-1])
    if text.startswith("{") and text.endswith("}"):
        return _read_set(name, text[1:-1])
    if name == "ports":
        raise invalid(name, f"{quoted(text)} is not a range in brackets, such as [31000-32000]")
    return parse_amount(name, text)


def _read_ranges(name: str, text: str) -> Ranges:
    spans = []
    for part in _list_parts(text):
        match = _SPAN.fullmatch(part)
        if match is None:
            raise invalid(name, f"{quoted(part)} is not a number or a range such as 80-90")
        spans.append((int(match[1]), int(match[2] or match[1])))
    try:
        return Ranges(spans)
    except EvenhandError as error:
        raise error.within(name) from None


def _read_set(name: str, text: str) -> frozenset[str]:
    members: set[str] = set()
    for member in _list_parts(text):
        if member in members:
            raise invalid(name, f"lists {quoted(member)} twice")
        members.add(member)
    return frozenset(members)


def _list_parts(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]
