"""What explanations and events cost the whole master."""

import asyncio
import contextlib
import statistics
import time

from benchmarks.measure import Figures, Run, expect
from benchmarks.whole_master import SHORT_TASK_SECONDS, finish_tasks, running_cluster
from evenhand.client import Framework, Operator
from evenhand.model import Constraint, Demand, Resources

_QUESTIONS = 20
_ROUNDS = 6


async def why(run: Run) -> Figures:
    """10,000 agents are nearly full, no two alike, and 200 frameworks wait with shapes of their own for four causes."""
    agents, waiters = run.sized(10_000), run.sized(200, 4)
    async with running_cluster(agents, 1) as cluster, contextlib.AsyncExitStack() as stack:
        expect("tasks", await cluster.load.call("fill_unevenly", agents), agents)
        operator = await stack.enter_async_context(Operator(cluster.admin))
        await operator.set_role("wait/0", limit="cpus:0")
        for number in range(waiters):
            cause = number % 4
            where = [Constraint.parse("id~a.*[0-4]")] * (cause == 1)
            shape = Resources.of(cpus=(1, 8, 8, 99)[cause], mem=100 + number)
            framework = Framework(f"w{number}", roles=[f"wait/{cause}"], master=cluster.admin)
            await stack.enter_async_context(framework)
            await framework.request([Demand("work", shape, 10, constraints=where)])
        names = {"framework": "w1", "role": "wait", "agent": "a1", "task": "t1", "cluster": ""}
        seconds = {
            subject: [await _time_why(operator, name) for _ in range(_QUESTIONS)] for subject, name in names.items()
        }
        causes = [(await operator.why(f"w{number}"))[0].waiting[0].reasons[0].kind.value for number in range(4)]
        expect("the causes", causes, ["limit", "fragmented", "fragmented", "fits_no_agent"])
    medians = {f"{subject}_ms": 1000 * statistics.median(each) for subject, each in seconds.items()}
    return medians | {"worst_ms": 1000 * max(map(max, seconds.values()))}


async def events(run: Run) -> Figures:
    """The load of `tasks`, in turns with and without events and reasons, so that both meet the same machine."""
    rates: dict[bool, list[float]] = {True: [], False: []}
    async with running_cluster(run.sized(1000, 10), 20, SHORT_TASK_SECONDS) as cluster:
        await finish_tasks(cluster, run.sized(1000))
        for recording in (True, False, False, True) * (_ROUNDS // 2):
            await cluster.master.call("set_recording", recording)
            await cluster.master.call("lap")
            count = await finish_tasks(cluster, run.sized(1000))
            rates[recording].append(count / (await cluster.master.call("lap"))["cpu_seconds"])
    with_events, without = statistics.median(rates[True]), statistics.median(rates[False])
    return {"with_events": with_events, "without_events": without, "ratio": with_events / without}


async def _time_why(operator: Operator, name: str) -> float:
    await asyncio.sleep(0.01)
    start = time.perf_counter()
    [answer] = await operator.why(name)
    expect("an explanation", bool(answer.summary), True)
    return time.perf_counter() - start
