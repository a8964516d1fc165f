"""Placing declared demand. The time covers the requests and the cycle."""

import functools
import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from benchmarks.measure import Figures, Run, WrongResult, expect, median_of, timed
from evenhand.allocator import Allocator, Grant
from evenhand.model import AgentSpec, Demand, Resources
from evenhand.model.agents import gpus_of
from evenhand.model.gpus import WHOLE_GPU
from evenhand.simulator.inputs import read_workload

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
    nodes, pods = run.trace("openb_node_list_all_node.csv"), run.trace("openb_pod_list_default.csv")
    workload, step = read_workload(pods, nodes), round(1 / run.scale)
    agents, tasks = workload.machines[::step], workload.tasks[::step]
    requests: dict[str, list[Demand]] = {}
    for (role, size), count in Counter((task.role, task.shape) for task in tasks).items():
        entries = requests.setdefault(role, [])
        entries.append(Demand(f"size-{len(entries)}", size, count))
    figures = place(run, agents, requests)
    summary = f"{figures['placed']:,} of {len(tasks):,} pods fitted on {len(agents):,} machines, none overbooked"
    return figures | {"pods": len(tasks), "machines": len(agents), "summary": summary}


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
    on_gpus: dict[str, Counter[str]] = {agent.id: Counter() for agent in agents}
    for offer in offers:
        on_gpus[offer.agent_id].update(offer.gpus)
        for entry_id, units in offer.entries.items():
            served[offer.role, entry_id] += units
            for name, amount in (entries[offer.role, entry_id].shape or Resources()).scalars.items():
                on_agent[offer.agent_id][name] += amount * units
    booked, free = Counter[str](), set[Resources]()
    for agent in agents:
        used, gpus = on_agent[agent.id], [WHOLE_GPU - on_gpus[agent.id][gpu.id] for gpu in gpus_of(agent)]
        if not agent.resources.contains(Resources(scalars=used)) or min(gpus, default=0) < 0:
            raise WrongResult(f"{agent.id} is overbooked")
        expect("the GPUs that offers name", on_gpus[agent.id].total(), used["gpus"])
        booked.update(used)
        for_one_task = WHOLE_GPU * gpus.count(WHOLE_GPU) or max(gpus, default=0)
        free.add(Resources(scalars={**(agent.resources - Resources(scalars=used)).scalars, "gpus": for_one_task}))
    expect("entries served beyond their count", [key for key in served if served[key] > (entries[key].count or 0)], [])
    waiting = {entry.shape for key, entry in entries.items() if entry.shape and served[key] < (entry.count or 0)}
    expect("tasks left waiting that fit", [each for each in waiting if any(room.contains(each) for room in free)], [])
    return served.total(), booked


def gang(run: Run) -> Figures:
    """No two agents have the same free, and each has places for one to four tasks. The worst case counts."""
    count, size = run.sized(10_000, 100), run.sized(1000, 10)
    cases: dict[str, dict[str, Any]] = {"any": {}, "per_agent": {"per_agent": 1}, "same": {"same": "zone"}}
    seconds = {
        f"{name}_ms": 1000 * median_of(run, functools.partial(_place_gang, count, size, options))["cpu_seconds"]
        for name, options in cases.items()
    }
    return seconds | {"worst_ms": max(seconds.values())}


def _place_gang(count: int, size: int, options: Mapping[str, Any]) -> Figures:
    allocator = Allocator()
    allocator.add_framework("busy", ["busy"], suppressed=["busy"])
    for number in range(count):
        whole = Resources.parse("cpus:64;mem:512Gi;gpus:8;ports:[31000-32000]")
        allocator.add_agent(AgentSpec(f"a{number}", whole, attributes={"zone": str(number // 4 % 8)}))
        allocator.adopt("busy", "busy", f"a{number}", Resources.of(cpus=1, mem=1 + number, gpus=2 * (number % 4)))
    allocator.add_framework("team", ["team"], suppressed=["team"])
    # The agents are filed at the first search, which a running master has long behind it.
    allocator.request("team", "team", [Demand("first", Resources.of(cpus=1), 1)])
    allocator.allocate(0)
    wanted = Demand("work", Resources.of(cpus=8, mem=32 * 1024, gpus=2), size, 1, gang=True, **options)
    seconds, offers = timed(lambda: (allocator.request("team", "team", [wanted]), allocator.allocate(0))[1])
    expect("tasks placed", [sum(each.places for each in offer.gang) for offer in offers], [size])
    return {"cpu_seconds": seconds}
