import dataclasses
import typing
from collections.abc import Mapping

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evenhand.model import EvenhandError, agent_messages, calls, events
from evenhand.wire import agent, operator, reasons, role_previews, scheduler, shards
from tests.wire.messages import (
    CALLS,
    EVENTS,
    OPERATOR_MESSAGES,
    ORDERS,
    REASON_MESSAGES,
    REPORTS,
    large,
    roles_previews,
    shard_statuses,
)

# There are many kinds of message, and most have few fields.
some_examples = settings(max_examples=max(40, settings().max_examples // 10))


def sent(message):
    return type(message).FromString(message.SerializeToString())


def comparable(value):
    """Errors compare by content, and a list equals a tuple."""
    if isinstance(value, EvenhandError):
        return value.code, value.message, value.field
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
    assert {f"write_{name}" for name in OPERATOR_MESSAGES} == {
        name for name in dir(operator) if name.startswith("write_")
    }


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


@pytest.mark.parametrize("name", OPERATOR_MESSAGES)
@some_examples
@given(data=st.data())
def test_operator_messages(name, data):
    value = data.draw(OPERATOR_MESSAGES[name])
    write, read = getattr(operator, f"write_{name}"), getattr(operator, f"read_{name}")
    assert comparable(read(sent(write(value)))) == comparable(value)


@pytest.mark.parametrize(("name", "field"), [("agent", "state"), ("hold", "cause")])
@settings(max_examples=3)
@given(data=st.data())
def test_a_newer_masters_value_reads_as_other(name, field, data):
    message = getattr(operator, f"write_{name}")(data.draw(OPERATOR_MESSAGES[name]))
    setattr(message, field, 99)
    assert getattr(getattr(operator, f"read_{name}")(sent(message)), field).name == "OTHER"


@pytest.mark.parametrize("name", REASON_MESSAGES)
@some_examples
@given(data=st.data())
def test_explanations_and_events(name, data):
    value = data.draw(REASON_MESSAGES[name])
    write, read = getattr(reasons, f"write_{name}"), getattr(reasons, f"read_{name}")
    assert comparable(read(sent(write(value)))) == comparable(value)


@some_examples
@given(shard_statuses)
def test_shards(status):
    assert shards.read_shard(sent(shards.write_shard(status))) == status


@some_examples
@given(roles_previews)
def test_previews_of_roles(preview):
    read = role_previews.read_roles_preview(sent(role_previews.write_roles_preview(preview)))
    assert comparable(read) == comparable(preview)


def test_a_batch_keeps_its_order():
    batch = [events.Reconciled(2), events.Reply(1), events.Reconciled(1)]
    assert comparable(scheduler.read_events(sent(scheduler.write_events(batch)))) == comparable(batch)
