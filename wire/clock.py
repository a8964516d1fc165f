"""Unix time that does not jump within a term, so that deadlines outlive a change of the system clock."""

import time

# On Linux, CLOCK_MONOTONIC stands still while the machine is suspended.
_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)

_offset = time.time() - time.clock_gettime(_CLOCK)


def now() -> float:
    return time.clock_gettime(_CLOCK) + _offset


def follow_system_clock() -> None:
    """For the start of a term: the clock may have been set while this master stood by."""
    global _offset
    if abs(drift := time.time() - now()) > 1:
        _offset += drift
