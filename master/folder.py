"""A master's folder: its lock, the mark of its cluster, and the first two tokens, kept for whoever runs it."""

import contextlib
import fcntl
import os
from collections.abc import Awaitable, Callable
from pathlib import Path

from evenhand.model.errors import ErrorCode, EvenhandError, invalid
from evenhand.store.files import open_private, sync, write_draft
from evenhand.wire.tokens import checked_token, new_token

_MARK = "cluster.id"


class MasterFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: int | None = None

    def claim(self) -> None:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = open_private(self.path / "master.lock")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            message = f"another master is running in {self.path}: stop it, or choose another folder"
            raise EvenhandError(ErrorCode.CONFLICT, message, "dir") from None
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise invalid("dir", f"cannot use {self.path} ({cause}): choose another folder") from None

    def release(self) -> None:
        if self._lock is not None:
            # A child that is being spawned shares the descriptor for a moment, and would keep the lock.
            fcntl.flock(self._lock, fcntl.LOCK_UN)
            os.close(self._lock)
            self._lock = None

    def mark_used(self, cluster_id: str) -> None:
        """Marks the folder as having had a cluster. On a full disk that is left for the next start."""
        with contextlib.suppress(OSError), open(open_private(self.path / _MARK), "w") as file:
            file.write(f"{cluster_id}\n")

    def check_unused(self) -> None:
        """Refuses an empty store in a used folder: a new cluster, as after a wrong URL, would disown all tasks."""
        if (file := self.path / _MARK).exists():
            hint = f"run `evenhand restore`, or to begin a new cluster, delete {file}"
            raise EvenhandError(ErrorCode.CONFLICT, f"the store is empty, but this folder has had a cluster: {hint}")

    def token(self, name: str) -> str:
        """The token of that name. Empty if the folder has none."""
        return _read_token(self._file(name))

    def finish_renewal(self, name: str, is_valid: Callable[[str], bool]) -> None:
        """A crash may have come between storing a token and naming its file."""
        if is_valid(_read_token(self._draft(name))):
            self._draft(name).replace(self._file(name))

    async def renew(self, name: str, store: Callable[[str], Awaitable[None]]) -> None:
        token, draft = new_token(), self._draft(name)
        try:
            write_draft(draft, f"{token}\n".encode())
            sync(self.path)
            await store(token)
            draft.replace(self._file(name))
        except OSError as error:
            raise invalid("dir", f"cannot write {self._file(name)}: {error.strerror}") from None

    def _file(self, name: str) -> Path:
        return self.path / f"{name}.token"

    def _draft(self, name: str) -> Path:
        return self.path / f".{name}.token.draft"


def _read_token(file: Path) -> str:
    try:
        return checked_token(file.read_text())
    except (OSError, ValueError, EvenhandError):
        return ""
