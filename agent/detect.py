"""Detects the machine's CPUs, memory, disk and GPUs."""

import logging
import os
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from evenhand.agent.isolation.cgroups import own_limits
from evenhand.model import Ranges, Resources
from evenhand.model.errors import invalid, quoted
from evenhand.model.resource_text import read_items

DEFAULT_PORTS = Ranges([(31000, 32000)])
MAX_GPUS = 4096

_MIB = 2**20
_MEM_KEPT_MIB = 1024
_DISK_KEPT_MIB = 5 * 1024
_NVIDIA_SMI = ("nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader")
_NVIDIA_SMI_SECONDS = 30

logger = logging.getLogger(__name__)


def with_detected(text: str, work_dir: Path, gpu_devices: Sequence[str]) -> Resources:
    """The resources in `text`, plus those of cpus, mem, disk, gpus and ports that it does not mention."""
    stated = Resources.parse(text)
    mentioned = {item.name for item in read_items(text)}
    most_cpus, most_bytes = own_limits()
    detectors: dict[str, Callable[[], float]] = {
        "cpus": lambda: min(len(os.sched_getaffinity(0)), most_cpus),
        "mem": lambda: _less_kept(int(min(psutil.virtual_memory().total, most_bytes)) // _MIB, _MEM_KEPT_MIB),
        "disk": lambda: _less_kept(_disk_bytes(work_dir) // _MIB, _DISK_KEPT_MIB),
        "gpus": lambda: len(gpu_devices),
    }
    scalars = {name: int(detect() * 1000) for name, detect in detectors.items() if name not in mentioned}
    return stated + Resources(scalars=scalars, ranges={} if "ports" in mentioned else {"ports": DEFAULT_PORTS})


def detect_gpus() -> list[str]:
    """The NVIDIA devices that this process may use, as numbered by nvidia-smi."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible == "":
        return []
    uuid_of_index = _query_gpus()
    if visible is None or not uuid_of_index:
        return list(uuid_of_index)
    devices: list[str] = []
    for entry in visible.split(","):
        device = _named_device(entry.strip(), uuid_of_index)
        # CUDA too ignores all from the first entry that names no device.
        if device is None or device in devices:
            break
        devices.append(device)
    return devices


def devices_to_assign(resources: Resources, gpu_devices: Sequence[str]) -> list[str]:
    """One device id for each GPU in `resources`."""
    for device in gpu_devices:
        if not isinstance(device, str) or not device or "," in device or not device.isprintable():
            raise invalid("gpu_devices", f"{quoted(device)} is not a device id, such as '0'")
    if len(set(gpu_devices)) < len(gpu_devices):
        raise invalid("gpu_devices", "lists a device twice")
    count = resources.flattened().scalars.get("gpus", 0) // 1000
    if count > MAX_GPUS:
        raise invalid("resources.gpus", f"is {count}; the maximum for one agent is {MAX_GPUS}")
    check_gpus_exist("resources.gpus", count, gpu_devices)
    if count <= len(gpu_devices):
        return list(gpu_devices[:count])
    logger.warning("gpus:%d is stated but none found; numbering them from 0 all the same", count)
    return [str(index) for index in range(count)]


def check_gpus_exist(field: str, count: int, gpu_devices: Sequence[str]) -> None:
    """Refuses more GPUs than can be used.

    Only a machine without GPUs may pretend: on any other, a made-up number may name a hidden device.
    """
    if count > len(gpu_devices) and (gpu_devices or _query_gpus()):
        visible = f"only {len(gpu_devices)} ({','.join(gpu_devices)})" if gpu_devices else "none"
        cause = f"{count} stated in all, but {visible} of this machine's GPUs can be used"
        raise invalid(field, f"{cause}: state fewer, or check CUDA_VISIBLE_DEVICES")


def _less_kept(total_mib: int, kept_mib: int) -> int:
    """The total less what is kept for the system, which on a small machine is half."""
    return max(total_mib - kept_mib, total_mib // 2)


def _disk_bytes(work_dir: Path) -> int:
    path = work_dir.absolute()
    return shutil.disk_usage(next(folder for folder in (path, *path.parents) if os.path.exists(folder))).total


def _query_gpus() -> dict[str, str]:
    try:
        listing = subprocess.run(
            _NVIDIA_SMI, stdin=subprocess.DEVNULL, capture_output=True, timeout=_NVIDIA_SMI_SECONDS, check=True
        ).stdout.decode(errors="replace")
    except FileNotFoundError:
        return {}
    except (OSError, subprocess.SubprocessError) as error:
        logger.warning("found no GPUs because nvidia-smi failed: %s", error)
        return {}
    rows = (line.partition(",") for line in listing.splitlines())
    return {index.strip(): uuid.strip() for index, _, uuid in rows if index.strip().isdigit()}


def _named_device(entry: str, uuid_of_index: dict[str, str]) -> str | None:
    if entry in uuid_of_index or entry.startswith("MIG-"):
        return entry
    matches = [index for index, uuid in uuid_of_index.items() if entry.startswith("GPU-") and uuid.startswith(entry)]
    return matches[0] if len(matches) == 1 else None
