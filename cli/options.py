"""Flags that several commands share, and errors that name the flag at fault."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from evenhand.client.config import default_dir
from evenhand.model import EvenhandError, Resources
from evenhand.model.agents import parse_attributes
from evenhand.model.errors import invalid

MasterFlag = Annotated[
    str | None,
    typer.Option("--master", metavar="HOST:PORT", help="The master, instead of the one in the config file."),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
AttributesFlag = Annotated[
    list[str] | None,
    typer.Option("--attributes", metavar="TEXT", help="Labels for constraints, such as 'rack:a;model:A100'."),
]
PortFlag = Annotated[
    int, typer.Option("--port", metavar="PORT", min=0, max=65535, help="The master's port; 0 picks a free one.")
]


@contextlib.contextmanager
def blaming(flag: str) -> Iterator[None]:
    """Any error in the block is this flag's."""
    try:
        yield
    except EvenhandError as error:
        is_redundant = error.field in (flag.removeprefix("--"), "key", "values")
        raise EvenhandError(error.code, error.message if is_redundant else str(error), flag) from None


@contextlib.contextmanager
def naming_flags(**flag_of_field: str) -> Iterator[None]:
    """An error in one of these fields is its flag's."""
    try:
        yield
    except EvenhandError as error:
        field, _, inner = error.field.partition(".")
        if field not in flag_of_field:
            raise
        message = f"{inner}: {error.message}" if inner else error.message
        raise EvenhandError(error.code, message, flag_of_field[field]) from None


def default_folder() -> Path:
    """Where state goes without --dir."""
    try:
        return default_dir()
    except (RuntimeError, EvenhandError):
        raise invalid("--dir", "is needed, because this user has no home folder") from None


def joined(texts: Sequence[str] | None) -> str:
    """A repeated flag adds to the earlier ones, where dropping them would go unnoticed."""
    return ";".join(texts or ())


def checked_resources_text(texts: Sequence[str] | None) -> str:
    """Stays text, because an agent detects what is left out but not what is given as 0."""
    with blaming("--resources"):
        Resources.parse(joined(texts))
    return joined(texts)


def read_attributes(texts: Sequence[str] | None) -> dict[str, str]:
    with blaming("--attributes"):
        return parse_attributes(joined(texts))
