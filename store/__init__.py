"""Durable records, in SQLite or etcd. These names are for Evenhand's other folders, and are not public API."""

from evenhand.store.interface import MAX_KEY_BYTES, MAX_VALUE_BYTES, Change, Store
from evenhand.store.opening import open_store

__all__ = ["MAX_KEY_BYTES", "MAX_VALUE_BYTES", "Change", "Store", "open_store"]
