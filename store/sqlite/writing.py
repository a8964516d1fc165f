"""Commits to the database, and clears up after a commit that fails."""

import contextlib
import os
import sqlite3
from collections.abc import Sequence

from evenhand.store.files import open_private
from evenhand.store.records import EncodedChange, checksum, not_leader, not_stored
from evenhand.store.sqlite.layout import StateFiles, encode_mark, size_of
from evenhand.store.sqlite.reading import connecting

_ROWS_PER_STATEMENT = 1000
_KEPT_WAL_BYTES = 16 * 2**20
# With these a write to the WAL failed, so the frame that marks the commit, which comes last, is not whole.
_WRITE_ERRORS = {sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE}


class Database:
    """The one writing connection. Closing it checkpoints, so open it only on a database that has been checked."""

    def __init__(self, files: StateFiles) -> None:
        self._files = files
        with connecting, contextlib.ExitStack() as on_failure:
            self._connection = files.connect("mode=rw")
            on_failure.callback(self._connection.close)
            self._connection.execute("PRAGMA journal_mode = WAL")
            self._connection.execute("PRAGMA synchronous = FULL")
            self._connection.execute("PRAGMA fullfsync = ON")  # On macOS a plain fsync stops at the drive's cache.
            self._connection.execute("PRAGMA temp_store = MEMORY")
            self._connection.execute(f"PRAGMA journal_size_limit = {_KEPT_WAL_BYTES}")
            self._commits: int = self._connection.execute("SELECT commits FROM head").fetchone()[0]
            self._mark = open_private(files.mark)
            on_failure.pop_all()
        self._write_mark()

    def commit(self, change: EncodedChange) -> None:
        error = self._attempt(change)
        if error is not None and error.sqlite_errorcode in _WRITE_ERRORS and self._checkpoint():
            error = self._attempt(change)
        if error is None:
            return
        cause = f"cannot write to {self._files.database}: {error}"
        if self._may_come_back(error) and self._attempt({}) is not None:
            raise not_leader(cause)
        raise not_stored(f"{cause}; check that the disk has room")

    def close(self) -> None:
        with contextlib.suppress(sqlite3.Error):
            self._connection.close()
        os.close(self._mark)
        with contextlib.suppress(OSError):
            if not self._files.wal.exists():
                self._files.mark.unlink()

    @staticmethod
    def _may_come_back(error: sqlite3.Error) -> bool:
        """Whether recovery from a crash may bring a failed commit back.

        After a failed fsync, say, the whole commit may be in the WAL, unseen until then.
        Any later commit overwrites its first frame, and so breaks its chain of checksums.
        """
        return error.sqlite_errorcode not in _WRITE_ERRORS and error.sqlite_errorcode != sqlite3.SQLITE_BUSY

    def _attempt(self, change: EncodedChange) -> sqlite3.Error | None:
        wal_bytes = size_of(self._files.wal)
        try:
            self._connection.execute("BEGIN IMMEDIATE")
            self._apply(change)
            self._connection.execute("UPDATE head SET commits = ?", (self._commits + 1,))
            self._connection.execute("COMMIT")
        except sqlite3.Error as error:
            self._connection.rollback()
            if error.sqlite_errorcode in _WRITE_ERRORS:
                self._truncate_wal(wal_bytes)
            return error
        self._commits += 1
        self._write_mark()
        return None

    def _apply(self, change: EncodedChange) -> None:
        deleted = [key for key, value in change.items() if value is None]
        cells = [
            cell for key, value in change.items() if value is not None for cell in (key, checksum(key, value), value)
        ]
        self._execute_in_bulk("DELETE FROM records WHERE key IN ({})", "?", deleted)
        self._execute_in_bulk("INSERT OR REPLACE INTO records VALUES {}", "(?,?,?)", cells)

    def _execute_in_bulk(self, statement: str, row: str, cells: Sequence[object]) -> None:
        # `executemany` lets go of the GIL for each row, and a busy event loop then keeps it for 5 ms.
        width = row.count("?")
        step = width * min(
            _ROWS_PER_STATEMENT, self._connection.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER) // width
        )
        for start in range(0, len(cells), step):
            part = cells[start : start + step]
            self._connection.execute(statement.format(",".join([row] * (len(part) // width))), part)

    def _truncate_wal(self, wal_bytes: int) -> None:
        """Drops the frames of a failed commit, which SQLite leaves in the WAL, where they keep the disk full."""
        with contextlib.suppress(OSError):
            if size_of(self._files.wal) > wal_bytes:
                os.truncate(self._files.wal, wal_bytes)

    def _checkpoint(self) -> bool:
        """Whether the next commit can reuse the WAL from its start, instead of growing it."""
        try:
            _, frames, copied = self._connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
        except sqlite3.Error:
            return False
        return bool(0 < frames == copied)

    def _write_mark(self) -> None:
        with contextlib.suppress(OSError):
            os.pwrite(self._mark, encode_mark(self._commits), 0)
