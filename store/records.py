"""What the back ends agree on: the format's version, keys as bytes, checksums and packed changes."""

import hashlib
import struct
import zlib

from evenhand.model.errors import ErrorCode, EvenhandError, quoted
from evenhand.store.interface import MAX_KEY_BYTES, MAX_VALUE_BYTES, Change

FORMAT_VERSION = 1

# No UTF-8 text holds this byte, so a prefix followed by it sorts after every key with that prefix.
AFTER_ANY_KEY = b"\xff"

EncodedChange = dict[bytes, bytes | None]

_LENGTHS = struct.Struct(">Ii")  # Of the key and of the value, which follow.
_DELETED = -1
_DIGEST_BYTES = 32


def encode_change(change: Change) -> EncodedChange:
    """A copy with UTF-8 keys, checked against the limits."""
    encoded: EncodedChange = {}
    for key, value in change.items():
        try:
            encoded_key = key.encode()
        except UnicodeEncodeError:
            raise not_stored(f"the key {quoted(key)} is not valid Unicode") from None
        if len(encoded_key) > MAX_KEY_BYTES:
            raise not_stored(f"the key {quoted(key)} is longer than {MAX_KEY_BYTES} bytes")
        if value is not None and len(value) > MAX_VALUE_BYTES:
            raise not_stored(f"the record {quoted(key)} is larger than {MAX_VALUE_BYTES} bytes")
        encoded[encoded_key] = value
    return encoded


def size_of_record(record: tuple[bytes, bytes | None]) -> int:
    key, value = record
    return len(key) + len(value or b"")


def checksum(key: bytes, value: bytes) -> int:
    """A CRC-32 that covers the key too, so that a value under the wrong key is noticed."""
    return zlib.crc32(value, zlib.crc32(key, len(key)))


def failed_checksum(key: bytes) -> str:
    return f"the record {quoted(key.decode(errors='replace'))} fails its checksum"


def pack(change: EncodedChange) -> bytes:
    """A whole change as one string of bytes, for backups and for etcd's staged changes."""
    parts = []
    for key, value in change.items():
        parts += [_LENGTHS.pack(len(key), _DELETED if value is None else len(value)), key, value or b""]
    body = b"".join(parts)
    return body + hashlib.sha256(body).digest()


def unpack(packed: bytes) -> EncodedChange | None:
    """The change, or None if it is cut short or damaged."""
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


def newer_format(name: object, version: int, known_version: int = FORMAT_VERSION) -> EvenhandError:
    return EvenhandError(
        ErrorCode.INVALID,
        f"{name} has format {version}, newer than the {known_version} that this Evenhand reads; upgrade Evenhand",
    )


def not_stored(message: str) -> EvenhandError:
    return EvenhandError(ErrorCode.NOT_STORED, message)


def not_leader(message: str = "this process does not lead the store") -> EvenhandError:
    return EvenhandError(ErrorCode.NOT_LEADER, message)
