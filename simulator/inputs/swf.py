"""The Standard Workload Format of the Parallel Workloads Archive."""

import functools
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from evenhand.model import AgentSpec, EvenhandError, Resources
from evenhand.model.checks import YEAR_SECONDS
from evenhand.model.errors import invalid, quoted
from evenhand.model.gangs import MAX_GANG_SIZE
from evenhand.model.phrases import many
from evenhand.simulator.inputs.numbers import parse_number
from evenhand.simulator.inputs.rows import GIVE_MACHINES, ParsedTasks, TaskRow, notes_on
from evenhand.simulator.inputs.source import Source
from evenhand.simulator.inputs.times import checked_seconds
from evenhand.simulator.workload import Gang

ROLE_COLUMN = "group"
ROLE_FIELDS = {"user": 11, "group": 12, "executable": 13, "queue": 14, "partition": 15}

_FIELDS = 18
_SUBMIT, _RUN, _PROCESSORS, _MEMORY, _ASKED_PROCESSORS, _ASKED_MEMORY, _STATUS, _PRECEDING = 1, 3, 4, 6, 7, 9, 10, 16
_ASKED_TIME, _USER = 8, ROLE_FIELDS["user"]
_UNKNOWN = ("-1", "-1.0", "-1.00")
_PARTIAL_RUNS = ("2", "3", "4")
_MAX_PROCESSORS = 10**8
_MAX_MEMORY_KB = 2**32
_MIN_MEMORY = 1024 * 1000
_LINES_SEARCHED = 50

_WHOLE = "Multi-machine jobs: each job is one task that starts whole on one machine, including {} on several CPUs."
_NONE_SPLIT = "Multi-machine jobs: none was split, since every job fits the processors of one machine."
_GANGS = (
    "Multi-machine jobs: {jobs:,} had more processors than any machine, and ran as gangs of {members:,} members in "
    "all. A gang counts as one task."
)
_SPLIT = (
    "Multi-machine jobs: {jobs} needed more than all machines, or a gang of over {most:,}, and became {tasks:,} like "
    "tasks that fit. These start independently, so such jobs wait less than they really would."
)
_NO_MEMORY = "The trace gives no memory for {}, so none is asked for."
_DEPENDENT = "The preceding job is not waited for by {} with one."
_OVERRAN = "The time limit of {} that overran the requested time is raised to the recorded run time."
_NO_LIMIT = "The trace gives no requested time for {}, so there is no time limit."
_LONG_LIMIT = "The time limit of {} would be over a year, so there is none."

# A machine's CPUs and memory.
_Size = tuple[int, int]


class _Job(NamedTuple):
    """One line of a trace. `memory` is for each processor, in thousandths of a MiB."""

    role_values: tuple[str, ...]
    arrival: float
    duration: float
    owner: str
    time_limit: float
    processors: int
    memory: int


def is_swf(source: Source) -> bool:
    first = itertools.islice(_records(source), _LINES_SEARCHED)
    has_job = any(len(fields) == _FIELDS and all(map(_is_numeric, fields)) for _, fields in first)
    return has_job or bool(_header_value(source, "MaxProcs") or _header_value(source, "MaxNodes"))


def read_swf(
    source: Source, role_columns: Sequence[str], machines: Sequence[AgentSpec] | None
) -> tuple[ParsedTasks, Sequence[AgentSpec]]:
    counts = Counter[str]()
    jobs = list(_jobs(source, role_columns, counts))
    if not jobs:
        raise source.nothing_usable("jobs")
    notes: list[str] = []
    if machines is None:
        machines = [_whole_computer(source, max(job.memory for job in jobs))]
        cpus = machines[0].resources.amount("cpus")
        notes.append(f"The computer in the trace's header is one machine with {cpus:,.0f} CPUs and ample memory.")
    sizes = _sizes(machines)
    split = functools.cache(lambda processors, memory: _split(processors, memory, sizes))
    rows = []
    for role_values, arrival, duration, owner, time_limit, *size in jobs:
        shape, copies, gang = split(*size)
        rows.append(TaskRow(role_values, arrival, duration, shape, copies, (), False, owner, time_limit, gang))
    if members := [row.gang.size for row in rows if row.gang]:
        notes.append(_GANGS.format(jobs=len(members), members=sum(members)))
    if parts := [row.copies for row in rows if row.copies > 1]:
        notes.append(_SPLIT.format(jobs=many(len(parts), "job"), most=MAX_GANG_SIZE, tasks=sum(parts)))
    if not members and not parts:
        notes += notes_on({_WHOLE: sum(job.processors > 1 for job in jobs)}) or [_NONE_SPLIT]
    return ParsedTasks(rows, notes + notes_on(counts)), machines


def _records(source: Source) -> Iterator[tuple[int, list[str]]]:
    for line, text in enumerate(io.StringIO(source.text), 1):
        if fields := text.partition(";")[0].split():
            yield line, fields


def _jobs(source: Source, role_columns: Sequence[str], counts: Counter[str]) -> Iterator[_Job]:
    role_fields = [ROLE_FIELDS[name] for name in role_columns]
    size_of = functools.cache(_size)

    @functools.cache
    def role_values(*texts: str) -> tuple[str, ...]:
        numbers = zip(role_columns, map(_known, role_columns, texts), strict=True)
        return tuple(f"{name}-{'unknown' if number is None else f'{number:.15g}'}" for name, number in numbers)

    for line, fields in _records(source):
        try:
            if len(fields) != _FIELDS:
                raise invalid("", f"a job has {_FIELDS} fields, not {len(fields)}")
            if fields[_STATUS] in _PARTIAL_RUNS:
                raise invalid("", "it is one part of a job that has a line of its own")
            roles = role_values(*[fields[index] for index in role_fields])
            arrival, duration = _seconds("submit time", fields[_SUBMIT]), _seconds("run time", fields[_RUN])
            size = size_of(fields[_PROCESSORS], fields[_ASKED_PROCESSORS], fields[_ASKED_MEMORY], fields[_MEMORY])
            asked_time = _known("requested time", fields[_ASKED_TIME])
        except EvenhandError as error:
            source.skip(line, error)
            continue
        owner = "" if fields[_USER] in _UNKNOWN else f"user-{fields[_USER]}"
        job = _Job(roles, arrival, duration, owner, _time_limit(asked_time, duration, counts), *size)
        counts[_NO_MEMORY] += not job.memory
        counts[_DEPENDENT] += fields[_PRECEDING] not in ("-1", "0")
        yield job


def _time_limit(asked: float | None, duration: float, counts: Counter[str]) -> float:
    if not asked or max(asked, duration) > YEAR_SECONDS:
        counts[_LONG_LIMIT if asked else _NO_LIMIT] += 1
        return 0.0
    counts[_OVERRAN] += duration > asked
    return max(asked, duration)


def _size(allocated: str, asked: str, asked_memory: str, used_memory: str) -> tuple[int, int]:
    processors = _known("processors", allocated) or _known("requested processors", asked)
    if not processors:
        raise invalid("processors", "is unknown or 0")
    if not processors.is_integer() or processors > _MAX_PROCESSORS:
        raise invalid("processors", f"{processors:g} is not a whole number up to {_MAX_PROCESSORS}")
    kilobytes = _known("requested memory", asked_memory) or _known("used memory", used_memory) or 0
    if kilobytes > _MAX_MEMORY_KB or kilobytes * processors > 1e14:
        raise invalid("memory", f"{kilobytes:g} KB for each processor is too large")
    return int(processors), math.ceil(kilobytes * 1000 / 1024)


def _seconds(field: str, text: str) -> float:
    seconds = _known(field, text)
    if seconds is None:
        raise invalid(field, "is unknown")
    return checked_seconds(field, seconds)


def _known(field: str, text: str) -> float | None:
    return None if text in _UNKNOWN else parse_number(field, text)


def _is_numeric(text: str) -> bool:
    return text.lstrip("-").replace(".", "", 1).isdigit()


def _header_value(source: Source, key: str) -> str:
    match = re.search(rf"^[ \t]*;[ \t]*{key}[ \t]*:[ \t]*(\S+)", source.text[:100_000], re.MULTILINE | re.IGNORECASE)
    return match[1] if match and match[1] != "-1" else ""


def _whole_computer(source: Source, most_memory: int) -> AgentSpec:
    """The trace's own computer, with so much memory that it is never the reason to wait, nor dominant."""
    text = _header_value(source, "MaxProcs") or _header_value(source, "MaxNodes")
    if not text:
        raise source.error(f"its header has no MaxProcs or MaxNodes: {GIVE_MACHINES}")
    if not re.fullmatch(r"[1-9][0-9]{0,7}", text):
        raise source.error(f"its header gives {quoted(text)} as the number of processors")
    memory = min(int(text) * max(most_memory, _MIN_MEMORY), 10**15)
    return AgentSpec("computer", Resources(scalars={"cpus": int(text) * 1000, "mem": memory}))


def _sizes(machines: Sequence[AgentSpec]) -> Counter[_Size]:
    """How many machines there are of each size, without what is reserved unless that is all."""
    for view in (Resources.unreserved, Resources.flattened):
        amounts = (view(machine.resources).scalars for machine in machines)
        if sizes := Counter((each["cpus"], each.get("mem", 0)) for each in amounts if "cpus" in each):
            return sizes
    return Counter()


def _split(processors: int, memory: int, sizes: Mapping[_Size, int]) -> tuple[Resources, int, Gang | None]:
    """A job's shape, copies and gang: the fewest like parts that all fit at once, or else of which one fits."""
    cpus, mem = processors * 1000, processors * memory

    def part(parts: int) -> Resources:
        return Resources(scalars={"cpus": _ceil(cpus, parts), "mem": _ceil(mem, parts)})

    if not sizes or any(cpus <= most for most, _ in sizes):
        return part(1), 1, None
    needed = (max(_ceil(cpus, most), _ceil(mem, most_mem) if most_mem else 1) for most, most_mem in sizes)
    fewest = min(*needed, processors)
    for parts in range(fewest, min(processors, MAX_GANG_SIZE) + 1):
        if _places(_ceil(cpus, parts), _ceil(mem, parts), sizes) >= parts:
            return part(parts), 1, Gang(parts)
    return part(fewest), fewest, None


def _places(cpus: int, mem: int, sizes: Mapping[_Size, int]) -> int:
    """How many such tasks the machines hold at once."""
    return sum(
        machines * (min(most // cpus, most_mem // mem) if mem else most // cpus)
        for (most, most_mem), machines in sizes.items()
    )


def _ceil(amount: int, parts: int) -> int:
    return -(-amount // parts)
