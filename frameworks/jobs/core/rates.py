"""Limits on the rate of launches and of other work, and the turns that roles take at one."""

import math

_BURST_SECONDS = 0.2
_TIGHT_SECONDS = 2.0
_ROUNDING = 1e-3


class RateLimit:
    """A token bucket that holds a fifth of a second's worth, and at least one."""

    def __init__(self, rate: float) -> None:
        self.rate = rate
        self._full_at = -math.inf
        self._tight_until = -math.inf

    def allowed(self, now: float) -> int:
        return max(0, math.floor(self._burst - self._spent(now) + _ROUNDING))

    def spend(self, now: float) -> None:
        self._full_at = now + (self._spent(now) + 1) / self.rate
        if not self.allowed(now):
            self._tight_until = self._full_at + _TIGHT_SECONDS

    def ready_at(self, now: float) -> float:
        """When the next launch is allowed."""
        return now + max(0.0, self._spent(now) - self._burst + 1) / self.rate

    def is_tight(self, now: float) -> bool:
        return now < self._tight_until

    def to_ask_for(self, count: int, now: float) -> int:
        """All, so that operators see the true demand, unless room has lately come faster than it can be used."""
        return min(count, self.allowed(now)) if self.is_tight(now) else count

    def changes_at(self, now: float) -> float:
        """When to call `to_ask_for` again."""
        if not self.is_tight(now):
            return math.inf
        if now >= self._full_at:
            return self._tight_until
        return max(self.ready_at(now), now + _BURST_SECONDS / 2)

    @property
    def _burst(self) -> float:
        return max(1.0, self.rate * _BURST_SECONDS)

    def _spent(self, now: float) -> float:
        return max(0.0, self._full_at - now) * self.rate


class Cooldown:
    """How long to wait after work, of which `burst_seconds`' worth is free after a pause."""

    def __init__(self, burst_seconds: float) -> None:
        self._burst_seconds = burst_seconds
        self.ends_at = -math.inf

    def add(self, now: float, seconds: float) -> None:
        self.ends_at = max(self.ends_at, now - self._burst_seconds) + seconds


class Turns:
    """The rounds in which roles share a tight rate, lest the one whose offers come first take every launch.

    Roles that had room but got no launch in one round are the only ones to ask for room in the next. A role that gets
    no offers takes no part, so its demand stands as it is.
    """

    def __init__(self, rate_limit: RateLimit) -> None:
        self._rate_limit = rate_limit
        # The roles that take part, with when each last had an offer.
        self._offered_at: dict[str, float] = {}
        self._served: set[str] = set()
        self._turned_away: set[str] = set()
        self._favoured: set[str] = set()
        self.round_ends_at = math.inf

    def note_offer(self, role: str, now: float, *, was_used: bool) -> None:
        if not self._rate_limit.is_tight(now):
            return
        self._offered_at[role] = now
        if was_used:
            self._served.add(role)
        elif not self._rate_limit.allowed(now):
            self._turned_away.add(role)

    def advance(self, now: float) -> list[str]:
        """If a round has ended, the roles whose demand is to be restated."""
        roles = []
        if now >= self.round_ends_at:
            roles, self.round_ends_at = list(self._offered_at), math.inf
            if self._rate_limit.allowed(now):
                self._favoured, self._served, self._turned_away = self._turned_away - self._served, set(), set()
                if self._favoured:
                    # Their room may be gone, and the others must not wait for it.
                    self.round_ends_at = now + _BURST_SECONDS / 2
                since = now - _TIGHT_SECONDS - 2 / self._rate_limit.rate if self._rate_limit.is_tight(now) else now
                self._offered_at = {role: time for role, time in self._offered_at.items() if time > since}
        self.round_ends_at = min(self.round_ends_at, self._rate_limit.changes_at(now))
        return roles

    def to_ask_for(self, role: str, now: float, count: int) -> int:
        if role not in self._offered_at:
            return count
        must_wait = self._favoured and role not in self._favoured and self._rate_limit.is_tight(now)
        return 0 if must_wait else self._rate_limit.to_ask_for(count, now)
