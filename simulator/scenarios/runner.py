"""Performs a scenario's steps on the allocator."""

import dataclasses
import random
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path

from evenhand.allocator import Allocation, Allocator, Grant, TaskRequest
from evenhand.model import AgentSpec, Demand, EvenhandError, RolePolicy
from evenhand.model.errors import invalid, quoted
from evenhand.simulator.scenarios import file_format as ops
from evenhand.simulator.scenarios.offer_check import describe_difference

_MAX_RUNNING_TASKS = 200_000


def replay_file(path: Path) -> str | None:
    """An account of the first difference, or None if the file passes.

    Raises EvenhandError if it is not a valid scenario. Neither text names the file.
    """
    return replay(ops.load(path))


def replay(document: object, *, seed: int = 0) -> str | None:
    """As `replay_file`, for a decoded file. `seed` picks the tasks that churn ends."""
    scenario, steps = ops.parse(document)
    try:
        run = _Run(scenario, seed)
    except EvenhandError as error:
        raise invalid("min_allocatable", str(error)) from None
    for label, step in steps:
        try:
            difference = run.perform(step)
        except EvenhandError as error:
            raise ops.at_step(label, error) from None
        if difference is not None:
            return f"{label}: {difference}"
    return None


class _Run:
    def __init__(self, scenario: ops.Scenario, seed: int) -> None:
        self._allocator = Allocator(min_offer=scenario.min_allocatable, usage_half_life_seconds=0)
        self._totals = scenario.compare == "totals"
        self._random = random.Random(seed)
        self._now = 0.0
        self._offers: list[Grant] = []
        self._tasks: dict[Allocation, str | None] = {}
        # What the file has introduced, so that a misspelt name is an error and not a step without effect.
        self._known: set[tuple[str, str]] = set()
        # By framework and role.
        self._running: Counter[tuple[str, str]] = Counter()
        self._requests: dict[tuple[str, str], ops.Request] = {}

    def perform(self, step: ops.Record) -> str | None:
        match step:
            case ops.Allocate():
                return describe_difference(step.offers, self._allocate(), totals=self._totals)
            case ops.Churn():
                return self._churn(step)
            case ops.Use():
                return self._use(step)
            case ops.Decline():
                for offer in self._take_offers(step):
                    self._allocator.decline(offer, self._now, step.refuse_seconds)
            case ops.Release():
                self._check_known("task", "task", step.task)
                for task in [task for task, name in self._tasks.items() if name == step.task]:
                    self._end(task)
            case ops.Request():
                self._requests[step.framework, step.role] = step
                self._state_demand(step)
            case ops.Suppress():
                self._allocator.suppress(step.framework, step.roles)
            case ops.Revive():
                self._allocator.revive(step.framework, step.roles)
            case ops.Advance():
                self._now += step.seconds
            case _:
                self._change_cluster(step)
        return None

    def _change_cluster(self, step: ops.Record) -> None:
        allocator = self._allocator
        match step:
            case ops.AddAgent():
                allocator.add_agent(AgentSpec(step.agent, step.everything))
                self._known.add(("agent", step.agent))
            case ops.RemoveAgent():
                self._drop(lambda holding: holding.agent_id == step.agent)
                allocator.remove_agent(step.agent)
            case ops.AddFramework():
                self._add_framework(step)
            case ops.RemoveFramework():
                self._drop(lambda holding: holding.framework_id == step.framework)
                self._requests = {key: each for key, each in self._requests.items() if key[0] != step.framework}
                allocator.remove_framework(step.framework)
            case ops.SetWeight():
                policy = allocator.policies.get(step.role, RolePolicy())
                allocator.set_policies({step.role: dataclasses.replace(policy, weight=step.weight)})
            case ops.SetQuota():
                policy = allocator.policies.get(step.role, RolePolicy())
                policy = dataclasses.replace(policy, guarantee=step.guarantees, limit=step.limits)
                allocator.set_policies({step.role: policy}, force=True)

    def _add_framework(self, step: ops.AddFramework) -> None:
        allocator = self._allocator
        allocator.add_framework(step.framework, step.roles, suppressed=step.suppressed, min_offer=step.min_allocatable)
        self._known.add(("framework", step.framework))
        self._known.update(("role", role) for role in step.roles)
        for index, used in enumerate(step.used):
            self._known.add(("task", used.task))
            try:
                self._record(allocator.adopt(step.framework, used.role, used.agent, used.everything), used.task)
            except EvenhandError as error:
                raise error.within(f"used[{index}]") from None

    def _allocate(self) -> list[Grant]:
        grants = self._allocator.allocate(self._now)
        self._offers += grants
        return grants

    def _take_offers(self, step: ops.Answer) -> list[Grant]:
        for kind, name in (("framework", step.framework), ("role", step.role), ("agent", step.agent)):
            if name is not None:
                self._check_known(kind, kind, name)
        taken = {
            offer: None
            for offer in self._offers
            if offer.framework_id == step.framework
            and step.role in (None, offer.role)
            and step.agent in (None, offer.agent_id)
        }
        self._offers = [offer for offer in self._offers if offer not in taken]
        return list(taken)

    def _use(self, step: ops.Use) -> str | None:
        if not step.everything:
            raise invalid("resources", "must not be empty")
        self._known.add(("task", step.task))
        task = TaskRequest(step.everything, exact=True)
        for offer in self._take_offers(step):
            [result] = self._allocator.accept([offer], [task], self._now, step.refuse_seconds)
            if isinstance(result, EvenhandError):
                return f"the offer on {offer.agent_id} should hold {step.everything}, but holds {offer.resources}"
            self._record(result, step.task)
        return None

    def _churn(self, step: ops.Churn) -> str | None:
        for field, names in (("keep", step.keep), ("at_least", step.at_least)):
            for name in names:
                self._check_known(field, "framework", name)
        may_end = [task for task in self._tasks if task.framework_id not in step.keep]
        may_end += self._fill(step.keep)
        for _ in range(step.steps):
            if may_end:
                self._end(may_end.pop(self._random.randrange(len(may_end))))
                may_end += self._fill(step.keep)
        running = Counter(task.framework_id for task in self._tasks)
        if all(running[name] >= floor for name, floor in step.at_least.items()):
            return None
        lines = [
            f"  {'!' if running[name] < floor else ' '} {name}: expected at least {floor}, actual {running[name]}"
            for name, floor in step.at_least.items()
        ]
        return "\n".join(["too few tasks are running (rows marked !)", *lines])

    def _fill(self, keep: Collection[str]) -> list[Allocation]:
        """Allocates and launches everything on offer. Returns the new tasks that churn may end."""
        self._allocate()
        started = []
        while self._offers:
            offer = self._offers.pop()
            units = sum(offer.entries.values())
            if len(self._tasks) + units > _MAX_RUNNING_TASKS:
                raise invalid("", f"more than the maximum of {_MAX_RUNNING_TASKS} tasks would run")
            tasks = [TaskRequest()] * units or [TaskRequest(offer.resources, exact=True)]
            for result in self._allocator.accept([offer], tasks, self._now, 0):
                if isinstance(result, EvenhandError):
                    raise result
                self._record(result, None)
                started.append(result)
        return [task for task in started if task.framework_id not in keep]

    def _state_demand(self, request: ops.Request) -> None:
        running = self._running[request.framework, request.role]
        count = None if request.tasks is None else max(0, request.tasks - running)
        self._allocator.request(request.framework, request.role, [Demand("tasks", request.resources, count)])

    def _record(self, task: Allocation, name: str | None) -> None:
        self._tasks[task] = name
        self._running[task.framework_id, task.role] += 1

    def _end(self, task: Allocation) -> None:
        self._allocator.release(task)
        self._forget(task)

    def _forget(self, task: Allocation) -> None:
        del self._tasks[task]
        self._running[task.framework_id, task.role] -= 1
        request = self._requests.get((task.framework_id, task.role))
        if request is not None and request.tasks is not None:
            # A request also unsuppresses, which the end of a task must not do.
            demands = self._allocator.demand_of(task.framework_id)
            self._state_demand(request)
            if any(each.suppressed and each.role == task.role for each in demands):
                self._allocator.suppress(task.framework_id, [task.role])

    def _drop(self, is_going: Callable[[Grant | Allocation], bool]) -> None:
        self._offers = [offer for offer in self._offers if not is_going(offer)]
        for task in [task for task in self._tasks if is_going(task)]:
            self._forget(task)

    def _check_known(self, field: str, kind: str, name: str) -> None:
        if (kind, name) not in self._known:
            raise invalid(field, f"no earlier step has the {kind} {quoted(name)}")
