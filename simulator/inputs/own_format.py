"""The columns of our own CSV files, and how they are written. `own_reading.py` reads them."""

import csv
import datetime
import enum
import io
from collections.abc import Iterable, Mapping, Sequence

from evenhand.model import AgentStatus, EvenhandError, Resources, TaskStatus
from evenhand.model.agents import parse_attributes
from evenhand.model.amounts import SCALAR_NAMES, format_amount
from evenhand.model.fields import shown
from evenhand.simulator.inputs.formula_guard import guarded

VERSION = 1
VERSION_COLUMN = "format_version"
RESOURCE_COLUMNS = ("cpus", "mem", "gpus", "disk", "resources")
TASK_COLUMNS = (
    *("launch_id", "name", "role", "arrival", "duration", *RESOURCE_COLUMNS, "count", "preemptible", "where"),
    *("owner", "framework", "agent", "state", "time_limit", VERSION_COLUMN),
)
# Read, but not exported.
GANG_COLUMNS = ("gang", "per_agent", "same")
MACHINE_COLUMNS = ("name", "hostname", *RESOURCE_COLUMNS, "count", "attributes", "state", VERSION_COLUMN)

_COLUMN_OF_KEY = {"id": "name", "framework_name": "framework", "agent_id": "agent"}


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
    end = task.update.time if task.update.state.is_terminal else now
    limit = task.options.time_limit_seconds
    return _plain_cells(task) | {
        "arrival": _date(task.launched_at),
        # Never three decimals, which could be read as thousands.
        "duration": f"{max(0.0, end - task.launched_at):.2f}",
        "time_limit": f"{limit:.2f}".removesuffix(".00") if limit else "",
        # The ports and set members that a task happened to get are not what it asked for.
        **_resource_cells(Resources(scalars=task.resources.flattened().scalars)),
    }


def _machine_row(agent: AgentStatus) -> dict[str, str]:
    attributes = sorted(item for item in agent.spec.attributes.items() if is_writable(*item))
    listed = ";".join(f"{name}:{value}" for name, value in attributes)
    return _plain_cells(agent) | _resource_cells(agent.spec.resources) | {"attributes": listed}


def _plain_cells(value: object) -> dict[str, str]:
    """A column that is named after a plain field of the value is filled from it."""
    cells = {"count": "1", VERSION_COLUMN: str(VERSION)}
    for field, content in shown(value):
        column = _COLUMN_OF_KEY.get(field.key, field.key)
        if isinstance(content, bool):
            cells[column] = "yes" if content else "no"
        elif isinstance(content, str | int | float | enum.Enum):
            cells[column] = str(content.value if isinstance(content, enum.Enum) else content)
    return cells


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
