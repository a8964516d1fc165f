"""What `backup` and `restore` have in common."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from evenhand.cli.options import naming_flags
from evenhand.master.core.stored import StoredState, decode_state
from evenhand.model import EvenhandError
from evenhand.model.errors import invalid
from evenhand.model.phrases import counted
from evenhand.store import Store, open_store

StateFolderFlag = Annotated[
    Path | None, typer.Option("--dir", metavar="DIR", help="A master's or a jobs framework's folder.")
]

_JOBS_MARK = "jobs-format"

_Result = TypeVar("_Result")


def chosen_store(folder: Path | None, url: str | None) -> Path | str | None:
    if folder is not None and url is not None:
        raise invalid("--store", "--dir names a store too: keep one of the two")
    return url if folder is None else folder.expanduser().absolute()


def call_store(location: Path | str, call: Callable[[Store], Awaitable[_Result]]) -> _Result:
    async def opened() -> _Result:
        store = open_store(location)
        try:
            return await call(store)
        finally:
            await store.close()

    with naming_flags(store="--store"):
        return asyncio.run(opened())


def checked_state(records: Mapping[str, bytes], source: object) -> StoredState:
    """Reads the records as a master would."""
    try:
        return decode_state(records)
    except EvenhandError as error:
        raise invalid("", f"{source}: {error}".replace("restore a backup", "use an earlier backup")) from None


def holds_jobs(records: Mapping[str, bytes]) -> bool:
    """Whether they are a jobs framework's, and not a master's."""
    return _JOBS_MARK in records


def checked_jobs(records: Mapping[str, bytes], source: object) -> str:
    """Reads the records as the jobs framework would, and says how many jobs they hold."""
    from evenhand.frameworks.jobs import storage

    try:
        return counted(len(storage.decode(records, str(source))[1]), "job")
    except EvenhandError as error:
        raise invalid("", error.message.replace("restore it from a backup", "use an earlier backup")) from None


def described(state: StoredState) -> str:
    counts = (len(state.roles), len(state.tokens), len(state.frameworks), len(state.agents))
    return ", ".join(map(counted, counts, ("role", "token", "framework", "agent")))
