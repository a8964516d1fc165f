"""`evenhand run`."""

import asyncio
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Annotated

import typer

from evenhand.cli.calling import read_client_config
from evenhand.cli.foreground import stop_on_signals
from evenhand.cli.options import MasterFlag, blaming, joined
from evenhand.cli.tls_mismatch import explaining_silence
from evenhand.frameworks.run import run_command
from evenhand.model import Constraint, Resources
from evenhand.model.checks import check_name
from evenhand.model.demand import MAX_COUNT
from evenhand.model.errors import invalid, quoted
from evenhand.model.resource_text import read_items
from evenhand.model.resources import MAX_PORT, check_request
from evenhand.model.roles import DEFAULT_ROLE, check_role

app = typer.Typer()

_DEFAULT_SIZE = {"cpus": "1", "mem": "128"}


# Flags end at the command, so that `evenhand run ls -l` needs no `--`.
@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str], typer.Argument(metavar="COMMAND", help="A program and its arguments.")],
    role: Annotated[str, typer.Option("--role", metavar="ROLE", help="The role to charge.")] = DEFAULT_ROLE,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="The framework's name in lists.")] = None,
    cpus: Annotated[str | None, typer.Option(metavar="N", help="Such as 2 or 500m.  [default: 1]")] = None,
    mem: Annotated[str | None, typer.Option(metavar="SIZE", help="MiB, or such as 8Gi.  [default: 128]")] = None,
    gpus: Annotated[str | None, typer.Option(metavar="N", help="Whole GPUs.")] = None,
    resources: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="Such as 'disk:10Gi;fpga:1'.")] = None,
    ports: Annotated[int, typer.Option(metavar="N", min=0, max=MAX_PORT, help="How many ports to assign.")] = 0,
    where: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Only on such agents; also KEY!=A,B or KEY~PATTERN.")
    ] = None,
    env: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Set a variable; NAME alone passes on yours.")
    ] = None,
    count: Annotated[int, typer.Option(metavar="N", min=1, max=MAX_COUNT, help="How many copies to run.")] = 1,
    master: MasterFlag = None,
) -> None:
    """Run a command on the cluster and exit with its status."""
    check_role("--role", role)
    if name is not None:
        check_name("--name", name)
    size = _task_size({"cpus": cpus, "mem": mem, "gpus": gpus}, joined(resources))
    with blaming("--where"):
        constraints = [Constraint.parse(text) for text in where or ()]
    variables = _environment(env or ())
    config = read_client_config(master)

    async def run_until_stopped() -> int:
        async with explaining_silence(config):
            return await run_command(
                command,
                resources=size,
                ports=ports,
                role=role,
                name=name,
                constraints=constraints,
                count=count,
                env=variables,
                master=config,
                stdout=sys.stdout.buffer,
                stderr=sys.stderr.buffer,
                stop=stop_on_signals(),
            )

    raise typer.Exit(asyncio.run(run_until_stopped()))


def _task_size(flags: Mapping[str, str | None], text: str) -> Resources:
    with blaming("--resources"):
        size = Resources.parse(text)
        check_request("", size)
    in_text = {item.name for item in read_items(text)}
    for name, amount in flags.items():
        if name not in in_text:
            with blaming(f"--{name}"):
                size += Resources.of(**{name: _DEFAULT_SIZE.get(name, "0") if amount is None else amount})
        elif amount is not None:
            raise invalid(f"--{name}", f"--resources also gives {name}: keep one of the two")
    if not size.scalars:
        raise invalid("--cpus", "a task needs an amount of something: give it some CPU or memory")
    return size


def _environment(settings: Sequence[str]) -> dict[str, str]:
    variables = {}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not name or not (equals or name in os.environ):
            raise invalid("--env", f"{quoted(setting)} is neither NAME=VALUE nor a variable that is set here")
        variables[name] = value if equals else os.environ[name]
    return variables
