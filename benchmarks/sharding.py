"""What it costs to assign every agent to a shard."""

import collections
import random
from collections.abc import Sequence

from benchmarks.measure import Figures, Run, expect, median_of, timed
from evenhand.allocator.placement.sharding import ShardCandidate, assign
from evenhand.model.shards import ShardSpec

_NOW = 1000.0


def shards(run: Run) -> Figures:
    """10,000 agents of unlike sizes and loads, and six shards whose ranges overlap, one of which has to borrow."""
    count = run.sized(10_000, 100)
    part = count // 100
    specs = [
        ShardSpec("quick", utilization=(0, 0.3), prefer_warm=True, min_agents=5 * part, max_agents=10 * part),
        ShardSpec("notebooks", utilization=(0, 0.6), prefer_warm=True, min_agents=part, max_agents=15 * part),
        ShardSpec("services", utilization=(0.2, 0.7), min_agents=10 * part, max_agents=20 * part),
        ShardSpec("batch", utilization=(0.7, 1), min_agents=2 * part),
        ShardSpec("narrow", utilization=(0.5, 0.5), min_agents=5 * part),
        ShardSpec("any", max_agents=5 * part),
    ]
    rng = random.Random(1)
    agents = []
    for _ in range(count):
        total = rng.choice((4, 16, 64, 96)) * 1000
        name = f"{rng.getrandbits(64):016x}"
        agents.append(
            ShardCandidate(name, rng.randint(0, total), total, rng.random() < 0.2, rng.random() < 0.98, "", 0)
        )
    owners = assign(specs, agents, _NOW).owners
    steady = [agent._replace(shard=owners[agent.id], since=_NOW - rng.randint(0, 300)) for agent in agents]
    expect("a second assignment", assign(specs, steady, _NOW).owners == owners, True)
    shaken = [agent._replace(cpus_used=rng.randint(0, agent.cpus_total)) for agent in steady]
    cases = {"from_scratch_ms": agents, "steady_ms": steady, "all_loads_changed_ms": shaken}
    figures = {name: _milliseconds(run, specs, each) for name, each in cases.items()}
    return figures | {"worst_ms": max(figures.values())}


def _milliseconds(run: Run, specs: Sequence[ShardSpec], agents: Sequence[ShardCandidate]) -> float:
    def once() -> Figures:
        seconds, assignment = timed(lambda: assign(specs, agents, _NOW))
        sizes = collections.Counter(assignment.owners.values())
        wrong = [
            spec.name for spec in specs if not spec.min_agents <= sizes[spec.name] <= (spec.max_agents or len(agents))
        ]
        expect("shards outside their bounds", wrong, [])
        return {"cpu_seconds": seconds}

    return 1000 * float(median_of(run, once)["cpu_seconds"])
