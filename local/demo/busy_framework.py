"""The demo's framework, which runs as many short tasks as it is offered."""

import itertools
import random

from evenhand.client import ClientConfig, Framework
from evenhand.local.demo.script import TASK_SIZE
from evenhand.model import Demand, ErrorCode, EvenhandError, Offer, TaskSpec, TaskState, TaskUpdate

# Unlike lengths make tasks end one by one, so that shares are seen to move.
_TASK_SECONDS = (2.0, 4.0)


class BusyFramework:
    def __init__(self, role: str, master: ClientConfig) -> None:
        self.finished_tasks = 0
        self._role = role
        self._master = master
        self._numbers = itertools.count(1)
        self._random = random.Random(role)

    async def run(self) -> None:
        """Runs tasks until it is cancelled, or one of them fails."""
        async with Framework(self._role.rpartition("/")[2], roles=[self._role], master=self._master) as framework:
            await framework.request([Demand("work", TASK_SIZE)])
            async for event in framework:
                if isinstance(event, Offer):
                    await framework.accept(event, [self._next_task() for _ in range(event.entries["work"])])
                elif isinstance(event, TaskUpdate):
                    self._count(event)

    def _next_task(self) -> TaskSpec:
        seconds = self._random.uniform(*_TASK_SECONDS)
        return TaskSpec(f"task-{next(self._numbers)}", ["sleep", f"{seconds:.2f}"], TASK_SIZE, grace_seconds=1)

    def _count(self, update: TaskUpdate) -> None:
        if update.state is TaskState.FINISHED:
            self.finished_tasks += 1
        elif update.state.is_terminal and update.state is not TaskState.DROPPED:
            cause = update.message or update.reason.value
            raise EvenhandError(ErrorCode.INTERNAL, f"a task of {self._role} ended as {update.state.value}: {cause}")
