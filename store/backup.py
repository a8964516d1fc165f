"""Backup files, which are the same for both back ends."""

import secrets
import struct
from collections.abc import Mapping
from pathlib import Path

from evenhand.model.errors import ErrorCode, EvenhandError
from evenhand.store.files import create_file, replace_file, sync
from evenhand.store.interface import Store
from evenhand.store.records import encode_change, newer_format, not_stored, pack, unpack

BACKUP_VERSION = 2

_MAGIC = b"Evenhand backup\n"
_HEADER = struct.Struct(f">{len(_MAGIC)}sI")


def write_backup(path: Path, records: Mapping[str, bytes], *, replace: bool = False) -> None:
    """Writes a backup file, which appears whole or not at all, and which only its owner can read."""
    content = _HEADER.pack(_MAGIC, BACKUP_VERSION) + pack(encode_change(dict(sorted(records.items()))))
    try:
        write = replace_file if replace else create_file
        write(path, content, draft_name=f".evenhand-backup-{secrets.token_hex(6)}")
        sync(path.parent)
    except FileExistsError:
        raise EvenhandError(ErrorCode.CONFLICT, f"{path} exists; choose another name, or ask to replace it") from None
    except OSError as error:
        raise not_stored(f"cannot write the backup {path}: {error.strerror}") from None


def read_backup(path: Path) -> dict[str, bytes]:
    try:
        with path.open("rb") as file:
            _check_header(path, file.read(_HEADER.size))
            change = unpack(file.read())
    except OSError as error:
        code = ErrorCode.NOT_FOUND if isinstance(error, FileNotFoundError) else ErrorCode.UNAVAILABLE
        raise EvenhandError(code, f"cannot read the backup {path}: {error.strerror}") from None
    if change is None:
        raise _damaged(path)
    return {key.decode(errors="replace"): value for key, value in change.items() if value is not None}


def _check_header(path: Path, header: bytes) -> None:
    if not _MAGIC.startswith(header[: len(_MAGIC)]):
        raise EvenhandError(ErrorCode.INVALID, f"{path} is not an Evenhand backup; `evenhand backup FILE` makes one")
    if len(header) < _HEADER.size:
        raise _damaged(path)
    _, version = _HEADER.unpack(header)
    if version > BACKUP_VERSION:
        raise newer_format(path, version, BACKUP_VERSION)
    if not version:
        raise _damaged(path)


def _damaged(path: Path) -> EvenhandError:
    return EvenhandError(ErrorCode.INVALID, f"the backup {path} is cut short or damaged; use another copy")


async def restore(store: Store, records: Mapping[str, bytes], *, replace: bool = False) -> None:
    """Makes `records` all that the store holds, in one change. The caller closes the store, which gives up the lead."""
    await store.lead("", wait=False)
    present = await store.read()
    if present and not replace:
        raise EvenhandError(
            ErrorCode.CONFLICT, "the store already has records; restore into an empty one, or ask to replace them"
        )
    await store.write({**dict.fromkeys(present), **records})
