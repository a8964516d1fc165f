"""What the back ends agree on: the format's version, keys as bytes, and checksums."""

import zlib

from evenhand.model.errors import ErrorCode, EvenhandError, quoted
from evenhand.store.interface import MAX_KEY_BYTES, MAX_VALUE_BYTES, Change

FORMAT_VERSION = 1

# No UTF-8 text holds this byte, so a prefix followed by it sorts after every key with that prefix.
AFTER_ANY_KEY = b"\xff"

EncodedChange = dict[bytes, bytes | None]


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
    """Covers the key too, so that a value under the wrong key is noticed."""
    return zlib.crc32(value, zlib.crc32(key, len(key)))


def failed_checksum(key: bytes) -> str:
    return f"the record {quoted(key.decode(errors='replace'))} fails its checksum"


def newer_format(name: object, version: int, known_version: int = FORMAT_VERSION) -> EvenhandError:
    return EvenhandError(
        ErrorCode.INVALID,
        f"{name} has format {version}, newer than the {known_version} that this Evenhand reads; upgrade Evenhand",
    )


def not_stored(message: str) -> EvenhandError:
    return EvenhandError(ErrorCode.NOT_STORED, message)


def not_leader(message: str = "this process does not lead the store") -> EvenhandError:
    return EvenhandError(ErrorCode.NOT_LEADER, message)
