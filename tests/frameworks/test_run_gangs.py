"""`run --gang`, on real processes."""

import asyncio
import io

import pytest

from evenhand.frameworks.run import notes
from evenhand.model import EvenhandError, TaskState
from tests.client.rig import wait_for_file
from tests.frameworks.background_run import Run
from tests.frameworks.refusing import refuse_users
from tests.waiting import eventually

FIRST_ATTEMPT_HANGS = "[ $EVENHAND_TASK_ATTEMPT != 1 ] || sleep 600"
SECOND_ATTEMPT_TALKS = f"{FIRST_ATTEMPT_HANGS}; echo $RANK $EVENHAND_TASK_ATTEMPT"


async def add_agents(rig, count, cpus=1, **options):
    for _ in range(count):
        await rig.add_agent(f"cpus:{cpus};mem:1024", **options)


def gang(rig, script, count=2, **options):
    return Run(rig, script, **{"name": "g", "gang": True, "count": count} | options)


async def outcome(run):
    status, stdout, stderr = await run.outcome()
    return status, sorted(stdout.decode().splitlines()), stderr.decode()


async def test_each_copy_gets_its_rank_the_address_and_the_input(rig):
    await add_agents(rig, 2, cpus=4)
    script = "echo $RANK $EVENHAND_TASK_INDEX $WORLD_SIZE $LOCAL_RANK $(cat) $EVENHAND_GANG_ADDRESS"
    status, lines, stderr = await outcome(gang(rig, script, 3, per_agent=2, stdin=io.BytesIO(b"in")))
    assert (status, stderr) == (0, "")
    assert [line.rpartition(" ")[0] for line in lines] == ["0 0 3 0 in", "1 1 3 1 in", "2 2 3 0 in"]
    assert len({line.split()[5] for line in lines}) == 1


async def test_a_gang_keeps_to_one_rack(rig):
    for rack in "abb":
        await rig.add_agent("cpus:1;mem:1024", rack=rack)
    assert await outcome(gang(rig, "echo $EVENHAND_AGENT_ID", same="rack")) == (0, ["agent-2", "agent-3"], "")


async def test_a_copy_that_finishes_early_stops_no_other(rig):
    await add_agents(rig, 2)
    run = gang(rig, f"[ $RANK = 1 ] || {wait_for_file(rig.folder / 'go')}; echo $RANK")
    await eventually(run.stdout.getvalue)
    await rig.running_tasks(1)
    (rig.folder / "go").touch()
    assert await outcome(run) == (0, ["0", "1"], "")


async def test_the_first_failure_stops_the_rest_and_gives_the_status(rig):
    await add_agents(rig, 3)
    run = gang(rig, "trap 'exit 9' TERM; [ $RANK != 1 ] || exit 3; sleep 600 & wait", 3)
    assert await outcome(run) == (3, [], "evenhand run: the gang stopped because g-1 exited with 3\n")


async def test_a_program_that_cannot_start_is_told_once(rig):
    await add_agents(rig, 2)
    status, _, stderr = await outcome(gang(rig, ["no-such-program"]))
    assert status and stderr.count("\n") == 1 and "could not start" in stderr


async def test_a_time_limit_ends_the_gang(rig):
    await add_agents(rig, 2)
    status, _, stderr = await outcome(gang(rig, "sleep 600", time_limit_seconds=0.2))
    assert status == 124 and stderr.count("--time-limit") == 1


async def test_stopping_a_gang_blames_no_copy(rig):
    await add_agents(rig, 2)
    run = gang(rig, "sleep 600")
    await rig.running_tasks(2)
    run.stop.set()
    assert await outcome(run) == (130, [], "")


async def test_an_operators_kill_is_final_even_if_that_copy_is_the_last_to_end(rig):
    await add_agents(rig, 2)
    linger = f"trap '{wait_for_file(rig.folder / 'go')}' TERM"
    run = gang(rig, f"[ $RANK = 1 ] || {linger}; echo $RANK; sleep 600 & wait")
    await eventually(lambda: len(run.stdout.getvalue().split()) == 2)
    (first,) = (task.update for task in await rig.running_tasks(2) if task.update.task_id == "g-0")
    await rig.ask("kill_task", first.launch_id)

    async def one_is_left():
        return len(await rig.ask("list_tasks")) == 1

    await eventually(one_is_left)
    (rig.folder / "go").touch()
    status, _, stderr = await outcome(run)
    assert status and stderr.endswith("the gang stopped because g-0 was killed by an operator\n")


@pytest.mark.parametrize(
    ("call", "options", "words"),
    [("remove_agent", {"force": True}, "was lost: "), ("drain_agent", {"deadline_seconds": 0}, "was drained")],
)
async def test_losing_an_agent_moves_the_whole_gang(rig, call, options, words):
    await add_agents(rig, 2)
    run = gang(rig, SECOND_ATTEMPT_TALKS)
    await rig.running_tasks(2)
    await add_agents(rig, 1)
    await rig.ask(call, "agent-1", **options)
    status, lines, stderr = await outcome(run)
    assert (status, lines) == (0, ["0 2", "1 2"])
    assert words in stderr and stderr.count("it will run again") == 1


async def test_an_evicted_gang_runs_again(rig):
    await add_agents(rig, 2)
    await rig.ask("set_role", "owner", guarantee="cpus:1")
    run = gang(rig, SECOND_ATTEMPT_TALKS, role="guest", preemptible=True)
    await rig.running_tasks(2)
    assert await Run(rig, "true", role="owner").status == 0
    status, lines, stderr = await outcome(run)
    assert (status, lines) == (0, ["0 2", "1 2"]) and "was evicted" in stderr


async def test_no_second_attempt_starts_while_a_copy_is_out_of_reach_and_its_crash_is_no_failure(rig):
    await rig.restart_master(agent_timeout_seconds=1)
    await add_agents(rig, 1)
    await add_agents(rig, 1, direct=True)
    crash = f"{wait_for_file(rig.folder / 'crash')}; touch {rig.folder}/crashed; exit 1"
    run = gang(rig, f"[ $EVENHAND_TASK_ATTEMPT != 1 ] || {{ {crash}; }}; echo $RANK $EVENHAND_TASK_ATTEMPT")
    await rig.running_tasks(2)
    await add_agents(rig, 1, direct=True)
    rig.agent_proxy.cut(refuse=True)

    async def only_the_unreachable_is_left():
        return [task.update.state for task in await rig.ask("list_tasks")] == [TaskState.UNREACHABLE]

    await eventually(only_the_unreachable_is_left)
    (rig.folder / "crash").touch()
    await eventually((rig.folder / "crashed").exists)
    assert len(await rig.ask("list_tasks", include_ended=True)) == 2
    rig.agent_proxy.refusing = False
    status, lines, stderr = await outcome(run)
    assert (status, lines) == (0, ["0 2", "1 2"])
    assert "was lost: agent agent-1 was unreachable; it will run again" in stderr


async def test_a_gang_outlives_a_restart_of_the_master(rig):
    await add_agents(rig, 2)
    run = gang(rig, f"{wait_for_file(rig.folder / 'go')}; echo $RANK $EVENHAND_TASK_ATTEMPT")
    await rig.running_tasks(2)
    await rig.restart_master()
    await rig.running_tasks(2)
    (rig.folder / "go").touch()
    assert (await outcome(run))[:2] == (0, ["0 1", "1 1"])


async def test_a_gang_leaves_an_agent_that_refuses_its_user_or_fails_if_it_cannot(rig, monkeypatch):
    refuse_users(monkeypatch, "agent-1")
    await add_agents(rig, 2)
    status, _, stderr = await outcome(gang(rig, "sleep 600"))
    assert status and stderr.endswith("the agent's machine has no such user\n")
    await add_agents(rig, 1)
    assert (await outcome(gang(rig, "true")))[0] == 0


async def test_a_gang_that_can_never_fit_is_told_at_once_and_starts_when_agents_join(rig, monkeypatch):
    monkeypatch.setattr(notes, "_QUIET_SECONDS", 600)
    await add_agents(rig, 1, cpus=4)
    run = gang(rig, "echo $RANK", per_agent=1)
    assert b"gang" in await eventually(run.stderr.getvalue)
    assert not await rig.ask("list_tasks", include_ended=True)
    await add_agents(rig, 1)
    assert (await outcome(run))[:2] == (0, ["0", "1"])


async def test_two_gangs_that_each_need_every_machine_take_turns(rig):
    await add_agents(rig, 3)
    script = "echo >> {0}; until [ $(wc -l < {0}) = 3 ]; do sleep 0.02; done"
    runs = [gang(rig, script.format(rig.folder / team), 3, role=team) for team in ("red", "blue")]
    assert await asyncio.gather(*(run.status for run in runs)) == [0, 0]


async def test_too_many_copies_are_refused(rig):
    with pytest.raises(EvenhandError, match="1024"):
        await gang(rig, "true", 1025).status
