"""Files of lines that have a version, and room set aside so that they can grow on a full disk."""

import os
from collections.abc import Sequence
from pathlib import Path

from evenhand.model import EvenhandError
from evenhand.model.errors import invalid

# No launch id has a dot.
_DRAFT = ".draft"


class NewerFormat(EvenhandError):
    pass


def damaged(path: Path, cure: str) -> EvenhandError:
    return invalid("work_dir", f"{str(path)!r} is damaged: {cure}")


def check_version(path: Path, found: int, known: int) -> None:
    if found > known:
        error = invalid("work_dir", f"{str(path)!r} was written by a newer Evenhand (format {found}): upgrade")
        raise NewerFormat(*error.args)


def create(path: Path, version: int, lines: Sequence[bytes], room_bytes: int, *, sync: bool) -> None:
    text = b"".join(line + b"\n" for line in (b"version %d" % version, *lines))
    replace_file(path, text + bytes(room_bytes), sync=sync)


def append(path: Path, line: bytes) -> None:
    with path.open("r+b") as file:
        file.seek(_written(file.read()).rfind(b"\n") + 1)
        # The NUL cuts off what a torn write may have left beyond.
        file.write(line + b"\n\0")
        file.flush()
        os.fdatasync(file.fileno())


def read(path: Path, version: int) -> list[bytes]:
    """Leaves out a last line that is incomplete. Raises ValueError if this is no journal."""
    head, *lines, _ = _written(path.read_bytes()).split(b"\n")
    if not head.startswith(b"version "):
        raise ValueError("no version")
    check_version(path, int(head.removeprefix(b"version ")), version)
    return lines


def replace_file(path: Path, data: bytes, *, sync: bool) -> None:
    """All or nothing, and private. The new name is durable only after `sync_folder`. One at a time in a folder."""
    draft = path.with_name(_DRAFT)
    draft.unlink(missing_ok=True)
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
            file.flush()
            if sync:
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


def sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _written(content: bytes) -> bytes:
    return content.partition(b"\0")[0]
