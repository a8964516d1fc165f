"""`evenhand run`."""

import asyncio
import os
import sys
from pathlib import Path
from typing import Annotated, BinaryIO

import typer

from evenhand.cli import task_flags
from evenhand.cli.calling import read_client_config
from evenhand.cli.foreground import stop_on_signals
from evenhand.cli.options import MasterFlag, naming_flags
from evenhand.cli.tls_mismatch import explaining_silence
from evenhand.frameworks.run import run_command
from evenhand.frameworks.run.command import FAILOVER_SECONDS
from evenhand.model.checks import check_name, check_seconds
from evenhand.model.durations import parse_duration
from evenhand.model.roles import check_role

app = typer.Typer()


@app.command(context_settings=task_flags.ENDING_AT_COMMAND)
def run(
    command: task_flags.CommandArgument,
    role: task_flags.RoleFlag = None,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="The framework's name in lists.")] = None,
    cpus: task_flags.CpusFlag = None,
    mem: task_flags.MemFlag = None,
    gpus: task_flags.GpusFlag = None,
    resources: task_flags.ResourcesFlag = None,
    ports: task_flags.PortsFlag = 0,
    where: task_flags.WhereFlag = None,
    env: task_flags.EnvFlag = None,
    count: task_flags.CountFlag = 1,
    preemptible: task_flags.PreemptibleFlag = False,
    cwd: task_flags.CwdFlag = None,
    no_stdin: Annotated[
        bool,
        typer.Option("--no-stdin", "-n", help="Do not pass on piped or redirected input, as in a loop that reads it."),
    ] = False,
    failover_timeout: Annotated[
        str, typer.Option(metavar="TIME", help="How long the copies go on while this command is out of touch.")
    ] = f"{FAILOVER_SECONDS / 3600:g}h",
    master: MasterFlag = None,
) -> None:
    """Run a command on the cluster and exit with its status."""
    if role is not None:
        check_role("--role", role)
    if name is not None:
        check_name("--name", name)
    folder = task_flags.read_folder(cwd)
    task_flags.check_program(command[0], folder)
    size = task_flags.read_size(resources, cpus=cpus, mem=mem, gpus=gpus)
    constraints, variables = task_flags.read_constraints(where), task_flags.read_environment(env)
    failover_seconds = parse_duration("--failover-timeout", failover_timeout)
    check_seconds("--failover-timeout", failover_seconds)
    config = read_client_config(master)

    async def run_until_stopped() -> int:
        async with explaining_silence(config):
            return await run_command(
                command,
                resources=size,
                ports=ports,
                role=role or await task_flags.default_role(config),
                name=name,
                constraints=constraints,
                count=count,
                preemptible=preemptible,
                env=variables,
                cwd=folder,
                master=config,
                stdout=_output(),
                stderr=sys.stderr.buffer,
                stop=stop_on_signals(),
                stdin=None if no_stdin else task_flags.piped_input(),
                failover_seconds=failover_seconds,
            )

    with naming_flags(env="--env"):
        raise typer.Exit(asyncio.run(run_until_stopped()))


def _output() -> BinaryIO:
    """If it was closed, writing must fail."""
    return sys.stdout.buffer if sys.__stdout__ else Path(os.devnull).open("rb")
