"""The agents of a local cluster, which take over what those of its last run left."""

import asyncio
import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evenhand.agent import Agent
from evenhand.client import ClientConfig
from evenhand.local.gpus import SharedGpus
from evenhand.local.last_run import AgentPlan
from evenhand.local.stale_agents import has_tasks
from evenhand.model import ErrorCode, EvenhandError
from evenhand.model.errors import ErrorCause

_START_SECONDS = 60

_log = logging.getLogger(__name__)


class LocalAgents:
    """Makes, starts and stops the agents, each in a subfolder named after it."""

    def __init__(self, config: ClientConfig, folder: Path, gpus: SharedGpus, *, share_account: bool) -> None:
        self._config = config
        self._share_account = share_account
        self._folder = folder
        self._gpus = gpus
        self._agents: list[Agent] = []
        self._runs: dict[Agent, asyncio.Task[None]] = {}

    async def prepare(self, wanted: Sequence[AgentPlan], earlier: Sequence[AgentPlan]) -> Sequence[AgentPlan]:
        """Makes the wanted agents, or the earlier ones if their tasks have no place on those, and returns which."""
        if not any(has_tasks(self._folder / plan.id) for plan in earlier[len(wanted) :]):
            try:
                self._make(wanted)
                return self._gpus.plans
            except EvenhandError as error:
                if not earlier or error.field != "resources":
                    raise
            await self.stop(keep_tasks=True)
        self._make(earlier)
        _log.warning(
            "tasks from before have no place on the agents asked for, so the last run's agents and resources are kept; "
            "to change them, stop the cluster, which kills its tasks, and start it again"
        )
        return self._gpus.plans

    async def start(self) -> None:
        # One at a time, so that the master lists them in order.
        for agent in self._agents:
            run = self._run(agent)
            await _wait_registered(agent)
            run.add_done_callback(_report_failure)

    async def stop(self, *, keep_tasks: bool) -> None:
        agents, self._agents = self._agents, []
        for agent in agents:
            agent.stop(keep_tasks=keep_tasks)
        # Only running an agent unlocks its folder.
        runs = [self._runs.get(agent) or self._run(agent) for agent in agents]
        await _wait_uncancelled(asyncio.gather(*runs, return_exceptions=True))

    def _run(self, agent: Agent) -> "asyncio.Task[None]":
        self._runs[agent] = asyncio.create_task(agent.run(), name=agent.spec.id)
        return self._runs[agent]

    def _make(self, plans: Sequence[AgentPlan]) -> None:
        self._gpus.use(plans)
        for position, plan in enumerate(plans):
            agent = Agent(
                self._config,
                self._folder / plan.id,
                resources=plan.resources,
                attributes=plan.attributes,
                agent_id=plan.id,
                find_gpus=functools.partial(self._gpus.share_of, position),
                share_account=self._share_account,
            )
            self._agents.append(agent)


async def _wait_registered(agent: Agent) -> None:
    try:
        async with asyncio.timeout(_START_SECONDS):
            await agent.wait_registered()
    except TimeoutError:
        message = f"{agent.spec.id} did not register with its master within {_START_SECONDS} s"
        raise EvenhandError(ErrorCode.UNAVAILABLE, message) from None
    except EvenhandError as error:
        if error.cause is not ErrorCause.AGENT_ID_TAKEN:
            raise
        hint = f"if it is gone for good, start with no agents and run `evenhand agent remove --force {agent.spec.id}`"
        raise error.restated(f"another agent is registered as {agent.spec.id}: {hint}") from None


def _report_failure(run: asyncio.Task[None]) -> None:
    if not run.cancelled() and (error := run.exception()):
        _log.warning("%s has stopped: %s", run.get_name(), error)


async def _wait_uncancelled(runs: "asyncio.Future[Any]") -> None:
    """Puts off a cancellation until the agents are done, since leaving sooner would orphan their tasks."""
    cancellation = None
    while not runs.done():
        try:
            await asyncio.wait([runs])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation is not None:
        raise cancellation
