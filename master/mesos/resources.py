"""Resources and attributes in Mesos' forms. Mesos' MB are MiB, so no amount is converted."""

from collections.abc import Iterator, Mapping
from typing import Any

from evenhand.master.mesos.reading import Fields
from evenhand.model.amounts import MAX_NAMES, canonical_name, display_order, parse_amount
from evenhand.model.errors import invalid, quoted
from evenhand.model.ranges import Ranges
from evenhand.model.resources import MAX_PIECES, NOTHING, Resources

Json = dict[str, Any]

_MOST_ENTRIES = 4 * MAX_NAMES
# An empty object is how Mesos sets most of these.
_UNSUPPORTED = {
    "shared": "shared resources",
    "revocable": "revocable resources",
    "provider_id": "resource providers",
    "reservation": "dynamic reservations",
}


def write_resources(resources: Resources, *, allocated_to: str = "", refined: bool = False) -> list[Json]:
    """A list of `Resource`. With `refined`, for RESERVATION_REFINEMENT, `reservations` takes the place of `role`."""
    written = []
    for role, part in (("*", resources), *resources.reserved.items()):
        extra: Json = {"allocation_info": {"role": allocated_to}} if allocated_to else {}
        if not refined:
            extra["role"] = role
        elif role != "*":
            extra["reservations"] = [{"type": "STATIC", "role": role}]
        written += [entry | extra for entry in sorted(_entries(part), key=lambda each: display_order(each["name"]))]
    return written


def summarize_amounts(thousandths: Mapping[str, int]) -> Json:
    """The flat form of `/slaves` and its like, which always has the four usual names."""
    return dict.fromkeys(("cpus", "mem", "disk", "gpus"), 0.0) | {name: n / 1000 for name, n in thousandths.items()}


def summarize_resources(resources: Resources) -> Json:
    """The flat form, reservations included, with ranges and sets as text."""
    whole, summary = resources.flattened(), {}
    for name, ranges in whole.ranges.items():
        summary[name] = "[" + ", ".join(f"{first}-{last}" for first, last in ranges.spans) + "]"
    for name, members in whole.sets.items():
        summary[name] = "{" + ", ".join(sorted(members)) + "}"
    return summarize_amounts(whole.scalars) | summary


def write_attributes(attributes: Mapping[str, str]) -> list[Json]:
    return [{"name": name, "type": "TEXT", "text": {"value": value}} for name, value in attributes.items()]


def read_resources(parent: Fields, name: str = "resources") -> Resources:
    """Plain amounts. A static reservation that an entry names is dropped, since the master uses those first anyway."""
    entries = parent.children(name)
    if len(entries) > _MOST_ENTRIES:
        raise invalid(parent.path_of(name), f"has {len(entries)} entries; the maximum is {_MOST_ENTRIES}")
    total = sum(map(_read_entry, entries), NOTHING)
    with parent.blamed():
        return Resources(scalars=total.scalars, ranges=total.ranges, sets=total.sets)


def read_scalar(name: str, scalar: Fields) -> int:
    """Thousandths in a `{"value": N}`. As in Mesos, less than half of one is none."""
    value = scalar.number("value")
    with scalar.blamed():
        return parse_amount(canonical_name(name), 0 if 0 <= value < 0.0005 else value)


def _entries(part: Resources) -> Iterator[Json]:
    for name, thousandths in part.scalars.items():
        yield {"name": name, "type": "SCALAR", "scalar": {"value": thousandths / 1000}}
    for name, ranges in part.ranges.items():
        spans = [{"begin": first, "end": last} for first, last in ranges.spans]
        yield {"name": name, "type": "RANGES", "ranges": {"range": spans}}
    for name, members in part.sets.items():
        yield {"name": name, "type": "SET", "set": {"item": sorted(members)}}


def _read_entry(entry: Fields) -> Resources:
    for field, what in _UNSUPPORTED.items():
        if field in entry:
            raise invalid(entry.path_of(field), f"Evenhand does not support {what}")
    if entry.is_filled("disk"):
        raise invalid(entry.path_of("disk"), "Evenhand does not support persistent volumes and disk sources")
    if any(each.text("type", "STATIC") != "STATIC" for each in entry.children("reservations")):
        raise invalid(entry.path_of("reservations"), "Evenhand does not support dynamic reservations")
    name, kind = entry.text("name"), entry.text("type")
    if kind == "SCALAR":
        amount = read_scalar(name, entry.child("scalar", required=True))
        with entry.blamed():
            return Resources(scalars={name: amount})
    if kind == "RANGES":
        spans = [(each.whole("begin"), each.whole("end")) for each in entry.child("ranges").children("range")]
        with entry.blamed():
            _check_pieces(len(spans))
            return Resources(ranges={name: Ranges(spans)})
    if kind == "SET":
        members = entry.child("set").texts("item")
        with entry.blamed():
            _check_pieces(len(members))
            return Resources(sets={name: members})
    raise invalid(entry.path_of("type"), f"must be SCALAR, RANGES or SET, not {quoted(kind)}")


def _check_pieces(count: int) -> None:
    if count > MAX_PIECES:
        raise invalid("", f"has {count} ranges or members; the maximum is {MAX_PIECES}")
