"""The task records and the leader term on disk: what the core asks to have stored.

A record is a journal. Its first entry has the launch, and each later one the task's progress, of which the last counts.
It is written afresh when the launch in it changes, and at each health verdict, since those have no end.
"""

import base64
import json
import logging
import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from evenhand.agent.core import Stored, StoreTask, StoreTerm, TaskRecord, is_launch_id
from evenhand.agent.storage import journal
from evenhand.agent.storage.work_dir import WorkDir
from evenhand.model import EvenhandError, TaskReason, TaskUpdate
from evenhand.model.agent_messages import Launch
from evenhand.model.errors import invalid, quoted
from evenhand.model.gpus import WHOLE_GPU
from evenhand.model.terms import NO_TERM, Term
from evenhand.store.files import sync
from evenhand.v1 import agent_pb2, types_pb2
from evenhand.wire.agent import read_orders, write_orders
from evenhand.wire.values import codec

VERSION = 4
# That of 0.1.0. It has no time limits, and so no `arrived_at`. Its launches name no devices: a list `gpus` does,
# and no `gpu_uuids` go with it.
_OLDEST_VERSION = 3
_TERM_VERSION = 1

# Enough for all of a task's updates, so that a full disk cannot lose its ending.
_RESERVED_BYTES = 12 * 1024
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_DAMAGE = (ValueError, LookupError, TypeError, DecodeError, EvenhandError)

logger = logging.getLogger(__name__)


class RecordStore:
    """The only writer of `records/` and `term`. It is for one thread at a time."""

    def __init__(self, work_dir: WorkDir, agent_id: str) -> None:
        self._work_dir = work_dir
        self._agent_id = agent_id
        self._boot_id = _BOOT_ID.read_text().strip()
        self._term_path = work_dir.path / "term"
        # Filled by `load`: the launches from before the machine last started.
        self.before_boot: set[str] = set()

    def load(self) -> Stored:
        """Reads all and changes nothing. Raises if anything is damaged, of another version, or another agent's."""
        launch_ids = sorted(filter(is_launch_id, os.listdir(self._work_dir.records)))
        tasks = {launch_id: self._load_task(launch_id) for launch_id in launch_ids}
        return Stored(self._load_term(), tasks)

    def apply(self, effects: Sequence[StoreTask | StoreTerm]) -> dict[str, OSError]:
        """Stores the effects durably, and returns the launches that could not be stored."""
        failures: dict[str, OSError] = {}
        records = {each.record.launch.launch_id: each.record for each in effects if isinstance(each, StoreTask)}
        created = []
        for launch_id, record in records.items():
            try:
                if self._store_task(record):
                    created.append(launch_id)
            except OSError as error:
                logger.warning("cannot store launch %r: %s", launch_id, error)
                failures[launch_id] = error
        try:
            if created:
                sync(self._work_dir.records)
        except OSError as error:
            failures |= dict.fromkeys(created, error)
        for effect in effects:
            try:
                if isinstance(effect, StoreTerm):
                    journal.create(self._term_path, _TERM_VERSION, [_entry(effect.term)], 0, sync=True)
                    sync(self._work_dir.path)
            except OSError as error:
                logger.warning("cannot store %r: %s", effect, error)
        return failures

    def delete(self, launch_id: str) -> None:
        """Deletes a forgotten task's record. Any thread may call it."""
        (self._work_dir.records / launch_id).unlink(missing_ok=True)

    def _store_task(self, record: TaskRecord) -> bool:
        """Writes the record, and returns whether its file is new."""
        path = self._work_dir.records / record.launch.launch_id
        updates = [_write_update(update) for update in record.updates]
        kill = {"kill_reason": record.kill_reason.value, "kill_deadline": record.kill_deadline}
        wait = {"awaits": record.awaits, "arrived_at": record.arrived_at}
        progress = _entry({"updates": updates, **kill, **wait, "gpu_uuids": dict(record.gpu_uuids)})
        if not record.updates:
            # It has yet to start, so it will run in this boot even if it has waited since an earlier one.
            self.before_boot.discard(record.launch.launch_id)
        if not record.updates or not path.exists():
            self._create(path, record, progress)
            return True
        if record.launch.task.replaces or record.updates[-1].healthy is not None:
            # On a full disk there is still the reserved space in the old file.
            with suppress(OSError):
                self._create(path, record, progress)
                return True
        journal.append(path, progress)
        return False

    def _create(self, path: Path, record: TaskRecord, progress: bytes) -> None:
        launch = base64.b64encode(write_orders([record.launch]).SerializeToString()).decode()
        boot_id = "earlier" if record.launch.launch_id in self.before_boot else self._boot_id
        head = _entry({"agent": self._agent_id, "boot": boot_id, "launch": launch})
        journal.create(path, VERSION, [head, progress], _RESERVED_BYTES, sync=True)

    def _load_task(self, launch_id: str) -> TaskRecord:
        path = self._work_dir.records / launch_id
        try:
            head, progress = _read_record(path)
            launch = _read_launch(head["launch"], launch_id)
            record = TaskRecord(
                replace(launch, gpus=dict.fromkeys(head["gpus"], WHOLE_GPU)) if head.get("gpus") else launch,
                updates=tuple(map(_read_update, progress["updates"])),
                kill_reason=TaskReason(progress["kill_reason"]),
                kill_deadline=float(progress["kill_deadline"]),
                awaits=str(progress["awaits"]),
                arrived_at=float(progress.get("arrived_at", 0.0)),
                gpu_uuids=dict(progress.get("gpu_uuids", {})),
            )
            agent_id, boot_id = head["agent"], head["boot"]
        except journal.UnsupportedVersion:
            raise
        except _DAMAGE:
            raise journal.damaged(path, "end that task if it still runs, then delete the file") from None
        if agent_id != self._agent_id:
            cause = f"{str(self._work_dir.path)!r} has records of tasks that ran on agent {quoted(agent_id)}"
            hint = "keep that id until they have ended and been acknowledged, or give this agent another work dir"
            raise invalid("id", f"{cause}: {hint}")
        if boot_id != self._boot_id:
            self.before_boot.add(launch_id)
        return record

    def _load_term(self) -> Term:
        try:
            _, lines = journal.read(self._term_path, oldest=_TERM_VERSION, newest=_TERM_VERSION)
            [[cluster, number]] = map(_read_entry, lines)
            return Term(str(cluster), int(number))
        except FileNotFoundError:
            return NO_TERM
        except (ValueError, TypeError):
            hint = "delete it, and the agent trusts the first leader it finds"
            raise journal.damaged(self._term_path, hint) from None


def _entry(value: object) -> bytes:
    text = json.dumps(value).encode()
    return b"%08x %s" % (zlib.crc32(text), text)


def _read_entry(line: bytes) -> Any:
    checksum, _, text = line.partition(b" ")
    if int(checksum, 16) != zlib.crc32(text):
        raise ValueError("wrong checksum")
    return json.loads(text)


def _read_record(path: Path) -> tuple[Any, Any]:
    """A record's first entry and its last."""
    version, lines = journal.read(path, oldest=1, newest=VERSION)
    head, *earlier, progress = map(_read_entry, lines)
    # 0.1.0 appended entries of its version to the records that it found, and left their first line as it was.
    if not (earlier and "awaits" in progress):
        journal.check_version(path, version, oldest=_OLDEST_VERSION, newest=VERSION)
    return head, progress


def _read_launch(text: str, launch_id: str) -> Launch:
    [launch] = read_orders(agent_pb2.AttachResponse.FromString(base64.b64decode(text)))
    if not isinstance(launch, Launch) or launch.launch_id != launch_id:
        raise ValueError("not this launch")
    return launch


def _write_update(update: TaskUpdate) -> str:
    message = codec.write(types_pb2.TaskUpdate, update)
    return base64.b64encode(message.SerializeToString()).decode()


def _read_update(text: str) -> TaskUpdate:
    return codec.read(TaskUpdate, types_pb2.TaskUpdate.FromString(base64.b64decode(text)))
