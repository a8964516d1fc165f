"""The framework behind a Dask cluster: it launches a task for each worker, and sees each to its end."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from evenhand.client import ClientConfig, Framework, Operator
from evenhand.frameworks.attempts import AttemptHistory, Blame, Ending, RefusingAgents, RetryPolicy
from evenhand.frameworks.dask.worker_template import DEMAND_ID, WorkerTemplate
from evenhand.frameworks.rate_limit import retry_if_overloaded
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

# An agent in trouble may drop launches as fast as they come.
_POLICY = RetryPolicy(keeps_running=True, backoff=Backoff(0.25, 30.0), steady_seconds=60.0, delays_drops=True)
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


@dataclass(slots=True)
class _Slot:
    """A place in the cluster, which one worker after another fills."""

    index: int
    history: AttemptHistory = field(default_factory=AttemptHistory)
    # How many in a row failed by their own fault before they joined.
    failed_starts: int = 0


@dataclass(slots=True)
class _Worker:
    name: str
    scheduler: str
    slot: _Slot
    agent_id: str = ""
    joined_at: float | None = None
    connected: bool = False
    unreachable: bool = False
    # It was dismissed, or has a successor, so its end is no news.
    leaving: bool = False


class Fleet:
    """The workers of one Dask cluster. Each is delayed, then queued, then launched, and never launched again.

    `error` says why workers cannot run, until one joins.
    """

    _framework: Framework

    def __init__(self, dask: Dask, config: ClientConfig, template: WorkerTemplate) -> None:
        self.error: EvenhandError | None = None
        self._dask = dask
        self._config = config
        self._template = template
        self._delayed: dict[str, _Worker] = {}
        self._queued: dict[str, _Worker] = {}
        self._launched: dict[str, _Worker] = {}
        self._inherited: dict[str, _Slot] = {}
        self._indexes = itertools.count()
        self._refusing = RefusingAgents()
        self._reason = ""
        self._last_failure = ""
        self._stopping = False
        self._demand_changed = asyncio.Event()
        self._news = asyncio.Event()
        self._turn_to_retire = asyncio.Lock()
        self._background: set[asyncio.Task[None]] = set()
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
        template = self._template.task
        if template.role is None:
            async with Operator(self._config) as operator:
                template = template.with_role_for(await retry_if_overloaded(operator.authenticate))
        framework = Framework(template.name, roles=[template.charged_role], master=self._config)
        self._framework = await self._stack.enter_async_context(framework)
        await retry_if_overloaded(self._request)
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
            for task in self._background:
                task.cancel()
            await asyncio.gather(*self._background, return_exceptions=True)
            await self._stack.aclose()

    def add(self, name: str, scheduler: str) -> None:
        if not self._stopping:
            slot = self._inherited.pop(name, None) or _Slot(next(self._indexes))
            self._delayed[name] = _Worker(name, scheduler, slot)
            if (delay := slot.history.not_before - time.monotonic()) > 0:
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
            worker.slot.failed_starts = 0

    def note_left(self, name: str) -> None:
        if (worker := self._launched.get(name)) and not self._stopping:
            worker.connected = False
            self._spawn(self._kill_if_lingering(worker))

    def _enqueue(self, name: str) -> None:
        if worker := self._delayed.pop(name, None):
            self._queued[name] = worker
            self._demand_changed.set()

    async def _state_demand(self) -> None:
        while True:
            await self._demand_changed.wait()
            self._demand_changed.clear()
            await retry_if_overloaded(self._request)

    async def _request(self) -> None:
        if not self._queued:
            self._reason = ""
        task, now = self._template.task, time.monotonic()
        refusing = self._refusing.ids(now)
        entries = [self._template.demand(len(self._queued), refusing)] if self._queued else []
        for answer in await self._framework.request(entries):
            if refusing and self._refusing.leave_no_agent(task, answer, now):
                self._fail_to_start(f"No agent runs them as their user: {self._refusing.latest_reason}")
                # As after any failed start, the attempts go on.
                self._refusing.forget()
                self._demand_changed.set()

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
        workers = list(self._queued.values())[: offer.entries.get(DEMAND_ID, 0)]
        for worker in workers:
            worker.agent_id = offer.agent_id
            self._launched[worker.name] = self._queued.pop(worker.name)
        tasks = [
            self._template.task_for(each.name, each.scheduler, each.slot.index, each.slot.history.count_launch())
            for each in workers
        ]
        if tasks:
            await retry_if_overloaded(lambda: self._framework.accept(offer, tasks))
        else:
            await retry_if_overloaded(lambda: self._framework.decline(offer, refuse_seconds=0))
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
            self._replace_at_once(worker)
        elif worker.unreachable and not worker.connected:
            # One that Dask still hears from is doing its work, whatever has become of its agent.
            self._framework.abandon(worker.name)

    def _follow_end(self, worker: _Worker, update: TaskUpdate) -> None:
        slot, now, ending = worker.slot, time.monotonic(), Ending.of(update, worker.agent_id)
        self._last_failure = words = f"{worker.name} on {worker.agent_id} {ending.words}"
        if update.reason is TaskReason.TIME_LIMIT and worker.joined_at is not None:
            # It has served its time, which is no failure.
            _log.info("Dask worker %s", words)
            self._replace_at_once(worker)
            return
        _log.log(logging.WARNING if update.state is TaskState.FAILED else logging.INFO, "Dask worker %s", words)
        if update.reason is TaskReason.USER_REFUSED and self._refusing.note(worker.agent_id, update.message, now):
            asyncio.get_running_loop().call_later(self._refusing.until - now, self._demand_changed.set)
        slot.history.judge(ending, _POLICY, now, None if worker.joined_at is None else now - worker.joined_at)
        self._replace(worker)
        if worker.joined_at is None:
            slot.failed_starts += ending.blame is Blame.TASK
            keeps_failing = ending.blame is Blame.TASK and slot.failed_starts >= _STARTS_BEFORE_ERROR
            keeps_being_lost = ending.is_machine_fault and slot.history.is_lost_too_often
            if keeps_failing or keeps_being_lost or update.state is TaskState.ERROR:
                self._spawn(self._report(words, update))

    def _follow_drain(self, notice: DrainNotice) -> None:
        if notice.deadline is None:
            return
        for worker in self._launched.values():
            if worker.agent_id == notice.agent_id and not worker.leaving:
                self._replace_at_once(worker)
                self._spawn(self._retire(worker, until_data_is_safe=True))

    def _replace_at_once(self, worker: _Worker) -> None:
        worker.slot.history.clear_setbacks()
        self._replace(worker)

    def _replace(self, worker: _Worker) -> None:
        worker.leaving = True
        if not self._stopping and (successor := self._dask.replace(worker.name)):
            self._inherited[successor] = worker.slot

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

    async def _kill_if_lingering(self, worker: _Worker) -> None:
        """A worker that Dask has lost never comes back, but may hang on to its room."""
        await asyncio.sleep(_EXIT_SECONDS)
        if worker.name in self._launched:
            if not worker.leaving:
                _log.warning("Dask has lost worker %s on %s", worker.name, worker.agent_id)
                self._replace_at_once(worker)
            await self._kill(worker.name)

    async def _kill(self, name: str) -> None:
        if name in self._launched:
            await retry_if_overloaded(lambda: self._framework.kill(name, grace_seconds=_EXIT_SECONDS))

    async def _report(self, ending: str, update: TaskUpdate) -> None:
        output = b""
        with contextlib.suppress(EvenhandError, TimeoutError):
            async with asyncio.timeout(_OUTPUT_SECONDS), Operator(self._config) as operator:
                async for data in operator.read_log(
                    update.launch_id, agent=update.agent_id, stream=LogStream.STDERR, offset=-_OUTPUT_BYTES
                ):
                    output += data
        text = output.decode(errors="replace").strip()
        self._fail_to_start(f"{ending}\nIts last output:\n{text}" if text else ending)

    def _fail_to_start(self, cause: str) -> None:
        message = f"Dask workers cannot start. {cause}"
        if self.error is None:
            _log.error("%s", message)
        self.error = EvenhandError(ErrorCode.INVALID, message)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._reap)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._background.discard(task)
        if task.cancelled() or (failure := task.exception()) is None or self._stopping:
            return
        is_refusal = isinstance(failure, EvenhandError)
        code = failure.code if isinstance(failure, EvenhandError) else ErrorCode.INTERNAL
        self.error = EvenhandError(code, f"the Dask cluster can run no more workers, and closes: {failure}")
        _log.error("%s", self.error, exc_info=None if is_refusal else failure)
        self.stop()
        self._dask.give_up()
