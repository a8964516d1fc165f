"""Does anything grow faster than the work? Each case is timed per unit of work at a tenth of its size and in full."""

import itertools
import random
from collections.abc import Callable

from benchmarks import cycles, placement
from benchmarks.measure import Figures, Run, expect, median_of, timed
from evenhand.model import AgentSpec, Demand, Ranges, Resources


def growth(run: Run) -> Figures:
    cases: dict[str, Callable[[Run, int], float]] = {
        "agents_and_roles": _agents_and_roles,
        "agents_with_demand": _agents_with_demand,
        "role_depth_per_level": _role_depth,
        "filters": _filters,
        "unlike_filters": _unlike_filters,
        "distinct_shapes": _distinct_shapes,
    }
    figures: Figures = {}
    for name, case in cases.items():
        tenth, whole = case(run, 1), case(run, 10)
        figures[name] = {"tenth_us": tenth * 1e6, "full_us": whole * 1e6, "ratio": whole / tenth}
    return figures | {"worst_ratio": max(each["ratio"] for each in figures.values())}


def _agents_and_roles(run: Run, tenths: int) -> float:
    """Per offer of `full`."""
    figures = cycles.full(Run(run.scale * tenths / 10, run.repeats, run.traces))
    return float(figures["cpu_seconds"] / figures["offers"])


def _agents_with_demand(run: Run, tenths: int) -> float:
    """Per placement of `demand`."""
    figures = placement.demand(Run(run.scale * tenths / 10, run.repeats, run.traces))
    return float(figures["cpu_seconds"] / figures["placed"])


def _role_depth(run: Run, tenths: int) -> float:
    """Per offer and level, at depth 3 and 30. Every level of every tenant has a framework, so all are contested."""
    depth, agents = 3 * tenths, run.sized(10_000)
    roles = [f"t{tenant}" + "/sub" * level for tenant in range(30) for level in range(depth)]

    def once() -> Figures:
        allocator = cycles.cluster(agents, roles)
        seconds, offers = timed(lambda: allocator.allocate(0))
        expect("offers", len(offers), agents)
        return {"cpu_seconds": seconds / sum(offer.role.count("/") + 1 for offer in offers)}

    return float(median_of(run, once)["cpu_seconds"])


def _filters(run: Run, tenths: int) -> float:
    """Per offer made and declined, with 50,000 and 500,000 filters standing."""
    agents = run.sized(5000)
    allocator = cycles.cluster(agents, ["*"] * 1000)
    clock = itertools.count()

    def once() -> Figures:
        seconds, offers = timed(lambda: cycles.declined_round(allocator, next(clock)))
        expect("offers", len(offers), agents)
        return {"cpu_seconds": seconds / agents}

    for _ in range(10 * tenths):
        cycles.declined_round(allocator, next(clock))
    return float(median_of(run, once)["cpu_seconds"])


def _unlike_filters(run: Run, tenths: int) -> float:
    """Per offer, on 500 and 5,000 agents, when one framework refuses each agent eight times with other ports free."""
    agents, rounds = run.sized(500 * tenths), 8

    def once() -> Figures:
        allocator = cycles.cluster(agents, ["*"])

        def refuse_in_turn() -> int:
            count = 0
            for now in range(rounds):
                port = Resources(ranges={"ports": Ranges([(31000 + now, 31000 + now)])})
                tasks = [allocator.adopt("f0", "*", f"a{number}", port) for number in range(agents)]
                count += len(cycles.declined_round(allocator, now))
                for task in tasks:
                    allocator.release(task)
            return count

        seconds, offers = timed(refuse_in_turn)
        expect("offers", offers, agents * rounds)
        return {"cpu_seconds": seconds / offers}

    return float(median_of(run, once)["cpu_seconds"])


def _distinct_shapes(run: Run, tenths: int) -> float:
    """Per placement, with 100 and 1,000 shapes, on agents of which no two are alike."""
    chance, shapes = random.Random(2), placement.random_shapes(100 * tenths)
    agents = [
        AgentSpec(
            f"a{n}", Resources.of(cpus=chance.randint(16, 96), mem=chance.randint(64_000, 512_000), disk=10**6 + n)
        )
        for n in range(run.sized(10_000, 20))
    ]
    requests = {f"r{n}": [Demand("work", shapes[n % len(shapes)], 100)] for n in range(run.sized(1000))}
    figures = placement.place(run, agents, requests)
    expect("tasks placed", figures["placed"], 100 * len(requests))
    return float(figures["cpu_seconds"] / figures["placed"])
