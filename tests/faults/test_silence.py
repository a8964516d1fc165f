"""An agent's silence counts against it. The master's own does not."""

import asyncio

import pytest

from evenhand.client import Operator
from evenhand.model import AgentState, TaskState
from tests.faults.workload import running_workload

AGENT_TIMEOUT_SECONDS = 4
FLAGS = [f"--agent-timeout={AGENT_TIMEOUT_SECONDS}"]
VERDICT = "is unreachable"

pytestmark = pytest.mark.timeout(300)


async def agent_states(cluster):
    return [agent.state for agent in await cluster.ask(Operator.list_agents)]


async def test_a_silent_agent_is_unreachable_until_it_returns(cluster):
    await cluster.start(flags=FLAGS)
    [master], [agent] = cluster.masters, cluster.agents.values()
    async with running_workload(cluster) as workload:
        ends_meanwhile, runs_on = await workload.start_long_tasks(2)
        agent.freeze()
        await cluster.until(lambda: runs_on.states[-1] is ends_meanwhile.states[-1] is TaskState.UNREACHABLE)
        assert await agent_states(cluster) == [AgentState.UNREACHABLE]
        await cluster.until(lambda: VERDICT in master.log)
        ends_meanwhile.release()
        await cluster.until(lambda: not ends_meanwhile.is_alive())

        agent.thaw()
        await cluster.until(runs_on.is_running)
        assert await agent_states(cluster) == [AgentState.ACTIVE]
        await workload.until_new_work_is_done()
        await workload.finish()
    assert runs_on.states == [TaskState.RUNNING, TaskState.UNREACHABLE, TaskState.RUNNING, TaskState.FAILED]


async def test_a_paused_master_declares_no_agent_unreachable(cluster):
    await cluster.start(agents=2, flags=FLAGS)
    [master], (_, restarted) = cluster.masters, cluster.agents.values()
    async with running_workload(cluster) as workload:
        tasks = await workload.start_long_tasks(5)
        # One agent stays connected. The other's time is already running, and runs out during the pause.
        restarted.kill()
        await cluster.until(lambda: f"agent {restarted.name!r} disconnected" in master.log)
        master.freeze()
        restarted.start()
        await asyncio.sleep(1.5 * AGENT_TIMEOUT_SECONDS)
        await cluster.until(lambda: restarted.has_socket(lambda socket: socket.raddr[1:] == (master.port,)))

        master.thaw()
        await cluster.until(cluster.all_agents_are_connected)
        await workload.until_new_work_is_done()
        assert all(task.is_running() for task in tasks)
        await workload.finish()
    assert VERDICT not in master.log
    assert not any(TaskState.UNREACHABLE in task.states for task in tasks)
