"""What `--csv` prints: the files that `evenhand simulate` reads."""

import sys
import time
from collections.abc import Sequence

from evenhand.cli.output.text import inform
from evenhand.model import AgentStatus, TaskStatus
from evenhand.model.errors import invalid, quoted
from evenhand.simulator.inputs.own_format import is_writable, machines_csv, tasks_csv


def check_one_format(as_json: bool, as_csv: bool) -> None:
    if as_json and as_csv:
        raise invalid("", "give either --json or --csv")


def print_tasks_csv(tasks: Sequence[TaskStatus]) -> None:
    _print(tasks_csv(tasks, time.time()))


def print_machines_csv(agents: Sequence[AgentStatus]) -> None:
    _print(machines_csv(agents))
    attributes = {item for agent in agents for item in agent.spec.attributes.items()}
    for name in sorted({name for name, value in attributes if not is_writable(name, value)}):
        inform(f"the attribute {quoted(name)} is left out where it holds a comma or a semicolon, or a space at an end")


def _print(text: str) -> None:
    # The format is UTF-8 whatever the locale.
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()
