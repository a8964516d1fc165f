"""Private files that appear whole or not at all."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path


def open_private(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


def write_draft(draft: Path, data: bytes, *, durable: bool = True) -> None:
    """Writes a private file. It is a new one, so that a leftover or a link has no say in who can read it."""
    draft.unlink(missing_ok=True)
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(data)
        file.flush()
        if durable:
            os.fsync(file.fileno())


def replace_file(path: Path, data: bytes, *, draft_name: str = "", durable: bool = True) -> None:
    """Writes a private file in one step. The new name is durable only once the folder is synced.

    Writers that may run at once need different draft names. With a fixed one, a crash leaves at most one draft behind.
    """
    _publish(path, data, draft_name, durable, os.replace)


def create_file(path: Path, data: bytes, *, draft_name: str = "") -> None:
    """Like `replace_file`, but raises FileExistsError if the name is taken."""
    _publish(path, data, draft_name, True, _claim)


def sync(path: Path) -> None:
    """Flushes a file, or the names in a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _publish(path: Path, data: bytes, draft_name: str, durable: bool, rename: Callable[[Path, Path], None]) -> None:
    draft = path.parent / (draft_name or f".{path.name}.draft")
    try:
        write_draft(draft, data, durable=durable)
        rename(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def _claim(draft: Path, path: Path) -> None:
    try:
        os.link(draft, path)
    except OSError:
        if os.path.lexists(path):
            raise FileExistsError from None
        draft.rename(path)  # Some file systems, such as those of USB sticks, have no links.
    else:
        draft.unlink()
