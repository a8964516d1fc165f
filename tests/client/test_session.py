"""Orders of events that a real master produces only by chance."""

import pytest

from evenhand.client import ConnectionChanged
from evenhand.client.session import Session
from evenhand.model import (
    Demand,
    ErrorCode,
    EvenhandError,
    FrameworkSpec,
    LaunchResult,
    Offer,
    Rescinded,
    Resources,
    TaskSpec,
    TaskState,
    TaskUpdate,
    calls,
)
from evenhand.model.events import Reconciled, Reply

SMALL, LARGE = Resources.of(cpus=1), Resources.of(cpus=2)


def answer_all(session, known=()):
    """Plays a master that agrees to everything and knows the `known` updates. Returns the calls."""
    sent = session.take_outgoing()
    for call_id, call in sent:
        tasks = call.tasks if isinstance(call, calls.Accept) else ()
        launches = [LaunchResult(task.id, f"launch-{call_id}") for task in tasks]
        session.receive(Reply(call_id, framework_id="f", launches=launches))
        if isinstance(call, calls.Reconcile):
            for event in (*known, Reconciled(call_id)):
                session.receive(event)
    return [call for _, call in sent]


def reconnect(session, known=()):
    session.stream_lost()
    session.stream_opened()
    return answer_all(session, known)


def offered(session, offer_id="o", **entries):
    offer = Offer(offer_id, "a", "a", "*", Resources.of(cpus=8), {}, {}, entries)
    session.receive(offer)
    return offer


def launched(session):
    offered(session)
    ticket = session.accept([session.next_event()], [TaskSpec("t", "true", SMALL)], None)
    answer_all(session)
    return ticket.result[0].launch_id


def states(session):
    return [event.state for event in iter(session.next_event, None) if isinstance(event, TaskUpdate)]


def counts(sent):
    requests = [call for call in sent if isinstance(call, calls.RequestResources)]
    return [{entry.id: entry.count for entry in request.entries} for request in requests]


@pytest.fixture
def session():
    session = Session(FrameworkSpec("test"), "", "instance", lambda: 0.0)
    session.stream_opened()
    session.request(None, [Demand("small", SMALL, 5), Demand("large", LARGE, 5)])
    answer_all(session)
    return session


def test_a_duplicate_is_acknowledged_no_sooner_than_its_original_is_handled(session):
    update = TaskUpdate("t", TaskState.FINISHED, launched(session), 1)
    session.receive(update)
    session.receive(update)
    assert session.next_event() == update
    assert answer_all(session) == []
    assert session.next_event() is None
    assert {pair for call in answer_all(session) for pair in call.updates} == {(update.launch_id, 1)}


def test_a_held_update_is_acknowledged_on_release_however_often_it_comes(session):
    update = TaskUpdate("t", TaskState.FINISHED, launched(session), 1)
    session.receive(update)
    assert session.next_event() == update
    session.hold(update.launch_id)
    session.receive(update)
    assert (session.next_event(), answer_all(session)) == (None, [])
    session.release(update.launch_id)
    assert answer_all(session) == [calls.Acknowledge([(update.launch_id, 1)])]


def test_updates_that_a_reconciliation_has_overtaken_are_hidden(session):
    launch = launched(session)
    reconnect(session, [TaskUpdate("t", TaskState.KILLING, launch)])
    for sequence, state in enumerate([TaskState.RUNNING, TaskState.KILLING, TaskState.KILLED], start=1):
        session.receive(TaskUpdate("t", state, launch, sequence))
    session.receive(TaskUpdate("t", TaskState.RUNNING, launch))
    session.receive(TaskUpdate("t", TaskState.UNKNOWN))
    assert states(session) == [TaskState.KILLING, TaskState.KILLED]


def test_an_earlier_launch_is_not_mistaken_for_one_that_reuses_its_id(session):
    first = launched(session)
    session.receive(TaskUpdate("t", TaskState.FAILED, first, 1))
    assert states(session) == [TaskState.FAILED]
    session.accept([offered(session)], [TaskSpec("t", "true", SMALL)], None)
    reconnect(session, [TaskUpdate("t", TaskState.FAILED, first)])
    session.agents_connected({"a"})
    answer_all(session, [TaskUpdate("t", TaskState.FAILED, first)])
    assert states(session) == [TaskState.UNKNOWN, TaskState.DROPPED]


def test_a_running_task_that_its_agent_came_back_without_is_gone(session):
    session.receive(TaskUpdate("t", TaskState.RUNNING, launched(session), 1))
    reconnect(session)
    session.agents_connected({"another"})
    assert answer_all(session) == []
    session.agents_connected({"a"})
    answer_all(session)
    assert states(session) == [TaskState.RUNNING, TaskState.UNKNOWN, TaskState.GONE]


def test_a_launch_in_doubt_counts_against_the_entry_of_its_shape_until_it_is_dropped(session):
    session.accept([offered(session, small=1, large=1)], [TaskSpec("t", "true", LARGE)], None)
    assert counts(reconnect(session)) == [{"small": 5, "large": 4}]
    session.agents_connected({"a"})
    answer_all(session)
    assert counts(answer_all(session)) == [{"small": 5, "large": 5}]


def test_a_dropped_launch_leaves_a_later_request_alone(session):
    session.accept([offered(session, small=1)], [TaskSpec("t", "true")], None)
    session.request(None, [Demand("small", SMALL, 2)])
    assert counts(reconnect(session))[-1] == {"small": 2}
    session.agents_connected({"a"})
    answer_all(session)
    assert counts(reconnect(session)) == [{"small": 2}]


def test_a_lost_request_is_repeated_less_the_launches_that_followed_it(session):
    offer = offered(session, small=1)
    ticket = session.request(None, [Demand("small", SMALL, 9)])
    session.accept([offer], [TaskSpec("t", "true")], None)
    assert counts(reconnect(session, [TaskUpdate("t", TaskState.RUNNING, "launch")]))[-1] == {"small": 8}
    assert ticket in session.take_finished()


def test_a_refused_request_is_not_restated(session):
    session.request(None, [])
    ((call_id, _),) = session.take_outgoing()
    session.receive(Reply(call_id, EvenhandError(ErrorCode.OVERLOADED, "no")))
    session.accept([offered(session, small=1)], [TaskSpec("t", "true")], None)
    assert counts(reconnect(session)) == [{"small": 4, "large": 5}]


def test_events_that_go_stale_unread_take_no_room(session):
    for number in range(100):
        offered(session, f"expired-{number}")
        session.receive(Rescinded(f"expired-{number}", "expired"))
        offered(session, f"lost-{number}")
        reconnect(session)
    assert list(iter(session.next_event, None)) == [ConnectionChanged(False), ConnectionChanged(True)]


def test_a_teardown_whose_reply_was_lost_succeeds(session):
    ticket = session.teardown()
    session.stream_lost()
    session.stream_opened()
    session.receive(Reply(session.take_outgoing()[0][0], EvenhandError(ErrorCode.REMOVED, "removed")))
    assert ticket in session.take_finished()
    assert (session.ended, session.error, ticket.error) == (True, None, None)


def test_each_unread_drop_of_one_id_is_shown(session):
    offer = offered(session)
    reconnect(session)
    for _ in range(2):
        session.accept([offer], [TaskSpec("t", "true", SMALL)], None)
    assert states(session) == [TaskState.DROPPED] * 2


def test_an_abandoned_launch_whose_reply_was_lost_is_recognized(session):
    session.accept([offered(session)], [TaskSpec("t", "true", SMALL)], None)
    reconnect(session)
    session.abandon("t")
    running = TaskUpdate("t", TaskState.RUNNING, "launch", 1, "a")
    session.receive(running)
    assert states(session) == [TaskState.UNKNOWN, TaskState.GONE]
    assert session.launches_to_kill(session.abandoned_tasks(), [running]) == ["launch"]
    assert session.launches_to_kill(session.abandoned_tasks(), []) == []
    assert (session.abandoned_tasks(), session.has_missing_tasks()) == ([], False)
