"""Replacing launches and health, in the session and then with real processes."""

import dataclasses

import pytest

from evenhand.client import Framework
from evenhand.client.session import Session
from evenhand.model import (
    Demand,
    ErrorCode,
    EvenhandError,
    FrameworkSpec,
    HealthCheck,
    Offer,
    Resources,
    TaskReason,
    TaskSpec,
    TaskState,
    TaskUpdate,
    calls,
)
from tests.client.rig import events_until, wait_for_file
from tests.client.test_session import LOST, SMALL, answer_all, counts, offered, receive, reconnect, update

OLD = TaskUpdate("old", TaskState.RUNNING, "launch-old", 1, "a")
NEW = TaskSpec("t", "true", SMALL)


def connected(*known):
    session = Session(FrameworkSpec("f"), "f" if known else "", "run", lambda: 0.0)
    for last in known:
        session.inherit(last)
    session.stream_opened()
    answer_all(session, [dataclasses.replace(last, sequence=0) for last in known])
    return session


def running(sequence, healthy, time):
    return dataclasses.replace(update(TaskState.RUNNING, "x", sequence), healthy=healthy, time=time)


def shown(session):
    return [event for event in iter(session.next_event, None) if isinstance(event, TaskUpdate)]


def test_without_a_master_a_replacement_is_dropped_at_once_and_never_sent():
    session = connected()
    session.stream_lost()
    [result] = session.replace(OLD, NEW, ()).result
    assert result.error.code is ErrorCode.UNAVAILABLE
    assert [(each.state, each.reason) for each in shown(session)] == [
        (TaskState.DROPPED, TaskReason.NOTHING_TO_REPLACE)
    ]
    assert not [call for call in reconnect(session) if isinstance(call, calls.Accept)]


def test_a_replacement_whose_reply_was_lost_is_asked_about_on_the_old_tasks_agent():
    session = connected()
    session.replace(OLD, NEW, ())
    [(_, call)] = session.take_outgoing()
    assert (call.offer_ids, call.tasks[0].replaces) == ([], "launch-old")
    assert calls.Reconcile(expected=[calls.ExpectedTask("t", "a")]) in reconnect(session, otherwise=LOST)
    assert [each.state for each in shown(session)] == [TaskState.DROPPED]


def test_only_a_replacement_with_an_offer_lowers_the_demand():
    session = connected()
    session.request(None, [Demand("growth", SMALL, 2)])
    session.replace(OLD, TaskSpec("u", "true", SMALL, demand_id="growth"), ())
    session.replace(OLD, NEW, [offered(session, growth=1)])
    answer_all(session)
    assert counts(reconnect(session)) == [{"growth": 1}]


def test_each_verdict_is_shown_once():
    session = connected()
    changes = [running(1, None, 1), running(2, True, 2), running(3, False, 3)]
    receive(session, *changes, changes[1], changes[2], running(0, False, 3))
    assert shown(session) == changes


def test_a_verdict_that_follows_a_reconciliation_is_news_unless_it_is_the_same():
    session = connected()
    receive(session, running(0, True, 2), running(2, True, 2), running(0, False, 3), running(4, True, 4))
    assert [each.time for each in shown(session)] == [2, 3, 4]


@pytest.mark.parametrize(("answer", "is_news"), [((True, 2), False), ((False, 3), True), ((True, 4), True)])
def test_a_successor_hears_of_a_change_in_health_since_what_it_knows(answer, is_news):
    session = connected(running(2, True, 2))
    session.receive(running(0, *answer))
    assert shown(session) == [running(0, *answer)] * is_news


def test_unread_verdicts_are_bounded_and_all_acknowledged():
    session = connected()
    receive(session, *(running(number, number % 2 == 0, number) for number in range(1, 1001)))
    assert [each.sequence for each in shown(session)] == list(range(969, 1001))
    assert calls.Acknowledge([("x", 1000)]) in answer_all(session)


async def test_a_task_is_updated_and_restarted_in_place_on_a_full_agent(rig, tmp_path):
    shape = Resources.of(cpus=1, mem=64)
    await rig.add_agent("cpus:1;mem:64;ports:[31999-31999]")

    def version(name):
        command = f"touch {name}; {wait_for_file(name + '.crash')}; exit 1"
        health = HealthCheck(f"test -e {name}", interval_seconds=0.05, failures=1000)
        return TaskSpec(name, command, shape, ports=1, health=health, cwd=str(tmp_path), keep_room_seconds=60)

    async def until(condition):
        events = await events_until(framework, lambda event: isinstance(event, TaskUpdate) and condition(event))
        return [event for event in events if isinstance(event, TaskUpdate)]

    async with Framework("f", master=rig.config) as framework:
        await framework.request([Demand("web", shape, 1, ports=1)])
        offer = (await events_until(framework, lambda event: isinstance(event, Offer)))[-1]
        await framework.accept(offer, [version("v1")])
        healthy = (await until(lambda each: each.healthy))[-1]
        with pytest.raises(EvenhandError, match=r"old\.launch_id: must not be empty"):
            await framework.replace(dataclasses.replace(healthy, launch_id=""), version("v2"))

        assert list((await framework.replace(healthy, version("v2"))).resources.ports) == [31999]
        steps = [(each.task_id, each.state.value, each.reason) for each in await until(lambda each: each.healthy)]
        assert steps[1:3] == [("v1", "killed", TaskReason.REPLACED), ("v2", "running", TaskReason.NONE)]

        (tmp_path / "v2.crash").touch()
        crashed = (await until(lambda each: each.state is TaskState.FAILED))[-1]
        assert (await framework.replace(crashed, version("v3"))).error is None
        assert (await until(lambda each: each.healthy))[-1].task_id == "v3"
