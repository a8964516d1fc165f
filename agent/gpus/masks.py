"""Applies the agent's own CUDA_VISIBLE_DEVICES, ROCR_VISIBLE_DEVICES and HIP_VISIBLE_DEVICES, as the runtimes do."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from evenhand.agent.gpus.devices import Card, Device, Vendor
from evenhand.model import Gpu

_ENTRY = re.compile(r"[0-9]{1,9}|(GPU|MIG)-[\w/-]{1,100}", re.ASCII | re.IGNORECASE)


def mask_entries(variable: str) -> list[str] | None:
    """What the variable lists, up to the first entry that is malformed or repeated. None if it is not set."""
    if variable not in os.environ:
        return None
    entries: list[str] = []
    for entry in map(str.strip, os.environ[variable].split(",")):
        if entry in entries or not _ENTRY.fullmatch(entry):
            break
        entries.append(entry)
    return entries


def visible_devices(vendor: Vendor, cards: Sequence[Card], failure: str) -> list[Device]:
    """The devices within the masks. `failure` is why the driver gave no list, if it gave none."""
    by_number = {card.device.id: card for card in cards}
    masks = [mask_entries("CUDA_VISIBLE_DEVICES")]
    if vendor is Vendor.AMD:
        hip = mask_entries("HIP_VISIBLE_DEVICES")
        masks = [mask_entries("ROCR_VISIBLE_DEVICES"), masks[0] if hip is None else hip]
    for entries in masks:
        if entries is not None:
            cards = _select(entries, by_number, vendor, failure)
            # HIP counts what ROCr has left.
            by_number = {str(number): card for number, card in enumerate(cards)}
    return [device for card in cards for device in card.devices]


def _select(entries: Sequence[str], by_number: Mapping[str, Card], vendor: Vendor, failure: str) -> list[Card]:
    cards = list(by_number.values())
    # A card that has never answered may be the one with that UUID.
    unidentified = next((card.device.lost for card in cards if not card.key), "")
    chosen: list[Card] = []
    taken = set[Gpu]()
    for entry in entries:
        card = by_number.get(entry) or _with_uuid(entry, cards)
        doubt = failure if not cards else "" if entry.isdecimal() else unidentified
        if card is None and doubt:
            card = Card("", Device(Gpu(entry), vendor, lost=doubt))
        gpus = {replace(each.gpu, id=each.gpu.uuid or each.id) for each in card.devices} if card else set()
        # The runtimes too ignore all from the first entry that names no further device.
        if card is None or gpus & taken:
            break
        chosen.append(card)
        taken |= gpus
    return chosen


def _with_uuid(entry: str, cards: Sequence[Card]) -> Card | None:
    """The only card or slice whose UUID starts so. A slice's id is then the entry, by which tasks have known it."""
    start = entry.upper()
    matches = [card for card in cards if card.device.gpu.uuid.upper().startswith(start)]
    for card in cards:
        for each in card.slices or ():
            if each.gpu.uuid.upper().startswith(start) or each.alias == entry:
                matches.append(replace(card, slices=(replace(each, gpu=replace(each.gpu, id=entry)),)))
    return matches[0] if len(matches) == 1 else None
