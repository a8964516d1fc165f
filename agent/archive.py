"""The list of the tasks that the agent has been told to forget: whose they were, and how much they wrote.

It is a table and not a file for each, so that a task that wrote nothing leaves nothing else behind.
"""

import contextlib
import errno
import os
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from evenhand.agent import journal
from evenhand.agent.core import REMEMBERED_LAUNCHES
from evenhand.model.agent_messages import EndedLaunch

VERSION = 1
_MOST_FOUND = 10
_SCHEMA = f"""
BEGIN;
CREATE TABLE launches (
    launch_id TEXT NOT NULL UNIQUE, time REAL, task_id TEXT, framework_id TEXT, owner TEXT, framework_owner TEXT,
    stdout_bytes INTEGER, stderr_bytes INTEGER, is_kept INTEGER
);
CREATE INDEX by_task ON launches (task_id);
CREATE INDEX by_age ON launches (is_kept, time);
PRAGMA user_version = {VERSION};
COMMIT;
"""


class Ended(NamedTuple):
    """`time` is when it was forgotten. Once its files are deleted, it only keeps the launch from running again."""

    launch_id: str
    time: float
    task_id: str = ""
    framework_id: str = ""
    owner: str = ""
    framework_owner: str = ""
    stdout_bytes: int = 0
    stderr_bytes: int = 0
    is_kept: bool = True


class Archive:
    """Every method blocks, may be called from any thread, and raises OSError. Reading needs no room on the disk."""

    def __init__(self, path: Path) -> None:
        """Raises EvenhandError if the file is newer or damaged."""
        self._path = path
        self._exists = False
        if path.exists():
            try:
                [(version,)] = self._rows("PRAGMA user_version", must_exist=False)
                journal.check_version(path, version, VERSION)
                self._exists = version > 0
                self.latest_ids()
            except OSError:
                raise journal.damaged(path, "delete it, and only admins can read the output of earlier tasks") from None

    def add(self, ended: Sequence[Ended]) -> None:
        if not self._exists:
            os.close(os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600))
        with self._opened() as database:
            if not self._exists:
                database.executescript(_SCHEMA)
                self._exists = True
            # One that is there already has been tidied, and would now count as having written less.
            database.executemany(
                f"INSERT OR IGNORE INTO launches VALUES ({', '.join('?' * len(Ended._fields))})", ended
            )

    def get(self, launch_id: str) -> Ended | None:
        return next(map(Ended._make, self._rows("SELECT * FROM launches WHERE launch_id = ?", launch_id)), None)

    def find(self, name: str, reader: str) -> list[EndedLaunch]:
        """By launch id or task id, the latest of each framework."""
        query = """
            SELECT launch_id, framework_id, max(time) AS latest FROM launches
            WHERE rowid IN (SELECT rowid FROM launches WHERE launch_id = ?1 OR task_id = ?1)
            AND +is_kept AND ?2 IN ('', owner, framework_owner) GROUP BY framework_id ORDER BY latest DESC LIMIT ?3
        """
        return list(map(EndedLaunch._make, self._rows(query, name, reader, _MOST_FOUND)))

    def missing(self, launch_ids: Sequence[str]) -> list[str]:
        if not self._exists:
            return list(launch_ids)
        with self._opened() as database:
            query = "SELECT 1 FROM launches WHERE launch_id = ?"
            return [each for each in launch_ids if not database.execute(query, (each,)).fetchone()]

    def latest_ids(self) -> list[str]:
        """Oldest first."""
        rows = self._rows("SELECT launch_id FROM launches ORDER BY rowid DESC LIMIT ?", REMEMBERED_LAUNCHES)
        return [launch_id for (launch_id,) in reversed(rows)]

    def oldest_kept(self, count: int) -> list[Ended]:
        return list(
            map(Ended._make, self._rows("SELECT * FROM launches WHERE is_kept = 1 ORDER BY time LIMIT ?", count))
        )

    def mark_deleted(self, launch_ids: Sequence[str]) -> None:
        with self._opened() as database:
            database.executemany("UPDATE launches SET is_kept = 0 WHERE launch_id = ?", zip(launch_ids, strict=True))
            too_old = "rowid <= (SELECT max(rowid) FROM launches) - ?"
            database.execute(f"DELETE FROM launches WHERE is_kept = 0 AND {too_old}", (REMEMBERED_LAUNCHES,))

    def _rows(self, query: str, *parameters: object, must_exist: bool = True) -> list[Any]:
        if must_exist and not self._exists:
            return []
        with self._opened() as database:
            return database.execute(query, parameters).fetchall()

    @contextlib.contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            with contextlib.closing(sqlite3.connect(self._path)) as database, database:
                yield database
        except sqlite3.Error as error:
            raise OSError(errno.EIO, str(error), str(self._path)) from None
