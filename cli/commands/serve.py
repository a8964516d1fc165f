"""`evenhand serve`."""

import asyncio
import dataclasses
import ipaddress
import logging
from pathlib import Path
from typing import Annotated

import typer

from evenhand.agent import Agent
from evenhand.agent.open_files import raise_open_file_limit
from evenhand.cli.foreground import log_to_stderr, stop_on_signals
from evenhand.cli.options import (
    AttributesFlag,
    MasterFlag,
    PortFlag,
    blaming,
    checked_resources_text,
    default_folder,
    naming_flags,
    read_attributes,
)
from evenhand.cli.text import say
from evenhand.client.config import find_master
from evenhand.local.loop import run_loop
from evenhand.master import Master, MasterSettings
from evenhand.master.tuning import tune_process
from evenhand.model import parse_amounts
from evenhand.model.errors import invalid, quoted
from evenhand.wire.channels import DEFAULT_HOST, DEFAULT_PORT

app = typer.Typer(name="serve", help="Run a master or an agent, for a cluster of many machines.")

_DEFAULTS = MasterSettings()


@app.command("master")
def serve_master(
    host: Annotated[str, typer.Option("--host", metavar="HOST", help="The address to listen on.")] = DEFAULT_HOST,
    port: PortFlag = DEFAULT_PORT,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Allow a host other than loopback, open to all who can reach it.")
    ] = False,
    offer_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long a framework may hold an offer.")
    ] = _DEFAULTS.offer_timeout_seconds,
    min_offer: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TEXT", help="The least in a classic offer; repeat for alternatives.  [default: cpus:0.01;mem:32]"
        ),
    ] = None,
) -> None:
    """Run a master until Ctrl-C."""
    if not insecure and not _is_loopback(host):
        cause = f"{quoted(host)} is not loopback, and anyone who can reach it could run commands on every agent"
        raise invalid("--host", f"{cause}: add --insecure if you trust that network")
    with naming_flags(offer_timeout_seconds="--offer-timeout"):
        settings = MasterSettings(offer_timeout_seconds=offer_timeout)
    if min_offer:
        with blaming("--min-offer"):
            settings = dataclasses.replace(settings, min_offer=tuple(map(parse_amounts, min_offer)))
    log_to_stderr(logging.INFO)
    tune_process()
    run_loop(_run_master(host, port, settings))


@app.command("agent")
def serve_agent(
    master: MasterFlag = None,
    folder: Annotated[
        Path | None,
        typer.Option("--dir", metavar="DIR", help="Where sandboxes and logs go.  [default: ~/.evenhand/agent]"),
    ] = None,
    resources: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Such as 'cpus:4;mem:8Gi'. The rest is detected.")
    ] = None,
    attributes: AttributesFlag = None,
    agent_id: Annotated[str | None, typer.Option("--id", metavar="ID", help="Its id in the cluster.")] = None,
    hostname: Annotated[str | None, typer.Option(metavar="NAME", help="Instead of this machine's.")] = None,
) -> None:
    """Offer this machine to a master until Ctrl-C, which kills its tasks."""
    log_to_stderr(logging.INFO)
    raise_open_file_limit()
    address = find_master(master)
    with naming_flags(work_dir="--dir", id="--id", hostname="--hostname", resources="--resources"):
        agent = Agent(
            address,
            (folder or default_folder() / "agent").expanduser(),
            resources=checked_resources_text(resources),
            attributes=read_attributes(attributes),
            agent_id=agent_id,
            hostname=hostname,
        )
    asyncio.run(_run_agent(agent, address))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("[").removesuffix("]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


async def _run_master(host: str, port: int, settings: MasterSettings) -> None:
    stop = stop_on_signals()
    async with Master(host=host, port=port, settings=settings) as master:
        say(f"The master is up at {master.address}")
        await stop.wait()


async def _run_agent(agent: Agent, address: str) -> None:
    stopping = asyncio.create_task(stop_on_signals().wait())
    stopping.add_done_callback(lambda _: agent.stop())
    say(f"Agent {agent.spec.id} offers {agent.spec.resources} to the master at {address}")
    await agent.run()
