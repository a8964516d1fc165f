"""Orders of events that a real master produces only by chance."""

import pytest

from evenhand.client import ConnectionChanged
from evenhand.client.session import Session
from evenhand.model import (
    Demand,
    DemandStatus,
    ErrorCode,
    EvenhandError,
    FrameworkSpec,
    LaunchResult,
    Offer,
    Reason,
    ReasonKind,
    Rescinded,
    Resources,
    ShardChanged,
    TaskReason,
    TaskSpec,
    TaskState,
    TaskUpdate,
    Waiting,
    calls,
)
from evenhand.model.events import Closed, Reconciled, Reply
from evenhand.model.terms import Term

SMALL, LARGE = Resources.of(cpus=1), Resources.of(cpus=2)

AWAITED = (TaskState.UNKNOWN, TaskReason.AGENT_AWAITED)
UNREACHABLE = (TaskState.UNREACHABLE, TaskReason.AGENT_UNREACHABLE)
LOST = (TaskState.GONE, TaskReason.AGENT_LOST_TASK)
REMOVED = (TaskState.GONE, TaskReason.AGENT_REMOVED)
TERM = Term("cluster", 7)


def update(state, launch_id, sequence=0, reason=TaskReason.NONE, agent_id="a"):
    return TaskUpdate("t", state, launch_id, sequence, agent_id, reason=reason)


def verdict(kind, launch_id=""):
    return update(kind[0], launch_id, reason=kind[1])


def receive(session, *events):
    for event in events:
        session.receive(event)


def answer_all(session, known=(), otherwise=AWAITED):
    """Plays a master that agrees to everything, knows the `known` updates and has one verdict on all other tasks.

    Returns the calls.
    """
    made = []
    while sent := session.take_outgoing():
        for call_id, call in sent:
            tasks = call.tasks if isinstance(call, calls.Accept) else ()
            launches = [LaunchResult(task.id, f"launch-{call_id}") for task in tasks]
            session.receive(Reply(call_id, framework_id="f", launches=launches, term=TERM))
            if isinstance(call, calls.Reconcile):
                answers = known or [verdict(otherwise, each.launch_id) for each in call.expected]
                receive(session, *answers, Reconciled(call_id))
            made.append(call)
    return made


def refuse_all(session, code=ErrorCode.OVERLOADED):
    sent = session.take_outgoing()
    receive(session, *(Reply(call_id, EvenhandError(code, "no")) for call_id, _ in sent))
    return [call for _, call in sent]


def reconnect(session, known=(), otherwise=AWAITED):
    session.stream_lost()
    session.stream_opened()
    return answer_all(session, known, otherwise)


def kills(sent):
    return [call.launch_id for call in sent if isinstance(call, calls.Kill)]


def launch_without_reply(session, **entries):
    session.accept([offered(session, **entries)], [TaskSpec("t", "true", SMALL)], None)


def offered(session, offer_id="o", **entries):
    offer = Offer(offer_id, "a", "a", "*", Resources.of(cpus=8), {}, {}, entries)
    session.receive(offer)
    return offer


def launched(session):
    offered(session)
    call = session.accept([session.next_event()], [TaskSpec("t", "true", SMALL)], None)
    answer_all(session)
    return call.result[0].launch_id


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
    ended = TaskUpdate("t", TaskState.FINISHED, launched(session), 1)
    session.receive(ended)
    session.receive(ended)
    assert session.next_event() == ended
    assert answer_all(session) == []
    assert session.next_event() is None
    assert {pair for call in answer_all(session) for pair in call.updates} == {(ended.launch_id, 1)}


def test_a_held_update_is_acknowledged_on_release_however_often_it_comes(session):
    ended = TaskUpdate("t", TaskState.FINISHED, launched(session), 1)
    session.receive(ended)
    assert session.next_event() == ended
    session.hold(ended.launch_id)
    session.receive(ended)
    assert (session.next_event(), answer_all(session)) == (None, [])
    session.release(ended.launch_id)
    assert answer_all(session) == [calls.Acknowledge([(ended.launch_id, 1)])]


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
    session.receive(update(TaskState.FAILED, first, 1))
    assert states(session) == [TaskState.FAILED]
    launch_without_reply(session)
    reconnect(session)
    assert states(session) == [TaskState.UNKNOWN]
    receive(session, update(TaskState.FAILED, first, 1), update(TaskState.FAILED, first))
    assert (answer_all(session), states(session)) == ([], [])
    assert answer_all(session, otherwise=LOST) == [
        calls.Acknowledge([(first, 1)]),
        calls.Reconcile(expected=[calls.ExpectedTask("t", "a")]),
    ]
    assert states(session) == [TaskState.DROPPED]


@pytest.mark.parametrize(
    ("started", "answer", "ending"),
    [(False, LOST, TaskState.DROPPED), (True, LOST, TaskState.GONE), (False, REMOVED, TaskState.GONE)],
)
def test_only_a_task_that_cannot_have_run_is_dropped(session, started, answer, ending):
    launch = launched(session)
    if started:
        session.receive(update(TaskState.RUNNING, launch, 1))
        states(session)
    assert calls.Reconcile(expected=[calls.ExpectedTask("t", "a", launch)]) in reconnect(session)
    receive(session, verdict(UNREACHABLE, launch), verdict(answer, launch), verdict(answer, launch))
    assert states(session) == [TaskState.UNKNOWN, TaskState.UNREACHABLE, ending]


def test_a_predecessors_task_that_was_only_seen_unreachable_is_not_dropped(session):
    reconnect(session, [verdict(UNREACHABLE, "launch")])
    reconnect(session, otherwise=LOST)
    assert states(session) == [TaskState.UNREACHABLE, TaskState.GONE]


def test_a_numbered_loss_is_not_turned_into_a_drop(session):
    launch = launched(session)
    reconnect(session)
    session.receive(update(TaskState.GONE, launch, 1, TaskReason.AGENT_LOST_TASK))
    assert states(session) == [TaskState.UNKNOWN, TaskState.GONE]


def test_each_absence_and_return_is_shown_once_and_repeats_the_kill(session):
    launch = launched(session)
    running = update(TaskState.RUNNING, launch, 1)
    receive(session, running, verdict(UNREACHABLE, launch))
    session.kill(calls.Kill("t"))
    reconnect(session, [running, verdict(UNREACHABLE, launch)])
    session.receive(TaskUpdate("t", TaskState.UNKNOWN, reason=TaskReason.AGENT_AWAITED))
    answer_all(session, otherwise=UNREACHABLE)
    receive(session, update(TaskState.RUNNING, launch), update(TaskState.RUNNING, launch))
    assert kills(answer_all(session)) == [launch]
    session.receive(verdict(UNREACHABLE, launch))
    assert states(session) == [TaskState.RUNNING, TaskState.UNREACHABLE] * 2


def test_a_refused_kill_is_not_repeated(session):
    launch = launched(session)
    session.kill(calls.Kill("t"))
    refuse_all(session)
    assert kills(reconnect(session, [update(TaskState.RUNNING, launch)])) == []


def test_a_launch_in_doubt_counts_against_the_entry_of_its_shape_until_it_is_dropped(session):
    session.accept([offered(session, small=1, large=1)], [TaskSpec("t", "true", LARGE)], None)
    assert counts(reconnect(session)) == [{"small": 5, "large": 4}]
    session.receive(verdict(LOST))
    assert counts(answer_all(session)) == [{"small": 5, "large": 5}]


def test_a_dropped_launch_leaves_a_later_request_alone(session):
    session.accept([offered(session, small=1)], [TaskSpec("t", "true")], None)
    session.request(None, [Demand("small", SMALL, 2)])
    assert counts(reconnect(session, otherwise=LOST))[-1] == {"small": 2}
    assert states(session) == [TaskState.DROPPED]
    assert counts(reconnect(session)) == [{"small": 2}]


def test_a_late_verdict_on_a_dropped_launch_spares_the_next_under_its_id(session):
    launch_without_reply(session)
    reconnect(session, otherwise=LOST)
    assert states(session) == [TaskState.DROPPED]
    launched(session)
    session.receive(verdict(LOST))
    assert states(session) == []


def test_a_lost_request_is_repeated_less_the_launches_that_followed_it(session):
    offer = offered(session, small=1)
    call = session.request(None, [Demand("small", SMALL, 9)])
    session.accept([offer], [TaskSpec("t", "true")], None)
    assert counts(reconnect(session, [update(TaskState.RUNNING, "launch")]))[-1] == {"small": 8}
    assert call in session.take_finished()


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
    call = session.teardown()
    session.stream_lost()
    session.stream_opened()
    session.receive(Reply(session.take_outgoing()[0][0], EvenhandError(ErrorCode.REMOVED, "removed")))
    assert call in session.take_finished()
    assert (session.ended, session.error, call.error) == (True, None, None)


def test_each_unread_drop_of_one_id_is_shown(session):
    offer = offered(session)
    reconnect(session)
    for _ in range(2):
        session.accept([offer], [TaskSpec("t", "true", SMALL)], None)
    assert states(session) == [TaskState.DROPPED] * 2


@pytest.mark.parametrize("given_up_by", ["framework", "master"])
def test_a_launch_that_was_given_up_before_it_had_a_name_is_killed_unseen_when_it_appears(session, given_up_by):
    launch_without_reply(session)
    reconnect(session)
    if given_up_by == "framework":
        session.abandon("t")
    else:
        session.receive(verdict(REMOVED))
    assert (kills(answer_all(session)), states(session)) == ([], [TaskState.UNKNOWN, TaskState.GONE])
    launched(session)
    session.receive(update(TaskState.RUNNING, "old", 1))
    assert kills(answer_all(session)) == ["old"]
    session.receive(update(TaskState.KILLED, "old", 2))
    assert states(session) == []
    assert calls.Acknowledge([("old", 2)]) in answer_all(session)


def test_a_predecessors_launch_under_an_id_that_is_in_use_again_has_its_own_history(session):
    launched(session)
    receive(session, *[update(TaskState.RUNNING, "old", 1, agent_id="b")] * 2)
    receive(session, *[update(TaskState.FINISHED, "old", 2, agent_id="b")] * 2)
    assert states(session) == [TaskState.RUNNING, TaskState.FINISHED]


def test_the_sessions_own_calls_outlast_the_rate_limit(session):
    launch = launched(session)
    session.receive(update(TaskState.RUNNING, launch, 1))
    session.kill(calls.Kill("t"))
    answer_all(session)
    states(session)
    session.stream_lost()
    session.stream_opened()
    (subscription, _), *own = session.take_outgoing()
    session.receive(Reply(subscription, framework_id="f"))
    receive(session, *(Reply(call_id, EvenhandError(ErrorCode.OVERLOADED, "no")) for call_id, _ in own))
    assert [type(call) for _, call in own] == [calls.Acknowledge, calls.RequestResources, calls.Reconcile, calls.Kill]
    assert (session.has_postponed, session.has_outgoing, session.all_answered) == (True, False, False)
    session.retry_postponed()
    assert refuse_all(session) == [call for _, call in own]
    session.retry_postponed()
    assert answer_all(session)[:4] == [call for _, call in own]
    assert session.all_answered


def test_a_postponed_acknowledgement_precedes_the_launch_that_reuses_its_id(session):
    session.receive(update(TaskState.FAILED, launched(session), 1))
    states(session)
    refuse_all(session)
    launch_without_reply(session)
    assert [type(call) for call in answer_all(session)] == [calls.Acknowledge, calls.Accept]


def test_a_postponed_refund_is_not_undone_by_the_masters_older_counts(session):
    launch_without_reply(session, small=1)
    reconnect(session)
    session.receive(verdict(LOST))
    session.accept([offered(session, small=1)], [TaskSpec("u", "true", SMALL)], None)
    (restatement, _), (accept, _) = session.take_outgoing()
    session.receive(Reply(restatement, EvenhandError(ErrorCode.OVERLOADED, "no")))
    session.receive(Reply(accept, launches=[LaunchResult("u", "launch")], demand=[DemandStatus("small", 3, 3)]))
    session.retry_postponed()
    assert counts(answer_all(session)) == [{"small": 4, "large": 5}]


def test_the_call_for_classic_offers_outlasts_the_rate_limit():
    session = Session(FrameworkSpec("test"), "", "instance", lambda: 0.0)
    reconnect(session)
    session.next_event()
    refuse_all(session)
    session.retry_postponed()
    assert answer_all(session) == [calls.Unsuppress(["*"])]


@pytest.mark.parametrize("code", ["NOT_LEADER", "NOT_STORED", "OVERLOADED", "UNAVAILABLE"])
def test_a_transient_refusal_of_a_resubscription_costs_only_the_stream(session, code):
    session.stream_lost()
    call = session.request(None, [])
    session.stream_opened()
    with pytest.raises(EvenhandError):
        refuse_all(session, ErrorCode[code])
    assert reconnect(session)[0].term == TERM
    assert (session.connected, call.result) == (True, [])


@pytest.mark.parametrize("code", [ErrorCode.UNAUTHENTICATED, ErrorCode.FORBIDDEN])
@pytest.mark.parametrize("way", ["event", "status"])
def test_losing_access_ends_the_session(session, code, way):
    error = EvenhandError(code, "no")
    if way == "event":
        session.receive(Closed(error))
    else:
        session.stream_lost(error)
    assert (session.ended, session.error) == (True, error)


def waiting(entry_id, kind=ReasonKind.CLUSTER_FULL):
    return Waiting("f", "*", Demand(entry_id, SMALL, 5), [Reason(kind)])


def unread_reasons(session):
    return [event for event in iter(session.next_event, None) if isinstance(event, Waiting)]


def test_only_the_newest_reason_of_each_entry_is_kept(session):
    receive(session, waiting("small"), waiting("large"), waiting("small", ReasonKind.LIMIT))
    assert unread_reasons(session) == [waiting("large"), waiting("small", ReasonKind.LIMIT)]


@pytest.mark.parametrize(
    ("happen", "left"),
    [
        (lambda session: offered(session, small=1), ["large"]),
        (lambda session: session.request(None, [Demand("small", SMALL, 1)]), ["small"]),
        (lambda session: session.request(None, [Demand("small", SMALL, 0), Demand("large", LARGE)]), ["large"]),
        (lambda session: session.update(FrameworkSpec("test", ["other"])), []),
        (reconnect, []),
    ],
)
def test_a_reason_that_went_stale_unread_is_dropped(session, happen, left):
    receive(session, waiting("small"), waiting("large"))
    happen(session)
    answer_all(session)
    assert unread_reasons(session) == list(map(waiting, left))


@pytest.mark.parametrize(
    ("first", "second", "shown"),
    [
        ((["a", "b"], ["c", "d"]), (["c", "e"], ["a", "f"]), (("b", "e"), ("d", "f"))),
        ((["a", "b"], [], True), (["c"], ["a"]), (("b", "c"), (), True)),
        ((["a"], ["b"]), (("c",), (), True), (("c",), (), True)),
    ],
)
def test_unread_changes_to_a_shard_become_one(session, first, second, shown):
    other = ShardChanged("other", 9, ("z",), ())
    receive(session, other, ShardChanged("quick", 1, *first), ShardChanged("quick", 2, *second))
    assert list(iter(session.next_event, None)) == [other, ShardChanged("quick", 2, *shown)]
