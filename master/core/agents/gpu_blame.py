"""Tells a broken GPU from a broken program. docs/operators/gpus.md gives the reasons for the rule.

A streak is the quick failures on a device since anything last ran well on it. Tasks that are alike accuse the device
if enough of them are in its streak, others that began later have run well elsewhere, and they fail nowhere else.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from evenhand.model.gpus import GpuName

# A task that fails within this time has failed at once, and one that lasts longer has run well.
QUICK_SECONDS = 60.0

_FAILURES = 3
_CONTROLS = 2
MEMORY_SECONDS = 86400.0
_MOST_KEPT = 4096
# Tasks that fail on more devices than this are at fault themselves.
_MOST_DEVICES = 16

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Like(NamedTuple):
    """What tasks share that are expected to fare the same. `work` stands for their command, size and kind of device."""

    owner: str
    work: Hashable


class Verdict(NamedTuple):
    """How long a device's streak is, and whose tasks accuse it."""

    failures: int
    owners: list[str]


@dataclass(slots=True, eq=False)
class _Streak:
    length: int = 0
    # By owner, the latest tasks with enough failures and controls.
    accusers: dict[str, Like] = field(default_factory=dict)


@dataclass(slots=True)
class _Failures:
    """Those of one like in one streak. A control is a task that began after the first of them, and ran well."""

    streak: _Streak
    first_at: float
    last_at: float = 0.0
    count: int = 0
    # Their launch ids, up to as many as are needed.
    controls: set[str] = field(default_factory=set)
    # Where the latest control ran.
    witness: GpuName | None = None


@dataclass(slots=True)
class _Record:
    failures: dict[GpuName, _Failures] = field(default_factory=dict)
    # When it last showed that it fails by itself.
    flaky_at: float = -math.inf


class Blame:
    def __init__(self, is_in_service: Callable[[GpuName], bool]) -> None:
        self._is_in_service = is_in_service
        self._streaks: OrderedDict[GpuName, _Streak] = OrderedDict()
        self._records: OrderedDict[Like, _Record] = OrderedDict()

    def failed(self, device: GpuName, like: Like, now: float) -> None:
        streak, record = _touch(self._streaks, device, _Streak), _touch(self._records, like, _Record)
        record.failures = _recent(record, now)
        failures = record.failures.get(device)
        if failures is None or failures.streak is not streak:
            failures = record.failures[device] = _Failures(streak, now)
        streak.length += 1
        failures.count, failures.last_at = failures.count + 1, now
        if len(record.failures) > _MOST_DEVICES:
            record.failures, record.flaky_at = {}, now
        elif _is_enough(failures):
            streak.accusers[like.owner] = like

    def ran_well(self, device: GpuName, like: Like, launch_id: str, started_at: float, now: float) -> list[GpuName]:
        """Returns the devices that this tells against. It may be said of one launch more than once."""
        self._streaks.pop(device, None)
        if (record := self._records.get(like)) is None:
            return []
        record.failures = _recent(record, now)
        if device in record.failures:
            record.failures, record.flaky_at = {}, now
        accused = []
        for suspect, failures in record.failures.items():
            if started_at >= failures.first_at:
                failures.witness = device
                if len(failures.controls) < _CONTROLS:
                    failures.controls.add(launch_id)
                if _is_enough(failures):
                    failures.streak.accusers[like.owner] = like
                    accused.append(suspect)
        return accused

    def verdict(self, device: GpuName, now: float) -> Verdict | None:
        streak = self._streaks.get(device)
        if streak is None:
            return None
        owners = [like.owner for like in streak.accusers.values() if self._accuses(like, device, now)]
        return Verdict(streak.length, owners) if owners else None

    def acquit(self, device: GpuName) -> None:
        """Forgets the failures on a device that has been mended, which say nothing about the tasks either."""
        self._streaks.pop(device, None)
        for record in self._records.values():
            record.failures.pop(device, None)

    def _accuses(self, like: Like, device: GpuName, now: float) -> bool:
        record = self._records.get(like)
        if record is None or now < record.flaky_at + MEMORY_SECONDS:
            return False
        elsewhere = _recent(record, now)
        here = elsewhere.pop(device, None)
        if here is None or not self._looks_broken(device, here) or not _is_enough(here) or here.witness is None:
            return False
        # So the last device of a kind is never to blame.
        if here.witness in self._streaks or not self._is_in_service(here.witness):
            return False
        return all(
            self._looks_broken(other, each) or not self._is_in_service(other) for other, each in elsewhere.items()
        )

    def _looks_broken(self, device: GpuName, failures: _Failures) -> bool:
        return self._streaks.get(device) is failures.streak and failures.count >= _FAILURES


def _is_enough(failures: _Failures) -> bool:
    return failures.count >= _FAILURES and len(failures.controls) >= _CONTROLS


def _recent(record: _Record, now: float) -> dict[GpuName, _Failures]:
    return {device: each for device, each in record.failures.items() if now < each.last_at + MEMORY_SECONDS}


def _touch(table: OrderedDict[_Key, _Value], key: _Key, new: Callable[[], _Value]) -> _Value:
    value = table[key] = table.pop(key, None) or new()
    if len(table) > _MOST_KEPT:
        table.popitem(last=False)
    return value
