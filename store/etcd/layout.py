"""The keys under a prefix, and what they hold."""

import re

from evenhand.model.errors import ErrorCode, EvenhandError
from evenhand.store.etcd.url import EtcdUrl
from evenhand.store.records import AFTER_ANY_KEY, FORMAT_VERSION, checksum, failed_checksum, newer_format

FORMAT = b"Evenhand store %d" % FORMAT_VERSION

_ANY_FORMAT = re.compile(rb"Evenhand store ([0-9]{1,9})")
_CHECKSUM_BYTES = 4


class Layout:
    def __init__(self, url: EtcdUrl) -> None:
        self.url = url
        self.root = f"/{url.prefix}/".encode()
        self.format = self.root + b"format"
        # The leader's address, on its lease.
        self.leader = self.root + b"leader"
        # The leader's lease and how many transactions it has made.
        self.head = self.root + b"head"
        self.records = self.root + b"records/"
        # A change too large for one transaction, in numbered chunks. It counts once `committed` gives their number.
        self.staged = self.root + b"staged/"
        self.committed = self.root + b"committed"

    def chunk(self, number: int) -> bytes:
        return self.staged + b"%08d" % number

    def check_format(self, format_: bytes, has_keys: bool) -> None:
        if format_ == FORMAT or not has_keys:
            return
        match = _ANY_FORMAT.fullmatch(format_)
        if match and int(match[1]) > FORMAT_VERSION:
            raise newer_format(self.url, int(match[1]))
        raise EvenhandError(
            ErrorCode.INVALID,
            f"{self.url} holds keys that are not an Evenhand store, or its format key is damaged; use a new prefix, "
            "into which `evenhand restore FILE --store URL` can put a backup",
        )

    def verified_value(self, key: bytes, stored: bytes) -> bytes:
        value = stored[_CHECKSUM_BYTES:]
        if stored[:_CHECKSUM_BYTES] != checksum(key, value).to_bytes(_CHECKSUM_BYTES):
            raise self.damaged(failed_checksum(key))
        return value

    def damaged(self, cause: str) -> EvenhandError:
        return EvenhandError(
            ErrorCode.INVALID,
            f"{self.url} is damaged ({cause}); run `evenhand restore FILE --store URL` with a new prefix, or with "
            f"this one after `etcdctl del --prefix {self.root.decode()}`",
        )


def with_checksum(key: bytes, value: bytes) -> bytes:
    return checksum(key, value).to_bytes(_CHECKSUM_BYTES) + value


def end_of(prefix: bytes) -> bytes:
    return prefix + AFTER_ANY_KEY


def head_value(lease_id: int, transactions: int) -> bytes:
    return b"%x %d" % (lease_id, transactions)
