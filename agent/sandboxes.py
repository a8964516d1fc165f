"""Leaves in a forgotten task's folder only what the task wrote, and deletes that when it is old."""

import asyncio
import json
import logging
import os
import secrets
import stat
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path

from evenhand.agent.archive import Archive, Ended
from evenhand.agent.core import is_launch_id
from evenhand.agent.pieces import open_pieces, size_of
from evenhand.agent.spawn import is_listening
from evenhand.agent.threads import in_thread
from evenhand.agent.work_dir import TaskFolder, WorkDir
from evenhand.model.agent_messages import EndedLaunch, Launch
from evenhand.model.tasks import LogStream
from evenhand.wire.clock import now

_BATCH = 256
# Tasks that end close together share a commit.
_GATHER_SECONDS = 0.05
_TRY_AGAIN_SECONDS = 5.0
_LONGEST_SLEEP_SECONDS = 3600.0
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

logger = logging.getLogger(__name__)


class Sandboxes:
    """A task's record stays until the task is in the archive, so neither a crash nor a full disk loses track of it."""

    def __init__(self, work_dir: WorkDir, keep_seconds: float, recorded: Collection[str]) -> None:
        self._work_dir = work_dir
        self._keep_seconds = keep_seconds
        self._archive = Archive(work_dir.archive)
        self._unarchived = self._find_strays(recorded)
        self._has_work = asyncio.Event()
        self._abandoned = False

    def forgotten(self) -> list[str]:
        """The latest launch ids, oldest first."""
        return [*self._archive.latest_ids(), *self._unarchived]

    def add(self, launch: Launch) -> None:
        ids = (launch.task.id, launch.framework_id, launch.owner, launch.framework_owner)
        self._unarchived[launch.launch_id] = Ended(launch.launch_id, now(), *ids)
        self._has_work.set()

    async def get(self, launch_id: str) -> Ended | None:
        """None unless the task is forgotten, and its files are kept."""
        ended = self._unarchived.get(launch_id) or await in_thread(lambda: self._archive.get(launch_id))
        return ended if ended and ended.is_kept else None

    async def find(self, name: str, reader: str) -> list[EndedLaunch]:
        recent = [
            EndedLaunch(each.launch_id, each.framework_id, each.time)
            for each in self._unarchived.values()
            if name in (each.launch_id, each.task_id) and reader in ("", each.owner, each.framework_owner)
        ]
        return recent + await in_thread(lambda: self._archive.find(name, reader))

    async def run(self) -> None:
        complaint = ""
        try:
            while True:
                self._has_work.clear()
                try:
                    # First, since it may make the room that the archive needs.
                    seconds = await in_thread(self._delete_old)
                    seconds = 0 if await self._archive_some() else seconds
                except OSError as error:
                    if complaint != (complaint := str(error)):
                        logger.warning("cannot tidy up after ended tasks, and keeps trying: %s", error)
                    await asyncio.sleep(_TRY_AGAIN_SECONDS)
                    continue
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._has_work.wait(), seconds)
                    await asyncio.sleep(_GATHER_SECONDS)
        finally:
            self._abandoned = True
            with suppress(OSError):
                while await self._archive_some():
                    pass

    async def _archive_some(self) -> bool:
        if batch := list(islice(self._unarchived.values(), _BATCH)):
            await in_thread(lambda: self._archive_and_tidy(batch), finish=True)
        for ended in batch:
            del self._unarchived[ended.launch_id]
        return bool(batch)

    def _archive_and_tidy(self, batch: list[Ended]) -> None:
        rows, needless = [], []
        for ended in batch:
            sizes, names = _survey(self._work_dir.task_folder(ended.launch_id))
            rows.append(ended._replace(stdout_bytes=sizes[0], stderr_bytes=sizes[1]))
            needless.append(names)
        self._archive.add(rows)
        for ended, names in zip(batch, needless, strict=True):
            for folder in (self._work_dir.records, self._work_dir.old_marks):
                (folder / ended.launch_id).unlink(missing_ok=True)
            _tidy(self._work_dir.task_folder(ended.launch_id), names)

    def _delete_old(self) -> float:
        """Some of them. Returns the seconds until more are due."""
        oldest, forgotten_by = self._archive.oldest_kept(_BATCH), now() - self._keep_seconds
        due = [ended.launch_id for ended in oldest if ended.time <= forgotten_by]
        for launch_id in due:
            folder = self._work_dir.task_folder(launch_id)
            try:
                # It listens if somebody has deleted the record of a running task.
                if os.path.lexists(folder.path) and not is_listening(folder):
                    remove_tree(folder.path, lambda: self._abandoned)
            except OSError as error:
                logger.warning("cannot delete the folder of launch %r, and leaves it: %s", launch_id, error)
        if due and not self._abandoned:
            self._archive.mark_deleted(due)
            return 0
        return min(oldest[0].time - forgotten_by, _LONGEST_SLEEP_SECONDS) if oldest else _LONGEST_SLEEP_SECONDS

    def _find_strays(self, recorded: Collection[str]) -> dict[str, Ended]:
        """Tasks in neither the records nor the archive, oldest first. Version 2 of the work dir had no archive."""
        work_dir, times = self._work_dir, dict[str, float]()
        for folder in (work_dir.tasks, work_dir.old_marks):
            names = [each for each in os.listdir(folder) if each not in recorded] if folder.exists() else []
            strays = self._archive.missing(list(filter(is_launch_id, names)))
            times |= {launch_id: (folder / launch_id).lstat().st_mtime for launch_id in strays}
        folders = {launch_id: work_dir.task_folder(launch_id) for launch_id in sorted(times, key=times.__getitem__)}
        return {
            launch_id: Ended(launch_id, times[launch_id], "", "", *_old_owners(folder), is_kept=folder.path.exists())
            for launch_id, folder in folders.items()
        }


def _old_owners(folder: TaskFolder) -> tuple[str, str]:
    try:
        with open(os.open(folder.path / "owners", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            owner, framework_owner = json.loads(file.read(2**14) or b"")["owners"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return "", ""
    return str(owner), str(framework_owner)


def _survey(folder: TaskFolder) -> tuple[list[int], list[str]]:
    """The size of each output, and the pieces that hold nothing."""
    sizes, empty = [], []
    for stream in LogStream:
        pieces = []
        with suppress(OSError), ExitStack() as cleanup:
            pieces = open_pieces(folder, stream, cleanup)
        sizes.append(size_of(pieces))
        empty += [piece.name for piece in pieces if piece.start == piece.end]
    return sizes, empty


def _tidy(folder: TaskFolder, empty_pieces: list[str]) -> None:
    with suppress(OSError):
        if folder.path.is_symlink() or is_listening(folder):
            return
        has_log = folder.supervisor_log.exists() and folder.supervisor_log.stat().st_size
        for name in ("status", "socket", "owners", *empty_pieces, *(() if has_log else [folder.supervisor_log.name])):
            (folder.path / name).unlink(missing_ok=True)
        with suppress(OSError):
            folder.sandbox.rmdir()
        folder.path.rmdir()


def remove_tree(path: Path, is_abandoned: Callable[[], bool]) -> None:
    """Follows no link and enters no mount, whatever the tree's owner does meanwhile, and however deep it is.

    Each folder is first moved up into `path`, which only the agent can change. A mount point refuses to move.
    """
    top = os.open(path, _FOLDER)
    try:
        folders = _empty(top, top)
        while folders:
            if is_abandoned():
                return
            name = folders.pop()
            folder = os.open(name, _FOLDER, dir_fd=top)
            try:
                folders += _empty(folder, top)
            finally:
                os.close(folder)
            os.rmdir(name, dir_fd=top)
    finally:
        os.close(top)
    path.rmdir()


def _empty(folder: int, top: int) -> list[str]:
    """Returns the names that its folders now have in `top`. Files go first, as a move may need room."""
    folders = []
    for name in os.listdir(folder):
        try:
            os.unlink(name, dir_fd=folder)
        except IsADirectoryError:
            folders.append(name)
    moved = [f"deleting-{secrets.token_hex(8)}" for _ in folders]
    for name, new_name in zip(folders, moved, strict=True):
        if os.geteuid():
            # Root needs no permission, and must not risk that the folder has just become a link.
            os.chmod(name, stat.S_IRWXU, dir_fd=folder)
        os.rename(name, new_name, src_dir_fd=folder, dst_dir_fd=top)
    return moved
