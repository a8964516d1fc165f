"""Deletes the folders of forgotten tasks: when they are old, and sooner when the disk is nearly full."""

import asyncio
import logging
import os
import secrets
import shutil
import stat
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path

from evenhand.agent.core import REMEMBERED_LAUNCHES, is_launch_id
from evenhand.agent.spawn import is_listening
from evenhand.agent.threads import in_thread
from evenhand.agent.work_dir import WorkDir

_LOOK_AT_DISK_SECONDS = 60.0
# However full the disk, followers get this long to read the last output.
_LEAST_AGE_SECONDS = 60.0
_NEARLY_FULL_SHARE = 0.05
_NEARLY_FULL_BYTES = 10 * 2**30
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

logger = logging.getLogger(__name__)


class SandboxCollector:
    def __init__(
        self, work_dir: WorkDir, keep_seconds: float, forgotten_at: Mapping[str, float], recorded: Collection[str]
    ) -> None:
        self._work_dir = work_dir
        self._keep_seconds = keep_seconds
        folders = set(filter(is_launch_id, os.listdir(work_dir.tasks))).difference(recorded)
        # A folder that has neither a record nor a mark counts from its last change.
        times = {name: forgotten_at.get(name) or (work_dir.tasks / name).lstat().st_mtime for name in folders}
        self._waiting = deque(sorted((since, launch_id) for launch_id, since in times.items()))
        self._collected = {launch_id: None for launch_id in forgotten_at if launch_id not in folders}
        self._has_work = asyncio.Event()
        self._abandoned = False

    def add(self, launch_id: str) -> None:
        self._waiting.append((time.time(), launch_id))
        self._has_work.set()

    def has_collected(self, launch_id: str) -> bool:
        return launch_id in self._collected

    async def run(self) -> None:
        try:
            while True:
                while self._waiting:
                    await self._collect_or_wait()
                self._has_work.clear()
                await self._has_work.wait()
        finally:
            self._abandoned = True

    async def _collect_or_wait(self) -> None:
        since, launch_id = self._waiting[0]
        age = time.time() - since
        if age < self._keep_seconds and not (age >= _LEAST_AGE_SECONDS and await in_thread(self._is_nearly_full)):
            await asyncio.sleep(min(self._keep_seconds - age, _LOOK_AT_DISK_SECONDS))
            return
        self._waiting.popleft()
        try:
            if await in_thread(lambda: self._collect(launch_id)):
                self._collected[launch_id] = None
            while len(self._collected) > REMEMBERED_LAUNCHES:
                del self._collected[oldest := next(iter(self._collected))]
                await in_thread(partial((self._work_dir.forgotten / oldest).unlink, missing_ok=True))
        except OSError as error:
            logger.warning("cannot delete the folder of launch %r, and leaves it: %s", launch_id, error)

    def _collect(self, launch_id: str) -> bool:
        folder = self._work_dir.task_folder(launch_id)
        if is_listening(folder):
            return False  # Somebody has deleted the record of a running task.
        if os.path.lexists(folder.path):
            remove_tree(folder.path, lambda: self._abandoned)
        return True

    def _is_nearly_full(self) -> bool:
        try:
            disk = shutil.disk_usage(self._work_dir.tasks)
        except OSError:
            return False
        return disk.free < min(disk.total * _NEARLY_FULL_SHARE, _NEARLY_FULL_BYTES)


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
