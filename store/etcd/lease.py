"""Keeps the leader's lease alive, and knows when it may have run out."""

import functools
import logging
import threading
import time
from collections.abc import Callable

from evenhand.model.errors import EvenhandError
from evenhand.store.etcd import messages
from evenhand.store.etcd.endpoints import RETRY_PAUSE_SECONDS, Endpoint, Endpoints, NoAnswer
from evenhand.store.threads import start_thread

log = logging.getLogger("evenhand.store")

# As fractions of the lease. The margin allows for clocks that run at different rates.
_MARGIN = 0.05
_RENEWAL_INTERVAL = 0.1
_RENEWAL_TIMEOUT = 1 / 6
_SHORTEST_TIMEOUT_SECONDS = 0.4

# On Linux, CLOCK_MONOTONIC stands still while the machine is suspended.
now: Callable[[], float] = functools.partial(time.clock_gettime, getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Lease:
    def __init__(self, endpoints: Endpoints, lease_id: int, seconds: int, asked_at: float) -> None:
        self.id = lease_id
        self._endpoints = endpoints
        self._seconds = seconds
        self._deadline = 0.0
        self._extending = threading.Lock()
        self._ended = threading.Event()
        self._revoked = False
        self._extend(asked_at)

    @property
    def is_held(self) -> bool:
        if self._ended.is_set():
            return False
        if now() < self._deadline:
            return True
        self._end("its lease was not renewed in time")
        return False

    def keep(self, leader_key: bytes) -> None:
        """Renews through every member at once, so that no time goes on finding out which of them work."""
        for endpoint in self._endpoints.all():
            start_thread("renewal", functools.partial(self._keep_renewing, endpoint, leader_key))

    def when_lost(self, on_lost: Callable[[], None]) -> None:
        start_thread("lease", lambda: self._await_end(on_lost))

    def release(self) -> None:
        self._ended.set()
        if not self._revoked:
            self._revoked = True
            revoke(self._endpoints, self.id)

    def _keep_renewing(self, endpoint: Endpoint, leader_key: bytes) -> None:
        timeout_seconds = max(self._seconds * _RENEWAL_TIMEOUT, _SHORTEST_TIMEOUT_SECONDS)
        while self.is_held:
            sent_at = now()
            try:
                remaining = endpoint.call(messages.RENEW, messages.renew_request(self.id), timeout_seconds).TTL
                # A member that wrongly thinks it leads etcd renews without a quorum. This read needs one.
                entries = endpoint.call(messages.RANGE, messages.range_request(leader_key), timeout_seconds).kvs
            except EvenhandError:
                self._ended.wait(RETRY_PAUSE_SECONDS)
                continue
            if not entries or entries[0].lease != self.id:
                self._end("etcd no longer names it as the leader")
            elif remaining > 0 and self.is_held:
                self._extend(sent_at)
            self._ended.wait(self._seconds * _RENEWAL_INTERVAL)

    def _extend(self, sent_at: float) -> None:
        # etcd counts from when the request arrived, which is no sooner than it was sent.
        with self._extending:
            self._deadline = max(self._deadline, sent_at + self._seconds * (1 - _MARGIN))

    def _await_end(self, on_lost: Callable[[], None]) -> None:
        while self.is_held:
            # In short steps, because a wait does not count time spent suspended.
            self._ended.wait(min(self._deadline - now(), self._seconds * _RENEWAL_INTERVAL))
        on_lost()

    def _end(self, cause: str) -> None:
        with self._extending:
            was_held = not self._ended.is_set()
            self._ended.set()
        if was_held:
            log.warning("This process has lost the lead: %s", cause)


def revoke(endpoints: Endpoints, lease_id: int) -> None:
    """Ends a lease early. It tries each member once, since the lease runs out anyway."""
    for _, (endpoint, timeout_seconds) in zip(endpoints.all(), endpoints.attempts(), strict=False):
        try:
            endpoint.call(messages.REVOKE, messages.revoke_request(lease_id), timeout_seconds)
        except NoAnswer:
            continue
        except EvenhandError:
            pass
        return
