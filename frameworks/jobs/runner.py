"""Drives the scheduler for one subscription: events in, then changes stored, then actions out."""

import asyncio
import contextlib
import time

from evenhand.client import ConnectionChanged, Event, Framework, Operator
from evenhand.frameworks.jobs import storage
from evenhand.frameworks.jobs.courier import Courier
from evenhand.frameworks.jobs.scheduler import Scheduler
from evenhand.model import ErrorCode, EvenhandError, TaskUpdate
from evenhand.model.errors import OUTAGES
from evenhand.store import Store
from evenhand.wire.backoff import delays

# Between two slices, callers are served.
_TURNS_PER_SLICE = 64
# Deadlines are by the wall clock, which may jump, as after a suspend.
_LONGEST_SLEEP_SECONDS = 60.0


class Runner:
    """`spare_role` is for when no job has one, as a framework needs a role."""

    def __init__(
        self, scheduler: Scheduler, store: Store, framework: Framework, operator: Operator, spare_role: str
    ) -> None:
        self.scheduler = scheduler
        self.is_ready = asyncio.Event()
        self._store = store
        self._framework = framework
        self._operator = operator
        self._spare_role = spare_role
        self._woken = asyncio.Event()
        self._tasks = asyncio.TaskGroup()
        self._courier = Courier(framework, scheduler, self._tasks, self._woken.set)
        self._waiters: list[asyncio.Future[None]] = []

    async def run(self) -> None:
        """Ends only by raising. What is in memory may then be ahead of the store, and must be dropped."""
        doubt = "the jobs framework stopped, and the change may or may not have been applied"
        failure = EvenhandError(ErrorCode.INTERNAL, f"{doubt}: check before you repeat it")
        try:
            async with self._tasks:
                for work in (self._read_events(), self._work(), self._watch_store()):
                    self._tasks.create_task(work)
        except ExceptionGroup as group:
            error = group.exceptions[0]
            if isinstance(error, EvenhandError) and error.code is ErrorCode.NOT_STORED:
                failure = EvenhandError(error.code, f"the jobs framework could not store it: {error.message}")
            raise error from None
        finally:
            self.is_ready.clear()
            for waiter in self._waiters:
                if not waiter.done():
                    waiter.set_exception(failure)

    async def stored(self) -> None:
        """Returns once every change so far is stored."""
        self._waiters.append(waiter := asyncio.get_running_loop().create_future())
        self._woken.set()
        await waiter

    async def _work(self) -> None:
        scheduler = self.scheduler
        while True:
            self._woken.clear()
            scheduler.work(turns=_TURNS_PER_SLICE)
            effects, served = scheduler.take_effects(), len(self._waiters)
            roles = {*scheduler.catalogue.roles, *scheduler.shared.lines.by_role} or {self._spare_role}
            if effects.has_changes:
                await self._store.write(storage.encode(effects))
            for waiter in self._waiters[:served]:
                if not waiter.done():
                    waiter.set_result(None)
            del self._waiters[:served]
            self._courier.take_roles(roles)
            for action in effects.actions:
                self._courier.perform(action)
            await asyncio.sleep(0)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(max(0.0, scheduler.wake_at - time.time()), _LONGEST_SLEEP_SECONDS)):
                    await self._woken.wait()

    async def _read_events(self) -> None:
        is_behind = True
        while True:
            if is_behind:
                await self._catch_up()
            event = await anext(self._framework)
            self._take(event)
            is_behind = event == ConnectionChanged(True)

    async def _catch_up(self) -> None:
        """What the master knows of every task is taken in before anything is decided."""
        for pause in delays():
            try:
                await self._framework.reconcile()
                await self._find_missing_ports()
            except EvenhandError as error:
                if error.code not in OUTAGES:
                    raise
            else:
                if await self._take_unread_events():
                    break
            await asyncio.sleep(pause)
        self.scheduler.caught_up()
        self.is_ready.set()
        self._woken.set()

    async def _take_unread_events(self) -> bool:
        """False if the connection changed meanwhile."""
        is_current = True
        with contextlib.suppress(TimeoutError):
            while True:
                async with asyncio.timeout(0):
                    event = await anext(self._framework)
                self._take(event)
                is_current &= not isinstance(event, ConnectionChanged)
        return is_current

    async def _find_missing_ports(self) -> None:
        """They come with the reply to a launch, which a restart may have lost."""
        tasks = self.scheduler.shared.tasks
        missing = {
            task_id for task_id, (job, _, each) in tasks.items() if job.specs[each.version].ports and not each.ports
        }
        for task in await self._operator.list_tasks(framework=self._framework.id) if missing else ():
            if task.update.task_id in missing:
                self.scheduler.booked(task.update.task_id, task.update.launch_id, task.resources.flattened())

    def _take(self, event: Event) -> None:
        if isinstance(event, TaskUpdate):
            self._courier.hold(event)
        elif event == ConnectionChanged(False):
            self.scheduler.connection_lost()
        self.scheduler.receive(event)
        self._woken.set()

    async def _watch_store(self) -> None:
        await self._store.deposed()
        raise EvenhandError(ErrorCode.NOT_LEADER, "this process no longer leads the store")
