"""Small private files in which a command keeps what its next start needs."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from evenhand.model import EvenhandError
from evenhand.model.errors import invalid
from evenhand.store.files import replace_file, sync

_Value = TypeVar("_Value")


def read_json_file(path: Path, version: int, read: Callable[[dict[str, Any]], _Value], *, hint: str) -> _Value | None:
    """What `read` makes of the file, or None if there is none. `read` may fail as it likes on a damaged one."""
    try:
        fields = json.loads(path.read_bytes())
        if (found := fields.pop("version")) <= version:
            return read(fields)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise invalid("dir", f"cannot read {path}: {error.strerror}") from None
    except (EvenhandError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise invalid("", f"{path} is damaged: {hint}") from None
    raise invalid("", f"{path} is in format {found}, and this Evenhand reads up to {version}: upgrade Evenhand")


def write_json_file(path: Path, version: int, fields: Mapping[str, object]) -> None:
    write_private_file(path, json.dumps({"version": version, **fields}, indent=2) + "\n")


def write_private_file(path: Path, text: str) -> None:
    """Replaces the file, unless it already says this, so that a full disk is no obstacle."""
    try:
        if path.is_file() and path.read_bytes() == text.encode():
            return
        replace_file(path, text.encode())
        sync(path.parent)
    except OSError as error:
        raise invalid("dir", f"cannot write {path}: {error.strerror}") from None
