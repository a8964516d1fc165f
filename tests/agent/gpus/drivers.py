"""Stand-ins for the drivers: NVIDIA's library, which the real bindings load, and a folder for /dev, /proc and /sys."""

import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from evenhand.agent.gpus.inventory import Inventory

CRASH, HANG, NOT_SUPPORTED, NO_PERMISSION, NOT_LOADED, LOST, MISMATCH = -2, -1, 3, 4, 9, 15, 18
A100 = "NVIDIA A100-SXM4-40GB"


@dataclass
class Card:
    """`slices` has, by index, each one's GPU instance and compute instance. It is None unless in MIG mode."""

    name: str
    minor: int = 0
    model: str = A100
    gib: int = 40
    handle_error: int = 0
    memory_error: int = 0
    slices: dict | None = None
    knows_mig: bool = True


def cards(count):
    return [Card(letter * 4, minor=count - 1 - index) for index, letter in enumerate("abcdefgh"[:count])]


class StandIn:
    def __init__(self, folder):
        self.root, self.folder, self.state = folder / "root", folder, folder / "nvml"
        self.install()

    def install(self, *cards, init=0):
        lines = [init]
        for index, card in enumerate(cards):
            mig = int(card.slices is not None) if card.knows_mig else -1
            errors = f"{card.handle_error} {card.memory_error}"
            lines.append(f"-1 {index} {card.minor} {mig} 0 0 {errors} {card.gib << 30} GPU-{card.name} {card.model}")
            for place, (outer, inner) in (card.slices or {}).items():
                uuid = f"MIG-{card.name}-{place}"
                lines.append(f"{index} {place} -1 -1 {outer} {inner} 0 0 {10 << 30} {uuid} {card.model} MIG 2g.10gb")
        draft = self.state.with_suffix(".draft")
        draft.write_text("".join(f"{line}\n" for line in lines))
        draft.replace(self.state)

    def write(self, path, text=""):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(f"{text}\n")

    def add_amd(self, node, unique_id=0, model="AMD Instinct MI210", gib=64):
        """Node 0 is the CPU."""
        self.write("dev/kfd")
        nodes, drm = "sys/class/kfd/kfd/topology/nodes", f"sys/class/drm/renderD{127 + node}/device"
        self.write(f"{nodes}/0/properties", "cpu_cores_count 64\nsimd_count 0\ndrm_render_minor 0")
        facts = {"simd_count": 416, "gfx_target_version": 90010, "location_id": node << 8, "domain": 0}
        facts |= {"drm_render_minor": 127 + node, "unique_id": unique_id}
        self.write(f"{nodes}/{node}/properties", "\n".join(f"{name} {value}" for name, value in facts.items()))
        self.write(f"{nodes}/{node}/mem_banks/0/properties", f"heap_type 1\nsize_in_bytes {gib << 30}")
        for path, text in [("product_name", model), ("mem_info_vram_total", gib << 30), (f"drm/card{node}/dev", "")]:
            self.write(f"{drm}/{path}", text)
        self.write(f"dev/dri/renderD{127 + node}")

    def look(self, held=None):
        """As a newly started agent would."""
        return Inventory(self.folder).look(held or {})

    def ids(self):
        return [device.id for device in self.look().devices]


@pytest.fixture(scope="session")
def nvml_folder(tmp_path_factory):
    if (compiler := shutil.which("cc")) is None:
        pytest.skip("the stand-in for NVML needs a C compiler")
    folder, source = tmp_path_factory.mktemp("nvml"), Path(__file__).with_name("nvml_stand_in.c")
    subprocess.run([compiler, "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


@pytest.fixture
def drivers(nvml_folder, tmp_path, monkeypatch):
    """A machine whose NVIDIA driver lists no card so far."""
    (tmp_path / "drivers").mkdir()
    stand_in = StandIn(tmp_path / "drivers")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(nvml_folder), prepend=":")
    monkeypatch.setenv("NVML_STAND_IN", str(stand_in.state))
    for name in ("CUDA", "ROCR", "HIP"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("evenhand.agent.gpus.inventory._ROOT", stand_in.root)
    monkeypatch.setattr("evenhand.agent.gpus.watch.POLL_SECONDS", 0.02)
    monkeypatch.setattr("evenhand.agent.gpus.watch._LONGEST_REST_SECONDS", 0.02)
    return stand_in
