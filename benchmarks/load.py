"""The load's process in a benchmark: simulated agents, and frameworks on the public SDK."""

import asyncio
import contextlib
import gc
import itertools
import resource
from collections.abc import Coroutine, Iterable
from typing import Any

from benchmarks.cycles import AGENT
from benchmarks.measure import WrongResult
from evenhand.agent.agent import retry_delays
from evenhand.client import ClientConfig, Framework
from evenhand.master.tuning import tune_process
from evenhand.model import AgentSpec, Demand, EvenhandError, Offer, Resources, TaskSpec, TaskState, TaskUpdate, Waiting
from evenhand.simulator.agents import Fleet, SimulatedAgent
from evenhand.wire.dialing import dial

# In CPUs. With smaller tasks, best fit would leave most agents empty.
QUARTER_OF_AN_AGENT = 6

_SPARE_FILES = 2000


class Load:
    def __init__(self) -> None:
        tune_process()
        # A pause here would be charged to the master, and the process is short-lived.
        gc.disable()
        self._frameworks: list[Framework] = []
        self._subscriptions = contextlib.AsyncExitStack()
        self._calls: set[asyncio.Task[Any]] = set()
        self._task_numbers = itertools.count()

    async def make_agents(self, count: int, task_seconds: float | None) -> None:
        self._fleet = Fleet([SimulatedAgent(AgentSpec(f"a{n}", AGENT), task_seconds) for n in range(count)])

    async def connect_agents(self, config: ClientConfig) -> int:
        """Each has a connection of its own, as far as the limit on open files allows. Returns how many there are."""
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        connections = min(len(self._fleet.agents), max(1, min(files, 25_000) - _SPARE_FILES))
        self._connections = [await dial(config) for _ in range(connections)]
        await self._fleet.connect(self._connections)
        return connections

    async def keep_agents_connected(self, config: ClientConfig) -> None:
        """From now on each finds the leader by itself."""
        self._followers = [asyncio.create_task(_follow_leader(agent, config)) for agent in self._fleet.agents]

    async def disconnect(self) -> None:
        await self._subscriptions.aclose()
        await self._fleet.disconnect()
        for connection in self._connections:
            await connection.close()

    async def subscribe(self, config: ClientConfig, count: int) -> None:
        for number in range(count):
            # A restarted master must not remove them, and kill their tasks, in the middle of a measurement.
            framework = Framework(
                f"f{number}", roles=[f"r{number}"], master=config, keep_tasks=True, failover_seconds=3600
            )
            self._frameworks.append(await self._subscriptions.enter_async_context(framework))

    async def decline(self, each: int) -> int:
        """Every framework declines `each` offers, with a filter. Returns how many there were."""

        async def decline_all(framework: Framework) -> int:
            agents: set[str] = set()
            batch: list[Offer] = []
            async for event in framework:
                if not isinstance(event, Offer) or event.agent_id in agents:
                    raise WrongResult(f"expected only offers that no filter forbids, got {event}")
                agents.add(event.agent_id)
                if not batch:
                    self._start(self._decline_soon(framework, batch))
                batch.append(event)
                if len(agents) == each:
                    break
            await framework.suppress()
            return len(agents)

        return sum(await self._together(map(decline_all, self._frameworks)))

    async def run_tasks(self, each: int, at_once: int, cpus: int, until: TaskState) -> int:
        """Every framework brings `each` tasks to the state `until`, and has up to `at_once` on their way there."""
        shape = Resources.of(cpus=cpus, mem=128)

        async def run_all(framework: Framework) -> int:
            launched = arrived = asked = 0
            while arrived < each:
                if asked < each and asked - arrived <= at_once // 2:
                    asked = min(each, arrived + at_once)
                    self._start(framework.request([Demand("work", shape, asked - launched)]))
                    await asyncio.sleep(0)
                event = await anext(framework)
                if isinstance(event, Offer):
                    tasks = [TaskSpec(f"t{next(self._task_numbers)}", "true") for _ in range(event.entries["work"])]
                    launched += len(tasks)
                    self._start(framework.accept(event, tasks))
                elif isinstance(event, Waiting):
                    continue
                elif not isinstance(event, TaskUpdate) or event.state not in (TaskState.RUNNING, until):
                    raise WrongResult(f"expected offers and updates of healthy tasks, got {event}")
                else:
                    arrived += event.state is until
            # Asking for the next event acknowledges the last.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0):
                    await anext(framework)
            await framework.request([])
            if until.is_terminal and (unsettled := await framework.reconcile()):
                raise WrongResult(f"the master still has {len(unsettled)} tasks that were not acknowledged")
            return arrived

        return sum(await self._together(map(run_all, self._frameworks)))

    async def fill_unevenly(self, agents: int) -> int:
        """The first framework gives each agent one task that leaves it 4 CPUs and an amount of memory of its own."""
        framework, launched = self._frameworks[0], 0
        await framework.request([Demand("work", Resources.of(cpus=20, mem=1024), agents)])
        while launched < agents:
            if isinstance(event := await anext(framework), Offer):
                size = Resources.of(cpus=20, mem=1024 - launched / 100)
                self._start(framework.accept(event, [TaskSpec(f"t{launched}", "true", size)]))
                launched += 1
        await self._together([])
        return launched

    async def _decline_soon(self, framework: Framework, batch: list[Offer]) -> None:
        offers, batch[:] = list(batch), []
        await framework.decline(offers, refuse_seconds=3600)

    def _start(self, call: Coroutine[Any, Any, object]) -> None:
        """Makes a call without waiting for its reply, so that calls share messages."""
        task = asyncio.create_task(call)
        self._calls.add(task)
        task.add_done_callback(self._forget_unless_failed)

    def _forget_unless_failed(self, call: "asyncio.Task[Any]") -> None:
        if call.exception() is None:
            self._calls.discard(call)

    async def _together(self, work: Iterable[Coroutine[Any, Any, int]]) -> list[int]:
        results = await asyncio.gather(*work)
        await asyncio.gather(*self._calls)
        return results


async def _follow_leader(agent: SimulatedAgent, config: ClientConfig) -> None:
    """Dials and backs off as a real agent does."""
    pauses = retry_delays()
    while True:
        registration = asyncio.create_task(agent.registered.wait())
        with contextlib.suppress(EvenhandError):
            async with await dial(config) as connection:
                await agent.attach(connection)
        if registration.done():
            pauses = retry_delays()
        registration.cancel()
        await asyncio.sleep(next(pauses))
