"""Pauses between tries to reach a server."""

import itertools
import random
from collections.abc import Iterator

from evenhand.model.backoff import Backoff

_FIRST_SECONDS = 0.05
_LONGEST_SECONDS = 2.0


def delays(longest_seconds: float = _LONGEST_SECONDS) -> Iterator[float]:
    """Jittered, so that the clients of a restarted master do not all return at once."""
    backoff = Backoff(_FIRST_SECONDS, longest_seconds)
    return (backoff.after(failures) * random.uniform(0.5, 1) for failures in itertools.count(1))
