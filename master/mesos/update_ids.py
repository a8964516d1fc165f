"""The uuid of an update. It follows from launch and sequence, so every delivery by every master has the same."""

import base64
import hashlib
from typing import NamedTuple

from evenhand.master.mesos.reading import Fields
from evenhand.model.errors import invalid

_LAUNCH_BYTES = 10
_SEQUENCE_BYTES = 6


class UpdateId(NamedTuple):
    launch: bytes
    sequence: int

    @classmethod
    def of(cls, launch_id: str, sequence: int) -> "UpdateId":
        digest = bytearray(hashlib.sha256(launch_id.encode()).digest()[:_LAUNCH_BYTES])
        # The version and variant of a random UUID, for clients that parse it.
        digest[6], digest[8] = digest[6] & 0x0F | 0x40, digest[8] & 0x3F | 0x80
        return cls(bytes(digest), sequence % 256**_SEQUENCE_BYTES)

    @classmethod
    def read(cls, parent: Fields) -> "UpdateId":
        try:
            data = base64.b64decode(parent.text("uuid"))
        except ValueError:
            data = b""
        if len(data) != _LAUNCH_BYTES + _SEQUENCE_BYTES:
            raise invalid(parent.path_of("uuid"), "must be an update's uuid: 16 bytes in base64")
        return cls(data[:_LAUNCH_BYTES], int.from_bytes(data[_LAUNCH_BYTES:]))

    def __str__(self) -> str:
        return base64.b64encode(self.launch + self.sequence.to_bytes(_SEQUENCE_BYTES)).decode()
