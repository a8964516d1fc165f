"""A whole change as one string of bytes, for backups and for etcd's staged changes."""

import hashlib
import struct

from evenhand.store.records import EncodedChange

_LENGTHS = struct.Struct(">Ii")  # Of the key and of the value, which follow.
_DELETED = -1
_DIGEST_BYTES = 32


def pack(change: EncodedChange) -> bytes:
    parts = []
    for key, value in change.items():
        parts += [_LENGTHS.pack(len(key), _DELETED if value is None else len(value)), key, value or b""]
    body = b"".join(parts)
    return body + hashlib.sha256(body).digest()


def unpack(packed: bytes) -> EncodedChange | None:
    """None if it is cut short or damaged."""
    body = packed[:-_DIGEST_BYTES]
    if hashlib.sha256(body).digest() != packed[-_DIGEST_BYTES:]:
        return None
    change: EncodedChange = {}
    end = 0
    while end + _LENGTHS.size <= len(body):
        key_length, value_length = _LENGTHS.unpack_from(body, end)
        key_start = end + _LENGTHS.size
        value_start = key_start + key_length
        end = value_start + max(value_length, 0)
        change[body[key_start:value_start]] = None if value_length == _DELETED else body[value_start:end]
    return change if end == len(body) else None
