"""The files of a state folder, and how a new database is made."""

import contextlib
import os
import sqlite3
import struct
import zlib
from pathlib import Path

from evenhand.store.files import open_private, sync
from evenhand.store.records import FORMAT_VERSION

APPLICATION_ID = int.from_bytes(b"EvHd")
SCHEMA = (
    "CREATE TABLE head (commits INTEGER NOT NULL)",
    "CREATE TABLE records (key BLOB PRIMARY KEY, checksum INTEGER NOT NULL, value BLOB NOT NULL) WITHOUT ROWID",
)

_MARK = struct.Struct(">QI")


class StateFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.lock = folder / "state.lock"
        self.database = folder / "state.db"
        self.wal = folder / "state.db-wal"
        self.wal_index = folder / "state.db-shm"
        # SQLite takes damage in the WAL for a torn last write, and silently drops all that follows. This file counts
        # the commits that were acknowledged, so that the loss shows. It is never synced: too low a count does no harm.
        self.mark = folder / "state.db-mark"

    def connect(self, options: str) -> sqlite3.Connection:
        uri = f"{self.database.absolute().as_uri()}?{options}"
        return sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)

    def create_database(self) -> None:
        """Makes an empty database, under another name at first, so that a crash leaves a whole one or none."""
        draft = self.folder / "state.draft"
        for suffix in ("", "-journal", "-wal", "-shm"):
            Path(f"{draft}{suffix}").unlink(missing_ok=True)
        os.close(open_private(draft))  # SQLite gives the WAL and its index the mode of the database.
        with contextlib.closing(sqlite3.connect(draft.absolute(), isolation_level=None)) as connection:
            connection.execute("PRAGMA synchronous = OFF")
            connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            for statement in SCHEMA:
                connection.execute(statement)
            connection.execute("INSERT INTO head VALUES (0)")
            connection.execute("PRAGMA journal_mode = WAL")
        sync(draft)
        draft.rename(self.database)
        sync(self.folder)

    def acknowledged_commits(self) -> int:
        """A lower bound on the count of commits, which is 0 if the mark is absent or torn."""
        try:
            mark = self.mark.read_bytes()
        except FileNotFoundError:
            return 0
        commits = int.from_bytes(mark[:8])
        return commits if mark == encode_mark(commits) else 0


def encode_mark(commits: int) -> bytes:
    return _MARK.pack(commits, zlib.crc32(commits.to_bytes(8)))


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
