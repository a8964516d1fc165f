import asyncio
import dataclasses
import socket

import pytest

from evenhand.client import ClientConfig, ConnectionChanged, Framework, Operator, framework_stream
from evenhand.model import (
    Demand,
    DrainNotice,
    ErrorCode,
    EvenhandError,
    Offer,
    Principal,
    Rescinded,
    Resources,
    TaskReason,
    TaskSpec,
    TaskState,
    TaskUpdate,
    TokenKind,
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
    async with Framework("f", roles=["a", "b"], master=rig.proxied) as framework:
        assert await rig.ask("list_offers") == []
        await framework.request([Demand("work", SHAPE, 2)], role="a")
        assert (await anext(framework)).entries == {"work": 2}
        await framework.update(roles=["a", "b", "c"])
        rig.proxy.cut()
        assert (await next_offer(framework)).entries == {"work": 2}
        assert await standing(rig) == {"a": (False, {"work": 2}), "b": (True, None), "c": (True, None)}


async def test_a_framework_that_just_reads_gets_classic_offers_and_controls_its_filters(rig):
    async with Framework("f", master=rig.config) as framework:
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
    async with Framework("f", master=rig.config, min_offer=[Resources.of(cpus=6)]) as framework:
        await next_offer(framework)
        assert [status.offer.agent_id for status in await rig.ask("list_offers")] == ["agent-2"]


async def test_leaving_kills_the_tasks_even_after_an_exception(rig):
    with pytest.raises(ZeroDivisionError):
        async with Framework("f", master=rig.config) as framework:
            await start_task(framework)
            raise ZeroDivisionError
    assert await rig.wait_until_idle()


async def test_teardown_ends_the_loop_and_further_calls(rig):
    async with Framework("f", master=rig.config) as framework:
        await framework.teardown()
        assert [event async for event in framework] == []
        with pytest.raises(EvenhandError, match="has left"):
            await framework.revive()


async def test_an_update_is_delivered_to_a_successor_until_it_has_been_handled(rig):
    with pytest.raises(ZeroDivisionError):
        async with Framework("f", master=rig.config, keep_tasks=True) as first:
            await start_task(first)
            await first.kill("t")
            await events_until(first, in_state(TaskState.KILLED))
            raise ZeroDivisionError
    async with Framework("f", master=rig.config, framework_id=first.id, keep_tasks=True) as second:
        assert states(await events_until(second, in_state(TaskState.KILLED))) == [TaskState.KILLED]
        assert (await rig.ask("cluster")).used.get("cpus", 0) == 0
    async with Framework("f", master=rig.config, framework_id=first.id) as third:
        assert await third.reconcile() == []
        await third.kill("never-launched")
        assert (await events_until(third, in_state(TaskState.UNKNOWN)))[-1].task_id == "never-launched"


async def test_a_successor_learns_of_running_tasks_and_fences_its_predecessor(rig):
    async with Framework("f", master=rig.config) as first:
        launch = await start_task(first)
        async with Framework("f", master=rig.config, framework_id=first.id) as second:
            assert (await events_until(second, in_state(TaskState.RUNNING)))[-1].launch_id == launch.launch_id
            with pytest.raises(EvenhandError) as failure:
                await anext(first)
            assert failure.value.code is ErrorCode.REPLACED


async def test_removal_by_an_operator_is_final(rig):
    async with Framework("f", master=rig.proxied) as framework:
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
            async with Framework("f", master=ClientConfig(address)):
                pass


async def test_wrong_calls_name_the_field_and_leave_the_offer_usable(rig):
    async with Framework("f", roles=["a", "b"], master=rig.config) as framework:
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
    async with Framework("f", master=rig.proxied) as framework:
        await framework.request([Demand("work", SHAPE, 1)])
        (launch,) = await framework.accept(await next_offer(framework), [TaskSpec("t", "true", Resources.of(cpus=3))])
        assert launch.error.code is ErrorCode.DOES_NOT_FIT
        await events_until(framework, in_state(TaskState.ERROR))
        rig.proxy.cut()
        await events_until(framework, lambda event: event == ConnectionChanged(True))
        assert (await next_offer(framework)).entries == {"work": 1}


async def test_calls_of_one_turn_share_a_message_unless_it_would_be_too_large(rig, monkeypatch):
    batches, write_calls = [], framework_stream.write_calls
    monkeypatch.setattr(framework_stream, "write_calls", lambda calls: batches.append(len(calls)) or write_calls(calls))
    async with Framework("f", master=rig.config) as framework:
        await asyncio.gather(*(framework.clear_filters() for _ in range(300)))
        assert batches == [1, 300]
        monkeypatch.setattr(framework_stream, "MAX_MESSAGE_BYTES", 200)
        calls = [framework.clear_filters() for _ in range(50)]
        *results, refusal = await asyncio.gather(*calls, framework.kill("x" * 250), return_exceptions=True)
        assert results == [None] * 50
        assert "the maximum is 200" in str(refusal)


async def test_reconcile_returns_answers_and_a_drain_is_announced(rig):
    async with Framework("f", master=rig.config) as framework:
        await start_task(framework)
        assert states(await framework.reconcile(["t", "other"])) == [TaskState.RUNNING, TaskState.UNKNOWN]
        await rig.ask("drain_agent", "agent-1")
        seen = await events_until(framework, lambda event: isinstance(event, DrainNotice))
        assert states(seen) == [TaskState.UNKNOWN]


async def test_overlapping_reconciliations_each_get_their_own_answers(rig):
    async with Framework("f", master=rig.proxied) as framework:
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
    async with Framework("f", master=rig.proxied) as framework:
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
    async with Framework("f", master=rig.config) as framework:
        await framework.request([Demand("work", SHAPE, 7)])
        offer = await next_offer(framework)
        await framework.suppress()
        await framework.accept(offer, [TaskSpec(f"t{index}", "true") for index in range(3)])
        await rig.restart_master()
        await events_until(framework, lambda event: event == ConnectionChanged(True))
        await framework.clear_filters()
        assert await standing(rig) == {"*": (True, {"work": 4})}


async def test_an_entrys_owner_and_times_are_restated_to_a_new_master(rig):
    await rig.user("ann", "eng")
    entries = [
        Demand("brief", SHAPE, 1, owner="ann", time_limit_seconds=90),
        Demand("lasting", SHAPE, endless=True),
    ]
    async with Framework("f", roles=["eng"], master=rig.config) as framework:
        await framework.request(entries)
        await rig.restart_master()
        await events_until(framework, lambda event: event == ConnectionChanged(True))
        await framework.clear_filters()
        [status] = await rig.ask("list_frameworks")
        assert [entry.demand for entry in status.demand[0].entries] == entries


@pytest.mark.parametrize("restart", [False, True])
async def test_a_launch_whose_reply_was_lost_runs_once(rig, restart):
    async with Framework("f", master=rig.proxied) as framework:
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
    async with Framework("f", master=rig.proxied) as framework:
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
    async with Framework("f", master=rig.config) as framework:
        await framework.request([Demand("work", SHAPE, 1)])
        offer = await next_offer(framework)
        rig.agent_proxy.lost.add("events")
        assert (await framework.accept(offer, [TaskSpec("t", "true")]))[0].launch_id
        await rig.stop_master()
        rig.agent_proxy.cut()
        await rig.start_master()
        assert TaskState.RUNNING not in states(await events_until(framework, in_state(TaskState.DROPPED)))
        await start_task(framework)
        assert (await rig.ask("cluster")).used["cpus"] == 1000


async def test_a_kill_reaches_a_task_whose_agent_was_not_back_yet(rig):
    async with Framework("f", master=rig.config) as framework:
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
    async with Framework("f", master=rig.proxied) as framework:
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


async def test_a_successor_hears_what_became_of_tasks_that_the_master_does_not_know(rig):
    async with Framework("f", master=rig.config, keep_tasks=True) as first:
        pass
    await rig.ask("remove_agent", (await rig.add_agent()).spec.id)
    known = [
        TaskUpdate("never sent", TaskState.STAGING, agent_id="agent-1"),
        TaskUpdate("perhaps ran", TaskState.UNKNOWN, agent_id="agent-1"),
        TaskUpdate("on a removed agent", TaskState.STAGING, agent_id="agent-2"),
    ]
    async with Framework("f", master=rig.config, framework_id=first.id, known_tasks=known) as second:
        await second.request([])
        updates = [await anext(second) for _ in known]
    assert [(each.task_id, each.state.name) for each in updates] == [
        ("never sent", "DROPPED"),
        ("perhaps ran", "GONE"),
        ("on a removed agent", "GONE"),
    ]
    with pytest.raises(EvenhandError, match="need its framework_id"):
        Framework("f", master=rig.config, known_tasks=known)


async def test_a_predecessor_that_was_cut_off_does_not_evict_its_successor(rig):
    async with Framework("f", master=rig.proxied) as first:
        rig.proxy.cut(refuse=True)
        async with Framework("f", master=rig.config, framework_id=first.id) as second:
            rig.proxy.refusing = False
            with pytest.raises(EvenhandError) as failure:
                await events_until(first, lambda event: event == ConnectionChanged(True))
            assert failure.value.code is ErrorCode.REPLACED
            await start_task(second)


async def test_an_abandoned_task_frees_its_id_and_is_killed_when_it_reappears(rig):
    async with Framework("f", master=rig.config) as framework:
        first = await start_task(framework)
        rig.agent_proxy.refusing = True
        await rig.restart_master()
        await events_until(framework, in_state(TaskState.UNKNOWN))
        framework.abandon("t")
        await events_until(framework, in_state(TaskState.GONE))
        await rig.add_agent(direct=True)
        second = await start_task(framework)
        rig.agent_proxy.refusing = False

        async def settled():
            tasks = await rig.ask("list_tasks", include_ended=True)
            found = {task.update.launch_id: task.update.state for task in tasks}
            return found == {first.launch_id: TaskState.KILLED, second.launch_id: TaskState.RUNNING}

        await eventually(settled)


@pytest.mark.parametrize("restart", [False, True])
async def test_an_unreachable_task_is_shown_once_and_killed_when_its_agent_is_back(rig, restart):
    await rig.restart_master(agent_timeout_seconds=0.2)
    async with Framework("f", master=rig.proxied) as framework:
        await start_task(framework)
        rig.agent_proxy.cut(refuse=True)
        if restart:
            await rig.restart_master()
        await events_until(framework, in_state(TaskState.UNREACHABLE))
        await framework.kill("t")
        rig.proxy.cut()
        await framework.reconcile()
        rig.agent_proxy.refusing = False
        seen = await events_until(framework, in_state(TaskState.KILLED))
        assert states(seen) == [TaskState.RUNNING, TaskState.KILLING, TaskState.KILLED]


async def test_a_launch_in_doubt_is_gone_and_not_dropped_if_its_agent_is_removed(rig):
    async with Framework("f", master=rig.proxied) as framework:
        await framework.request([Demand("work", SHAPE, 1)])
        offer = await next_offer(framework)
        rig.agent_proxy.lost.add("calls")
        await framework.accept(offer, [TaskSpec("t", "true")])
        await rig.stop_master()
        rig.agent_proxy.cut(refuse=True)
        await rig.start_master()
        await events_until(framework, in_state(TaskState.UNKNOWN))
        await rig.ask("remove_agent", "agent-1", force=True)
        (gone,) = await events_until(framework, lambda event: True)
        assert (gone.state, gone.reason) == (TaskState.GONE, TaskReason.AGENT_REMOVED)


async def test_acknowledgements_and_a_teardown_outlast_the_rate_limit(rig):
    await rig.restart_master(max_calls_per_second=50)

    async def flood(framework):
        """What is sent next goes in the same message."""
        results = asyncio.gather(*(framework.clear_filters() for _ in range(1000)), return_exceptions=True)
        await asyncio.sleep(0)
        return results

    async with Framework("f", roles=["eng"], master=await rig.user(), keep_tasks=True) as first:
        await start_task(first)
        await first.kill("t")
        await events_until(first, in_state(TaskState.KILLED))
        flooding = await flood(first)
    assert {refusal.code for refusal in await flooding if refusal} == {ErrorCode.OVERLOADED}
    async with Framework("f", roles=["eng"], master=await rig.user(), framework_id=first.id) as second:
        assert await second.reconcile() == []
        await flood(second)
    assert await rig.ask("list_frameworks") == []


async def test_a_user_keeps_to_its_roles_and_loses_its_stream_with_its_token(rig):
    config = await rig.user()
    with pytest.raises(EvenhandError) as refusal:
        async with Framework("f", roles=["ads"], master=config):
            pass
    assert refusal.value.code is ErrorCode.FORBIDDEN
    async with Framework("f", roles=["eng/web"], master=config) as framework:
        await rig.ask("revoke_token", "ann")
        with pytest.raises(EvenhandError) as failure:
            await events_until(framework, lambda event: False)
        assert failure.value.code is ErrorCode.UNAUTHENTICATED


async def test_a_framework_without_a_token_is_told_the_cure(rig):
    with pytest.raises(EvenhandError, match="EVENHAND_TOKEN"):
        async with Framework("f", master=dataclasses.replace(rig.config, token="")):
            pass


async def test_a_delegate_launches_for_the_user_who_called_it(rig):
    user = await rig.user()
    token = await rig.ask("create_token", Principal("jobs", TokenKind.DELEGATE))
    config = dataclasses.replace(rig.config, token=token)
    async with Framework("f", roles=["eng"], master=config) as framework, Operator(config) as operator:
        owner = (await operator.authenticate(user.token)).name
        await framework.request([Demand("work", SHAPE, 2)])
        await framework.accept(await next_offer(framework), [TaskSpec("a", "true"), TaskSpec("b", "true", owner=owner)])
        seen = await events_until(framework, in_state(TaskState.FINISHED))
        (refused,) = filter(in_state(TaskState.ERROR), seen)
        assert (refused.task_id, refused.reason) == ("a", TaskReason.FORBIDDEN)
        assert [task.owner for task in await rig.ask("list_tasks", include_ended=True)] == ["ann"]


@pytest.mark.parametrize("seconds", ["60", None])
async def test_seconds_must_be_a_number(rig, seconds):
    with pytest.raises(EvenhandError) as refusal:
        Framework("f", master=rig.config, failover_seconds=seconds)
    assert refusal.value.field == "failover_seconds"
