"""Finds NVIDIA's cards and their MIG slices through NVML.

Each look is a process of its own. A call that hangs or crashes then costs the agent nothing, an upgraded library is
loaded afresh, and between looks nothing keeps the driver from a reset or a reload.
"""

import contextlib
import importlib.util
import json
import math
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from evenhand.agent.gpus.devices import Card, Device, Survey, Vendor, as_name
from evenhand.model import Gpu

ANSWER_SECONDS = 30.0

_KILL_SECONDS = 1.0
_PCI_VENDOR = "0x10de"
_PCI_DISPLAY_CLASS = "0x03"
# Read now, before an upgrade can replace the file.
_QUERY = Path(__file__).with_name("nvml_query.py").read_bytes()


class Nvidia:
    """NVIDIA's driver on the machine whose `/dev`, `/proc` and `/sys` are under `root`."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._stuck: subprocess.Popen[bytes] | None = None

    def survey(self) -> Survey:
        try:
            answer = self._ask()
        except OSError as error:
            answer = {"error": f"cannot start a process to ask it: {error.strerror}", "is_absent": True}
        nodes = frozenset((self._root / "dev").glob("nvidia[0-9]*"))
        if "error" in answer:
            has_driver = not answer.get("is_absent") or bool(nodes) or self._shows_driver(answer)
            return Survey((), nodes, as_name(f"NVML: {answer['error']}"), has_driver)
        rows = [row for row in answer["cards"] if not row.get("is_denied")]
        if answer["cards"] and not rows:
            return Survey((), nodes, as_name(f"NVML: {answer['cards'][0]['error']}"))
        doubt = self._doubt(len(rows), nodes)
        # CUDA counts as NVML does only if it can use every card, whole.
        is_plain = not doubt and not any("error" in row or "slices" in row for row in answer["cards"])
        cards = tuple(self._card(index, row, is_plain) for index, row in enumerate(rows))
        nodes = nodes.union(*(each.nodes for card in cards for each in (card.device, *card.devices)))
        return Survey(cards, nodes, doubt=doubt)

    def _doubt(self, listed: int, nodes: frozenset[Path]) -> str:
        """A card that cannot be set up drops out of NVML's count, while the kernel still has it and its node."""
        usable = sum(os.access(node, os.R_OK | os.W_OK) for node in nodes)
        present = min(usable, len(list((self._root / "proc/driver/nvidia/gpus").glob("*"))))
        return f"NVML lists {listed} of the {present} cards that the kernel has" if present > listed else ""

    def _ask(self) -> dict[str, Any]:
        silence = {"error": f"no answer within {ANSWER_SECONDS:g} s"}
        if self._stuck is not None and self._stuck.poll() is None:
            return silence
        bindings = importlib.util.find_spec("pynvml")
        if bindings is None or bindings.origin is None:
            return {"error": "the package nvidia-ml-py is not installed", "is_absent": True}
        arguments = (os.path.dirname(bindings.origin), str(math.ceil(ANSWER_SECONDS) + 1))
        pipe = subprocess.PIPE
        # In a session of its own, Ctrl-C does not make it fail.
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-", *arguments], stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
        )
        try:
            output, errors = process.communicate(_QUERY, ANSWER_SECONDS)
        except subprocess.TimeoutExpired:
            self._stuck = process
            process.kill()
            # A process that waits inside the driver cannot be killed.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=_KILL_SECONDS)
            return silence
        try:
            return dict(json.loads(output))
        except ValueError:
            if process.returncode < 0:
                return {"error": f"it ended the process that asked it by signal {-process.returncode}"}
            cause = errors.decode(errors="replace").strip().rpartition("\n")[2]
            return {"error": cause or "no answer", "is_absent": True}

    def _shows_driver(self, answer: dict[str, Any]) -> bool:
        """Whether the module is loaded without its library, or the library and a card are there without the module."""
        if (self._root / "proc/driver/nvidia/version").exists():
            return True
        for device in (self._root / "sys/bus/pci/devices").glob("*") if answer.get("has_library") else ():
            with contextlib.suppress(OSError):
                vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
                if vendor == _PCI_VENDOR and kind.startswith(_PCI_DISPLAY_CLASS):
                    return True
        return False

    def _card(self, index: int, row: dict[str, Any], is_plain: bool) -> Card:
        # The minor number is often not the index.
        nodes = () if row.get("minor") is None else (self._root / f"dev/nvidia{row['minor']}",)
        lost = as_name(f"NVML: {row['error']}") if "error" in row else ""
        device = Device(_gpu(str(index), row), Vendor.NVIDIA, nodes, index if is_plain else None, lost)
        key = device.gpu.uuid or ("" if lost else f"index {index}")
        return Card(key, device, self._slices(row, nodes) if "slices" in row else None)

    def _slices(self, card: dict[str, Any], card_nodes: tuple[Path, ...]) -> tuple[Device, ...]:
        minors = self._capability_minors()
        # The compute instances of one GPU instance each report all of its memory.
        sharers = Counter(row["gpu_instance"] for row in card["slices"])
        slices = []
        for row in card["slices"]:
            outer, inner = row["gpu_instance"], row["compute_instance"]
            names = (f"gpu{card['minor']}/gi{outer}/access", f"gpu{card['minor']}/gi{outer}/ci{inner}/access")
            nodes = [self._root / f"dev/nvidia-caps/nvidia-cap{minors[name]}" for name in names if name in minors]
            gpu = _gpu(as_name(row["uuid"]), row, sharers[outer])
            slices.append(
                Device(gpu, Vendor.NVIDIA, (*card_nodes, *nodes), alias=f"MIG-{card['uuid']}/{outer}/{inner}")
            )
        return tuple(slices)

    def _capability_minors(self) -> dict[str, str]:
        try:
            lines = (self._root / "proc/driver/nvidia-caps/mig-minors").read_text().splitlines()
        except OSError:
            return {}
        return {name: minor for name, _, minor in (line.partition(" ") for line in lines)}


def _gpu(gpu_id: str, row: dict[str, Any], sharers: int = 1) -> Gpu:
    memory_mib = row.get("memory_bytes", 0) // sharers // 2**20
    return Gpu(gpu_id, as_name(row.get("uuid") or ""), as_name(row.get("model") or ""), memory_mib)
