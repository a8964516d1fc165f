"""Where a task's time limit comes from, and what becomes of it, on a real cluster."""

from evenhand.client import Framework
from evenhand.model import Demand, Offer, Resources, TaskReason, TaskSpec, TaskState, TaskUpdate
from tests.client.rig import events_until
from tests.frameworks.background_run import Run
from tests.waiting import eventually

SHAPE = Resources.of(cpus=1, mem=64)


async def launch(framework, entry, task):
    await framework.request([entry])
    *_, offer = await events_until(framework, lambda event: isinstance(event, Offer))
    await framework.accept(offer, [task])


async def next_ending(framework):
    return (await events_until(framework, lambda event: isinstance(event, TaskUpdate) and event.state.is_terminal))[-1]


async def test_a_run_that_exits_with_0_at_its_limit_has_failed_and_does_not_run_again(rig):
    await rig.add_agent()
    run = Run(rig, "trap 'echo saved; exit 0' TERM; sleep 600 & wait", time_limit_seconds=1)
    note = b"evenhand run: run-sh passed its time limit of 1s: give it a longer --time-limit\n"
    assert await run.outcome() == (124, b"saved\n", note)


async def test_a_roles_default_limit_stops_a_run(rig):
    await rig.add_agent()
    await rig.ask("set_role", "eng", default_time_limit="200ms")
    status, _, stderr = await Run(rig, ["sleep", "600"], role="eng/ml").outcome()
    assert status == 124 and b"passed its time limit of 200ms" in stderr


async def test_a_run_above_the_roles_maximum_fails_without_waiting(rig):
    await rig.add_agent()
    await rig.ask("set_role", "eng", max_time_limit="1h")
    run = Run(rig, "echo never", role="eng/ml", count=3, time_limit_seconds=5400)
    note = b"evenhand run: the time limit of 1h30m is above role eng's maximum of 1h: lower --time-limit\n"
    assert await run.outcome() == (1, b"", note)


async def test_a_run_that_waits_says_when_it_expects_to_start(rig):
    await rig.add_agent("cpus:1;mem:1024")
    first = Run(rig, ["sleep", "600"], time_limit_seconds=3 * 3600)
    await rig.running_tasks()
    second = Run(rig, "true")
    await eventually(lambda: b"Expected to start in about" in second.stderr.getvalue())
    first.stop.set()
    assert [await first.status, await second.status] == [130, 0]


async def test_a_task_inherits_its_entrys_limit_and_keeps_no_room(rig):
    await rig.add_agent()
    async with Framework("f", master=rig.config) as framework:
        task = TaskSpec("t", "exec sleep 600", keep_room_seconds=600)
        await launch(framework, Demand("work", SHAPE, 1, time_limit_seconds=0.2), task)
        ending = await next_ending(framework)
        assert (ending.state, ending.reason) == (TaskState.FAILED, TaskReason.TIME_LIMIT)
        assert not (await rig.ask("cluster")).used.get("cpus")


async def test_a_limit_holds_while_the_master_is_down(rig):
    await rig.add_agent()
    async with Framework("f", master=rig.config) as framework:
        task = TaskSpec("t", f"trap 'touch {rig.folder}/stopped; exit' TERM; sleep 600 & wait")
        await launch(framework, Demand("work", SHAPE, 1, time_limit_seconds=1.5), task)
        await rig.running_tasks()
        await rig.stop_master()
        await eventually((rig.folder / "stopped").exists)
        await rig.start_master()
        assert (await next_ending(framework)).reason is TaskReason.TIME_LIMIT
