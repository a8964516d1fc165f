"""Detects the machine's CPUs, memory and disk. `gpus` finds its GPUs."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import psutil

from evenhand.agent.isolation.cgroups import own_limits
from evenhand.model import Ranges, Resources
from evenhand.model.resource_text import read_items

DEFAULT_PORTS = Ranges([(31000, 32000)])

_MIB = 2**20
_MEM_KEPT_MIB = 1024
_DISK_KEPT_MIB = 5 * 1024


def with_detected(text: str, work_dir: Path) -> Resources:
    """The resources in `text`, plus those of cpus, mem, disk and ports that it does not mention."""
    stated = Resources.parse(text)
    mentioned = mentioned_in(text)
    most_cpus, most_bytes = own_limits()
    detectors: dict[str, Callable[[], float]] = {
        "cpus": lambda: min(len(os.sched_getaffinity(0)), most_cpus),
        "mem": lambda: _less_kept(int(min(psutil.virtual_memory().total, most_bytes)) // _MIB, _MEM_KEPT_MIB),
        "disk": lambda: _less_kept(_disk_bytes(work_dir) // _MIB, _DISK_KEPT_MIB),
    }
    scalars = {name: int(detect() * 1000) for name, detect in detectors.items() if name not in mentioned}
    return stated + Resources(scalars=scalars, ranges={} if "ports" in mentioned else {"ports": DEFAULT_PORTS})


def mentioned_in(text: str) -> set[str]:
    """The resources that the text names, even as 0."""
    return {item.name for item in read_items(text)}


def _less_kept(total_mib: int, kept_mib: int) -> int:
    """The total less what is kept for the system, which on a small machine is half."""
    return max(total_mib - kept_mib, total_mib // 2)


def _disk_bytes(work_dir: Path) -> int:
    path = work_dir.absolute()
    return shutil.disk_usage(next(folder for folder in (path, *path.parents) if os.path.exists(folder))).total
