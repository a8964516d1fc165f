"""Waits for a key to change."""

import contextlib
import functools
import threading
from typing import Any

import grpc

from evenhand.store.etcd import messages
from evenhand.store.etcd.endpoints import Endpoints
from evenhand.store.threads import start_thread

# Watches are made afresh this often, which takes in members that have come back and notices an etcd that hangs.
_WATCH_SECONDS = 10.0
_ABANDON_CHECK_SECONDS = 0.1


def await_change(endpoints: Endpoints, key: bytes, revision: int, abandoned: threading.Event) -> None:
    """Returns once `key` has changed since `revision`, or may have. Watches on every member, as any may be frozen."""
    request = messages.watch_request(key, revision + 1)
    watches = [endpoint.watch(request, _WATCH_SECONDS) for endpoint in endpoints.all()]
    changed = threading.Event()
    threads = [start_thread("watch", functools.partial(_follow, watch, changed)) for watch in watches]
    try:
        while not changed.wait(_ABANDON_CHECK_SECONDS):
            if abandoned.is_set() or not any(thread.is_alive() for thread in threads):
                return
    finally:
        for watch in watches:
            watch.cancel()


def _follow(watch: Any, changed: threading.Event) -> None:
    with contextlib.suppress(grpc.RpcError):
        for response in watch:
            if response.events:
                changed.set()
            if response.events or response.canceled:
                return
