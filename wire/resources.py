"""Resources as messages. The same few cross the wire over and over, so both directions are cached."""

import functools

from evenhand.model.amounts import MAX_NAMES
from evenhand.model.checks import MAX_IDS
from evenhand.model.ranges import Ranges
from evenhand.model.resources import Resources
from evenhand.v1 import types_pb2 as pb
from evenhand.wire.codec import check_length, read_field

_CACHED_VALUES = 4096
_CACHED_BYTES = 1024


def fill_resources(message: pb.Resources, resources: Resources) -> None:
    message.MergeFromString(_encoded(resources))


def read_resources(message: pb.Resources) -> Resources:
    data = message.SerializeToString()
    return _decoded(data) if len(data) <= _CACHED_BYTES else _read_resources(message)


def fill_ranges(message: pb.Ranges, ranges: Ranges) -> None:
    message.spans.extend(pb.Range(first=first, last=last) for first, last in ranges.spans)


def read_ranges(message: pb.Ranges) -> Ranges:
    check_length("spans", message.spans, MAX_IDS)
    return Ranges((span.first, span.last) for span in message.spans)


@functools.lru_cache(maxsize=_CACHED_VALUES)
def _encoded(resources: Resources) -> bytes:
    message = pb.Resources(scalars=resources.scalars)
    for name, ranges in resources.ranges.items():
        fill_ranges(message.ranges[name], ranges)
    for name, members in resources.sets.items():
        message.sets[name].names.extend(sorted(members))
    for role, part in resources.reserved.items():
        fill_resources(message.reserved[role], part)
    return message.SerializeToString()


@functools.lru_cache(maxsize=_CACHED_VALUES)
def _decoded(data: bytes) -> Resources:
    return _read_resources(pb.Resources.FromString(data))


def _read_resources(message: pb.Resources) -> Resources:
    for field, named in (("ranges", message.ranges), ("sets", message.sets), ("reserved", message.reserved)):
        check_length(field, named, MAX_NAMES)
    for members in message.sets.values():
        check_length("sets", members.names, MAX_IDS)
    return Resources(
        scalars=message.scalars,
        ranges={name: read_field(name[:64], read_ranges, ranges) for name, ranges in message.ranges.items()},
        sets={name: members.names for name, members in message.sets.items()},
        reserved={role: read_field("reserved", _read_resources, part) for role, part in message.reserved.items()},
    )
