"""Two system calls that Python offers only at the price of a slow import, or not at all."""

import ctypes
import os

_PR_SET_CHILD_SUBREAPER = 36
_libc = ctypes.CDLL(None, use_errno=True)


def become_subreaper() -> None:
    if _libc.prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), "prctl")


def accept(listener: int) -> int | None:
    connection: int = _libc.accept4(listener, None, None, os.O_CLOEXEC)
    return connection if connection >= 0 else None
