"""Chooses the back end for a location."""

import math
from pathlib import Path

from evenhand.model.errors import invalid
from evenhand.store.etcd.url import parse_url
from evenhand.store.interface import Store
from evenhand.store.threaded import ThreadedStore

_MAX_LEASE_SECONDS = 3600


def open_store(location: str | Path, *, lease_seconds: float = 3.0) -> Store:
    """The store in a state folder (a Path) or at an etcd URL (a str). Touches neither disk nor network."""
    if isinstance(location, Path):
        # Not above, since clients and agents import this folder for its files module, and need no SQLite.
        from evenhand.store.sqlite.backend import SqliteBackend

        return ThreadedStore(SqliteBackend(location))
    url = parse_url(location)
    if not 0 < lease_seconds <= _MAX_LEASE_SECONDS:
        raise invalid("lease_seconds", f"must be above 0 and at most {_MAX_LEASE_SECONDS}")
    try:
        from evenhand.store.etcd.backend import EtcdBackend
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "aetcd":
            raise
        raise invalid(
            "store", 'etcd needs the etcd extra; run `pip install ".[etcd]"` in a clone of Evenhand'
        ) from None
    return ThreadedStore(EtcdBackend(url, math.ceil(lease_seconds)))
