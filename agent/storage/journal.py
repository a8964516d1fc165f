"""Files of lines that have a version, and room set aside so that they can grow on a full disk."""

import os
from collections.abc import Sequence
from pathlib import Path

from evenhand.model import EvenhandError
from evenhand.model.errors import invalid
from evenhand.store.files import replace_file

# No launch id has a dot, and one may be too long to be part of another name.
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
    """One at a time in a folder. The new name is durable only once the folder is synced."""
    text = b"".join(line + b"\n" for line in (b"version %d" % version, *lines))
    replace_file(path, text + bytes(room_bytes), draft_name=_DRAFT, durable=sync)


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


def _written(content: bytes) -> bytes:
    return content.partition(b"\0")[0]
