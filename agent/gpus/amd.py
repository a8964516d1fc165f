"""Finds AMD's cards in the topology that the kernel's compute driver, KFD, keeps in sysfs. ROCm reads the same."""

import errno
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

from evenhand.agent.gpus.devices import Card, Device, Survey, Vendor, as_name
from evenhand.model import Gpu

# The kinds of memory bank that are the card's own: those that the CPU can reach, and the rest.
_VIDEO_HEAPS = (1, 2)
# With less than this, it is taken for the graphics built into a processor.
_LEAST_CARD_BYTES = 3 * 2**30


class Amd:
    """AMD's driver on the machine whose `/dev` and `/sys` are under `root`."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def survey(self) -> Survey:
        topology = self._root / "sys/class/kfd/kfd/topology/nodes"
        # A container sees the host's sysfs, whether or not it was given any GPU.
        if not topology.exists() or not (self._root / "dev/kfd").exists():
            return Survey(failure="KFD: the amdgpu driver is not loaded", has_driver=False)
        try:
            folders = [topology / name for name in sorted(os.listdir(topology), key=int)]
            usable = [(folder, properties) for folder in folders if (properties := self._usable(folder))]
            cards = [self._card(index, *each) for index, each in enumerate(usable)]
        except (OSError, ValueError, KeyError) as error:
            return Survey(failure=as_name(f"KFD: cannot read its topology: {error}"))
        nodes = frozenset(node for card in cards for node in card.device.nodes)
        if not os.environ.keys() & {"ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"}:
            cards = [card for card, (_, each) in zip(cards, usable, strict=True) if not self._is_built_in(each)]
        # The partitions of one card may all report its UUID.
        uuids = Counter(card.device.gpu.uuid for card in cards)
        return Survey(tuple(_by_uuid(card, uuids[card.device.gpu.uuid] == 1) for card in cards), nodes)

    def _usable(self, folder: Path) -> dict[str, int] | None:
        """The node's properties, or None if ROCm does not count it: it is a CPU, or is kept from this process."""
        try:
            properties = _read_properties(folder)
        except PermissionError as error:
            if error.errno == errno.EPERM:
                return None
            raise
        return properties if properties["simd_count"] and self._render_node(properties).exists() else None

    def _card(self, index: int, folder: Path, properties: dict[str, int]) -> Card:
        banks = map(_read_properties, folder.glob("mem_banks/*"))
        memory_bytes = sum(bank["size_in_bytes"] for bank in banks if bank["heap_type"] in _VIDEO_HEAPS)
        major, rest = divmod(properties.get("gfx_target_version", 0), 10_000)
        target = f"gfx{major}{rest // 100:x}{rest % 100:x}" if major else ""
        uuid = f"GPU-{properties['unique_id']:016x}" if properties.get("unique_id") else ""
        gpu = Gpu(str(index), uuid, self._detail(properties, "product_name") or target, memory_bytes // 2**20)
        render = self._render_node(properties)
        displays = [render.with_name(each.name) for each in self._hardware(properties).glob("drm/card*")]
        closed = [node for node in (self._root / "dev/kfd", render) if not os.access(node, os.R_OK | os.W_OK)]
        lost = f"KFD: the agent's user may not open {closed[0]}" if closed else ""
        address = f"{properties.get('domain', 0)}:{properties['location_id']}"
        return Card(address, Device(gpu, Vendor.AMD, (render, *displays), index, lost))

    def _is_built_in(self, properties: dict[str, int]) -> bool:
        size = self._detail(properties, "mem_info_vram_total")
        return size.isdecimal() and 0 < int(size) < _LEAST_CARD_BYTES

    def _detail(self, properties: dict[str, int], name: str) -> str:
        """What the graphics driver says, which not every card has."""
        try:
            return as_name((self._hardware(properties) / name).read_text(errors="replace"))
        except OSError:
            return ""

    def _render_node(self, properties: dict[str, int]) -> Path:
        return self._root / f"dev/dri/renderD{properties['drm_render_minor']}"

    def _hardware(self, properties: dict[str, int]) -> Path:
        return self._root / "sys/class/drm" / self._render_node(properties).name / "device"


def _read_properties(folder: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, (folder / "properties").read_text().splitlines())}


def _by_uuid(card: Card, is_unique: bool) -> Card:
    if is_unique:
        return replace(card, key=card.device.gpu.uuid or card.key)
    return replace(card, device=replace(card.device, gpu=replace(card.device.gpu, uuid="")))
