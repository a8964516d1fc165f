"""How long a cluster goes without offers when it loses its leader."""

import asyncio
import contextlib
import itertools
import random
import signal
import statistics
import time
from collections.abc import Sequence

from benchmarks import servers
from benchmarks.load import Load
from benchmarks.measure import Figures, Run, WrongResult, expect, state_folder
from benchmarks.remote import remote
from evenhand.client import ClientConfig, ConnectionChanged, Framework, Operator
from evenhand.model import Demand, Offer, Resources, TaskSpec, TaskState, TaskUpdate
from evenhand.wire.dialing import dial

_SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP, "term": signal.SIGTERM}
_ROLE = "limited"
_TASK_SECONDS = 1.0
# A launch that the old leader took with it is DROPPED.
_HARMLESS = (TaskState.STAGING, TaskState.RUNNING, TaskState.FINISHED, TaskState.UNKNOWN, TaskState.DROPPED)
_LONGEST_ROUND_SECONDS = 90
# The longest timer that a fault can fall anywhere in is that of the clients' pings.
_LONGEST_LULL_SECONDS = 2.0


class _Turnover:
    """Launches all that it is offered, and notes when each leader made its first offer."""

    def __init__(self, framework: Framework) -> None:
        self._framework = framework
        self.first_offers: asyncio.Queue[float] = asyncio.Queue()

    async def run(self) -> None:
        numbers, is_new_leader = itertools.count(), False
        await self._framework.request([Demand("work", Resources.of(cpus=1, mem=128))])
        async for event in self._framework:
            if isinstance(event, ConnectionChanged):
                is_new_leader = event.connected
            elif isinstance(event, Offer):
                if is_new_leader:
                    self.first_offers.put_nowait(time.perf_counter())
                    is_new_leader = False
                tasks = [TaskSpec(f"t{next(numbers)}", "true") for _ in range(event.entries["work"])]
                await self._framework.accept(event, tasks)
            elif isinstance(event, TaskUpdate) and event.state not in _HARMLESS:
                raise WrongResult(f"a failover must cost no task, but there came {event}")


async def failover(run: Run) -> Figures:
    """Three masters and 200 agents. Tasks of a second turn over in a role with a limit of 100 CPUs.

    Such a role is offered nothing until the last agent is back, so the time covers the slowest of them.
    """
    agents, cpus = run.sized(200), run.sized(100, 4)
    async with contextlib.AsyncExitStack() as stack:
        folder = stack.enter_context(state_folder())
        store = await stack.enter_async_context(servers.etcd(folder / "etcd"))
        masters = [await stack.enter_async_context(servers.master(folder / f"master{n}", store)) for n in range(3)]
        admin = servers.config_for("admin", masters)
        operator = await stack.enter_async_context(Operator(admin))
        await operator.set_role(_ROLE, limit=f"cpus:{cpus}")
        load = await stack.enter_async_context(remote(Load))
        await load.call("make_agents", agents, _TASK_SECONDS)
        await load.call("keep_agents_connected", servers.config_for("agent", masters))
        turnover = _Turnover(await stack.enter_async_context(Framework("turnover", roles=[_ROLE], master=admin)))

        async def all_rounds() -> Figures:
            figures: Figures = {"agents": agents}
            chance = random.Random(4)
            for name, number in _SIGNALS.items():
                seconds = []
                for _ in range(run.repeats):
                    async with asyncio.timeout(_LONGEST_ROUND_SECONDS):
                        await _until_busy(operator, agents, cpus)
                        await asyncio.sleep(chance.uniform(0, _LONGEST_LULL_SECONDS * run.scale))
                        seconds.append(await _lose_leader(masters, admin, number, turnover))
                figures[f"{name}_seconds"] = seconds
                figures[f"{name}_worst_seconds"] = max(seconds)
                figures[f"{name}_median_seconds"] = statistics.median(seconds)
            return figures

        rounds, work = asyncio.create_task(all_rounds()), asyncio.create_task(turnover.run())
        await asyncio.wait([rounds, work], return_when=asyncio.FIRST_COMPLETED)
        if not rounds.done():
            rounds.cancel()
            work.result()
        work.cancel()
        return rounds.result()


async def _until_busy(operator: Operator, agents: int, cpus: int) -> None:
    while True:
        connected = sum(agent.connected for agent in await operator.list_agents())
        used = (await operator.cluster()).used.get("cpus", 0) // 1000
        if used > cpus:
            raise WrongResult(f"the role uses {used} CPUs, and its limit is {cpus}")
        if (connected, used) == (agents, cpus):
            return
        await asyncio.sleep(0.05)


async def _lose_leader(
    masters: Sequence[servers.Server], admin: ClientConfig, number: signal.Signals, turnover: _Turnover
) -> float:
    """Seconds from the signal to the next leader's first offer. Afterwards the old leader is a standby."""
    leader = await _leader_among(masters, admin)
    expect("reconnections between rounds", turnover.first_offers.qsize(), 0)
    start = time.perf_counter()
    leader.send(number)
    offered_at = await turnover.first_offers.get()
    expect("another master leads", await _leader_among(masters, admin) is not leader, True)
    leader.end()
    await leader.start()
    return offered_at - start


async def _leader_among(masters: Sequence[servers.Server], admin: ClientConfig) -> servers.Server:
    async with await dial(admin) as connection:
        return next(server for server in masters if server.address == connection.address)
