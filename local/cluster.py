"""A real master and real agents in this process."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self, TypeVar

from evenhand.agent import Agent
from evenhand.agent.detect import detect_gpus, with_detected
from evenhand.client.config import ClientConfig
from evenhand.local.background import in_background
from evenhand.local.config_file import clear_config, publish_config, withdraw_config
from evenhand.local.folder import claim_folder
from evenhand.local.machine import divide_machine
from evenhand.master import Master, MasterSettings
from evenhand.model import ErrorCode, EvenhandError
from evenhand.model.errors import invalid, quoted

MAX_AGENTS = 256

_START_SECONDS = 60
_log = logging.getLogger(__name__)
_Value = TypeVar("_Value")


class LocalCluster:
    """A master and the agents `agent-1` to `agent-N`, for `async with` or, on a background thread, plain `with`.

    `resources` and `attributes` hold for each agent; give a list to have unlike agents, one for each item. What a
    text leaves out is detected and split between the agents, and no two get the same port or GPU. Without `dir`,
    state goes to a temporary folder. Leaving the block kills all tasks.
    """

    def __init__(
        self,
        *,
        agents: int = 1,
        resources: str | Sequence[str] = "",
        attributes: Mapping[str, str] | Sequence[Mapping[str, str]] | None = None,
        dir: str | os.PathLike[str] | None = None,
        port: int = 0,
        settings: MasterSettings | None = None,
    ) -> None:
        if not isinstance(agents, int) or not 0 <= agents <= MAX_AGENTS:
            raise invalid("agents", f"must be from 0 to the maximum of {MAX_AGENTS}, not {quoted(agents)}")
        if isinstance(attributes, str):
            raise invalid("attributes", "must be a mapping, such as {'rack': 'a'}, or a list of them")
        if agents == 1 and not isinstance(resources, str):
            agents = len(resources)
        elif agents == 1 and isinstance(attributes, Sequence):
            agents = len(attributes)
        texts = [resources] * agents if isinstance(resources, str) else resources
        mappings = attributes if isinstance(attributes, Sequence) else [attributes or {}] * agents
        self._texts = _one_per_agent("resources", texts, agents)
        self._attributes = _one_per_agent("attributes", mappings, agents)
        self._dir = None if dir is None else Path(dir).expanduser().absolute()
        self._port = port
        self._settings = settings or MasterSettings()
        self._running: tuple[str, Path] | None = None
        self._parts = contextlib.AsyncExitStack()
        self._thread = contextlib.ExitStack()

    @property
    def address(self) -> str:
        """The master's `HOST:PORT`."""
        return self._while_running()[0]

    @property
    def config_path(self) -> Path:
        """The file to name in `EVENHAND_CONFIG`, so that other processes find this cluster."""
        return self._while_running()[1]

    async def __aenter__(self) -> Self:
        if self._running is not None:
            raise EvenhandError(ErrorCode.CONFLICT, "this cluster is already running")
        async with contextlib.AsyncExitStack() as parts:
            folder = parts.enter_context(claim_folder(self._dir))
            config_path = folder / "client.toml"
            clear_config(config_path)
            master = await parts.enter_async_context(Master(port=self._port, settings=self._settings))
            await parts.enter_async_context(_registered(self._make_agents(master.address, folder)))
            parts.callback(withdraw_config, config_path)
            publish_config(config_path, ClientConfig(master=master.address))
            self._running = (master.address, config_path)
            self._parts = parts.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._running = None
        await self._parts.aclose()

    def __enter__(self) -> Self:
        self._thread.enter_context(in_background(self))
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.close()

    def _while_running(self) -> tuple[str, Path]:
        if self._running is None:
            raise EvenhandError(ErrorCode.UNAVAILABLE, "the cluster is not running: enter it with `with` first")
        return self._running

    def _make_agents(self, master: str, folder: Path) -> Iterator[Agent]:
        """Lazy, because an agent keeps its folder locked until it has run."""
        devices = detect_gpus()
        try:
            portions = divide_machine(self._texts, with_detected("", folder, devices), devices)
        except EvenhandError as error:
            raise (error if error.field == "resources" else error.within("resources")) from None
        for number, (portion, attributes) in enumerate(zip(portions, self._attributes, strict=True), start=1):
            yield Agent(
                master,
                folder / f"agent-{number}",
                resources=portion.text,
                attributes=attributes,
                agent_id=f"agent-{number}",
                gpu_devices=portion.gpu_devices,
            )


def _one_per_agent(field: str, values: Sequence[_Value], agents: int) -> list[_Value]:
    if len(values) != agents:
        raise invalid(field, f"lists {len(values)} for {agents} agents: give one for all, or one for each")
    return list(values)


@contextlib.asynccontextmanager
async def _registered(agents: Iterable[Agent]) -> AsyncIterator[None]:
    runs: dict[Agent, asyncio.Task[None]] = {}
    try:
        # One at a time, so that the master lists them in order.
        for agent in agents:
            runs[agent] = asyncio.create_task(agent.run(), name=agent.spec.id)
            runs[agent].add_done_callback(_report_failure)
            await _wait_registered(agent)
        yield
    finally:
        for agent in runs:
            agent.stop()
        await _outlast(list(runs.values()))


async def _wait_registered(agent: Agent) -> None:
    try:
        async with asyncio.timeout(_START_SECONDS):
            await agent.wait_registered()
    except TimeoutError:
        message = f"{agent.spec.id} did not register with its master within {_START_SECONDS} s"
        raise EvenhandError(ErrorCode.UNAVAILABLE, message) from None


def _report_failure(run: asyncio.Task[None]) -> None:
    if not run.cancelled() and (error := run.exception()):
        _log.warning("%s has stopped: %s", run.get_name(), error)


async def _outlast(runs: Sequence[asyncio.Task[None]]) -> None:
    """Puts off a cancellation until the agents are done, since leaving sooner would orphan their tasks."""
    cancellation = None
    while not all(run.done() for run in runs):
        try:
            await asyncio.wait(runs)
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation is not None:
        raise cancellation
