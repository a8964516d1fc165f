"""`evenhand top`."""

from typing import Annotated

import typer

from evenhand.cli.calling import call_master
from evenhand.cli.options import MasterFlag
from evenhand.cli.top.screen import show_top
from evenhand.model.durations import parse_duration
from evenhand.model.errors import invalid

app = typer.Typer()

_LEAST_INTERVAL_SECONDS = 0.1


@app.command()
def top(
    interval: Annotated[str, typer.Option(metavar="SECONDS", help="The time between updates.")] = "1",
    once: Annotated[bool, typer.Option("--once", help="Print it once, as happens in a pipe.")] = False,
    master: MasterFlag = None,
) -> None:
    """Watch the role tree and the waiting work, until q or Ctrl-C."""
    seconds = parse_duration("--interval", interval)
    if seconds < _LEAST_INTERVAL_SECONDS:
        raise invalid("--interval", f"must be at least {_LEAST_INTERVAL_SECONDS} seconds")
    call_master(master, lambda operator: show_top(operator, seconds, once=once))
