"""A gang's offer in the SDK: first with a scripted master, then with a real one."""

import asyncio

import pytest

from evenhand.client import Framework
from evenhand.client.session import Session
from evenhand.model import (
    Demand,
    EvenhandError,
    FrameworkSpec,
    GangPlace,
    Offer,
    Rescinded,
    Resources,
    TaskReason,
    TaskSpec,
    TaskState,
    TaskUpdate,
    calls,
)
from tests.client.rig import events_until
from tests.client.test_framework import in_state, next_offer
from tests.client.test_session import answer_all, counts, reconnect, refuse_all, states
from tests.waiting import eventually

SHAPE = Resources.of(cpus=1, mem=64)
GANG = Demand("gang", SHAPE, 3, gang=True)
TASKS = [TaskSpec(f"t{rank}", "sleep 600", SHAPE) for rank in range(3)]
PLACES = [GangPlace("a", "a", 2), GangPlace("b", "b", 1)]
OFFER = Offer("o", "a", "a", "*", SHAPE + SHAPE, {}, {}, {"gang": 3}, gang=PLACES)
AWAITED = [
    TaskUpdate(task.id, TaskState.UNKNOWN, agent_id=agent_id, reason=TaskReason.AGENT_AWAITED)
    for task, agent_id in zip(TASKS, "aab", strict=True)
]


@pytest.fixture
def session():
    session = Session(FrameworkSpec("test"), "", "instance", lambda: 0.0)
    session.stream_opened()
    session.request(None, [GANG])
    answer_all(session)
    session.receive(OFFER)
    assert session.next_event() == OFFER
    return session


def lose_reply(session):
    """Returns the calls on the next stream, whose master still awaits the agents."""
    session.accept([OFFER], TASKS, None)
    session.take_outgoing()
    sent = reconnect(session, AWAITED)
    assert states(session) == [TaskState.UNKNOWN] * 3
    return sent


def never_arrived(task_id, agent_id):
    return TaskUpdate(task_id, TaskState.GONE, agent_id=agent_id, reason=TaskReason.AGENT_LOST_TASK)


@pytest.mark.parametrize("tasks", [TASKS[:2], [*TASKS, TaskSpec("extra", "true")]])
def test_another_number_of_tasks_is_refused_and_leaves_the_offer(session, tasks):
    with pytest.raises(EvenhandError, match="a gang of 3"):
        session.accept([OFFER], tasks, None)
    assert session.take_outgoing() == []
    call = session.accept([OFFER], TASKS, None)
    answer_all(session)
    assert [bool(launch.launch_id) for launch in call.result] == [True] * 3


def test_a_rescinded_gang_is_dropped_whole_and_still_wanted(session):
    session.receive(Rescinded("o", "too slow"))
    session.accept([OFFER], TASKS, None)
    assert states(session) == [TaskState.DROPPED] * 3
    assert counts(reconnect(session)) == [{"gang": 3}]


def test_a_refused_call_leaves_the_gang_wanted(session):
    session.accept([OFFER], TASKS, None)
    refuse_all(session)
    assert counts(reconnect(session)) == [{"gang": 3}]


def test_after_a_lost_reply_each_task_is_looked_for_on_its_own_agent(session):
    sent = lose_reply(session)
    asked = {
        (task.task_id, task.agent_id) for call in sent if isinstance(call, calls.Reconcile) for task in call.expected
    }
    assert asked == {("t0", "a"), ("t1", "a"), ("t2", "b")}
    assert counts(sent) == [{"gang": 0}]


def test_a_gang_whose_launches_were_all_lost_is_stated_again_only_whole(session):
    lose_reply(session)
    stated = []
    for task_id, agent_id in [("t0", "a"), ("t1", "a"), ("t2", "b")]:
        session.receive(never_arrived(task_id, agent_id))
        stated += counts(answer_all(session))
    assert states(session) == [TaskState.DROPPED] * 3
    assert stated == [{"gang": 0}, {"gang": 0}, {"gang": 3}]


def test_a_gang_that_was_launched_in_part_is_not_stated_as_a_smaller_one(session):
    lose_reply(session)
    running = [TaskUpdate(f"t{rank}", TaskState.RUNNING, f"launch-{rank}", agent_id="a") for rank in range(2)]
    for update in [*running, never_arrived("t2", "b")]:
        session.receive(update)
    assert states(session) == [TaskState.RUNNING, TaskState.RUNNING, TaskState.DROPPED]
    assert {each["gang"] for each in counts(answer_all(session, running) + reconnect(session, running))} == {0}


@pytest.mark.parametrize("lost", ["calls", "events"])
async def test_a_stream_that_breaks_in_a_launch_gives_one_whole_gang(rig, lost):
    for _ in range(2):
        await rig.add_agent("cpus:2;mem:1024")
    async with Framework("trainer", master=rig.proxied) as framework:
        await framework.request([GANG])
        offer = await next_offer(framework)
        assert offer.entries == {"gang": 3} and sorted(place.tasks for place in offer.gang) == [1, 2]
        rig.proxy.lost.add(lost)
        accepting = asyncio.create_task(framework.accept(offer, TASKS))
        await (rig.running_tasks(3) if lost == "events" else asyncio.sleep(0))
        rig.proxy.cut()
        assert not any(result.launch_id for result in await accepting)
        if lost == "calls":
            for _ in TASKS:
                await events_until(framework, in_state(TaskState.DROPPED))
            offer = await next_offer(framework)
            assert offer.entries == {"gang": 3}
            await framework.accept(offer, TASKS)
        for _ in TASKS:
            await events_until(framework, in_state(TaskState.RUNNING))
        await eventually(lambda: framework.connected)
        assert len(await rig.ask("list_tasks", include_ended=True)) == 3
        (status,) = await rig.ask("list_frameworks")
        assert not any(entry.status.count for role in status.demand for entry in role.entries)
