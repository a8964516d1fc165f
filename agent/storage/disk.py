"""How much space the agent keeps free on its disk."""

import os
from pathlib import Path

# Each is the lesser of a share of the disk and an amount.
_LEAST_BYTES = (0.05, 2**30)
_LEAST_INODES = (0.05, 10_000)
_NEWEST_OUTPUT_BYTES = (1 / 64, 100 * 2**20)
# A sick agent waits for this much more, so that it does not flap.
_RECOVERY_FACTOR = 1.2

_LEAST_OUTPUT_BYTES = 1024
_HINT = " (ended tasks' files stay there for --keep-sandboxes)"


def shortage_on(folder: Path, *, was_short: bool) -> str:
    """Why no task should be started on that disk, or nothing."""
    disk, factor = os.statvfs(folder), _RECOVERY_FACTOR if was_short else 1
    if disk.f_bavail * disk.f_frsize < (least := _part(disk.f_blocks * disk.f_frsize, _LEAST_BYTES)) * factor:
        needed = f"{least * _RECOVERY_FACTOR / 2**20:,.1f} MiB"
        return f"the disk of {str(folder)!r} is nearly full: it needs {needed} free{_HINT}"
    # A file system that makes inodes as it needs them counts none.
    if disk.f_favail < (least := _part(disk.f_files, _LEAST_INODES)) * factor:
        needed = f"{least * _RECOVERY_FACTOR:,.0f}"
        return f"the disk of {str(folder)!r} is nearly out of inodes: it needs {needed} free{_HINT}"
    return ""


def output_bounds(folder: Path) -> tuple[int, int]:
    """How much of an output counts as its newest, and how much must stay free for one to be kept whole.

    Between them, a task that prints without end leaves the agent able to start others.
    """
    disk = os.statvfs(folder)
    size = disk.f_blocks * disk.f_frsize
    newest_bytes = _part(size, _NEWEST_OUTPUT_BYTES) or _NEWEST_OUTPUT_BYTES[1]
    return max(newest_bytes, _LEAST_OUTPUT_BYTES), 2 * _part(size, _LEAST_BYTES)


def _part(total: int, rule: tuple[float, int]) -> int:
    return min(int(total * rule[0]), rule[1])
