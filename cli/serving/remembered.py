"""The flags that a serving command keeps in its folder, because starting without them would be unsafe."""

import contextlib
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from evenhand.cli.output.text import say, warn
from evenhand.local.json_file import read_json_file, write_json_file
from evenhand.model import EvenhandError
from evenhand.model.errors import invalid

VERSION = 1

ForgetFlag = Annotated[
    bool, typer.Option("--forget-settings", help="Use the default of each remembered flag that is not given now.")
]

_Values = dict[str, str | bool]


class Settings:
    """By flag, what was given, or else what the last start had. None is not given; "" and False ask for the default."""

    def __init__(self, folder: Path, command: str, given: Mapping[str, str | bool | None], *, forget: bool) -> None:
        self.file = folder / f"{command}-settings.json"
        self._given = {flag: value for flag, value in given.items() if value is not None}
        self._flags = list(given)
        cure = "give the flags that it held again, with --forget-settings"
        saved = {} if forget else read_json_file(self.file, VERSION, _read, cure=cure)
        self.has_record = saved is not None
        self.recall(saved or {})

    def recall(self, earlier: Mapping[str, str | bool]) -> None:
        self._recalled = {flag: earlier[flag] for flag in self._flags if earlier.get(flag) and flag not in self._given}

    def is_given(self, flag: str) -> bool:
        return flag in self._given

    def text(self, flag: str) -> str:
        return str(self._values.get(flag) or "")

    def is_on(self, flag: str) -> bool:
        return bool(self._values.get(flag))

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """An error in a flag that nobody typed says where it came from."""
        try:
            yield
        except EvenhandError as error:
            if error.field not in self._recalled:
                raise
            source = "the flag is remembered from an earlier start: give it anew, or add --forget-settings"
            raise error.restated(f"{error.message} ({source})", error.field) from None

    def save(self) -> None:
        """A full disk must not keep the command from serving."""
        try:
            write_json_file(self.file, VERSION, {"flags": self._values})
        except EvenhandError as error:
            warn(f"warning: {error.message}, so the next start needs the same flags again")

    def announce(self) -> None:
        if self._recalled:
            words = (
                flag if value is True else f"{flag} {shlex.quote(str(value))}" for flag, value in self._recalled.items()
            )
            say(f"Remembered from an earlier start, until --forget-settings: {' '.join(words)}")

    @property
    def _values(self) -> _Values:
        return {flag: value for flag, value in (self._recalled | self._given).items() if value}


def check_store_is_in(folder: Path, instead: str) -> None:
    """A folder whose server has moved to etcd may still hold a file of older state."""
    for command in ("master", "jobs"):
        kept = Settings(folder, command, {"--store": None}, forget=False)
        if url := kept.text("--store"):
            cure = f"use {instead}, or delete {kept.file} to go back to the folder's own store"
            raise invalid("dir", f"`serve {command}` on {folder} keeps its state in {url}: {cure}")


def _read(fields: dict[str, Any]) -> _Values:
    if not all(isinstance(value, str | bool) for value in fields["flags"].values()):
        raise TypeError
    return dict(fields["flags"])
