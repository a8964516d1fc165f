"""Schedules the copies of a command, and sees each to its end."""

import asyncio
import contextlib
import dataclasses
from collections import Counter, deque
from dataclasses import dataclass
from functools import partial

from evenhand.client import ConnectionChanged, Framework, Operator
from evenhand.frameworks.attempts import TaskTemplate
from evenhand.frameworks.patience import patiently
from evenhand.frameworks.run.ending import agent_is_gone, exit_status
from evenhand.frameworks.run.feeds import Feeds
from evenhand.frameworks.run.notes import Notes
from evenhand.frameworks.run.relay import Relay
from evenhand.frameworks.run.sink import Sink
from evenhand.frameworks.run.source import Source
from evenhand.frameworks.run.wait_notice import WaitNotice
from evenhand.model import (
    EvenhandError,
    Offer,
    OutputMode,
    TaskReason,
    TaskSpec,
    TaskState,
    TaskUpdate,
    Waiting,
    avoiding,
)

_LONGEST_TASK_ID = 200
_LAST_OUTPUT_SECONDS = 1.0
# Launching pauses while this many ended copies wait for their output to be written.
_MAX_UNRELAYED = 256
_STARTED = (TaskState.RUNNING, TaskState.KILLING, TaskState.FINISHED, TaskState.FAILED, TaskState.KILLED)


@dataclass(slots=True)
class _Copy:
    index: int
    relay: Relay | None = None


class Copies:
    """The copies of one run."""

    def __init__(
        self,
        framework: Framework,
        operator: Operator,
        template: TaskTemplate,
        count: int,
        out: Sink,
        err: Sink,
        source: Source | None,
    ) -> None:
        self.status = 0
        self._framework = framework
        self._operator = operator
        self._template = template
        self._demand = template.demand("copies", count)
        self._out = out
        self._err = err
        self._notes = Notes(err)
        self._feeds = None if source is None else Feeds(operator, source, err, self._may_start_more)
        self._wait_notice = WaitNotice(operator, err, lambda: bool(self._live))
        self._several = count != 1
        self._unlaunched = range(count)
        self._dropped: deque[int] = deque()
        self._reruns: Counter[int] = Counter()
        # By agent, how it refused the user.
        self._refusals: dict[str, TaskUpdate] = {}
        # Evicted copies that run again once their output is written, so that the two runs' lines do not mix.
        self._returning = 0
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
        noticing = asyncio.create_task(self._wait_notice.run())
        try:
            await self._all_ended.wait()
            if scheduling.done():
                scheduling.result()
            await asyncio.gather(*self._closings)
        finally:
            for task in (scheduling, noticing, *self._closings):
                task.cancel()
            await asyncio.wait([scheduling, noticing, *self._closings])
            await asyncio.gather(*(relay.close() for relay in self._relays))
            if self._feeds is not None:
                await self._feeds.close()

    async def kill_all(self) -> None:
        """Launches no more, and returns when the others have ended."""
        self._stopping = True
        self._launch_no_more()
        if self._live:
            kills = [patiently(partial(self._framework.kill, task_id)) for task_id in self._live]
            await asyncio.gather(patiently(self._request), *kills)
            await self._all_ended.wait()

    @property
    def may_be_running(self) -> bool:
        return bool(self._live)

    def _may_start_more(self) -> bool:
        is_starting = any(copy.relay is None for copy in self._live.values())
        return self._demand.preemptible or bool(self._waiting) or is_starting

    @property
    def _waiting(self) -> int:
        return len(self._dropped) + len(self._unlaunched)

    async def _schedule(self) -> None:
        await patiently(self._request)
        async for event in self._framework:
            if isinstance(event, Offer):
                await self._launch(event)
            elif isinstance(event, TaskUpdate) and event.task_id in self._live:
                self._follow(event)
                if event.state in (TaskState.DROPPED, TaskState.ERROR) or event.reason is TaskReason.USER_REFUSED:
                    await patiently(self._request)
            elif isinstance(event, Waiting) and self._waiting:
                self._wait_notice.set_reason(event)
            elif isinstance(event, ConnectionChanged):
                self._wait_notice.set_reason(None)

    async def _request(self) -> None:
        where = avoiding(self._demand.constraints, list(self._refusals))
        entries = [dataclasses.replace(self._demand, count=self._waiting, constraints=where)] if self._waiting else []
        statuses = await self._framework.request(entries)
        if self._refusals and statuses and (statuses[0].fits_no_agent or len(where) == len(self._demand.constraints)):
            self._give_up(next(reversed(self._refusals.values())))
            await self._framework.request([])

    def _give_up(self, refusal: TaskUpdate) -> None:
        self.status = self.status or exit_status(refusal)
        self._notes.explain_ending(refusal, runs_again=False)
        self._launch_no_more()

    def _launch_no_more(self) -> None:
        self._unlaunched = range(0)
        self._dropped.clear()
        self._wait_notice.set_reason(None)
        self._check_all_ended()

    async def _launch(self, offer: Offer) -> None:
        room = offer.entries.get(self._demand.id, 0)
        if self._unrelayed >= _MAX_UNRELAYED:
            self._paused, room = True, 0
            await patiently(self._framework.suppress)
        tasks = [self._next_task() for _ in range(min(self._waiting, room))]
        if not self._waiting:
            self._wait_notice.set_reason(None)
        if tasks:
            self._wait_notice.note_progress()
            await patiently(partial(self._framework.accept, offer, tasks))
        else:
            await patiently(partial(self._framework.decline, offer, refuse_seconds=0))

    def _next_task(self) -> TaskSpec:
        if self._dropped:
            index = self._dropped.popleft()
        else:
            index, self._unlaunched = self._unlaunched[0], self._unlaunched[1:]
        task_id = self._template.name[:_LONGEST_TASK_ID] + (f"-{index}" if self._several else "")
        if reruns := self._reruns[index]:
            task_id += f".{reruns + 1}"
        self._live[task_id] = _Copy(index)
        return self._template.task(
            task_id,
            index=index,
            attempt=reruns + 1,
            count=self._demand.count,
            demand_id=self._demand.id,
            output=OutputMode.STREAMED,
            takes_input=self._feeds is not None,
        )

    def _follow(self, update: TaskUpdate) -> None:
        copy = self._live[update.task_id]
        self._notes.follow_agent(update)
        if update.reason is TaskReason.USER_REFUSED:
            # It never ran, and another agent may know the user.
            self._refusals[update.agent_id] = update
            self._reruns[copy.index] += 1
            update = dataclasses.replace(update, state=TaskState.DROPPED)
        if copy.relay is None and update.state in _STARTED:
            copy.relay = Relay(
                self._operator,
                update,
                self._out,
                self._err,
                whole_lines=self._several,
                master_is_away=lambda: not self._framework.connected,
            )
            self._relays.add(copy.relay)
        if not update.state.is_terminal:
            if self._feeds is not None and copy.relay is not None:
                self._feeds.start(update.launch_id)
            return
        if self._feeds is not None:
            self._feeds.stop(update.launch_id)
        del self._live[update.task_id]
        self._wait_notice.note_progress()
        if update.state is not TaskState.DROPPED:
            if update.reason is TaskReason.EVICTED:
                self._reruns[copy.index] += 1
                self._returning += 1
            else:
                self.status = self.status or exit_status(update)
            # Once a task's end is acknowledged, its agent may delete its output.
            self._framework.defer(update)
            self._unrelayed += 1
            closing = asyncio.create_task(self._close(copy, update))
            self._closings.add(closing)
            closing.add_done_callback(self._closings.discard)
        elif not self._stopping:
            self._dropped.append(copy.index)
        self._check_all_ended()

    def _check_all_ended(self) -> None:
        if not self._live and not self._waiting and (self._stopping or not self._returning):
            self._all_ended.set()

    async def _close(self, copy: _Copy, update: TaskUpdate) -> None:
        fault = ""
        if copy.relay is not None:
            fault = await copy.relay.finish(_LAST_OUTPUT_SECONDS if agent_is_gone(update) else None)
            self._relays.discard(copy.relay)
        self._framework.acknowledge(update)
        was_evicted = update.reason is TaskReason.EVICTED
        self._notes.explain_ending(update, runs_again=was_evicted and not self._stopping)
        if fault:
            self.status = self.status or int(not was_evicted)
            self._err.note(f"the output of {update.task_id} is not whole: {fault}")
        # Last lines and notes are only queued so far, and a stalled reader would let them pile up.
        await asyncio.gather(self._out.write(b""), self._err.write(b""))
        self._unrelayed -= 1
        if was_evicted:
            await self._requeue(copy)
        if self._paused and self._waiting and self._unrelayed <= _MAX_UNRELAYED // 2:
            self._paused = False
            # If the framework has ended, the scheduling loop reports why.
            with contextlib.suppress(EvenhandError):
                await patiently(self._framework.unsuppress)

    async def _requeue(self, copy: _Copy) -> None:
        self._returning -= 1
        if not self._stopping:
            self._dropped.append(copy.index)
            with contextlib.suppress(EvenhandError):
                await patiently(self._request)
