"""The framework behind a Dask cluster: it launches a task for each worker, and sees each to its end."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from evenhand.client import ClientConfig, Framework, Operator
from evenhand.frameworks.dask.recipe import Recipe
from evenhand.frameworks.patience import patiently
from evenhand.model import (
    DrainNotice,
    ErrorCode,
    EvenhandError,
    LogStream,
    Offer,
    TaskReason,
    TaskState,
    TaskUpdate,
    Waiting,
)
from evenhand.model.backoff import Backoff

_log = logging.getLogger(__name__)

_RESTARTS = Backoff(0.25, 30.0)
# A worker that has lasted this long was sound, whatever ends it.
_STEADY_SECONDS = 60.0
_STARTS_BEFORE_ERROR = 3
_RETRY_SECONDS = 0.5
# How long a worker that Dask has let go has to exit by itself.
_EXIT_SECONDS = 2.0
_CLOSE_SECONDS = 5.0
_OUTPUT_SECONDS = 5.0
_OUTPUT_BYTES = 2000


@dataclass(frozen=True, slots=True)
class Dask:
    """What the fleet needs of the cluster."""

    # Swaps a worker in the plan for one with a new name. None if it is no longer wanted.
    replace: Callable[[str], str | None]
    # Moves a worker's data to the others and lets it go. False if nobody can take the data.
    retire: Callable[[str], Awaitable[bool]]
    # No worker will ever run again.
    give_up: Callable[[], None]


@dataclass(frozen=True, slots=True)
class _Record:
    """Of a worker's predecessors: how many in a row ended early, and how many in a row never joined."""

    early_ends: int = 0
    failed_starts: int = 0


@dataclass(slots=True)
class _Worker:
    name: str
    scheduler: str
    record: _Record
    agent_id: str = ""
    joined_at: float | None = None
    connected: bool = False
    unreachable: bool = False
    # It was dismissed, or has a successor, so its end is no news.
    leaving: bool = False


class Fleet:
    """A worker is delayed, then queued, then launched. Each name is launched at most once.

    `error` says why workers cannot run, until one joins.
    """

    _framework: Framework

    def __init__(self, dask: Dask, config: ClientConfig, recipe: Recipe) -> None:
        self.error: EvenhandError | None = None
        self._dask = dask
        self._config = config
        self._recipe = recipe
        self._delayed: dict[str, _Worker] = {}
        self._queued: dict[str, _Worker] = {}
        self._launched: dict[str, _Worker] = {}
        self._inherited: dict[str, _Record] = {}
        self._reason = ""
        self._last_failure = ""
        self._stopping = False
        self._demand_changed = asyncio.Event()
        self._news = asyncio.Event()
        self._turn_to_retire = asyncio.Lock()
        self._chores: set[asyncio.Task[None]] = set()
        self._stack = contextlib.AsyncExitStack()

    @property
    def unlaunched(self) -> list[str]:
        return [*self._queued, *self._delayed]

    @property
    def why_waiting(self) -> str:
        if self.error is not None:
            return str(self.error)
        if self._queued:
            return self._reason if self._framework.connected else "The master cannot be reached."
        return f"A worker will be replaced after a delay: {self._last_failure}" if self._delayed else ""

    async def start(self) -> None:
        template = self._recipe.template
        if template.role is None:
            async with Operator(self._config) as operator:
                template = template.with_role_for(await patiently(operator.authenticate))
        framework = Framework(template.name, roles=[template.charged_role], master=self._config)
        self._framework = await self._stack.enter_async_context(framework)
        await patiently(self._request)
        self._spawn(self._follow_events())
        self._spawn(self._state_demand())

    def stop(self) -> None:
        """Launches, replaces and retires no more."""
        self._stopping = True
        self._delayed.clear()
        self._queued.clear()
        self._demand_changed.set()

    async def close(self) -> None:
        """Returns when the tasks have ended, unless they or the master are out of reach."""
        self.stop()
        try:
            for name in self._launched:
                self._spawn(self._kill(name))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CLOSE_SECONDS):
                    while any(not each.unreachable for each in self._launched.values()) and self._framework.connected:
                        self._news.clear()
                        await self._news.wait()
        finally:
            for chore in self._chores:
                chore.cancel()
            await asyncio.gather(*self._chores, return_exceptions=True)
            await self._stack.aclose()

    def add(self, name: str, scheduler: str) -> None:
        if not self._stopping:
            worker = self._delayed[name] = _Worker(name, scheduler, self._inherited.pop(name, _Record()))
            if delay := _RESTARTS.after(worker.record.early_ends):
                asyncio.get_running_loop().call_later(delay, self._enqueue, name)
            else:
                self._enqueue(name)

    def dismiss(self, name: str) -> None:
        self._delayed.pop(name, None)
        if self._queued.pop(name, None):
            self._demand_changed.set()
        if (worker := self._launched.get(name)) and not worker.leaving and not self._stopping:
            worker.leaving = True
            self._spawn(self._retire(worker))

    def note_joined(self, name: str) -> None:
        if worker := self._launched.get(name):
            worker.joined_at, worker.connected, self.error = time.monotonic(), True, None

    def note_left(self, name: str) -> None:
        if (worker := self._launched.get(name)) and not self._stopping:
            worker.connected = False
            self._spawn(self._see_off(worker))

    def _enqueue(self, name: str) -> None:
        if worker := self._delayed.pop(name, None):
            self._queued[name] = worker
            self._demand_changed.set()

    async def _state_demand(self) -> None:
        while True:
            await self._demand_changed.wait()
            self._demand_changed.clear()
            await patiently(self._request)

    async def _request(self) -> None:
        if not self._queued:
            self._reason = ""
        entries = [self._recipe.template.demand("workers", len(self._queued))] if self._queued else []
        await self._framework.request(entries)

    async def _follow_events(self) -> None:
        async for event in self._framework:
            self._news.set()
            if isinstance(event, Offer):
                await self._launch(event)
            elif isinstance(event, TaskUpdate) and event.task_id in self._launched:
                self._follow(self._launched[event.task_id], event)
            elif isinstance(event, DrainNotice):
                self._follow_drain(event)
            elif isinstance(event, Waiting) and self._queued:
                self._reason = event.summary
                _log.log(logging.INFO if self._launched else logging.WARNING, "Dask workers wait: %s", event.summary)

    async def _launch(self, offer: Offer) -> None:
        workers = list(self._queued.values())[: offer.entries.get("workers", 0)]
        for worker in workers:
            worker.agent_id = offer.agent_id
            self._launched[worker.name] = self._queued.pop(worker.name)
        if tasks := [self._recipe.task_for(worker.name, worker.scheduler) for worker in workers]:
            await patiently(lambda: self._framework.accept(offer, tasks))
        else:
            await patiently(lambda: self._framework.decline(offer, refuse_seconds=0))
        # A request may have overtaken an accept that had to be repeated.
        self._demand_changed.set()

    def _follow(self, worker: _Worker, update: TaskUpdate) -> None:
        worker.unreachable = update.state is TaskState.UNREACHABLE
        if update.state.is_terminal:
            del self._launched[worker.name]
            if not worker.leaving and not self._stopping:
                self._follow_end(worker, update)
        elif update.state is TaskState.KILLING and not worker.leaving:
            # It hands its data over by itself, while its successor is already on the way.
            _log.info("Dask worker %s is being killed: %s", worker.name, update.message or update.reason.value)
            self._succeed(worker, _Record())
        elif worker.unreachable and not worker.connected:
            # One that Dask still hears from is doing its work, whatever has become of its agent.
            self._framework.abandon(worker.name)

    def _follow_end(self, worker: _Worker, update: TaskUpdate) -> None:
        ending = f"{worker.name} on {worker.agent_id} {update.state.value}: {update.message or update.reason.value}"
        self._last_failure = ending
        _log.log(logging.WARNING if update.state is TaskState.FAILED else logging.INFO, "Dask worker %s", ending)
        before = worker.record
        if update.reason is TaskReason.EVICTED:
            self._succeed(worker, before)
        elif update.state is TaskState.DROPPED:
            # No fault of the worker, but an agent in trouble may drop launches as fast as they come.
            self._succeed(worker, _Record(before.early_ends + 1, before.failed_starts))
        elif worker.joined_at is not None:
            was_steady = time.monotonic() - worker.joined_at >= _STEADY_SECONDS
            self._succeed(worker, _Record(1 if was_steady else before.early_ends + 1))
        else:
            is_own_fault = update.state not in (TaskState.KILLED, TaskState.GONE)
            record = _Record(before.early_ends + 1, before.failed_starts + is_own_fault)
            self._succeed(worker, record)
            if update.state is TaskState.ERROR or (is_own_fault and record.failed_starts >= _STARTS_BEFORE_ERROR):
                self._spawn(self._report(ending, update))

    def _follow_drain(self, notice: DrainNotice) -> None:
        if notice.deadline is None:
            return
        for worker in self._launched.values():
            if worker.agent_id == notice.agent_id and not worker.leaving:
                self._succeed(worker, _Record())
                self._spawn(self._retire(worker, until_data_is_safe=True))

    def _succeed(self, worker: _Worker, record: _Record) -> None:
        worker.leaving = True
        if not self._stopping and (successor := self._dask.replace(worker.name)):
            self._inherited[successor] = record

    async def _retire(self, worker: _Worker, *, until_data_is_safe: bool = False) -> None:
        async def attempt() -> bool:
            is_there = worker.connected and not self._stopping and worker.name in self._launched
            return not is_there or await self._dask.retire(worker.name)

        is_done = await attempt()
        while until_data_is_safe and not is_done:
            await asyncio.sleep(_RETRY_SECONDS)
            # A retiring worker takes no data, so those that try together refuse each other. In turns, one leaves
            # and frees the room that its successor may need.
            async with self._turn_to_retire:
                is_done = await attempt()
        await self._kill(worker.name)

    async def _see_off(self, worker: _Worker) -> None:
        """A worker that Dask has lost never comes back, but may hang on to its room."""
        await asyncio.sleep(_EXIT_SECONDS)
        if worker.name in self._launched:
            if not worker.leaving:
                _log.warning("Dask has lost worker %s on %s", worker.name, worker.agent_id)
                self._succeed(worker, _Record())
            await self._kill(worker.name)

    async def _kill(self, name: str) -> None:
        if name in self._launched:
            await patiently(lambda: self._framework.kill(name, grace_seconds=_EXIT_SECONDS))

    async def _report(self, ending: str, update: TaskUpdate) -> None:
        output = b""
        with contextlib.suppress(EvenhandError, TimeoutError):
            async with asyncio.timeout(_OUTPUT_SECONDS), Operator(self._config) as operator:
                async for data in operator.read_log(
                    update.launch_id, agent=update.agent_id, stream=LogStream.STDERR, offset=-_OUTPUT_BYTES
                ):
                    output += data
        message = f"Dask workers cannot start. {ending}"
        if text := output.decode(errors="replace").strip():
            message += f"\nIts last output:\n{text}"
        if self.error is None:
            _log.error("%s", message)
        self.error = EvenhandError(ErrorCode.INVALID, message)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        chore = asyncio.create_task(work)
        self._chores.add(chore)
        chore.add_done_callback(self._reap)

    def _reap(self, chore: asyncio.Task[None]) -> None:
        self._chores.discard(chore)
        if chore.cancelled() or (failure := chore.exception()) is None or self._stopping:
            return
        is_refusal = isinstance(failure, EvenhandError)
        code = failure.code if isinstance(failure, EvenhandError) else ErrorCode.INTERNAL
        self.error = EvenhandError(code, f"the Dask cluster can run no more workers, and closes: {failure}")
        _log.error("%s", self.error, exc_info=None if is_refusal else failure)
        self.stop()
        self._dask.give_up()
