"""The `client.toml` in a master's folder, marked so that a user's own is never taken for it."""

import os
from pathlib import Path

from evenhand.client import ClientConfig, write_config
from evenhand.model import ErrorCode, EvenhandError
from evenhand.store.files import replace_file

CONFIG_NAME = "client.toml"

_MARK = b"# A local Evenhand cluster wrote this file, and replaces or deletes it while this line is here.\n"


def is_users_own(path: Path) -> bool:
    return os.path.lexists(path) and not _is_marked(path)


def check_replaceable(path: Path) -> None:
    if is_users_own(path):
        message = f"{path} was not written by a local cluster: move it away, or choose another folder with --dir"
        raise EvenhandError(ErrorCode.CONFLICT, message)


def publish_config(path: Path, config: ClientConfig) -> None:
    """Writes the file whole and marked, so that a crash leaves none that the next start would refuse."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        write_config(draft, config)
        check_replaceable(path)
        replace_file(path, _MARK + draft.read_bytes())
    except OSError as error:
        raise EvenhandError(ErrorCode.INVALID, f"cannot write {path}: {error.strerror}", "dir") from None
    finally:
        draft.unlink(missing_ok=True)


def withdraw_config(path: Path) -> None:
    if _is_marked(path):
        path.unlink(missing_ok=True)


def _is_marked(path: Path) -> bool:
    try:
        return path.is_file() and not path.is_symlink() and path.read_bytes().startswith(_MARK)
    except OSError:
        return False
