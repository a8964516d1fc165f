"""The file in which clients find the master."""

import os
from dataclasses import dataclass
from pathlib import Path

from evenhand.client.toml_file import read_toml
from evenhand.model.errors import ErrorCode, EvenhandError, invalid, quoted
from evenhand.wire.channels import checked_address

_VARIABLE = "EVENHAND_CONFIG"
_VERSION = 1


@dataclass(frozen=True, slots=True)
class ClientConfig:
    """`master` is HOST:PORT."""

    master: str

    def __post_init__(self) -> None:
        if not isinstance(self.master, str):
            raise invalid("master", f'must be text, such as "127.0.0.1:5050", not {quoted(self.master)}')
        object.__setattr__(self, "master", checked_address(self.master))


def default_dir() -> Path:
    """Where `evenhand up` keeps its state and its client.toml."""
    return Path.home() / ".evenhand"


def read_config(path: str | os.PathLike[str] | None = None) -> ClientConfig:
    """Reads `path`, or else the file named by EVENHAND_CONFIG, or else the one in `default_dir()`."""
    file = os.path.expanduser(path or os.environ.get(_VARIABLE) or default_dir() / "client.toml")
    try:
        table = read_toml(file)
    except EvenhandError as error:
        if error.code is not ErrorCode.NOT_FOUND:
            raise
        cure = f"start a cluster with `evenhand up`, or set {_VARIABLE} to the client.toml of a running one"
        raise EvenhandError(ErrorCode.NOT_FOUND, f"there is no {file}: {cure}") from None
    try:
        return _config_from(table)
    except EvenhandError as error:
        raise invalid("", f"{file}: {error}") from None


def write_config(path: str | os.PathLike[str], config: ClientConfig) -> None:
    """Replaces the file in one step, so that no reader sees half of it. Only its owner can read it."""
    file = Path(path)
    draft = file.with_name(f".{file.name}.{os.urandom(6).hex()}")
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            with open(descriptor, "w", encoding="utf-8") as stream:
                stream.write(f'version = {_VERSION}\nmaster = "{config.master}"\n')
                stream.flush()
                os.fsync(descriptor)
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise invalid("", f"{file}: cannot be written: {error.strerror}") from None


def find_master(master: str | None) -> str:
    """The address that was given, checked, or else the configured one."""
    return (read_config() if master is None else ClientConfig(master)).master


def _config_from(table: dict[str, object]) -> ClientConfig:
    version = table.get("version", _VERSION)
    if type(version) is not int or version < 1:
        raise invalid("version", f"must be {_VERSION}, not {quoted(version)}")
    if version > _VERSION:
        raise invalid("version", f"{version} is newer than this Evenhand reads ({_VERSION}); upgrade Evenhand")
    for key in table:
        if key not in ("version", "master"):
            raise invalid("", f"{quoted(key)} is not a setting; there are version and master")
    master = table.get("master")
    if not isinstance(master, str):
        raise invalid("master", 'must be given as text, as in master = "127.0.0.1:5050"')
    return ClientConfig(master)
