import dataclasses
import typing
from collections.abc import Mapping

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evenhand.model import EvenhandError, agent_messages, calls, events
from evenhand.v1 import operator_pb2
from evenhand.wire import agent, scheduler
from evenhand.wire.values import codec
from tests.wire.messages import CALLS, EVENTS, ORDERS, REPORTS, VALUES, large

# There are many kinds of message, and most have few fields.
some_examples = settings(max_examples=max(40, settings().max_examples // 10))


def sent(message):
    return type(message).FromString(message.SerializeToString())


def comparable(value):
    """Errors compare by content, and a list equals a tuple."""
    if isinstance(value, EvenhandError):
        return value.code, value.message, value.field, value.cause
    if dataclasses.is_dataclass(value):
        return type(value), [comparable(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        return {key: comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [comparable(item) for item in value]
    return value


def test_every_kind_of_message_is_tried():
    assert set(CALLS) == set(typing.get_args(calls.Call))
    assert set(EVENTS) == set(typing.get_args(events.Event))
    assert set(REPORTS) == set(typing.get_args(agent_messages.FromAgent))
    assert set(ORDERS) == set(typing.get_args(agent_messages.ToAgent))


@pytest.mark.parametrize("kind", CALLS)
@some_examples
@given(data=st.data())
def test_calls(kind, data):
    call_id, call = data.draw(large), data.draw(CALLS[kind])
    (message,) = sent(scheduler.write_calls([(call_id, call)])).calls
    assert (message.id, comparable(scheduler.read_call(message))) == (call_id, comparable(call))


@pytest.mark.parametrize("kind", EVENTS)
@some_examples
@given(data=st.data())
def test_events(kind, data):
    event = data.draw(EVENTS[kind])
    assert comparable(scheduler.read_events(sent(scheduler.write_events([event])))) == comparable([event])


@pytest.mark.parametrize("kind", REPORTS)
@some_examples
@given(data=st.data())
def test_reports(kind, data):
    report = data.draw(REPORTS[kind])
    (message,) = sent(*agent.write_reports([report])).reports
    assert comparable(agent.read_report(message)) == comparable(report)


@pytest.mark.parametrize("kind", ORDERS)
@some_examples
@given(data=st.data())
def test_orders(kind, data):
    order = data.draw(ORDERS[kind])
    assert comparable(agent.read_orders(sent(agent.write_orders([order])))) == comparable([order])


@pytest.mark.parametrize("message_type", VALUES)
@some_examples
@given(data=st.data())
def test_the_operators_values(message_type, data):
    value = data.draw(VALUES[message_type])
    assert comparable(codec.read(type(value), sent(codec.write(message_type, value)))) == comparable(value)


@pytest.mark.parametrize(
    ("message_type", "field"), [(operator_pb2.AgentStatus, "state"), (operator_pb2.HoldStatus, "cause")]
)
@settings(max_examples=3)
@given(data=st.data())
def test_a_newer_masters_value_reads_as_other(message_type, field, data):
    value = data.draw(VALUES[message_type])
    message = codec.write(message_type, value)
    setattr(message, field, 99)
    assert getattr(codec.read(type(value), sent(message)), field).name == "OTHER"


def test_a_batch_keeps_its_order():
    batch = [events.Reconciled(2), events.Reply(1), events.Reconciled(1)]
    assert comparable(scheduler.read_events(sent(scheduler.write_events(batch)))) == comparable(batch)
