"""The manual's Python. A whole program just runs, and a fragment gets the names that its page assumes."""

import ast
import asyncio
import inspect
import itertools

import pytest

import evenhand.client
import evenhand.model
from evenhand.client import ConnectionChanged, Framework, Operator, find_config
from evenhand.model import Demand, Offer, Principal, Resources, ShardChanged, TaskSpec, TaskState, TaskUpdate, TokenKind
from evenhand.wire.certificates import self_signed
from tests.docs.manual import ROOT, block, blocks
from tests.waiting import PATIENCE_SECONDS, eventually

SHAPE = Resources.of(cpus=1, mem="128Mi")


def guide(containing):
    return block("docs/framework-authors/python.md", "python", containing)


def reference(containing):
    return block("docs/reference/python-api.md", "python", containing)


FOR_A_CALLER = guide("operator.authenticate(")
PREEMPTIBLE = guide("preemptible=True")
GANG = guide("gang=True")
SHARDS = guide("case ShardChanged")
HEALTH = guide("HealthCheck(")
REPLACING = guide("last_update_of_web_0")
RESTARTING = guide("keep_room_seconds=")
PUBLISHING = guide("Endpoint(")
EVENTS = reference("operator.events(")
AGENT = reference("Agent(")
MESOS = block("docs/reference/mesos-api.md", "python")
FRAGMENTS = {FOR_A_CALLER, PREEMPTIBLE, GANG, SHARDS, HEALTH, REPLACING, RESTARTING, PUBLISHING, EVENTS, AGENT, MESOS}

BARE = block("docs/framework-authors/any-language.md", "python")
RUN_ELSEWHERE = {
    guide("# squares.py"): "frameworks/test_examples.py::test_the_code_in_the_guide_runs",
    guide("# test_squares.py"): "frameworks/test_examples.py::test_the_code_in_the_guide_runs",
    BARE: "frameworks/test_any_language.py::test_the_documented_exchange",
    block("docs/members/dask.md", "python"): "frameworks/test_dask.py::test_the_documented_script",
    **dict.fromkeys(blocks("python", page="docs/members/gangs.md"), "docs/test_gangs.py::test_a_recipe"),
}


def names_for(**given):
    public = {name: getattr(module, name) for module in (evenhand.client, evenhand.model) for name in module.__all__}
    return {**public, "SHAPE": SHAPE, **given}


async def run(fragment, names):
    outcome = eval(compile(fragment.text, str(fragment), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    if inspect.iscoroutine(outcome):
        await outcome
    return names


async def next_event(framework, kind, **fields):
    async with asyncio.timeout(PATIENCE_SECONDS):
        async for event in framework:
            if isinstance(event, kind) and all(getattr(event, name) == value for name, value in fields.items()):
                return event


async def launch(framework, task, state):
    await framework.request([Demand("one", SHAPE, count=1, ports=task.ports)])
    await framework.accept(await next_event(framework, Offer), [task])
    return await next_event(framework, TaskUpdate, state=state)


@pytest.mark.parametrize(
    "program", [each for each in blocks("python") if each not in {*FRAGMENTS, *RUN_ELSEWHERE}], ids=str
)
def test_a_whole_program_runs(program, cluster):
    exec(compile(program.text, str(program), "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("test", sorted({*RUN_ELSEWHERE.values()}))
def test_the_tests_that_run_the_others_exist(test):
    file, name = test.split("::")
    assert f"def {name}" in (ROOT / "tests" / file).read_text()


async def test_launching_for_a_caller(cluster):
    async with Operator() as operator:
        token = await operator.create_token(Principal("ann", TokenKind.ADMIN))
        async with Framework("service") as framework:
            await framework.request([Demand("one", SHAPE, count=1)])
            given = {"offer": await next_event(framework, Offer), "ticket_that_the_caller_sent": token}
            await run(FOR_A_CALLER, names_for(framework=framework, operator=operator, **given))
            (task,) = await operator.list_tasks(framework=framework.id, include_ended=True)
    assert task.owner == "ann"


async def test_asking_for_preemptible_tasks(cluster):
    async with Framework("borrower") as framework:
        await run(PREEMPTIBLE, names_for(framework=framework))
        assert (await next_event(framework, Offer)).preemptible


async def test_launching_a_gang(cluster):
    async with Framework("trainer") as framework:
        await run(GANG, names_for(framework=framework))
        ended = [await next_event(framework, TaskUpdate, state=TaskState.FINISHED) for _ in range(2)]
    assert {update.task_id for update in ended} == {"rank-0", "rank-1"}


async def test_following_a_shard():
    agents = {"s": {"stale"}}
    for event in (ShardChanged("s", 1, ["a", "b"], [], complete=True), ShardChanged("s", 2, ["c"], ["a"])):
        await run(SHARDS, names_for(event=event, agents=agents))
    assert agents == {"s": {"b", "c"}}
    await run(SHARDS, names_for(event=ConnectionChanged(connected=False), agents=agents))
    assert agents == {}


async def test_a_task_with_a_health_check_is_launched_and_replaced(cluster):
    checked = eval(HEALTH.text, names_for())
    async with Framework("web") as framework:
        old = await launch(framework, TaskSpec("web-0", "sleep 600", SHAPE, ports=1), TaskState.RUNNING)
        result = (await run(REPLACING, names_for(framework=framework, last_update_of_web_0=old)))["result"]
        assert result.launch_id and result.error is None
        await next_event(framework, TaskUpdate, task_id="web-0", state=TaskState.KILLED)
        # There is no ./serve in its sandbox.
        assert (await launch(framework, checked, TaskState.FAILED)).exit_code == 127


async def test_restarting_in_place(cluster):
    async with Framework("web") as framework:
        failed = await launch(framework, TaskSpec("first", "false", SHAPE, keep_room_seconds=60), TaskState.FAILED)
        await run(RESTARTING, names_for(framework=framework, event=failed, next_id=lambda: "second"))
        assert (await next_event(framework, TaskUpdate, task_id="second")).state is TaskState.RUNNING


async def test_publishing_a_service(cluster):
    async with Operator() as operator:
        # The client's line runs while the service is up.
        fragment = PUBLISHING._replace(text=PUBLISHING.text.replace("\nfound", "\n    found"))
        names = await run(fragment, names_for(operator=operator, certificate_pem=self_signed()[1].decode()))
    assert names["found"] == names["endpoint"]


async def test_following_events(cluster):
    printed, numbers = [], itertools.count()
    async with Operator() as operator, Framework("failing", roles=["eng"]) as framework:
        following = asyncio.create_task(
            run(EVENTS, names_for(operator=operator, print=lambda *row: printed.append(row)))
        )
        # It shows only what happens once it has begun to follow.
        while not printed and not following.done():
            await launch(framework, TaskSpec(f"bad-{next(numbers)}", "false", SHAPE), TaskState.FAILED)
        following.cancel()
        await asyncio.wait([following])
    assert printed[0][0] == "task.failed"


async def test_an_agent_from_python(cluster):
    config = find_config()
    names = {"TOKEN": config.token}
    running = asyncio.create_task(run(AGENT._replace(text=AGENT.text.replace("127.0.0.1:5050", config.master)), names))
    await eventually(lambda: "agent" in names or running.done())
    await names["agent"].wait_registered()
    names["agent"].stop()
    await running


async def test_a_mesos_client(cluster):
    pytest.importorskip("mesoshttp", reason="mesoshttp is not installed")
    async with Operator() as operator:
        token = await operator.create_token(Principal("etl", TokenKind.USER, ["etl"], "nobody"))
    offered = []

    def launch_or_decline(offers):
        offered.extend(offers)
        names["client"].tearDown()

    names = {"TOKEN": token, "launch_or_decline": launch_or_decline}
    await asyncio.to_thread(exec, MESOS.text.replace("http://127.0.0.1:5055", cluster.mesos_url), names)
    assert offered[0].get_offer()["allocation_info"] == {"role": "etl"}
