"""How much there is of each of one agent's GPUs, packed into one integer like a vector, 16 bits to a device.

Adding and subtracting are the integer operations. A mask has all the bits of some devices set.
"""

import functools
import struct
from collections.abc import Iterable, Sequence

from evenhand.model.gpus import MAX_GPUS, WHOLE_GPU

Devices = int
Mask = int

ALL: Mask = -1

_BITS = 16
_ONE = (1 << _BITS) - 1
_TOP_BITS = int.from_bytes(b"\x00\x80" * MAX_GPUS, "little")
_CACHED = 2048


def pack(amounts: Sequence[int]) -> Devices:
    return int.from_bytes(struct.pack(f"<{len(amounts)}H", *amounts), "little")


@functools.lru_cache(maxsize=_CACHED)
def amounts_of(devices: Devices) -> tuple[int, ...]:
    """In thousandths, up to the last that has any."""
    count = -(-devices.bit_length() // _BITS)
    return struct.unpack(f"<{count}H", devices.to_bytes(2 * count, "little"))


def amount_on(devices: Devices, index: int) -> int:
    return devices >> index * _BITS & _ONE


def on_device(index: int, amount: int) -> Devices:
    return amount << index * _BITS


def mask_of(indexes: Iterable[int]) -> Mask:
    return sum([on_device(index, _ONE) for index in set(indexes)])


def in_use(devices: Devices) -> Mask:
    return mask_of(index for index, amount in enumerate(amounts_of(devices)) if amount)


def contains(have: Devices, need: Devices) -> bool:
    left = have - need
    return left >= 0 and not left & _TOP_BITS


@functools.lru_cache(maxsize=_CACHED)
def least_of(one: Devices, other: Devices) -> Devices:
    return pack(list(map(min, amounts_of(one), amounts_of(other))))


@functools.lru_cache(maxsize=_CACHED)
def largest_task(devices: Devices) -> int:
    """The most that one task could have: all the whole ones, or else the largest part. Any less fits too."""
    amounts = amounts_of(devices)
    return amounts.count(WHOLE_GPU) * WHOLE_GPU or max(amounts, default=0)


@functools.lru_cache(maxsize=_CACHED)
def parts_in(devices: Devices) -> frozenset[int]:
    """The amounts that are not whole."""
    return frozenset(amounts_of(devices)) - {0, WHOLE_GPU}


@functools.lru_cache(maxsize=_CACHED)
def rests_of(devices: Devices) -> int:
    """The sum of what is not whole."""
    return sum([amount for amount in amounts_of(devices) if amount < WHOLE_GPU])


def places_for(devices: Devices, size: int) -> int:
    """How many tasks of that size fit."""
    if size >= WHOLE_GPU:
        return largest_task(devices) // size
    return sum([amount // size for amount in amounts_of(devices)])


@functools.lru_cache(maxsize=_CACHED)
def take(devices: Devices, piece: int, count: int) -> Devices:
    """As many of the pieces as fit, each on one device. The fullest come first, so that whole ones stay whole."""
    amounts, taken = amounts_of(devices), 0
    for index in sorted(range(len(amounts)), key=amounts.__getitem__):
        pieces = min(count, amounts[index] // piece)
        taken, count = taken + on_device(index, pieces * piece), count - pieces
    return taken


def trim(devices: Devices, most: int) -> Devices:
    """At most so much in all, of the emptiest devices."""
    amounts, kept = amounts_of(devices), 0
    for index in sorted(range(len(amounts)), key=amounts.__getitem__, reverse=True):
        amount = min(most, amounts[index])
        kept, most = kept + on_device(index, amount), most - amount
    return kept


@functools.lru_cache(maxsize=_CACHED)
def to_keep(free: Devices, sure: Devices, awaited: Devices, piece: int, count: int) -> Devices:
    """What must stay free for the pieces to fit once the `awaited` is free too, of which `sure` is counted on."""
    kept, indexes = 0, range(len(amounts_of(free + awaited)))
    for index in sorted(indexes, key=lambda each: (amount_on(sure, each), amount_on(free, each)), reverse=True):
        pieces = min(count, amount_on(free + awaited, index) // piece)
        lacking = max(0, pieces * piece - amount_on(sure, index))
        kept, count = kept + on_device(index, min(lacking, amount_on(free, index))), count - pieces
    return kept


def cheapest_to_clear(free: Devices, holdings: Sequence[Devices], piece: int) -> list[int]:
    """The devices that could have room for the piece: by how few holdings must go, then how early those come."""
    by_device: list[list[tuple[int, int]]] = [[] for _ in amounts_of(free + sum(holdings))]
    for place, holding in enumerate(holdings):
        while holding:
            index = (holding.bit_length() - 1) // _BITS
            by_device[index].append((-(size := amount_on(holding, index)), place))
            holding -= on_device(index, size)
    costs = {}
    for index, sizes in enumerate(by_device):
        amount, going = amount_on(free, index), []
        for negated, place in sorted(sizes):
            if amount < piece:
                amount -= negated
                going.append(place)
        if amount >= piece:
            costs[index] = len(going), sum(going)
    return sorted(costs, key=costs.__getitem__)
