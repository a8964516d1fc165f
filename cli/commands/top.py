"""`evenhand top`."""

from typing import Annotated

import typer

from evenhand.cli.calling import call_master, read_client_config
from evenhand.cli.jobs.names import JobNames
from evenhand.cli.options import JsonFlag, MasterFlag
from evenhand.cli.output.json_output import print_json
from evenhand.cli.top.picture import picture_json, take_picture
from evenhand.cli.top.screen import show_top
from evenhand.model.durations import parse_duration
from evenhand.model.errors import invalid

app = typer.Typer()

_LEAST_INTERVAL_SECONDS = 0.1


@app.command()
def top(
    interval: Annotated[str, typer.Option(metavar="TIME", help="The time between updates.")] = "1s",
    once: Annotated[bool, typer.Option("--once", help="Print it once, as happens in a pipe and with --json.")] = False,
    as_json: JsonFlag = False,
    master: MasterFlag = None,
) -> None:
    """Watch the role tree and the waiting work, until q or Ctrl-C."""
    seconds = parse_duration("--interval", interval)
    if seconds < _LEAST_INTERVAL_SECONDS:
        raise invalid("--interval", f"must be at least {_LEAST_INTERVAL_SECONDS} seconds")
    config = read_client_config(master)
    names = JobNames(config)
    if as_json:
        print_json(picture_json(call_master(config, lambda operator: take_picture(operator, names))))
    else:
        call_master(config, lambda operator: show_top(operator, names, seconds, once=once))
