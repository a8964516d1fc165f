"""The machine's cards, under ids that outlast a failing driver, a lost card and a restart.

A card's id is its index when it was first seen. When one drops out of the driver's list the later indexes shift, and
tasks, disabled devices and the agent's masks must go on meaning the same cards. The file may be deleted or damaged, so
what running tasks hold overrides it.
"""

import itertools
import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from evenhand.agent.gpus.amd import Amd
from evenhand.agent.gpus.devices import Card, Device, MachineGpus, Survey, Vendor
from evenhand.agent.gpus.masks import mask_entries, visible_devices
from evenhand.agent.gpus.nvidia import Nvidia
from evenhand.agent.storage import journal
from evenhand.model import EvenhandError, Gpu
from evenhand.store.files import replace_file

FILE_NAME = "gpus.json"
VERSION = 1

_ROOT = Path("/")

logger = logging.getLogger(__name__)


class Inventory:
    """Asks the drivers, and remembers their cards in `folder`. It is for one thread at a time."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._drivers: dict[Vendor, Nvidia | Amd] = {Vendor.NVIDIA: Nvidia(_ROOT), Vendor.AMD: Amd(_ROOT)}
        self._cards = self._load()
        self._saved = _as_json(self._cards)

    def look(self, held: Mapping[str, str]) -> MachineGpus:
        """It blocks for as long as a driver may take to answer. `held` has the UUIDs of tasks' devices, by id."""
        surveys = {vendor: driver.survey() for vendor, driver in self._drivers.items()}
        unlisted = f"the driver no longer lists it; if it was taken out, delete {self._path} and restart the agent"
        for vendor, survey in surveys.items():
            others = [(*surveys[each].cards, *self._cards.get(each, ())) for each in surveys if each is not vendor]
            pins = _pins(held, itertools.chain(*others))
            self._cards[vendor] = _identify(survey, self._cards.get(vendor, ()), pins, survey.failure or unlisted)
        self._save()
        vendors = [key for key, each in surveys.items() if self._cards[key] or each.is_faulty]
        machine = MachineGpus((), frozenset().union(*(surveys[each].nodes for each in vendors)), frozenset(vendors))
        # No program uses the cards of two makers together, so an agent offers those of the first that has any for it.
        for vendor in vendors:
            survey, cards = surveys[vendor], self._cards[vendor]
            devices = visible_devices(vendor, cards, survey.failure)
            failure = survey.failure or next((card.device.lost for card in cards if card.device.lost), survey.doubt)
            machine = replace(machine, devices=tuple(devices), failure=failure or machine.failure)
            if devices or (failure and mask_entries("CUDA_VISIBLE_DEVICES") != []):
                return replace(machine, driver_failure=survey.failure or survey.doubt)
        return machine

    def _load(self) -> dict[Vendor, Sequence[Card]]:
        try:
            stored = json.loads(self._path.read_bytes())
            journal.check_version(self._path, stored["version"], oldest=VERSION, newest=VERSION)
            return {vendor: [_read_card(vendor, row) for row in stored[vendor.value]] for vendor in Vendor}
        except (FileNotFoundError, NotADirectoryError):
            pass
        except journal.UnsupportedVersion:
            raise
        except (OSError, ValueError, LookupError, TypeError, EvenhandError) as error:
            logger.warning("cannot read %s, so GPUs are numbered as their driver now does: %s", self._path, error)
        return {}

    def _save(self) -> None:
        if (stored := _as_json(self._cards)) != self._saved:
            try:
                replace_file(self._path, f"{json.dumps(stored, indent=2)}\n".encode())
                self._saved = stored
            except OSError as error:
                logger.warning("cannot write %s: %s", self._path, error.strerror)


def _pins(held: Mapping[str, str], foreign: Iterable[Card]) -> dict[str, str]:
    """By key, the ids that cards must have. Each maker's are numbered apart, and a slice is not numbered at all."""
    keys = {card.key for card in foreign}
    return {uuid: held_id for held_id, uuid in held.items() if uuid and uuid not in keys and held_id.isdecimal()}


def _identify(survey: Survey, known: Sequence[Card], pins: Mapping[str, str], absence: str) -> list[Card]:
    """The survey's cards under their ids, and those of the `known` that it lacks, which are lost for that cause."""

    def may_have(card: Card, card_id: str) -> bool:
        # One that cannot say which it is may be the pinned one, and takes no tasks meanwhile.
        return pins[card.key] == card_id if card.key in pins else not card.key or card_id not in pins.values()

    absent = {card.device.id: card for card in known if may_have(card, card.device.id)}
    cards: dict[str, Card] = {}

    def place(card: Card, card_id: str) -> None:
        earlier = absent.pop(card_id, None)
        if earlier is not None and card.device.lost and card.key in ("", earlier.key):
            card = _as_lost(earlier, card.device.lost)
        cards[card_id] = _with_id(card, card_id)

    strangers = []
    for card in survey.cards:
        if card.key in pins:
            place(card, pins[card.key])
        elif same := [card_id for card_id, each in absent.items() if card.key and each.key == card.key]:
            place(card, same[0])
        else:
            strangers.append(card)
    # One that was put in for another takes its id, and so does one that is too broken to say which it is.
    for card in strangers:
        candidates = itertools.chain([card.device.id], list(absent), map(str, itertools.count()))
        place(card, next(each for each in candidates if each not in cards and may_have(card, each)))
    cards |= {card_id: _as_lost(card, absence) for card_id, card in absent.items()}
    return [cards[card_id] for card_id in sorted(cards, key=int)]


def _with_id(card: Card, card_id: str) -> Card:
    slices = card.slices and tuple(replace(each, card=card_id) for each in card.slices)
    return Card(card.key, replace(card.device, gpu=replace(card.device.gpu, id=card_id)), slices)


def _as_lost(card: Card, cause: str) -> Card:
    def lost(device: Device) -> Device:
        return replace(device, index=None, lost=cause)

    return Card(card.key, lost(card.device), card.slices and tuple(map(lost, card.slices)))


def _as_json(cards: Mapping[Vendor, Sequence[Card]]) -> dict[str, Any]:
    def row(card: Card) -> dict[str, Any]:
        slices = card.slices and [{"gpu": asdict(each.gpu), "alias": each.alias} for each in card.slices]
        return {"key": card.key, "gpu": asdict(card.device.gpu), "slices": slices}

    return {"version": VERSION, **{vendor.value: [*map(row, cards.get(vendor, ()))] for vendor in Vendor}}


def _read_card(vendor: Vendor, row: Mapping[str, Any]) -> Card:
    slices = None
    if row["slices"] is not None:
        slices = tuple(Device(Gpu(**each["gpu"]), vendor, alias=str(each["alias"])) for each in row["slices"])
    return _with_id(Card(str(row["key"]), Device(Gpu(**row["gpu"]), vendor), slices), str(int(row["gpu"]["id"])))
