"""How much of Alibaba's GPUs can be filled, by the method of Weng et al., "Beware of Fragmentation" (2023).

The pods come one at a time in random order, and are then drawn again until 130% of the GPUs have been asked for. None
ends, and one that does not fit is dropped.
"""

import csv
import functools
import itertools
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean

from benchmarks.measure import Figures, Run, expect, timed
from evenhand.allocator import Allocation, Allocator, TaskRequest
from evenhand.model import AgentSpec, Demand, Resources

_SEEDS = 3
_LOAD = 1.3
# Other mixes of the same pods: which are drawn how many times as often, by their thousandths of a GPU.
_MIXES = {"more_parts": (range(1, 1000), 3), "more_large": (range(1001, 8001), 8), "more_without_gpus": (range(1), 2)}


def gpu_packing(run: Run) -> Figures:
    nodes = [row for row in _rows(run, "openb_node_list_all_node.csv") if int(row["gpu"])]
    agents = [AgentSpec(row["sn"], _size(row, 1000 * int(row["gpu"]))) for row in nodes[:: round(1 / run.scale)]]
    rows = _rows(run, "openb_pod_list_default.csv")
    pods = [_size(row, int(row["num_gpu"]) * int(row["gpu_milli"])) for row in rows]
    results = [timed(functools.partial(_percent_filled, pods, agents, seed)) for seed in range(_SEEDS)]
    figures = {"percent_filled": fmean(each[1] for each in results), "cpu_seconds": max(each[0] for each in results)}
    for name, (sizes, times) in _MIXES.items():
        mix = [*pods, *[pod for pod in pods if _gpus(pod) in sizes] * (times - 1)]
        figures[f"{name}_percent"] = _percent_filled(mix, agents, 0)
    return figures


def _rows(run: Run, name: str) -> list[dict[str, str]]:
    return list(csv.DictReader(run.trace(name).read_text().splitlines()))


def _size(row: dict[str, str], gpus: int) -> Resources:
    return Resources(
        scalars={"cpus": int(row["cpu_milli"]), "mem": 1000 * max(1, int(row["memory_mib"])), "gpus": gpus}
    )


def _gpus(resources: Resources) -> int:
    return resources.scalars.get("gpus", 0)


def _arrivals(pods: Sequence[Resources], most_gpus: float, seed: int) -> Iterator[Resources]:
    chance = random.Random(seed)
    for pod in itertools.chain(reversed(chance.sample(pods, len(pods))), iter(lambda: chance.choice(pods), None)):
        if (most_gpus := most_gpus - _gpus(pod)) < 0:
            return
        yield pod


def _percent_filled(pods: Sequence[Resources], agents: Sequence[AgentSpec], seed: int) -> float:
    allocator, capacity, use = Allocator(), sum(_gpus(agent.resources) for agent in agents), Counter[tuple[str, str]]()
    for agent in agents:
        allocator.add_agent(agent)
    allocator.add_framework("pods", ["pods"])
    for number, pod in enumerate(_arrivals(pods, _LOAD * capacity, seed)):
        allocator.request("pods", "pods", [Demand(str(number), pod, 1)])
        for offer in allocator.allocate(0):
            [task] = allocator.accept([offer], [TaskRequest()], 0)
            assert isinstance(task, Allocation)
            whole, part = divmod(_gpus(pod), 1000)
            expect("a pod's devices", list(task.gpus.values()), [part] if part else [1000] * whole)
            use.update({(task.agent_id, gpu): amount for gpu, amount in task.gpus.items()})
    expect("overbooked devices", [gpu for gpu, amount in use.items() if amount > 1000], [])
    return 100 * use.total() / capacity
