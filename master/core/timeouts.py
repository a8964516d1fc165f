"""Deadlines for peers to return by, which count neither the master's own pauses nor the time that it was cut off."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from evenhand.master.core.state import Cluster

_Peer = TypeVar("_Peer")

# A pause shows only by a timer that is late, so an earlier check finds one that ends just short of the deadline.
_LAST_STRETCH_SECONDS = 10.0


@dataclass(slots=True)
class _Timeout:
    began: float
    seconds: float
    deadline: float
    next_check: float = 0.0


class ReturnTimeouts(Generic[_Peer]):
    """Calls `give_up` for each peer that has not returned in time."""

    def __init__(self, cluster: Cluster, give_up: Callable[[_Peer], None]) -> None:
        self._cluster = cluster
        self._give_up = give_up
        self._timeouts: dict[_Peer, _Timeout] = {}
        cluster.isolation.listeners.append(self._make_up_for_isolation)

    def start(self, peer: _Peer, seconds: float) -> None:
        self._timeouts[peer] = timeout = _Timeout(self._cluster.now, seconds, self._cluster.now + seconds)
        self._plan(peer, timeout)

    def cancel(self, peer: _Peer) -> None:
        if self._timeouts.pop(peer, None):
            self._cluster.cancel_wake(self._check, peer)

    def deadline(self, peer: _Peer) -> float | None:
        return self._timeouts[peer].deadline if peer in self._timeouts else None

    def _make_up_for_isolation(self, since: float) -> None:
        now = self._cluster.now
        for peer, timeout in self._timeouts.items() if self._cluster.isolation.since is None else ():
            least = now + min(timeout.seconds, _LAST_STRETCH_SECONDS)
            timeout.deadline = max(timeout.deadline + now - max(since, timeout.began), least)
            self._plan(peer, timeout)

    def _plan(self, peer: _Peer, timeout: _Timeout) -> None:
        early = timeout.deadline - min(_LAST_STRETCH_SECONDS, timeout.seconds / 2)
        timeout.next_check = early if early > self._cluster.now else timeout.deadline
        self._cluster.wake_at(timeout.next_check, self._check, peer)

    def _check(self, peer: _Peer) -> None:
        cluster, timeout = self._cluster, self._timeouts[peer]
        if cluster.isolation.since is not None:
            return
        if cluster.resumed_at > timeout.next_check:
            again = min(timeout.seconds, cluster.settings.agent_timeout_seconds)
            timeout.deadline = max(timeout.deadline, cluster.resumed_at + again)
        if cluster.now < timeout.deadline:
            self._plan(peer, timeout)
        else:
            del self._timeouts[peer]
            self._give_up(peer)
