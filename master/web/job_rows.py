"""Jobs as the dashboard gets them in JSON."""

import itertools
import shlex
from typing import Any

from evenhand.master.web.rows import Row, in_order, waiting_row
from evenhand.model.roles import lineage_of
from evenhand.v1 import jobs_pb2 as pb
from evenhand.wire.reasons import read_waiting
from evenhand.wire.values import read_resources

_COMMAND_CHARACTERS = 1024
_MOST_PORTS = 8
_MOST_CAUSES = 50

_JOB_FIELDS = ("name", "number", "role", "owner", "version", "instances", "submitted_at")
_JOB_COUNTS = ("running", "pending", "available", "finished", "failed", "killed")
_UPDATE_FIELDS = ("id", "from_version", "to_version", "min_available", "started_at", "summary", "message")
_UPDATE_COUNTS = ("total", "done", "working")
_INSTANCE_FIELDS = ("index", "version", "launches", "launch_id", "agent_id", "hostname", "message")


def search_text(job: pb.JobStatus) -> str:
    update = _update_state(job.update).replace("_", " ") if job.HasField("update") else ""
    return " ".join(
        [job.name, job.reference, _kind(job), _state(job), *lineage_of(job.role), job.owner, update]
    ).casefold()


def brief_row(job: pb.JobStatus) -> Row:
    """With only the first cause of its waiting."""
    causes = itertools.chain((reason.message for each in job.waiting for reason in each.reasons), job.notes)
    return _status_row(job) | {"cause": job.blocked or next(causes, "")}


def full_row(answer: pb.GetJobResponse) -> Row:
    """Without its variables, which may hold secrets."""
    job, spec = answer.status, answer.job
    command = spec.shell or shlex.join(spec.argv[:_COMMAND_CHARACTERS])
    return _status_row(job) | {
        "command": command[:_COMMAND_CHARACTERS] + ("..." if len(command) > _COMMAND_CHARACTERS else ""),
        "resources": in_order(read_resources(job.resources).flattened().scalars),
        "preemptible": spec.preemptible,
        "has_check": spec.HasField("health"),
        "notes": job.notes[:_MOST_CAUSES],
        "waiting": [waiting_row(read_waiting(each)) for each in job.waiting[:_MOST_CAUSES] if each.reasons],
    }


def instance_row(instance: pb.InstanceStatus) -> Row:
    return {
        **_fields(instance, *_INSTANCE_FIELDS),
        **_optional_fields(instance, "healthy", "started_at", "exit_code"),
        "state": _word(pb.InstanceState, instance.state, "INSTANCE_STATE_"),
        "resources": in_order(read_resources(instance.resources).scalars),
        "ports": instance.ports[:_MOST_PORTS],
        "more_ports": max(0, len(instance.ports) - _MOST_PORTS),
    }


def _status_row(job: pb.JobStatus) -> Row:
    return {
        **_fields(job, *_JOB_FIELDS, *_JOB_COUNTS),
        **_optional_fields(job, "ended_at"),
        # One for links, which stay with this job, and one to read.
        "id": f"{job.owner}/{job.name}@{job.number}" if job.number else job.name,
        "title": job.reference.rpartition("/")[2] or job.name,
        "kind": _kind(job),
        "state": _state(job),
        "update": _update_row(job.update) if job.HasField("update") else None,
    }


def _update_row(update: pb.UpdateStatus) -> Row:
    fields = _fields(update, *_UPDATE_FIELDS, *_UPDATE_COUNTS) | _optional_fields(update, "ended_at")
    return fields | {"state": _update_state(update)}


def _kind(job: pb.JobStatus) -> str:
    return _word(pb.JobKind, job.kind, "JOB_KIND_")


def _state(job: pb.JobStatus) -> str:
    return _word(pb.JobState, job.state, "JOB_STATE_")


def _update_state(update: pb.UpdateStatus) -> str:
    return _word(pb.UpdateState, update.state, "UPDATE_STATE_")


def _word(enum: Any, number: int, prefix: str) -> str:
    """A newer jobs framework may send a value that this master does not know."""
    try:
        return str(enum.Name(number)).removeprefix(prefix).lower()
    except ValueError:
        return "unknown"


def _fields(message: object, *names: str) -> Row:
    return {name: getattr(message, name) for name in names}


def _optional_fields(message: Any, *names: str) -> Row:
    return {name: getattr(message, name) if message.HasField(name) else None for name in names}
