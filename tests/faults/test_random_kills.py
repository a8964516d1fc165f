"""500 tasks run exactly once while masters and agents are killed. FAULT_SEEDS=1,2,3 tries other schedules."""

import os
import random

import pytest

from tests.faults.workload import running_workload

SEEDS = [int(seed) for seed in os.environ.get("FAULT_SEEDS", "1").split(",")]
TASKS_PER_ROUND = 25
ROUNDS = ["agent"] * 12 + ["master"] * 4 + ["master and agent"] * 2 + ["everything"] * 2

pytestmark = [pytest.mark.timeout(600), pytest.mark.parametrize("seed", SEEDS)]


async def test_on_sqlite(cluster, seed):
    await cluster.start(agents=3)
    await run_500_tasks_under_kills(cluster, random.Random(seed))


async def test_on_etcd(etcd, cluster, seed):
    await cluster.start(masters=3, agents=3, flags=[f"--store={etcd.url()}", "--lease=2"])
    await run_500_tasks_under_kills(cluster, random.Random(seed))


async def run_500_tasks_under_kills(cluster, chance):
    async with running_workload(cluster) as workload:
        in_flight = [await one_round(cluster, workload, chance, kind) for kind in chance.sample(ROUNDS, len(ROUNDS))]
        await workload.finish()
    assert len(workload.tasks) == 500
    assert workload.connections_lost >= sum(kind != "agent" for kind in ROUNDS)
    assert min(in_flight) >= 1
    assert sum(count > 1 for count in in_flight) >= len(ROUNDS) * 3 // 4, f"too few kills met short tasks: {in_flight}"


async def one_round(cluster, workload, chance, kind):
    """Adds tasks, and kills after a random number of them have ended. Returns how many were in flight then.

    The first task is held until the kill, so the victim certainly has work, and that work ends while it is down. No
    round waits for the last one's victims to recover, or for its tasks to end.
    """
    witness = workload.long_task()
    tasks = [workload.short_task(chance.uniform(0, 0.2)) for _ in range(TASKS_PER_ROUND - 1)]
    ended_before_the_kill = chance.randrange(TASKS_PER_ROUND // 2)
    leader = await cluster.leader()
    await workload.submit([witness, *tasks])
    await cluster.until(
        lambda: witness.is_running() and sum(bool(task.endings) for task in tasks) >= ended_before_the_kill
    )
    agent = cluster.agents[witness.updates[-1].agent_id]
    victims = {
        "agent": [agent],
        "master": [leader],
        "master and agent": [leader, agent],
        "everything": cluster.processes,
    }[kind]
    for victim in victims:
        victim.kill()
    in_flight = len(workload.in_flight)
    assert witness.is_alive()
    witness.release()
    for victim in victims:
        victim.start()
    return in_flight
