"""`evenhand backup`."""

import os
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
from evenhand.cli.calling import call_master
from evenhand.cli.jobs.orphans import FRAMEWORK_NAME
from evenhand.cli.options import MasterFlag, StoreFlag
from evenhand.cli.output.text import say
from evenhand.model import ErrorCode, EvenhandError
from evenhand.model.errors import invalid
from evenhand.store.backup import write_backup

app = typer.Typer()


@app.command()
def backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Where the backup goes.")],
    force: Annotated[bool, typer.Option("--force", help="Replace FILE if it exists.")] = False,
    folder: StateFolderFlag = None,
    store: StoreFlag = None,
    master: MasterFlag = None,
) -> None:
    """Save the cluster's state in a file.

    It asks the master, or with --dir or --store reads the store itself, whether or not a master runs. Jobs have a
    store of their own, which needs a backup of its own.
    """
    location = chosen_store(folder, store)
    if location is not None and master is not None:
        raise invalid("--master", "has no use with --dir or --store, which read the store itself")
    if os.path.lexists(file) and not os.path.isfile(file):
        raise invalid("FILE", f"{file} is not a plain file: name one, such as evenhand.backup")
    if os.path.lexists(file) and not force:
        raise EvenhandError(ErrorCode.CONFLICT, f"{file} exists: choose another name, or add --force to replace it")
    records = call_master(master, lambda operator: operator.backup()) if location is None else _read(location)
    if holds_jobs(records):
        jobs = checked_jobs(records, location)
        write_backup(file, records, replace=force)
        say(f"Saved {jobs} in {file}. It holds their commands and variables, so keep it private.")
        return
    state = checked_state(records, location or "the master's store")
    write_backup(file, records, replace=force)
    say(f"Saved {described(state)} in {file}. It holds the cluster's keys, so keep it private.")
    if any(each.spec.name == FRAMEWORK_NAME for each in state.frameworks.values()):
        say("Jobs are not in it. Save them too, with --dir and the jobs framework's folder: for `up`, DIR/jobs.")


def _read(location: Path | str) -> dict[str, bytes]:
    if records := call_store(location, lambda store: store.read()):
        return records
    if isinstance(location, Path):
        flag, cure = "--dir", "name a master's folder, or give --store if its state is in etcd"
    else:
        flag, cure = "--store", "give the URL that the masters have, with the same prefix"
    raise EvenhandError(ErrorCode.NOT_FOUND, f"{location} holds no cluster's state: {cure}", flag)
