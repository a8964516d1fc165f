"""The messages of jobs.proto."""

import dataclasses
from collections.abc import Collection
from typing import Any

from evenhand.frameworks.jobs.spec import DEFAULT_RESOURCES, MAX_SERVICE_INSTANCES, JobKind, JobSpec, UpdatePolicy
from evenhand.frameworks.jobs.status import (
    InstanceState,
    InstanceStatus,
    JobAction,
    JobDetails,
    JobPlan,
    JobState,
    JobStatus,
    UpdateState,
    UpdateStatus,
)
from evenhand.model import Ranges
from evenhand.model.demand import MAX_CONSTRAINTS
from evenhand.model.errors import invalid
from evenhand.model.roles import DEFAULT_ROLE
from evenhand.v1 import jobs_pb2 as pb
from evenhand.v1 import types_pb2
from evenhand.wire import values
from evenhand.wire.fields import EnumCodec, check_length, read_field, read_list, read_texts
from evenhand.wire.reasons import read_waiting, write_waiting

SERVICE_NAME = "evenhand.v1.JobsService"
ACTIONS = EnumCodec(JobAction, pb.JobAction, "JOB_ACTION_")

_KINDS = EnumCodec(JobKind, pb.JobKind, "JOB_KIND_")
_JOB_STATES = EnumCodec(JobState, pb.JobState, "JOB_STATE_")
_INSTANCE_STATES = EnumCodec(InstanceState, pb.InstanceState, "INSTANCE_STATE_")
_UPDATE_STATES = EnumCodec(UpdateState, pb.UpdateState, "UPDATE_STATE_")

_CONVERTED_IN_SPEC = ("command", "kind", "role", "resources", "constraints", "health", "update")
_CONVERTED_IN_STATUS = ("kind", "state", "update", "waiting", "resources")
_CONVERTED_IN_INSTANCE = ("state", "resources")
_PLAN_RANGES = ("add", "replace", "remove", "keep")
_LONGEST_COUNT = 9


def write_spec(spec: JobSpec) -> pb.JobSpec:
    """Every setting is written, so that a stored job keeps its meaning if a default changes."""
    message = pb.JobSpec(kind=_KINDS.number(spec.kind), role=spec.role, **_written(spec, _CONVERTED_IN_SPEC))
    if isinstance(spec.command, str):
        message.shell = spec.command
    else:
        message.argv.extend(spec.command)
    values.fill_resources(message.resources, spec.resources)
    message.constraints.extend(map(values.write_constraint, spec.constraints))
    if spec.health is not None:
        message.health.CopyFrom(values.write_health_check(spec.health))
    if spec.kind is JobKind.SERVICE:
        minimum = "" if spec.update.min_available is None else str(spec.update.min_available)
        message.update.CopyFrom(pb.UpdatePolicy(min_available=minimum, **_written(spec.update, ["min_available"])))
    return message


def read_spec(message: pb.JobSpec) -> JobSpec:
    if message.shell and message.argv:
        raise invalid("shell", "give this or argv, not both")
    has_resources, has_health = message.HasField("resources"), message.HasField("health")
    return JobSpec(
        command=message.shell or read_texts("argv", message.argv),
        kind=_KINDS.member("kind", message.kind),
        role=message.role or DEFAULT_ROLE,
        resources=read_field("resources", values.read_resources, message.resources)
        if has_resources
        else DEFAULT_RESOURCES,
        constraints=read_list("constraints", values.read_constraint, message.constraints, MAX_CONSTRAINTS),
        health=read_field("health", values.read_health_check, message.health) if has_health else None,
        update=read_field("update", _read_policy, message.update),
        **_read(JobSpec, message, _CONVERTED_IN_SPEC),
    )


def write_status(status: JobStatus) -> pb.JobStatus:
    message = pb.JobStatus(
        kind=_KINDS.number(status.kind),
        state=_JOB_STATES.number(status.state),
        waiting=map(write_waiting, status.waiting),
        **_written(status, _CONVERTED_IN_STATUS),
    )
    values.fill_resources(message.resources, status.resources)
    if update := status.update:
        message.update.CopyFrom(pb.UpdateStatus(state=_UPDATE_STATES.number(update.state), **_written(update)))
    return message


def read_status(message: pb.JobStatus) -> JobStatus:
    return JobStatus(
        kind=_KINDS.member("kind", message.kind),
        state=_JOB_STATES.member("state", message.state),
        update=_read_update(message.update) if message.HasField("update") else None,
        waiting=tuple(map(read_waiting, message.waiting)),
        resources=values.read_resources(message.resources),
        **_read(JobStatus, message, _CONVERTED_IN_STATUS),
    )


def write_details(details: JobDetails) -> pb.GetJobResponse:
    instances = map(_write_instance, details.instances)
    return pb.GetJobResponse(status=write_status(details.status), job=write_spec(details.spec), instances=instances)


def read_details(message: pb.GetJobResponse) -> JobDetails:
    return JobDetails(read_status(message.status), read_spec(message.job), list(map(_read_instance, message.instances)))


def write_plan(plan: JobPlan) -> pb.JobPlan:
    message = pb.JobPlan(**_written(plan, _PLAN_RANGES))
    for name in _PLAN_RANGES:
        spans = getattr(plan, name).spans
        getattr(message, name).spans.extend(types_pb2.Range(first=first, last=last) for first, last in spans)
    return message


def read_plan(message: pb.JobPlan) -> JobPlan:
    ranges: dict[str, Any] = {
        name: Ranges((span.first, span.last) for span in getattr(message, name).spans) for name in _PLAN_RANGES
    }
    return JobPlan(**_read(JobPlan, message, _PLAN_RANGES) | ranges)


def _write_instance(instance: InstanceStatus) -> pb.InstanceStatus:
    state = _INSTANCE_STATES.number(instance.state)
    message = pb.InstanceStatus(state=state, **_written(instance, _CONVERTED_IN_INSTANCE))
    values.fill_resources(message.resources, instance.resources)
    return message


def _read_instance(message: pb.InstanceStatus) -> InstanceStatus:
    return InstanceStatus(
        state=_INSTANCE_STATES.member("state", message.state),
        resources=values.read_resources(message.resources),
        **_read(InstanceStatus, message, _CONVERTED_IN_INSTANCE),
    )


def _read_policy(message: pb.UpdatePolicy) -> UpdatePolicy:
    check_length("canary", message.canary, MAX_SERVICE_INSTANCES)
    text = message.min_available
    is_count = text.isascii() and text.isdigit() and len(text) <= _LONGEST_COUNT
    minimum = int(text) if is_count else text or None
    return UpdatePolicy(min_available=minimum, **_read(UpdatePolicy, message, ["min_available"]))


def _read_update(message: pb.UpdateStatus) -> UpdateStatus:
    state = _UPDATE_STATES.member("state", message.state)
    return UpdateStatus(state=state, **_read(UpdateStatus, message))


def _written(value: Any, converted: Collection[str] = ("state",)) -> dict[str, Any]:
    """The fields that have the same name and type on both sides."""
    return {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if each.name not in converted}


def _read(kind: Any, message: Any, converted: Collection[str] = ("state",)) -> dict[str, Any]:
    """The reverse of `_written`. An optional field that is absent is left to its default."""
    fields = {}
    for name in (each.name for each in dataclasses.fields(kind) if each.name not in converted):
        described = message.DESCRIPTOR.fields_by_name[name]
        if described.is_repeated and described.message_type is None:
            fields[name] = tuple(getattr(message, name))
        elif not described.has_presence or message.HasField(name):
            fields[name] = getattr(message, name)
    return fields
