"""The messages of types.proto. `fill_*` writes into a message in place, which is far quicker than copying one in."""

import functools
from collections.abc import Mapping

from evenhand.model.agents import AgentSpec
from evenhand.model.amounts import MAX_NAMES
from evenhand.model.constraints import Constraint, ConstraintTest
from evenhand.model.demand import MAX_CONSTRAINTS, Demand, DemandStatus
from evenhand.model.endpoints import Endpoint
from evenhand.model.errors import ErrorCode, EvenhandError, invalid
from evenhand.model.events import Offer
from evenhand.model.frameworks import DEFAULT_FAILOVER_SECONDS, FrameworkSpec
from evenhand.model.health import DEFAULT_FAILURES, DEFAULT_INTERVAL_SECONDS, DEFAULT_TIMEOUT_SECONDS, HealthCheck
from evenhand.model.ranges import Ranges
from evenhand.model.resources import NOTHING, Resources
from evenhand.model.roles import DEFAULT_ROLE
from evenhand.model.tasks import (
    DEFAULT_GRACE_SECONDS,
    LogStream,
    OutputMode,
    TaskReason,
    TaskSpec,
    TaskState,
    TaskUpdate,
)
from evenhand.model.terms import Term
from evenhand.v1 import types_pb2 as pb
from evenhand.wire.fields import MAX_IDS, EnumCodec, check_length, read_field, read_list

ERROR_CODES = EnumCodec(ErrorCode, pb.ErrorCode, "ERROR_CODE_", ErrorCode.INTERNAL)
TASK_STATES = EnumCodec(TaskState, pb.TaskState, "TASK_STATE_")
TASK_REASONS = EnumCodec(TaskReason, pb.TaskReason, "TASK_REASON_", TaskReason.NONE)
LOG_STREAMS = EnumCodec(LogStream, pb.LogStream, "LOG_STREAM_", LogStream.STDOUT)
_OUTPUT_MODES = EnumCodec(OutputMode, pb.OutputMode, "OUTPUT_MODE_", OutputMode.WHOLE)
_CONSTRAINT_TESTS = EnumCodec(ConstraintTest, pb.ConstraintTest, "CONSTRAINT_TEST_")

# The same few resource values cross the wire over and over, so both directions are cached.
_CACHED_VALUES = 4096
_CACHED_BYTES = 1024


def fill_error(message: pb.Error, error: EvenhandError) -> None:
    message.code = ERROR_CODES.number(error.code)
    message.message = error.message
    message.field = error.field


def read_error(message: pb.Error) -> EvenhandError:
    return EvenhandError(ERROR_CODES.member("code", message.code), message.message, message.field)


def fill_term(message: pb.Term, term: Term) -> None:
    if term.cluster or term.number:
        message.cluster, message.number = term


def read_term(message: pb.Term) -> Term:
    return Term(message.cluster, message.number)


def fill_resources(message: pb.Resources, resources: Resources) -> None:
    message.MergeFromString(_encoded(resources))


def read_resources(message: pb.Resources) -> Resources:
    data = message.SerializeToString()
    return _decoded(data) if len(data) <= _CACHED_BYTES else _read_resources(message)


def fill_amounts(message: pb.Amounts, amounts: Mapping[str, int]) -> None:
    message.SetInParent()
    message.scalars.update(amounts)


def fill_demand(message: pb.Demand, demand: Demand) -> None:
    message.id = demand.id
    if demand.shape is not None:
        fill_resources(message.shape, demand.shape)
    if demand.count is not None:
        message.count = demand.count
    message.ports = demand.ports
    if demand.constraints:
        message.constraints.extend(map(write_constraint, demand.constraints))
    if demand.preemptible:
        message.preemptible = True
    if demand.growth:
        message.growth = True


def read_demand(message: pb.Demand) -> Demand:
    return Demand(
        message.id,
        read_field("shape", read_resources, message.shape) if message.HasField("shape") else None,
        message.count if message.HasField("count") else None,
        message.ports,
        read_list("constraints", read_constraint, message.constraints, MAX_CONSTRAINTS),
        message.preemptible,
        message.growth,
    )


def fill_demand_status(message: pb.DemandStatus, status: DemandStatus) -> None:
    message.id = status.id
    if status.count is not None:
        message.count = status.count
    if status.open is not None:
        message.open = status.open
    message.fits_no_agent = status.fits_no_agent


def read_demand_status(message: pb.DemandStatus) -> DemandStatus:
    if message.HasField("count"):
        return DemandStatus(message.id, message.count, message.open, message.fits_no_agent)
    return DemandStatus(message.id, None, None, message.fits_no_agent)


def write_endpoint(endpoint: Endpoint) -> pb.Endpoint:
    return pb.Endpoint(service=endpoint.service, address=endpoint.address, certificate=endpoint.certificate)


def read_endpoint(message: pb.Endpoint) -> Endpoint:
    return Endpoint(message.service, message.address, message.certificate)


def fill_framework_spec(message: pb.FrameworkSpec, spec: FrameworkSpec) -> None:
    message.name = spec.name
    message.roles.extend(spec.roles)
    message.failover_seconds = spec.failover_seconds
    message.ends_with_token = spec.ends_with_token
    if spec.min_offer is not None:
        message.min_offer.SetInParent()
        for alternative in spec.min_offer:
            fill_amounts(message.min_offer.alternatives.add(), alternative)
    if spec.endpoint is not None:
        message.endpoint.CopyFrom(write_endpoint(spec.endpoint))


def read_framework_spec(message: pb.FrameworkSpec) -> FrameworkSpec:
    minimum = [dict(alternative.scalars) for alternative in message.min_offer.alternatives]
    return FrameworkSpec(
        message.name,
        tuple(message.roles) or (DEFAULT_ROLE,),
        message.failover_seconds if message.HasField("failover_seconds") else DEFAULT_FAILOVER_SECONDS,
        minimum if message.HasField("min_offer") else None,
        read_field("endpoint", read_endpoint, message.endpoint) if message.HasField("endpoint") else None,
        message.ends_with_token,
    )


def fill_agent_spec(message: pb.AgentSpec, spec: AgentSpec) -> None:
    message.id = spec.id
    message.hostname = spec.hostname
    fill_resources(message.resources, spec.resources)
    message.attributes.update(spec.attributes)


def read_agent_spec(message: pb.AgentSpec) -> AgentSpec:
    resources = read_field("resources", read_resources, message.resources)
    return AgentSpec(message.id, resources, message.hostname, dict(message.attributes))


def fill_offer(message: pb.Offer, offer: Offer) -> None:
    message.id = offer.id
    message.agent_id = offer.agent_id
    message.hostname = offer.hostname
    message.role = offer.role
    fill_resources(message.resources, offer.resources)
    if offer.reservations:
        for role, part in offer.reservations.items():
            fill_resources(message.reservations[role], part)
    if offer.attributes:
        message.attributes.update(offer.attributes)
    if offer.entries:
        message.entries.update(offer.entries)
    if offer.preemptible:
        message.preemptible = True


def read_offer(message: pb.Offer) -> Offer:
    return Offer(
        message.id,
        message.agent_id,
        message.hostname,
        message.role,
        read_resources(message.resources),
        {role: read_resources(part) for role, part in message.reservations.items()} if message.reservations else {},
        dict(message.attributes) if message.attributes else {},
        dict(message.entries) if message.entries else {},
        message.preemptible,
    )


def write_health_check(check: HealthCheck) -> pb.HealthCheck:
    return pb.HealthCheck(
        command=check.command,
        port_index=check.port_index,
        path=check.path,
        interval_seconds=check.interval_seconds,
        timeout_seconds=check.timeout_seconds,
        failures=check.failures,
    )


def read_health_check(message: pb.HealthCheck) -> HealthCheck:
    return HealthCheck(
        message.command,
        message.port_index if message.HasField("port_index") else None,
        message.path,
        message.interval_seconds if message.HasField("interval_seconds") else DEFAULT_INTERVAL_SECONDS,
        message.timeout_seconds if message.HasField("timeout_seconds") else DEFAULT_TIMEOUT_SECONDS,
        message.failures if message.HasField("failures") else DEFAULT_FAILURES,
    )


def fill_task_spec(message: pb.TaskSpec, task: TaskSpec) -> None:
    message.id = task.id
    if isinstance(task.command, str):
        message.shell = task.command
    else:
        message.argv.extend(task.command)
    if task.resources:
        fill_resources(message.resources, task.resources)
    message.ports = task.ports
    if task.env:
        message.env.update(task.env)
    message.demand_id = task.demand_id
    message.grace_seconds = task.grace_seconds
    if task.owner:
        message.owner = task.owner
    if task.health is not None:
        message.health.CopyFrom(write_health_check(task.health))
    if task.cwd:
        message.cwd = task.cwd
    if task.keep_room_seconds:
        message.keep_room_seconds = task.keep_room_seconds
    if task.replaces:
        message.replaces = task.replaces
    if task.output is not OutputMode.WHOLE:
        message.output = _OUTPUT_MODES.number(task.output)
    if task.takes_input:
        message.takes_input = True


def read_task_spec(message: pb.TaskSpec) -> TaskSpec:
    if bool(message.shell) == bool(message.argv):
        raise invalid("shell", "give either shell or argv")
    return TaskSpec(
        message.id,
        message.shell or tuple(message.argv),
        read_field("resources", read_resources, message.resources) if message.HasField("resources") else NOTHING,
        message.ports,
        dict(message.env) if message.env else {},
        message.demand_id,
        message.grace_seconds if message.HasField("grace_seconds") else DEFAULT_GRACE_SECONDS,
        message.owner,
        read_field("health", read_health_check, message.health) if message.HasField("health") else None,
        message.cwd,
        message.keep_room_seconds,
        message.replaces,
        _OUTPUT_MODES.member("output", message.output),
        message.takes_input,
    )


def fill_update(message: pb.TaskUpdate, update: TaskUpdate) -> None:
    message.task_id = update.task_id
    message.state = TASK_STATES.number(update.state)
    message.launch_id = update.launch_id
    message.sequence = update.sequence
    message.agent_id = update.agent_id
    message.time = update.time
    message.reason = TASK_REASONS.number(update.reason)
    message.message = update.message
    if update.exit_code is not None:
        message.exit_code = update.exit_code
    if update.signal is not None:
        message.signal = update.signal
    if update.healthy is not None:
        message.healthy = update.healthy


def read_update(message: pb.TaskUpdate) -> TaskUpdate:
    return TaskUpdate(
        message.task_id,
        TASK_STATES.member("state", message.state),
        message.launch_id,
        message.sequence,
        message.agent_id,
        message.time,
        TASK_REASONS.member("reason", message.reason),
        message.message,
        message.exit_code if message.HasField("exit_code") else None,
        message.signal if message.HasField("signal") else None,
        message.healthy if message.HasField("healthy") else None,
    )


def write_constraint(rule: Constraint) -> pb.Constraint:
    test = _CONSTRAINT_TESTS.number(rule.test)
    return pb.Constraint(key=rule.key, test=test, values=rule.values, negated=rule.negated)


def read_constraint(message: pb.Constraint) -> Constraint:
    test = _CONSTRAINT_TESTS.member("test", message.test)
    return Constraint(message.key, test, tuple(message.values), message.negated)


@functools.lru_cache(maxsize=_CACHED_VALUES)
def _encoded(resources: Resources) -> bytes:
    message = pb.Resources(scalars=resources.scalars)
    for name, ranges in resources.ranges.items():
        message.ranges[name].spans.extend(pb.Range(first=first, last=last) for first, last in ranges.spans)
    for name, members in resources.sets.items():
        message.sets[name].names.extend(sorted(members))
    for role, part in resources.reserved.items():
        fill_resources(message.reserved[role], part)
    return message.SerializeToString()


@functools.lru_cache(maxsize=_CACHED_VALUES)
def _decoded(data: bytes) -> Resources:
    return _read_resources(pb.Resources.FromString(data))


def _read_resources(message: pb.Resources) -> Resources:
    for field, named in (("ranges", message.ranges), ("sets", message.sets), ("reserved", message.reserved)):
        check_length(field, named, MAX_NAMES)
    for members in message.sets.values():
        check_length("sets", members.names, MAX_IDS)
    return Resources(
        scalars=message.scalars,
        ranges={name: read_field(name[:64], _read_ranges, ranges) for name, ranges in message.ranges.items()},
        sets={name: members.names for name, members in message.sets.items()},
        reserved={role: read_field("reserved", _read_resources, part) for role, part in message.reserved.items()},
    )


def _read_ranges(message: pb.Ranges) -> Ranges:
    check_length("spans", message.spans, MAX_IDS)
    return Ranges((span.first, span.last) for span in message.spans)
