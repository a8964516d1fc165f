"""Schedules the copies of a command, and sees each to its end."""

import asyncio
import contextlib
import dataclasses
from collections import deque
from dataclasses import dataclass

from evenhand.client import Framework, Operator
from evenhand.frameworks.run.ending import agent_is_gone, exit_status, explanation
from evenhand.frameworks.run.relay import Relay
from evenhand.frameworks.run.sink import Sink
from evenhand.model import Demand, EvenhandError, Offer, TaskSpec, TaskState, TaskUpdate

INDEX_VARIABLE = "EVENHAND_TASK_INDEX"

_AGENT_PATIENCE_SECONDS = 120.0
_LAST_OUTPUT_SECONDS = 1.0
# Launching pauses while this many ended copies wait for their output to be written.
_MAX_UNRELAYED = 256
_STARTED = (TaskState.RUNNING, TaskState.KILLING, TaskState.FINISHED, TaskState.FAILED, TaskState.KILLED)


@dataclass(slots=True)
class _Copy:
    index: int
    relay: Relay | None = None
    lost_timer: asyncio.TimerHandle | None = None
    given_up: bool = False


class Copies:
    """`task` is the model for each copy, and `demand` gives their size and number."""

    def __init__(
        self, framework: Framework, operator: Operator, task: TaskSpec, demand: Demand, out: Sink, err: Sink
    ) -> None:
        self.status = 0
        self._framework = framework
        self._operator = operator
        self._task = task
        self._demand = demand
        self._out = out
        self._err = err
        self._several = demand.count != 1
        self._unlaunched = range(demand.count or 0)
        self._dropped: deque[int] = deque()
        self._live: dict[str, _Copy] = {}
        self._relays: set[Relay] = set()
        self._closings: set[asyncio.Task[None]] = set()
        self._unrelayed = 0
        self._paused = False
        self._stopping = False
        self._all_ended = asyncio.Event()

    async def run(self) -> None:
        """Returns when every copy has ended and its output is written."""
        scheduling = asyncio.create_task(self._schedule())
        scheduling.add_done_callback(lambda _: self._all_ended.set())
        try:
            await self._all_ended.wait()
            if scheduling.done():
                scheduling.result()
            await asyncio.gather(*self._closings)
        finally:
            for task in (scheduling, *self._closings):
                task.cancel()
            for copy in self._live.values():
                if copy.lost_timer:
                    copy.lost_timer.cancel()
            await asyncio.wait([scheduling, *self._closings])
            await asyncio.gather(*(relay.close() for relay in self._relays))

    async def kill_all(self) -> None:
        """Launches no more, and returns when the others have ended."""
        self._stopping, self._unlaunched = True, range(0)
        self._dropped.clear()
        self._check_all_ended()
        if self._live:
            await asyncio.gather(self._framework.request([]), *map(self._framework.kill, self._live))
            await self._all_ended.wait()

    @property
    def _waiting(self) -> int:
        return len(self._dropped) + len(self._unlaunched)

    async def _schedule(self) -> None:
        (standing,) = await self._framework.request([self._demand])
        if standing.fits_no_agent:
            self._err.note(f"no agent could run this even when empty ({self._size()}); waiting for one to join")
        async for event in self._framework:
            if isinstance(event, Offer):
                await self._launch(event)
            elif isinstance(event, TaskUpdate) and event.task_id in self._live:
                self._follow(event)
                if self._waiting and event.state in (TaskState.DROPPED, TaskState.ERROR):
                    await self._framework.request([dataclasses.replace(self._demand, count=self._waiting)])

    def _size(self) -> str:
        ports = [f"{self._demand.ports} ports"] if self._demand.ports else []
        return ", ".join([str(self._demand.shape), *ports, *map(str, self._demand.constraints)])

    async def _launch(self, offer: Offer) -> None:
        room = offer.entries[self._demand.id]
        if self._unrelayed >= _MAX_UNRELAYED:
            self._paused, room = True, 0
            await self._framework.suppress()
        tasks = [self._next_task() for _ in range(min(self._waiting, room))]
        if tasks:
            await self._framework.accept(offer, tasks)
        else:
            await self._framework.decline(offer, refuse_seconds=0)

    def _next_task(self) -> TaskSpec:
        if self._dropped:
            index = self._dropped.popleft()
        else:
            index, self._unlaunched = self._unlaunched[0], self._unlaunched[1:]
        task_id = f"{self._task.id}-{index}" if self._several else self._task.id
        self._live[task_id] = _Copy(index)
        return dataclasses.replace(self._task, id=task_id, env={**self._task.env, INDEX_VARIABLE: str(index)})

    def _follow(self, update: TaskUpdate) -> None:
        copy = self._live[update.task_id]
        if copy.lost_timer:
            copy.lost_timer.cancel()
        if update.state is TaskState.UNKNOWN:
            loop = asyncio.get_running_loop()
            copy.lost_timer = loop.call_later(_AGENT_PATIENCE_SECONDS, self._give_up, update.task_id)
        elif update.state is TaskState.GONE and copy.given_up:
            message = f"its agent did not return within {_AGENT_PATIENCE_SECONDS:.0f} s"
            update = dataclasses.replace(update, message=message)
        if copy.relay is None and update.state in _STARTED:
            copy.relay = Relay(self._operator, update.launch_id, self._out, self._err, whole_lines=self._several)
            self._relays.add(copy.relay)
        if not update.state.is_terminal:
            return
        del self._live[update.task_id]
        if update.state is not TaskState.DROPPED:
            self.status = self.status or exit_status(update)
            # Once a task's end is acknowledged, a restarted master can no longer find its output.
            self._framework.hold(update)
            self._unrelayed += 1
            closing = asyncio.create_task(self._close(copy, update))
            self._closings.add(closing)
            closing.add_done_callback(self._closings.discard)
        elif not self._stopping:
            self._dropped.append(copy.index)
        self._check_all_ended()

    def _give_up(self, task_id: str) -> None:
        self._live[task_id].given_up = True
        self._framework.abandon(task_id)

    def _check_all_ended(self) -> None:
        if not self._live and not self._waiting:
            self._all_ended.set()

    async def _close(self, copy: _Copy, update: TaskUpdate) -> None:
        fault = ""
        if copy.relay is not None:
            fault = await copy.relay.finish(_LAST_OUTPUT_SECONDS if agent_is_gone(update) else None)
            self._relays.discard(copy.relay)
        self._framework.release(update)
        if line := explanation(update):
            self._err.note(line)
        if fault:
            self.status = self.status or 1
            self._err.note(f"some output of {update.task_id} could not be read: {fault}")
        # Last lines and notes are only queued so far, and a stalled reader would let them pile up.
        await asyncio.gather(self._out.write(b""), self._err.write(b""))
        self._unrelayed -= 1
        if self._paused and self._waiting and self._unrelayed <= _MAX_UNRELAYED // 2:
            self._paused = False
            # If the framework has ended, the scheduling loop reports why.
            with contextlib.suppress(EvenhandError):
                await self._framework.unsuppress()
