"""The pod and node lists of Alibaba's cluster-trace-gpu-v2023."""

import functools
from collections import Counter
from collections.abc import Sequence

from evenhand.model import AgentSpec, Constraint, ConstraintTest, Resources
from evenhand.model.errors import invalid
from evenhand.model.gpus import WHOLE_GPU
from evenhand.simulator.inputs.numbers import Numbers
from evenhand.simulator.inputs.rows import ParsedMachines, ParsedTasks, TaskRow, distinct_machines, notes_on
from evenhand.simulator.inputs.table import Row, Table
from evenhand.simulator.inputs.times import checked_seconds

ROLE_COLUMN = "qos"

_SIZES = ("cpu_milli", "memory_mib", "num_gpu", "gpu_milli")
_TIMES = ("creation_time", "deletion_time", "scheduled_time")
_NODE_SIZES = ("cpu_milli", "memory_mib", "gpus")
POD_COLUMNS = ("name", *_SIZES, "gpu_spec", "qos", "pod_phase", *_TIMES)
NODE_COLUMNS = ("sn", *_NODE_SIZES, "model")

# pandas writes an empty cell of these files as nan.
_EMPTY = ("", "nan", "NaN")

_ONE_MACHINE = "Multi-machine jobs: there are none, since each pod is one task on one machine."
_UNSCHEDULED = "For {} that the trace never scheduled, the duration runs from creation to deletion."
_RUNNING = "For {} still running when the trace was taken, the duration ends at the given deletion time."
_MODELS = "The GPU models in gpu_spec limit {} to machines with one of them as the attribute model."


def read_pods(table: Table, role_columns: Sequence[str]) -> ParsedTasks:
    table.require("cpu_milli", "memory_mib", "num_gpu", "creation_time", "deletion_time")
    numbers = Numbers(table, _SIZES + _TIMES, whole=True)
    roles, sizes, times = table.cells(*role_columns), table.cells(*_SIZES), table.cells(*_TIMES)
    models, phase = table.cell("gpu_spec"), table.cell("pod_phase")
    counts = Counter[str]()

    @functools.cache
    def shape_of(cpus: str, mem: str, gpus: str, part: str) -> Resources:
        shape = _resources(numbers, _SIZES[:3], (cpus, mem, gpus))
        thousandths = WHOLE_GPU if part in _EMPTY else numbers.integer("gpu_milli", part)
        if thousandths > WHOLE_GPU:
            raise invalid("gpu_milli", f"{thousandths} is more than one GPU")
        if "gpus" not in shape.scalars or thousandths == WHOLE_GPU:
            return shape
        if not thousandths:
            raise invalid("gpu_milli", "is 0, but num_gpu is not")
        if shape.scalars["gpus"] > WHOLE_GPU:
            raise invalid("gpu_milli", "is a part of one GPU, but num_gpu asks for several")
        return Resources(scalars={**shape.scalars, "gpus": thousandths})

    def seconds(column: str, text: str) -> float:
        return checked_seconds(column, numbers.number(column, text))

    def read_pod(row: Row) -> TaskRow:
        shape = shape_of(*sizes(row))
        created, deleted, scheduled = times(row)
        arrival = seconds("creation_time", created)
        start = arrival if scheduled in _EMPTY else seconds("scheduled_time", scheduled)
        duration = seconds("deletion_time", deleted) - start
        if duration < 0:
            raise invalid("deletion_time", "is before the pod's start")
        constraints = _constraints(models(row))
        counts[_UNSCHEDULED] += scheduled in _EMPTY
        counts[_RUNNING] += phase(row).lower() == "running"
        counts[_MODELS] += bool(constraints)
        return TaskRow(roles(row), arrival, duration, shape, 1, constraints)

    rows = [row for _, row in table.read(read_pod)]
    return ParsedTasks(rows, [_ONE_MACHINE, *notes_on(counts)])


def read_nodes(table: Table) -> ParsedMachines:
    table.require("sn", *_NODE_SIZES)
    numbers = Numbers(table, _NODE_SIZES, whole=True)
    name, sizes, model = table.cell("sn"), table.cells(*_NODE_SIZES), table.cell("model")

    def read_node(row: Row) -> list[AgentSpec]:
        if not name(row):
            raise invalid("sn", "is empty")
        attributes = {} if model(row) in _EMPTY else {"model": model(row)}
        return [AgentSpec(name(row), _resources(numbers, _NODE_SIZES, sizes(row)), attributes=attributes)]

    return ParsedMachines(distinct_machines(table.source, table.read(read_node)))


def _resources(numbers: Numbers, columns: Sequence[str], texts: Sequence[str]) -> Resources:
    cpus, mem, gpus = map(numbers.integer, columns, texts)
    if not (cpus or mem or gpus):
        raise invalid("", "it names no resources")
    return Resources(scalars={"cpus": cpus, "mem": mem * 1000, "gpus": gpus * 1000})


@functools.lru_cache(maxsize=1024)
def _constraints(gpu_spec: str) -> tuple[Constraint, ...]:
    models = sorted({model.strip() for model in gpu_spec.split("|")}.difference(_EMPTY))
    return (Constraint("model", ConstraintTest.ONE_OF, tuple(models)),) if models else ()
