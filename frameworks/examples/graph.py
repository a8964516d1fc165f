"""Runs a dependency graph of shell commands, given as a TOML file with one table for each step.

    [build]
    command = "make"
    resources = "cpus:4;mem:2Gi"   # default: cpus:1;mem:128

    [test]
    command = "make test"
    needs = ["build"]
    retries = 2                    # default: 0

A step starts when all that it needs have finished, and is skipped if one of them fails for good.
"""

import argparse
import asyncio
import graphlib
import sys
import tomllib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evenhand.client import Framework
from evenhand.model import Demand, EvenhandError, Offer, Resources, TaskSpec, TaskState, TaskUpdate

KEYS = {"command": str, "needs": list, "retries": int, "resources": str}


@dataclass(frozen=True)
class Step:
    task: TaskSpec
    needs: list[str]
    retries: int


def read_step(name: str, table: Any) -> Step:
    if not isinstance(table, dict) or "command" not in table:
        raise ValueError(f"step {name} must be a table with a command")
    for key, value in table.items():
        if key not in KEYS:
            raise ValueError(f"step {name} has the unknown key {key}; the keys are {', '.join(KEYS)}")
        if type(value) is not KEYS[key]:
            raise ValueError(f"step {name}: {key} must be of type {KEYS[key].__name__}")
    if table.get("retries", 0) < 0:
        raise ValueError(f"step {name}: retries must not be negative")
    try:
        resources = Resources.parse(table.get("resources", "cpus:1;mem:128"))
        task = TaskSpec(name, table["command"], resources, demand_id=name)
    except EvenhandError as error:
        raise ValueError(f"step {name}: {error}") from None
    return Step(task, [str(need) for need in table.get("needs", [])], table.get("retries", 0))


def read_steps(path: Path) -> dict[str, Step]:
    tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    steps = {name: read_step(name, table) for name, table in tables.items()}
    for name, step in steps.items():
        if unknown := [need for need in step.needs if need not in steps]:
            raise ValueError(f"step {name} needs {unknown[0]}, which is not a step")
    return steps


class Graph:
    """Which steps are ready to launch, given what has become of the others."""

    def __init__(self, steps: dict[str, Step]) -> None:
        self.steps = steps
        self.outcomes: dict[str, TaskState] = {}
        self._order = graphlib.TopologicalSorter({name: step.needs for name, step in steps.items()})
        try:
            self._order.prepare()
        except graphlib.CycleError as error:
            raise ValueError(f"the steps form a cycle: {' -> '.join(error.args[1])}") from None
        self.ready = list(self._order.get_ready())
        self._failures: Counter[str] = Counter()
        self._running = 0

    @property
    def is_over(self) -> bool:
        return not self.ready and not self._running

    def demand(self) -> list[Demand]:
        return [Demand(name, self.steps[name].task.resources, count=1) for name in self.ready]

    def launch(self, offer: Offer) -> list[TaskSpec]:
        tasks = [self.steps[name].task for name in self.ready if name in offer.entries]
        self.ready = [name for name in self.ready if name not in offer.entries]
        self._running += len(tasks)
        return tasks

    def record_end(self, name: str, state: TaskState) -> None:
        self._running -= 1
        if state is TaskState.DROPPED:
            # It never started, so this costs no retry.
            self.ready.append(name)
        elif state in (TaskState.FAILED, TaskState.GONE) and self._failures[name] < self.steps[name].retries:
            self._failures[name] += 1
            self.ready.append(name)
            print(f"{name}: {state.value}, retry {self._failures[name]} of {self.steps[name].retries}", flush=True)
        else:
            self.outcomes[name] = state
            print(f"{name}: {state.value}", flush=True)
            if state is TaskState.FINISHED:
                self._order.done(name)
                self.ready += self._order.get_ready()


async def request(framework: Framework, graph: Graph) -> None:
    for status in await framework.request(graph.demand()):
        if status.fits_no_agent:
            print(f"{status.id}: fits no agent; waiting for one to join", flush=True)


async def run(graph: Graph, role: str) -> int:
    async with Framework("graph-example", roles=[role]) as framework:
        await request(framework, graph)
        while not graph.is_over:
            event = await anext(framework)
            if isinstance(event, Offer):
                await framework.accept(event, graph.launch(event))
            elif isinstance(event, TaskUpdate) and event.state.is_terminal:
                graph.record_end(event.task_id, event.state)
                await request(framework, graph)
    for name in graph.steps:
        if name not in graph.outcomes:
            print(f"{name}: skipped")
    return int(any(graph.outcomes.get(name) is not TaskState.FINISHED for name in graph.steps))


def main() -> int | str:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--role", default="*")
    arguments = parser.parse_args()
    try:
        graph = Graph(read_steps(arguments.file))
    except (OSError, ValueError) as error:
        return f"error: {arguments.file}: {error}"
    try:
        return asyncio.run(run(graph, arguments.role))
    except EvenhandError as error:
        return f"error: {error}"
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
