"""The columns of our own CSV files, and how they are written. `own_reading.py` reads them."""

import csv
import datetime
import io
from collections.abc import Iterable, Mapping, Sequence

from evenhand.model import AgentStatus, EvenhandError, Resources, TaskStatus
from evenhand.model.agents import parse_attributes
from evenhand.model.amounts import SCALAR_NAMES, format_amount
from evenhand.simulator.inputs.formula_guard import guarded

VERSION = 1
VERSION_COLUMN = "format_version"
RESOURCE_COLUMNS = ("cpus", "mem", "gpus", "disk", "resources")
TASK_COLUMNS = (
    *("launch_id", "name", "role", "arrival", "duration", *RESOURCE_COLUMNS, "count", "preemptible", "where"),
    *("owner", "framework", "agent", "state", VERSION_COLUMN),
)
MACHINE_COLUMNS = ("name", "hostname", *RESOURCE_COLUMNS, "count", "attributes", "state", VERSION_COLUMN)


def csv_text(columns: Sequence[str], rows: Iterable[Mapping[str, str]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([guarded(row.get(name, "")) for name in columns] for row in rows)
    return text.getvalue()


def tasks_csv(tasks: Iterable[TaskStatus], now: float) -> str:
    ordered = sorted(tasks, key=lambda task: task.launched_at)
    return csv_text(TASK_COLUMNS, (_task_row(task, now) for task in ordered))


def machines_csv(agents: Iterable[AgentStatus]) -> str:
    return csv_text(MACHINE_COLUMNS, map(_machine_row, agents))


def is_writable(name: str, value: str) -> bool:
    """Whether a cell can hold the attribute. An agent that was started from Python may have one that it cannot."""
    try:
        return parse_attributes(f"{name}:{value}") == {name: value}
    except EvenhandError:
        return False


def _task_row(task: TaskStatus, now: float) -> dict[str, str]:
    update = task.update
    end = update.time if update.state.is_terminal else now
    return {
        "launch_id": update.launch_id,
        "name": update.task_id,
        "role": task.role,
        "arrival": _date(task.launched_at),
        # Never three decimals, which could be read as thousands.
        "duration": f"{max(0.0, end - task.launched_at):.2f}",
        # The ports and set members that a task happened to get are not what it asked for.
        **_resource_cells(Resources(scalars=task.resources.flattened().scalars)),
        "count": "1",
        "preemptible": "yes" if task.preemptible else "no",
        "owner": task.owner,
        "framework": task.framework_name,
        "agent": update.agent_id,
        "state": update.state.value,
        VERSION_COLUMN: str(VERSION),
    }


def _machine_row(agent: AgentStatus) -> dict[str, str]:
    spec = agent.spec
    attributes = sorted(item for item in spec.attributes.items() if is_writable(*item))
    return {
        "name": spec.id,
        "hostname": spec.hostname,
        **_resource_cells(spec.resources),
        "count": "1",
        "attributes": ";".join(f"{name}:{value}" for name, value in attributes),
        "state": agent.state.value,
        VERSION_COLUMN: str(VERSION),
    }


def _resource_cells(resources: Resources) -> dict[str, str]:
    common = {name: resources.scalars.get(name, 0) for name in SCALAR_NAMES}
    cells = {name: _amount(name, thousandths) for name, thousandths in common.items()}
    return cells | {"resources": str(resources - Resources(scalars=common))}


def _amount(name: str, thousandths: int) -> str:
    if name in ("mem", "disk") and thousandths:
        gibibytes, rest = divmod(thousandths, 1024 * 1000)
        return f"{format_amount(thousandths)}Mi" if rest else f"{gibibytes}Gi"
    return f"{thousandths}m" if thousandths % 10 else format_amount(thousandths)


def _date(seconds: float) -> str:
    date = datetime.datetime.fromtimestamp(seconds, datetime.UTC)
    return date.isoformat(timespec="milliseconds").replace("+00:00", "Z")
