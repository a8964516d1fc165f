"""Chooses the back end for a location."""

from pathlib import Path

from evenhand.model.errors import invalid
from evenhand.store.interface import Store
from evenhand.store.sqlite.backend import SqliteBackend
from evenhand.store.threaded import ThreadedStore


def open_store(location: str | Path, *, lease_seconds: float = 3.0) -> Store:
    """The store in a state folder (a Path) or at an etcd URL (a str). Touches neither disk nor network."""
    if isinstance(location, Path):
        return ThreadedStore(SqliteBackend(location))
    raise invalid("store", "etcd is not supported yet")
