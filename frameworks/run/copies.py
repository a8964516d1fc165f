"""The scheduler of one run: it launches the copies of a command, and sees each to its end."""

import asyncio
import contextlib
import math
import signal
import time
from dataclasses import dataclass, field
from functools import partial

from evenhand.client import ConnectionChanged, Framework, Operator
from evenhand.frameworks.attempts import (
    AttemptHistory,
    Ending,
    LaunchQueue,
    RefusingAgents,
    RetryPolicy,
    TaskTemplate,
    Verdict,
)
from evenhand.frameworks.rate_limit import retry_if_overloaded
from evenhand.frameworks.run.notes import TaskNotes, WaitNotice
from evenhand.frameworks.run.output import Relay, Sink
from evenhand.frameworks.run.stdin import Feeds, Source
from evenhand.model import Offer, OutputMode, ReasonKind, TaskReason, TaskSpec, TaskState, TaskUpdate, Waiting

SIGNALED = 128

# As `timeout` exits.
_OUT_OF_TIME = 124
_POLICY = RetryPolicy(retries=0)
# The demand entries: for any agent, and for another than those on which a copy was lost.
_ANYWHERE, _ELSEWHERE = "copies", "retry"
_LONGEST_TASK_ID = 200
_LAST_OUTPUT_SECONDS = 1.0
# Launching pauses while this many ended copies wait for their output to be written.
_MAX_UNRELAYED = 256
_STARTED = (TaskState.RUNNING, TaskState.KILLING, TaskState.FINISHED, TaskState.FAILED, TaskState.KILLED)


@dataclass(slots=True)
class _Copy:
    """The fields after `history` are those of its present task."""

    index: int
    history: AttemptHistory = field(default_factory=AttemptHistory)
    agent_id: str = ""
    started_at: float | None = None
    relay: Relay | None = None


class Copies:
    """`status` is the first exit status that is not 0, of a copy that does not run again.

    Failing that it is 1 if a file or a pipe has had a lost attempt's stdout, which its reader would take for data.
    """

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
        self._count = count
        self._out = out
        self._err = err
        self._notes = TaskNotes(err)
        self._feeds = None if source is None else Feeds(operator, source, err, self._may_start_more)
        self._wait_notice = WaitNotice(operator, err, lambda: bool(self._live))
        self._queue = LaunchQueue(range(count))
        self._refusing = RefusingAgents()
        self._last_refusal: TaskUpdate | None = None
        # By index, those that run again. They are queued once their output is written, so that attempts do not mix.
        self._returning: dict[int, _Copy] = {}
        # By task id.
        self._live: dict[str, _Copy] = {}
        self._relays: set[Relay] = set()
        self._closings: set[asyncio.Task[None]] = set()
        self._unrelayed = 0
        self._has_lost_stdout = False
        self._paused = False
        self._stopping = False
        self._demand_changed = asyncio.Event()
        # A request must not overtake an accept that is being repeated, or that would lower the new count.
        self._turn_to_call = asyncio.Lock()
        self._all_ended = asyncio.Event()

    async def run(self) -> None:
        """Returns when every copy has ended and its output is written."""
        # Demand comes first: reading an event before it would ask for classic offers.
        await self._request()
        loops = [asyncio.create_task(loop) for loop in (self._follow_events(), self._state_demand())]
        for loop in loops:
            loop.add_done_callback(lambda _: self._all_ended.set())
        noticing = asyncio.create_task(self._wait_notice.run())
        try:
            await self._all_ended.wait()
            for loop in loops:
                if loop.done():
                    loop.result()
            await asyncio.gather(*self._closings)
            if self._has_lost_stdout:
                self.status = self.status or 1
                self._err.note("stdout also holds the output of an attempt that was lost, so this run fails")
        finally:
            for task in (tasks := [*loops, noticing, *self._closings]):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await asyncio.gather(*(relay.close() for relay in self._relays))
            if self._feeds is not None:
                await self._feeds.close()

    async def kill_all(self) -> None:
        """Launches no more, and returns when the others have ended."""
        self._launch_no_more()
        if self._live:
            await asyncio.gather(*(retry_if_overloaded(partial(self._framework.kill, each)) for each in self._live))
            await self._all_ended.wait()

    @property
    def may_be_running(self) -> bool:
        return bool(self._live)

    def _may_start_more(self) -> bool:
        """Whether a copy is known to need the input from its start. That one may be lost is too rare to keep it all."""
        is_starting = any(copy.relay is None for copy in self._live.values())
        return self._template.preemptible or bool(self._queue or self._returning) or is_starting

    async def _follow_events(self) -> None:
        async for event in self._framework:
            if isinstance(event, Offer):
                async with self._turn_to_call:
                    await self._launch(event)
            elif isinstance(event, TaskUpdate) and event.task_id in self._live:
                self._follow(self._live[event.task_id], event)
            elif isinstance(event, Waiting) and self._queue:
                self._note_waiting(event)
            elif isinstance(event, ConnectionChanged):
                self._wait_notice.note_connection(is_connected=event.connected)

    # Demand and launches

    async def _state_demand(self) -> None:
        due_at = math.inf
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if due_at == math.inf else due_at - time.monotonic()):
                    await self._demand_changed.wait()
            self._demand_changed.clear()
            async with self._turn_to_call:
                due_at = await self._request()

    async def _request(self) -> float:
        """Returns when the demand changes by itself."""
        # Sets of agents outside which, as the master has just said, none could take a copy.
        hopeless: set[tuple[str, ...]] = set()
        while True:
            queue, now = self._queue, time.monotonic()
            due_at = queue.advance(now, lambda: (copy.agent_id for copy in self._live.values()), hopeless.__contains__)
            refusing, avoided = self._refusing.ids(now), queue.avoided
            entries = [
                self._template.demand(_ELSEWHERE, queue.for_other_agents, sorted({*refusing, *avoided})),
                self._template.demand(_ANYWHERE, queue.for_any_agent, refusing),
            ]
            request = partial(self._framework.request, [entry for entry in entries if entry.count])
            answers = {answer.id: answer for answer in await retry_if_overloaded(request)}
            if not (_ELSEWHERE in answers and answers[_ELSEWHERE].fits_no_agent):
                break
            hopeless.add(avoided)
        if refusing and _ANYWHERE in answers and self._refusing.leave_no_agent(self._template, answers[_ANYWHERE], now):
            self._give_up()
        return min(due_at, self._refusing.until) if refusing else due_at

    def _give_up(self) -> None:
        assert self._last_refusal is not None
        self.status = self.status or _exit_status(self._last_refusal)
        self._notes.explain_ending(self._last_refusal)
        self._launch_no_more()

    def _note_waiting(self, waiting: Waiting) -> None:
        reason = next((each for each in waiting.reasons if each.kind is ReasonKind.TIME_LIMIT), None)
        if reason is None:
            self._wait_notice.set_reason(waiting)
            return
        # No room that comes free would start it.
        self.status = self.status or 1
        self._notes.explain_time_limit(self._template.time_limit_seconds, reason)
        self._launch_no_more()

    def _launch_no_more(self) -> None:
        self._stopping, self._queue, self._returning = True, LaunchQueue(range(0)), {}
        self._demand_changed.set()
        self._wait_notice.set_reason(None)
        self._check_all_ended()

    async def _launch(self, offer: Offer) -> None:
        room = offer.entries
        if self._unrelayed >= _MAX_UNRELAYED:
            self._paused, room = True, {}
            await retry_if_overloaded(self._framework.suppress)
        retries = self._queue.take_for(offer.agent_id, room.get(_ELSEWHERE, 0), time.monotonic())
        tasks = [self._task_for(index, offer, _ELSEWHERE) for index in retries]
        tasks += [self._task_for(index, offer, _ANYWHERE) for index in self._queue.take(room.get(_ANYWHERE, 0))]
        if retries:
            self._demand_changed.set()
        if not self._queue:
            self._wait_notice.set_reason(None)
        if tasks:
            self._wait_notice.note_progress()
            await retry_if_overloaded(partial(self._framework.accept, offer, tasks))
        else:
            await retry_if_overloaded(partial(self._framework.decline, offer, refuse_seconds=0))

    def _task_for(self, index: int, offer: Offer, entry_id: str) -> TaskSpec:
        earlier = self._returning.pop(index, None)
        copy = _Copy(index, earlier.history if earlier else AttemptHistory(), offer.agent_id)
        attempt = copy.history.count_launch()
        task_id = self._template.name[:_LONGEST_TASK_ID]
        task_id += (f"-{index}" if self._count > 1 else "") + (f".{attempt}" if attempt > 1 else "")
        self._live[task_id] = copy
        return self._template.task(
            task_id,
            index=index,
            attempt=attempt,
            count=self._count,
            demand_id=entry_id,
            output=OutputMode.STREAMED,
            takes_input=self._feeds is not None,
        )

    # Updates

    def _follow(self, copy: _Copy, update: TaskUpdate) -> None:
        self._notes.follow_agent(update)
        if copy.started_at is None and update.state is TaskState.RUNNING:
            copy.started_at = time.monotonic()
        if copy.relay is None and update.state in _STARTED and update.reason is not TaskReason.USER_REFUSED:
            copy.relay = Relay(
                self._operator,
                update,
                self._out,
                self._err,
                whole_lines=self._count > 1,
                master_is_away=lambda: not self._framework.connected,
            )
            self._relays.add(copy.relay)
        if update.state.is_terminal:
            self._end(copy, update)
        elif self._feeds is not None and copy.relay is not None:
            self._feeds.start(update.launch_id)

    def _end(self, copy: _Copy, update: TaskUpdate) -> None:
        now, ending = time.monotonic(), Ending.of(update, copy.agent_id)
        del self._live[update.task_id]
        if self._feeds is not None:
            self._feeds.stop(update.launch_id)
        self._wait_notice.note_progress()
        self._queue.note_room(copy.agent_id, now)
        if update.reason is TaskReason.USER_REFUSED:
            self._refusing.note(copy.agent_id, update.message, now)
            self._last_refusal = update
        verdict = copy.history.judge(ending, _POLICY, now, None if copy.started_at is None else now - copy.started_at)
        has_input = self._feeds is None or self._feeds.can_start_over
        if verdict is Verdict.AGAIN and has_input and not self._stopping:
            self._returning[copy.index] = copy
        else:
            self.status = self.status or _exit_status(update)
        if ending.was_turned_away:
            self._requeue(copy)
        else:
            # Once a task's end is acknowledged, its agent may delete its output.
            self._framework.defer(update)
            self._unrelayed += 1
            lacks_input = verdict is Verdict.AGAIN and not has_input
            closing = asyncio.create_task(self._close(copy, update, lacks_input=lacks_input))
            self._closings.add(closing)
            closing.add_done_callback(self._closings.discard)
        if self._queue.for_other_agents or update.state is TaskState.ERROR:
            self._demand_changed.set()
        self._check_all_ended()

    async def _close(self, copy: _Copy, update: TaskUpdate, *, lacks_input: bool) -> None:
        fault = ""
        if copy.relay is not None:
            fault = await copy.relay.finish(_LAST_OUTPUT_SECONDS if _agent_is_gone(update) else None)
            self._relays.discard(copy.relay)
        self._framework.acknowledge(update)
        runs_again = copy.index in self._returning
        if runs_again and copy.relay is not None:
            copy.relay.end_lines()
            # Whoever asks for `preemptible` expects a copy to start over.
            if update.reason is not TaskReason.EVICTED and not self._out.is_terminal:
                self._has_lost_stdout |= copy.relay.has_stdout
        self._notes.explain_ending(
            update, runs_again=runs_again, lacks_input=lacks_input, is_lost_too_often=copy.history.is_lost_too_often
        )
        if fault:
            self.status = self.status or int(not runs_again)
            self._err.note(f"the output of {update.task_id} is not whole: {fault}")
        # Last lines and notes are only queued so far, and a stalled reader would let them pile up.
        await asyncio.gather(self._out.write(b""), self._err.write(b""))
        self._unrelayed -= 1
        self._requeue(copy)
        if self._paused and self._queue and self._unrelayed <= _MAX_UNRELAYED // 2:
            self._paused = False
            # A request resumes offers.
            self._demand_changed.set()

    def _requeue(self, copy: _Copy) -> None:
        if copy.index in self._returning:
            self._queue.add(copy.index, copy.history)
            self._demand_changed.set()

    def _check_all_ended(self) -> None:
        if not (self._live or self._queue or self._returning):
            self._all_ended.set()


def _exit_status(update: TaskUpdate) -> int:
    """Only a task that finished gives 0, even if one that was killed exited with it."""
    if update.state is TaskState.FINISHED:
        return 0
    if update.reason is TaskReason.OUT_OF_MEMORY:
        return SIGNALED + signal.SIGKILL
    if update.reason is TaskReason.TIME_LIMIT and update.state is TaskState.FAILED:
        return _OUT_OF_TIME
    if update.signal:
        return SIGNALED + update.signal
    return update.exit_code or (SIGNALED + signal.SIGTERM if update.state is TaskState.KILLED else 1)


def _agent_is_gone(update: TaskUpdate) -> bool:
    return update.state is TaskState.GONE or update.reason in (TaskReason.AGENT_STOPPED, TaskReason.AGENT_REMOVED)
