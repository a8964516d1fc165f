"""Private files that appear whole or not at all."""

import contextlib
import os
from pathlib import Path


def open_private(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


def write_draft(draft: Path, data: bytes, *, durable: bool = True) -> None:
    """Always a new file, so that a leftover or a link of that name has no say in who can read it."""
    draft.unlink(missing_ok=True)
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(data)
        file.flush()
        if durable:
            os.fsync(file.fileno())


def replace_file(path: Path, data: bytes, *, draft_name: str = "", durable: bool = True) -> None:
    """The new name is durable only once the folder is synced.

    Writers that may run at once need different draft names. With a fixed one, a crash leaves at most one draft behind.
    """
    draft = path.with_name(draft_name or f".{path.name}.draft")
    try:
        write_draft(draft, data, durable=durable)
        draft.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def sync(path: Path) -> None:
    """Flushes a file, or the names in a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
