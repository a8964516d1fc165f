"""Deadlines for peers to return by, which count neither the master's own pauses nor the time that it was cut off."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from evenhand.master.core.state import Cluster

_Peer = TypeVar("_Peer")

# A pause shows only by a timer that is late, so an earlier look finds one that ends just short of the deadline.
_LAST_STRETCH_SECONDS = 10.0


@dataclass(slots=True)
class _Wait:
    began: float
    seconds: float
    deadline: float
    next_look: float = 0.0


class Patience(Generic[_Peer]):
    def __init__(self, cluster: Cluster, give_up: Callable[[_Peer], None]) -> None:
        self._cluster = cluster
        self._give_up = give_up
        self._waits: dict[_Peer, _Wait] = {}
        cluster.isolation.listeners.append(self._make_up_for_isolation)

    def wait(self, peer: _Peer, seconds: float) -> None:
        self._waits[peer] = wait = _Wait(self._cluster.now, seconds, self._cluster.now + seconds)
        self._plan(peer, wait)

    def cancel(self, peer: _Peer) -> None:
        if self._waits.pop(peer, None):
            self._cluster.cancel_wake(self._look, peer)

    def deadline(self, peer: _Peer) -> float | None:
        return self._waits[peer].deadline if peer in self._waits else None

    def _make_up_for_isolation(self, since: float) -> None:
        now = self._cluster.now
        for peer, wait in self._waits.items() if self._cluster.isolation.since is None else ():
            least = now + min(wait.seconds, _LAST_STRETCH_SECONDS)
            wait.deadline = max(wait.deadline + now - max(since, wait.began), least)
            self._plan(peer, wait)

    def _plan(self, peer: _Peer, wait: _Wait) -> None:
        early = wait.deadline - min(_LAST_STRETCH_SECONDS, wait.seconds / 2)
        wait.next_look = early if early > self._cluster.now else wait.deadline
        self._cluster.wake_at(wait.next_look, self._look, peer)

    def _look(self, peer: _Peer) -> None:
        cluster, wait = self._cluster, self._waits[peer]
        if cluster.isolation.since is not None:
            return
        if cluster.resumed_at > wait.next_look:
            again = min(wait.seconds, cluster.settings.agent_timeout_seconds)
            wait.deadline = max(wait.deadline, cluster.resumed_at + again)
        if cluster.now < wait.deadline:
            self._plan(peer, wait)
        else:
            del self._waits[peer]
            self._give_up(peer)
