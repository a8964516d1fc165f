"""Spreads launches over time."""

import math

_BURST_SECONDS = 0.2
_TIGHT_SECONDS = 2.0
_ROUNDING = 1e-3


class Pace:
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
        # A clock that is set back must not stop launches for as long as the step.
        self._full_at = min(self._full_at, now + self._burst / self.rate)
        return max(0.0, self._full_at - now) * self.rate
