"""How long to wait between attempts."""

import random
from collections.abc import Iterator

_FIRST_SECONDS = 0.05
_LONGEST_SECONDS = 2.0


def delays(longest_seconds: float = _LONGEST_SECONDS) -> Iterator[float]:
    """Doubling, and jittered so that the clients of a restarted master do not all return at once."""
    ceiling = _FIRST_SECONDS
    while True:
        yield random.uniform(ceiling / 2, ceiling)
        ceiling = min(2 * ceiling, longest_seconds)
