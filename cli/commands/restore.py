"""`evenhand restore`."""

import contextlib
import shlex
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated

import typer

from evenhand.cli.backups import (
    StateFolderFlag,
    call_store,
    checked_jobs,
    checked_state,
    chosen_store,
    described,
    holds_jobs,
)
from evenhand.cli.options import StoreFlag, naming_flags
from evenhand.cli.output.text import say
from evenhand.master.core.restoring import restorable
from evenhand.master.core.stored import StoredState
from evenhand.master.core.tokens import digest_of
from evenhand.master.folder import MasterFolder
from evenhand.model import ErrorCode, EvenhandError
from evenhand.model.errors import invalid
from evenhand.model.phrases import counted
from evenhand.store import Store
from evenhand.store.backup import read_backup, restore

app = typer.Typer()


@app.command("restore")
def restore_backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="From `evenhand backup`.")],
    folder: StateFolderFlag = None,
    store: StoreFlag = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the state that is there.")] = False,
) -> None:
    """Put a backup into a store that is not in use."""
    location = chosen_store(folder, store)
    if location is None:
        raise invalid("", "say where to restore it: add --dir DIR for a master's folder, or --store URL for etcd")
    records = read_backup(file)
    if holds_jobs(records):
        jobs = checked_jobs(records, file)
        call_store(location, lambda opened: _restore(opened, records, location, force))
        flag = "--dir" if isinstance(location, Path) else "--store"
        say(f"Restored {jobs} into {location}.")
        say(f"Next, start `evenhand serve jobs {flag} {shlex.quote(str(location))}`, with the token that it had.")
        return
    state = checked_state(records, file)
    records = restorable(records, time.time())
    with _keeping_masters_out(location):
        call_store(location, lambda opened: _restore(opened, records, location, force))
    say(f"Restored {described(state)} into {location}.")
    if drained := sum(agent.drain_deadline is not None for agent in state.agents.values()):
        say(f"It has {counted(drained, 'agent')} out of service: activate those that should run.")
    _advise(location, state)


@contextlib.contextmanager
def _keeping_masters_out(location: Path | str) -> Iterator[None]:
    """In etcd, taking the lead does that."""
    with contextlib.ExitStack() as held:
        if isinstance(location, Path):
            folder = MasterFolder(location)
            held.callback(folder.release)
            with naming_flags(dir="--dir"):
                folder.claim()
        yield


async def _restore(store: Store, records: Mapping[str, bytes], location: Path | str, force: bool) -> None:
    of_jobs = holds_jobs(records)
    if force and (present := await store.read()) and holds_jobs(present) != of_jobs:
        kinds = ("jobs", "a master's state")
        cause = f"{location} holds {kinds[of_jobs]}, and this is a backup of {kinds[not of_jobs]}"
        raise EvenhandError(ErrorCode.CONFLICT, f"{cause}: choose another store")
    try:
        await restore(store, records, replace=force)
    except EvenhandError as error:
        if error.code is not ErrorCode.CONFLICT:
            raise
        if store.is_leading:
            message = f"{location} holds a cluster's state already: choose an empty store, or add --force to replace it"
        elif of_jobs:
            message = f"another process is using {location}: stop every `evenhand serve jobs` or `evenhand up` on it"
        else:
            leader = f"the master at {store.leader.split()[0]}" if store.leader else "another process"
            message = f"{leader} is using {location}: stop all its masters, and wait for their lease to end"
        raise EvenhandError(error.code, message) from None


def _advise(location: Path | str, state: StoredState) -> None:
    if isinstance(location, str):
        say(f"Next, start each master with `evenhand serve master --store {shlex.quote(location)}`.")
    else:
        say(f"Next, start `evenhand serve master --dir {shlex.quote(str(location))}`, or `evenhand up` on that folder.")
        if digest_of(MasterFolder(location).token("admin")) not in {token.digest for token in state.tokens.values()}:
            say("Before that, copy admin.token and agent.token there from the old folder.")
            say("If they are lost, add --renew-tokens, which replaces those two tokens as `up` does by itself.")
    say("Agents and frameworks return with their tasks and tokens once a master answers at an address that they know.")
