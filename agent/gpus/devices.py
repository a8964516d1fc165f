"""What is known of the machine's GPUs."""

import enum
from dataclasses import dataclass
from pathlib import Path

from evenhand.model import Gpu
from evenhand.model.checks import MAX_NAME_LENGTH


class Vendor(enum.Enum):
    NVIDIA = "nvidia"
    AMD = "amd"


@dataclass(frozen=True, slots=True)
class Device:
    """A card or a MIG slice. One without a `vendor` is only declared.

    `nodes` give access to just this device. `index` is the runtime's number for it in a process that sees all cards,
    and None where that cannot be trusted. `lost` says why it cannot be used. A slice names its `card`, by id.
    """

    gpu: Gpu
    vendor: Vendor | None = None
    nodes: tuple[Path, ...] = ()
    index: int | None = None
    lost: str = ""
    card: str = ""
    # `MIG-GPU-.../1/0`, which CUDA takes as well as a slice's UUID.
    alias: str = ""

    @property
    def id(self) -> str:
        return self.gpu.id


@dataclass(frozen=True, slots=True)
class Card:
    """`key` tells it from others whatever its index, and is empty if it did not answer. MIG mode gives it `slices`."""

    key: str
    device: Device
    slices: tuple[Device, ...] | None = None

    @property
    def devices(self) -> tuple[Device, ...]:
        return (self.device,) if self.slices is None else self.slices


@dataclass(frozen=True, slots=True)
class Survey:
    """One driver's answer. Its cards have their indexes as ids, and `nodes` are those of all that the machine has.

    `failure` is why it gave no list. That is no fault if nothing shows that the machine `has_driver`.
    `doubt` is why the list that it gave may lack a card.
    """

    cards: tuple[Card, ...] = ()
    nodes: frozenset[Path] = frozenset()
    failure: str = ""
    has_driver: bool = True
    doubt: str = ""

    @property
    def is_faulty(self) -> bool:
        return self.has_driver and bool(self.failure or self.doubt)


@dataclass(frozen=True, slots=True)
class MachineGpus:
    """The `devices` that this process may use, lost ones too, and the `nodes` of all GPUs, hidden ones too.

    Without `vendors` the machine has no GPUs, and may pretend. With a `failure`, there may be more than it lists.
    That is also a `driver_failure`, unless it is only one card's, or concerns no card that the masks could leave.
    With a `share`, only the devices with those ids are this agent's.
    """

    devices: tuple[Device, ...] = ()
    nodes: frozenset[Path] = frozenset()
    vendors: frozenset[Vendor] = frozenset()
    failure: str = ""
    share: tuple[str, ...] | None = None
    driver_failure: str = ""


def as_name(text: str) -> str:
    """A driver's text, made fit for a `Gpu` or a message."""
    return "".join(filter(str.isprintable, " ".join(text.split())))[:MAX_NAME_LENGTH]
