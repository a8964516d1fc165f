"""Notices that the master has lost all its peers at once, which says more about its network than about them.

That takes two peers or more, with an agent among them. Peers on the master's own machine do not show that it can be
reached from others, so they count only if no others were lost.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from evenhand.master.core.links import AgentLink, Link


class _Loss(NamedTuple):
    """A peer whose stream broke."""

    time: float
    is_local: bool
    is_agent: bool


class Isolation:
    """Whether the master is cut off, and `since` when. Peers lost within `at_once_seconds` were lost at once."""

    def __init__(self, at_once_seconds: float) -> None:
        self.since: float | None = None
        # Each is called when it begins, and again when it ends, with the time at which it began.
        self.listeners: list[Callable[[float], None]] = []
        self._at_once_seconds = at_once_seconds
        # By `is_local`.
        self._open_links: Counter[bool] = Counter()
        self._losses: OrderedDict[str, _Loss] = OrderedDict()
        self._awaits_remote_peer = False

    def start_without(self, agents: int, frameworks: int, now: float) -> None:
        """Counts the last master's peers as lost. A new master does not know where they were."""
        self._judge([_Loss(now, True, True)] * agents + [_Loss(now, True, False)] * frameworks, are_remote=False)

    def opened(self, link: Link) -> None:
        self._open_links[link.is_local] += 1
        if self.since is not None and not (link.is_local and self._awaits_remote_peer):
            since, self.since = self.since, None
            self._losses.clear()
            for listener in self.listeners:
                listener(since)

    def lost(self, peer_key: str, link: Link, now: float) -> None:
        """Notes a peer whose link is about to be closed, though the master did not mean it to."""
        self._losses[peer_key] = _Loss(now, link.is_local, isinstance(link, AgentLink))
        self._losses.move_to_end(peer_key)

    def closed(self, link: Link, now: float) -> None:
        self._open_links[link.is_local] -= 1
        losses = self._losses
        while losses and next(iter(losses.values())).time < now - self._at_once_seconds:
            losses.popitem(last=False)
        if not self._open_links[False] and not link.is_local:
            self._judge([loss for loss in losses.values() if not loss.is_local], are_remote=True)
        if not self._open_links.total():
            self._judge(list(losses.values()), are_remote=False)

    def _judge(self, losses: list[_Loss], *, are_remote: bool) -> None:
        if self.since is None and len(losses) > 1 and any(loss.is_agent for loss in losses):
            self.since, self._awaits_remote_peer = losses[0].time, are_remote
            for listener in self.listeners:
                listener(self.since)
