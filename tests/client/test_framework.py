import asyncio
import itertools
import socket

import pytest

from evenhand.client import ConnectionChanged, Framework, link
from evenhand.model import (
    Demand,
    DrainNotice,
    ErrorCode,
    EvenhandError,
    Offer,
    Rescinded,
    Resources,
    TaskSpec,
    TaskState,
    TaskUpdate,
)
from tests.client.rig import events_until, wait_for_file
from tests.waiting import eventually

SHAPE = Resources.of(cpus=1, mem=64)


def in_state(state):
    return lambda event: isinstance(event, TaskUpdate) and event.state is state


def states(events):
    return [event.state for event in events if isinstance(event, TaskUpdate)]


async def next_offer(framework):
    return (await events_until(framework, lambda event: isinstance(event, Offer)))[-1]


async def start_task(framework, command="sleep 600"):
    await framework.request([Demand("work", SHAPE, 1)])
    (launch,) = await framework.accept(await next_offer(framework), [TaskSpec("t", command)])
    await events_until(framework, in_state(TaskState.RUNNING))
    return launch


async def standing(rig):
    """By role: whether it is suppressed, and its counts."""
    (framework,) = await rig.ask("list_frameworks")
    return {
        role.role: (role.suppressed, role.entries and {entry.id: entry.count for entry, _ in role.entries})
        for role in framework.demand
    }


@pytest.fixture(autouse=True)
async def agent(rig):
    return await rig.add_agent()


async def test_a_framework_that_asks_first_gets_no_classic_offer_in_any_role(rig):
    async with Framework("f", roles=["a", "b"], master=rig.proxy.address) as framework:
        assert await rig.ask("list_offers") == []
        await framework.request([Demand("work", SHAPE, 2)], role="a")
        assert (await anext(framework)).entries == {"work": 2}
        await framework.update(roles=["a", "b", "c"])
        rig.proxy.cut()
        assert (await next_offer(framework)).entries == {"work": 2}
        assert await standing(rig) == {"a": (False, {"work": 2}), "b": (True, None), "c": (True, None)}


async def test_a_framework_that_just_reads_gets_classic_offers_and_controls_its_filters(rig):
    async with Framework("f", master=rig.address) as framework:
        offer = await anext(framework)
        assert (offer.entries, offer.resources.amount("cpus")) == ({}, 4)
        await framework.decline(offer, refuse_seconds=3600)
        await framework.suppress()
        await framework.clear_filters()
        assert await rig.ask("list_offers") == []
        await framework.unsuppress()
        await framework.decline(await next_offer(framework), refuse_seconds=3600)
        await framework.revive()
        assert (await next_offer(framework)).agent_id == "agent-1"


async def test_min_offer_passes_over_small_agents(rig):
    await rig.add_agent("cpus:8;mem:1024")
    async with Framework("f", master=rig.address, min_offer=[Resources.of(cpus=6)]) as framework:
        await next_offer(framework)
        assert [status.offer.agent_id for status in await rig.ask("list_offers")] == ["agent-2"]


async def test_leaving_kills_the_tasks_even_after_an_exception(rig):
    with pytest.raises(ZeroDivisionError):
        async with Framework("f", master=rig.address) as framework:
            await start_task(framework)
            raise ZeroDivisionError
    assert await rig.wait_until_idle()


async def test_teardown_ends_the_loop_and_further_calls(rig):
    async with Framework("f", master=rig.address) as framework:
        await framework.teardown()
        assert [event async for event in framework] == []
        with pytest.raises(EvenhandError, match="has left"):
            await framework.revive()


async def test_an_update_is_delivered_to_a_successor_until_it_has_been_handled(rig):
    with pytest.raises(ZeroDivisionError):
        async with Framework("f", master=rig.address, keep_tasks=True) as first:
            await start_task(first)
            await first.kill("t")
            await events_until(first, in_state(TaskState.KILLED))
            raise ZeroDivisionError
    async with Framework("f", master=rig.address, framework_id=first.id, keep_tasks=True) as second:
        assert states(await events_until(second, in_state(TaskState.KILLED))) == [TaskState.KILLED]
    async with Framework("f", master=rig.address, framework_id=first.id) as third:
        assert await third.reconcile() == []


async def test_a_successor_learns_of_running_tasks_and_fences_its_predecessor(rig):
    async with Framework("f", master=rig.address) as first:
        launch = await start_task(first)
        async with Framework("f", master=rig.address, framework_id=first.id) as second:
            assert (await events_until(second, in_state(TaskState.RUNNING)))[-1].launch_id == launch.launch_id
            with pytest.raises(EvenhandError) as failure:
                await anext(first)
            assert failure.value.code is ErrorCode.REPLACED


async def test_removal_by_an_operator_is_final(rig):
    async with Framework("f", master=rig.proxy.address) as framework:
        rig.proxy.cut(refuse=True)
        await rig.ask("teardown_framework", framework.id)
        rig.proxy.refusing = False
        with pytest.raises(EvenhandError) as failure:
            await events_until(framework, lambda event: False)
        assert failure.value.code is ErrorCode.REMOVED


async def test_the_first_connection_fails_if_no_master_answers():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(EvenhandError, match=f"no master answers at {address}"):
            async with Framework("f", master=address):
                pass


async def test_wrong_calls_name_the_field_and_leave_the_offer_usable(rig):
    async with Framework("f", roles=["a", "b"], master=rig.address) as framework:
        await framework.request([Demand("work", SHAPE, 1)], role="a")
        offer, task = await next_offer(framework), TaskSpec("t", "true")
        for field, call in [
            ("role", framework.request([])),
            ("role", framework.request([], role="c")),
            ("entries", framework.request(Demand("x"), role="a")),
            ("entries[1].id", framework.request([Demand("x"), Demand("x")], role="a")),
            ("roles", framework.suppress("a")),
            ("roles[0]", framework.revive(["c"])),
            ("offers", framework.decline(offer.id)),
            ("refuse_seconds", framework.decline(offer, refuse_seconds=-1)),
            ("refuse_seconds", framework.decline(offer, refuse_seconds="5")),
            ("tasks[1].id", framework.accept(offer, [task, task])),
            ("name", framework.update(name="")),
        ]:
            with pytest.raises(EvenhandError) as refusal:
                await call
            assert refusal.value.field == field
        assert (await framework.accept(offer, [task]))[0].launch_id


async def test_a_launch_that_does_not_fit_ends_in_error_and_keeps_its_demand(rig):
    async with Framework("f", master=rig.proxy.address) as framework:
        await framework.request([Demand("work", SHAPE, 1)])
        (launch,) = await framework.accept(await next_offer(framework), [TaskSpec("t", "true", Resources.of(cpus=3))])
        assert launch.error.code is ErrorCode.DOES_NOT_FIT
        await events_until(framework, in_state(TaskState.ERROR))
        rig.proxy.cut()
        await events_until(framework, lambda event: event == ConnectionChanged(True))
        assert (await next_offer(framework)).entries == {"work": 1}


async def test_calls_of_one_turn_share_a_message_unless_it_would_be_too_large(rig, monkeypatch):
    batches, write_calls = [], link.write_calls
    monkeypatch.setattr(link, "write_calls", lambda calls: batches.append(len(calls)) or write_calls(calls))
    async with Framework("f", master=rig.address) as framework:
        await asyncio.gather(*(framework.clear_filters() for _ in range(300)))
        assert batches == [1, 300]
        monkeypatch.setattr(link, "MAX_MESSAGE_BYTES", 200)
        calls = [framework.clear_filters() for _ in range(50)]
        *results, refusal = await asyncio.gather(*calls, framework.kill("x" * 250), return_exceptions=True)
        assert results == [None] * 50
        assert "the maximum is 200" in str(refusal)


async def test_reconcile_returns_answers_and_a_drain_is_announced(rig):
    async with Framework("f", master=rig.address) as framework:
        await start_task(framework)
        assert states(await framework.reconcile(["t", "other"])) == [TaskState.RUNNING, TaskState.UNKNOWN]
        await rig.ask("drain_agent", "agent-1")
        seen = await events_until(framework, lambda event: isinstance(event, DrainNotice))
        assert states(seen) == [TaskState.UNKNOWN]


async def test_overlapping_reconciliations_each_get_their_own_answers(rig):
    async with Framework("f", master=rig.proxy.address) as framework:
        await start_task(framework)
        rig.proxy.cut()
        asked = [["other"], None, ["t", "third"]]
        answers = await asyncio.gather(*map(framework.reconcile, asked))
        assert [[update.task_id for update in each] for each in answers] == [["other"], ["t"], ["t", "third"]]
        await framework.kill("t")
        seen = await events_until(framework, in_state(TaskState.KILLED))
        about_the_task = [event for event in seen if getattr(event, "task_id", "") == "t"]
        assert states(about_the_task) == [TaskState.KILLING, TaskState.KILLED]


async def test_offers_die_with_their_stream_and_other_calls_wait_for_the_next(rig):
    async with Framework("f", master=rig.proxy.address) as framework:
        await framework.request([Demand("work", SHAPE, 1)])
        offer = await next_offer(framework)
        rig.proxy.cut(refuse=True)
        seen = await events_until(framework, lambda event: isinstance(event, Rescinded))
        assert (seen[0], seen[1].offer_id, framework.connected) == (ConnectionChanged(False), offer.id, False)
        (launch,) = await framework.accept(offer, [TaskSpec("t", "true")])
        assert launch.error.code is ErrorCode.OFFER_GONE
        assert (await anext(framework)).state is TaskState.DROPPED
        waiting = asyncio.gather(framework.request([Demand("work", SHAPE, 3)]), framework.suppress())
        rig.proxy.refusing = False
        await waiting
        assert await standing(rig) == {"*": (True, {"work": 3})}


async def test_remaining_demand_and_suppression_are_restated_to_a_new_master(rig):
    async with Framework("f", master=rig.address) as framework:
        await framework.request([Demand("work", SHAPE, 7)])
        offer = await next_offer(framework)
        await framework.suppress()
        await framework.accept(offer, [TaskSpec(f"t{index}", "true") for index in range(3)])
        await rig.restart_master()
        await events_until(framework, lambda event: event == ConnectionChanged(True))
        await framework.clear_filters()
        assert await standing(rig) == {"*": (True, {"work": 4})}


@pytest.mark.parametrize("restart", [False, True])
async def test_a_launch_whose_reply_was_lost_runs_once(rig, restart):
    async with Framework("f", master=rig.proxy.address) as framework:
        await framework.request([Demand("work", SHAPE, 1)])
        offer = await next_offer(framework)
        rig.proxy.lost.add("events")
        accepting = asyncio.create_task(framework.accept(offer, [TaskSpec("t", wait_for_file(rig.folder / "go"))]))
        await rig.running_tasks()
        rig.proxy.cut(refuse=restart)
        (launch,) = await accepting
        assert (launch.launch_id, launch.error) == ("", None)
        if restart:
            rig.agent_proxy.refusing = True
            await rig.restart_master()
            rig.proxy.refusing = False
            await events_until(framework, in_state(TaskState.UNKNOWN))
            rig.agent_proxy.refusing = False
        seen = await events_until(framework, in_state(TaskState.RUNNING))
        assert await standing(rig) == {"*": (False, {"work": 0})}
        (rig.folder / "go").touch()
        seen += await events_until(framework, in_state(TaskState.FINISHED))
        assert states(seen) == [TaskState.RUNNING, TaskState.FINISHED]


async def test_a_launch_that_never_arrived_is_dropped_and_offered_again(rig):
    async with Framework("f", master=rig.proxy.address) as framework:
        await framework.request([Demand("work", SHAPE, 1)])
        offer = await next_offer(framework)
        rig.proxy.lost.add("calls")
        asyncio.get_running_loop().call_soon(rig.proxy.cut)
        await framework.accept(offer, [TaskSpec("t", "true")])
        await events_until(framework, in_state(TaskState.DROPPED))
        assert await rig.ask("list_tasks", include_ended=True) == []
        await framework.accept(await next_offer(framework), [TaskSpec("t", "true")])
        assert states(await events_until(framework, in_state(TaskState.FINISHED)))[-1] is TaskState.FINISHED


async def test_a_launch_that_died_with_the_master_is_dropped(rig):
    async with Framework("f", master=rig.address) as framework:
        await framework.request([Demand("work", SHAPE, 1)])
        offer = await next_offer(framework)
        rig.agent_proxy.lost.add("events")
        assert (await framework.accept(offer, [TaskSpec("t", "true")]))[0].launch_id
        await rig.stop_master()
        rig.agent_proxy.cut()
        await rig.start_master()
        assert TaskState.RUNNING not in states(await events_until(framework, in_state(TaskState.DROPPED)))


async def test_a_kill_reaches_a_task_whose_agent_was_not_back_yet(rig):
    async with Framework("f", master=rig.address) as framework:
        await start_task(framework)
        rig.agent_proxy.refusing = True
        await rig.restart_master()
        await events_until(framework, in_state(TaskState.UNKNOWN))
        await framework.kill("t")
        rig.agent_proxy.refusing = False
        seen = await events_until(framework, in_state(TaskState.KILLED))
        assert states(seen) == [TaskState.RUNNING, TaskState.KILLING, TaskState.KILLED]


async def test_every_task_runs_once_however_often_the_stream_is_cut(rig):
    names = [f"t{index}" for index in range(24)]
    waiting, finished, log = list(names), [], rig.folder / "log"
    async with Framework("f", master=rig.proxy.address) as framework:
        await framework.request([Demand("work", SHAPE, len(waiting))])
        accepts = 0
        while len(finished) < len(names):
            (event,) = await events_until(framework, lambda event: True)
            if isinstance(event, Offer):
                now, waiting = waiting[: event.entries["work"]], waiting[event.entries["work"] :]
                assert len(now) == event.entries["work"]
                if (accepts := accepts + 1) % 2:
                    asyncio.get_running_loop().call_later(accepts % 3 / 1000, rig.proxy.cut)
                await framework.accept(event, [TaskSpec(name, f"echo {name} >> {log}") for name in now])
            elif in_state(TaskState.DROPPED)(event):
                waiting.append(event.task_id)
            elif in_state(TaskState.FINISHED)(event):
                finished.append(event.task_id)
    assert sorted(finished) == sorted(log.read_text().split()) == sorted(names)


async def test_a_predecessor_that_was_cut_off_does_not_evict_its_successor(rig):
    async with Framework("f", master=rig.proxy.address) as first:
        rig.proxy.cut(refuse=True)
        async with Framework("f", master=rig.address, framework_id=first.id) as second:
            rig.proxy.refusing = False
            with pytest.raises(EvenhandError) as failure:
                await events_until(first, lambda event: event == ConnectionChanged(True))
            assert failure.value.code is ErrorCode.REPLACED
            await start_task(second)


async def test_an_abandoned_task_frees_its_id_and_is_killed_when_it_reappears(rig):
    async with Framework("f", master=rig.address) as framework:
        first = await start_task(framework)
        rig.agent_proxy.refusing = True
        await rig.restart_master()
        await events_until(framework, in_state(TaskState.UNKNOWN))
        framework.abandon("t")
        await events_until(framework, in_state(TaskState.GONE))
        await rig.add_agent(master=rig.address)
        second = await start_task(framework)
        rig.agent_proxy.refusing = False

        async def settled():
            tasks = await rig.ask("list_tasks", include_ended=True)
            found = {task.update.launch_id: task.update.state for task in tasks}
            return found == {first.launch_id: TaskState.KILLED, second.launch_id: TaskState.RUNNING}

        await eventually(settled)


async def test_looking_for_an_absent_agent_backs_off(rig, monkeypatch):
    pauses, delays = [], link.delays

    def noted(*longest):
        pauses.extend(itertools.islice(delays(*longest), 20))
        return delays(*longest)

    monkeypatch.setattr(link, "delays", noted)
    async with Framework("f", master=rig.address) as framework:
        await start_task(framework)
        rig.agent_proxy.refusing = True
        await rig.restart_master()
        await events_until(framework, in_state(TaskState.UNKNOWN))
        await eventually(lambda: max(pauses) > 10)


@pytest.mark.parametrize("seconds", ["60", None])
async def test_seconds_must_be_a_number(rig, seconds):
    with pytest.raises(EvenhandError) as refusal:
        Framework("f", master=rig.address, failover_seconds=seconds)
    assert refusal.value.field == "failover_seconds"
