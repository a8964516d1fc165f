"""`evenhand agent`."""

import re
import time
from typing import Annotated

import typer

from evenhand.cli.calling import call_master
from evenhand.cli.options import JsonFlag, MasterFlag
from evenhand.cli.output.csv_output import check_one_format, print_machines_csv
from evenhand.cli.output.json_output import print_json
from evenhand.cli.output.tables import print_table
from evenhand.cli.output.text import ABSENT, say
from evenhand.model import AgentState, AgentStatus
from evenhand.model.checks import check_seconds
from evenhand.model.durations import parse_duration
from evenhand.model.phrases import counted, duration, short_amount

app = typer.Typer(name="agent", help="See, drain and remove machines.")

AgentName = Annotated[str, typer.Argument(metavar="AGENT", help="Its id, or a hostname that only it has.")]

_RESOURCES = ("cpus", "mem", "gpus")
_ABSENT_STATES = (AgentState.AWAITED, AgentState.UNREACHABLE)
_HEADERS = ("ID", "HOSTNAME", "STATE", "TASKS", "CPUS", "MEM", "GPUS", "SHARD", "ATTRIBUTES", "PROBLEM")


@app.command("list")
def list_agents(
    as_json: JsonFlag = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV for `evenhand simulate`.")] = False,
    master: MasterFlag = None,
) -> None:
    """Show each agent, with its resources as used/total."""
    check_one_format(as_json, as_csv)
    agents = sorted(call_master(master, lambda operator: operator.list_agents()), key=_order)
    if as_json:
        print_json(agents)
    elif as_csv:
        print_machines_csv(agents)
    else:
        numbers = ("TASKS", "CPUS", "MEM", "GPUS")
        print_table(_HEADERS, map(_row, agents), right=numbers, whole=("ID",), optional=("SHARD", "PROBLEM"))


@app.command("drain")
def drain_agent(
    agent: AgentName,
    deadline: Annotated[str, typer.Option(metavar="TIME", help="How long its tasks may go on.")] = "10m",
    master: MasterFlag = None,
) -> None:
    """Stop offering an agent, and kill what is left at a deadline."""
    seconds = parse_duration("--deadline", deadline)
    check_seconds("--deadline", seconds)
    status = call_master(master, lambda operator: operator.drain_agent(agent, deadline_seconds=seconds))
    if status.tasks and status.drain_deadline is not None:
        left = duration(status.drain_deadline - time.time())
        say(f"{status.spec.id} is draining: {counted(status.tasks, 'task')} may go on for {left}")
    else:
        say(f"{status.spec.id} is {status.state.value}")


@app.command("activate")
def activate_agent(agent: AgentName, master: MasterFlag = None) -> None:
    """End a drain, so that the agent is offered again."""
    status = call_master(master, lambda operator: operator.activate_agent(agent))
    say(f"{status.spec.id} is {status.state.value}")


@app.command("remove")
def remove_agent(
    agent: AgentName,
    force: Annotated[bool, typer.Option("--force", help="Even while it has tasks, which are killed.")] = False,
    master: MasterFlag = None,
) -> None:
    """Take an agent out of the cluster, which ends it."""
    call_master(master, lambda operator: operator.remove_agent(agent, force=force))
    say(f"removed {agent}")


def _order(agent: AgentStatus) -> str:
    """The key that sorts by id, with agent-2 before agent-10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), agent.spec.id)


def _row(agent: AgentStatus) -> list[str]:
    total = agent.spec.resources.flattened().scalars
    usage = [
        f"{short_amount(name, agent.used.get(name, 0))}/{short_amount(name, total[name])}" if name in total else ABSENT
        for name in _RESOURCES
    ]
    state = agent.state.value if agent.connected or agent.state in _ABSENT_STATES else "disconnected"
    attributes = ";".join(f"{name}:{value}" for name, value in sorted(agent.spec.attributes.items()))
    return [
        agent.spec.id,
        agent.spec.hostname,
        state,
        str(agent.tasks),
        *usage,
        agent.shard or ABSENT,
        attributes or ABSENT,
        agent.problem or ABSENT,
    ]
