"""Placing declared demand. The time covers the requests and the cycle."""

import csv
import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from benchmarks.measure import Figures, Run, Skipped, WrongResult, expect, median_of, timed
from evenhand.allocator import Allocator, Grant
from evenhand.model import AgentSpec, Demand, Resources

Requests = Mapping[str, Sequence[Demand]]


def demand(run: Run) -> Figures:
    """The tasks ask for about half of the cluster's CPUs and memory, and all fit."""
    kinds = [
        Resources.of(cpus=cpus, mem=cpus * gib_per_cpu * 1024, disk=1_000_000)
        for cpus in (16, 32, 48, 64, 96)
        for gib_per_cpu in (2, 4, 6, 8)
    ]
    agents = [AgentSpec(f"a{number}", kinds[number % 20]) for number in range(run.sized(10_000, 20))]
    shapes = random_shapes(50)
    requests = {f"r{number}": [Demand("work", shapes[number % 50], 100)] for number in range(run.sized(1000))}
    figures = place(run, agents, requests)
    expect("tasks placed", figures["placed"], 100 * len(requests))
    return figures


def openb(run: Run) -> Figures:
    """Pods of one size and QoS class make one entry."""
    nodes = _rows(run.traces / "openb_node_list_all_node.csv")
    pods = _rows(run.traces / "openb_pod_list_default.csv")
    nodes, pods = nodes[:: round(1 / min(run.scale, 1))], pods[:: round(1 / min(run.scale, 1))]
    agents = [AgentSpec(node["sn"], _size(node, "gpu")) for node in nodes]
    sizes = {size: _size(dict(size), "num_gpu") for size in map(_size_columns, pods)}
    requests: dict[str, list[Demand]] = {}
    for (qos, size), count in Counter((pod["qos"], _size_columns(pod)) for pod in pods).items():
        entries = requests.setdefault(qos, [])
        entries.append(Demand(f"size-{len(entries)}", sizes[size], count))
    figures = place(run, agents, requests)
    summary = f"{figures['placed']:,} of {len(pods):,} pods fitted on {len(agents):,} machines, none overbooked"
    return figures | {"pods": len(pods), "machines": len(agents), "summary": summary}


def random_shapes(count: int) -> list[Resources]:
    """Distinct, from 0.5 to 4 CPUs and 0.5 to 8 GiB per CPU."""
    chance = random.Random(1)
    shapes: dict[Resources, None] = {}
    while len(shapes) < count:
        cpus = chance.randint(1, 8) / 2
        shapes[Resources.of(cpus=cpus, mem=round(cpus * chance.uniform(512, 8192)), disk=1024)] = None
    return list(shapes)


def place(run: Run, agents: Sequence[AgentSpec], requests: Requests) -> Figures:
    """Each role has one framework of its name."""

    def once() -> Figures:
        allocator = Allocator()
        for agent in agents:
            allocator.add_agent(agent)
        for role in requests:
            allocator.add_framework(role, [role], suppressed=[role])

        def request_and_allocate() -> list[Grant]:
            for role, entries in requests.items():
                allocator.request(role, role, entries)
            return allocator.allocate(0)

        seconds, offers = timed(request_and_allocate)
        placed, booked = _audit(offers, agents, requests)
        return {
            "cpu_seconds": seconds,
            "offers": len(offers),
            "placed": placed,
            "placements_per_second": placed / seconds,
            "booked_fraction": {name: booked[name] / total for name, total in allocator.total.items()},
        }

    return median_of(run, once)


def _audit(offers: Iterable[Grant], agents: Sequence[AgentSpec], requests: Requests) -> tuple[int, Counter[str]]:
    """Adds up from the requests, not from the allocator's own books."""
    entries = {(role, entry.id): entry for role, listed in requests.items() for entry in listed}
    on_agent: dict[str, Counter[str]] = {agent.id: Counter() for agent in agents}
    served: Counter[tuple[str, str]] = Counter()
    for offer in offers:
        for entry_id, units in offer.entries.items():
            served[offer.role, entry_id] += units
            for name, amount in (entries[offer.role, entry_id].shape or Resources()).scalars.items():
                on_agent[offer.agent_id][name] += amount * units
    booked: Counter[str] = Counter()
    for agent in agents:
        if not agent.resources.contains(Resources(scalars=on_agent[agent.id])):
            raise WrongResult(f"{agent.id} is overbooked")
        booked.update(on_agent[agent.id])
    expect("entries served beyond their count", [key for key in served if served[key] > (entries[key].count or 0)], [])
    free = {agent.resources - Resources(scalars=on_agent[agent.id]) for agent in agents}
    waiting = {entry.shape for key, entry in entries.items() if entry.shape and served[key] < (entry.count or 0)}
    expect("tasks left waiting that fit", [each for each in waiting if any(room.contains(each) for room in free)], [])
    return served.total(), booked


def _rows(path: Path) -> list[dict[str, str]]:
    if not path.is_file():
        raise Skipped(f"there is no {path.name} in {path.parent}; give the folder of Alibaba's trace with --traces")
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def _size_columns(pod: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    return tuple((column, pod[column]) for column in ("cpu_milli", "memory_mib", "num_gpu"))


def _size(row: Mapping[str, str], gpu_column: str) -> Resources:
    """A pod that wants part of a GPU has `num_gpu` 1, so that column is the request rounded up."""
    cpus, mem, gpus = (int(row[column]) for column in ("cpu_milli", "memory_mib", gpu_column))
    return Resources(scalars={"cpus": cpus, "mem": mem * 1000, "gpus": gpus * 1000})
