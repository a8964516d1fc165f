"""Messages that our own writers never make: from other languages, from newer versions, or malformed."""

import dataclasses

import pytest
from google.protobuf import text_format

from evenhand.model import (
    ErrorCause,
    ErrorCode,
    EvenhandError,
    FrameworkSpec,
    LogStream,
    Ranges,
    Resources,
    TaskReason,
    TaskSpec,
    TaskState,
    TaskUpdate,
)
from evenhand.model.events import Reconciled
from evenhand.v1 import agent_pb2, scheduler_pb2, types_pb2
from evenhand.wire import agent, scheduler
from evenhand.wire.resources import fill_resources, read_resources
from evenhand.wire.values import codec
from tests.model.refusals import refusal


def call(text):
    return text_format.Parse(text, scheduler_pb2.Call())


def launch(task):
    return f'accept {{ tasks {{ id: "ok" shell: "true" }} tasks {{ id: "t" {task} }} }}'


def request(entry):
    return f'request_resources {{ entries {{ id: "d" {entry} }} }}'


def mem(amount):
    return f'scalars {{ key: "mem" value: {amount} }}'


@pytest.mark.parametrize(
    ("text", "field"),
    [
        ("id: 1", "kind"),
        ("subscribe {}", "framework.name"),
        ('subscribe { framework { name: "f" roles: "a//b" } }', "framework.roles[0]"),
        ('subscribe { framework { name: "f" failover_seconds: nan } }', "framework.failover_seconds"),
        (launch(""), "tasks[1].shell"),
        (launch('shell: "a" argv: "b"'), "tasks[1].shell"),
        (launch(f'shell: "a" resources {{ {mem(-1)} }}'), "tasks[1].resources.mem"),
        (launch(f'shell: "a" resources {{ {mem(2**63 - 1)} }}'), "tasks[1].resources.mem"),
        (
            launch('shell: "a" resources { ranges { key: "ports" value { spans { first: 9 last: 1 } } } }'),
            "tasks[1].resources.ports",
        ),
        (request("count: 1"), "entries[0].shape"),
        (request('constraints { key: "rack" }'), "entries[0].constraints[0].test"),
        (request('constraints { key: "rack" test: 99 }'), "entries[0].constraints[0].test"),
    ],
)
def test_a_malformed_call_is_refused_with_the_path_of_its_field(text, field):
    assert refusal(scheduler.read_call, call(text)).field == field


@pytest.mark.parametrize(
    ("text", "field"), [("", "kind"), ("register {}", "agent.id"), ('update { task_id: "t" }', "state")]
)
def test_a_malformed_report_is_refused_with_the_path_of_its_field(text, field):
    assert refusal(agent.read_report, text_format.Parse(text, agent_pb2.AgentReport())).field == field


def test_absent_fields_take_the_models_defaults():
    assert scheduler.read_call(call('subscribe { framework { name: "f" } }')).framework == FrameworkSpec("f")
    assert scheduler.read_call(call(launch('shell: "a"'))).tasks[1] == TaskSpec("t", "a")


def test_other_spellings_of_a_name_are_understood():
    message = types_pb2.Resources(scalars={"cpu": 1000, "memory": 2000})
    assert read_resources(message) == Resources.of(cpus=1, mem=2)


def test_resources_too_large_for_the_cache_cross_too():
    scattered = Resources(ranges={"ports": Ranges((port, port) for port in range(1000, 5000, 2))})
    message = types_pb2.Resources()
    fill_resources(message, scattered)
    assert read_resources(message) == scattered


def test_kinds_from_a_newer_master_are_skipped():
    response = scheduler.write_events([Reconciled(1)])
    response.events.add()
    assert scheduler.read_events(response) == [Reconciled(1)]
    assert agent.read_orders(agent_pb2.AttachResponse(orders=[agent_pb2.AgentOrder()])) == []


def test_reasons_and_codes_from_a_newer_master_fall_back():
    update = types_pb2.TaskUpdate(state=types_pb2.TASK_STATE_KILLED, reason=999)
    assert codec.read(TaskUpdate, update).reason is TaskReason.NONE
    error = codec.read(EvenhandError, types_pb2.Error(code=999, cause=999))
    assert (error.code, error.cause) == (ErrorCode.INTERNAL, ErrorCause.NONE)


@pytest.mark.parametrize("members", [ErrorCode, ErrorCause, TaskState, TaskReason, LogStream])
def test_the_model_and_the_proto_have_the_same_members(members):
    proto = getattr(types_pb2, members.__name__)
    pairs = codec.enum(members, proto.DESCRIPTOR)
    assert [pairs.member("", pairs.number(member)) for member in members] == list(members)
    assert {pairs.number(member) for member in members} | {0} == set(proto.values())


def test_a_field_that_the_message_lacks_is_never_dropped_in_silence():
    @dataclasses.dataclass
    class Span:
        first: int
        last: int
        step: int = 1

    with pytest.raises(TypeError, match=r"Range has no field for Span\.step"):
        codec.write(types_pb2.Range, Span(1, 2))
