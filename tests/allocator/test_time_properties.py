"""What holds over days, on random clusters of unlike agents."""

import math
from collections import Counter
from random import Random

import pytest

from tests.allocator.busy_cluster import DAY, HOUR, BusyCluster
from tests.allocator.depth import DEEP, TIME_LIMIT, seeds

pytestmark = [*TIME_LIMIT, pytest.mark.parametrize("batch", range(30 if DEEP else 1))]
# CPUs and GPUs.
MACHINES = [(4, 0), (8, 0), (16, 0), (8, 2), (16, 4)]
# A task lacks an agent and room under a limit in turns; an owner's small tasks use up its overdue starts.
HARD_SEEDS = (53, 81, 290)
# Small tasks take a guarantee back, use it up while borrowers are evicted, or are shielded by it.
GUARANTEE_SEEDS = (28, 77, 142, 381)
# An entitlement lies midway between two numbers of tasks.
COARSE_SEEDS = (46, 69)


class UnlikeAgents(BusyCluster):
    """It counts the CPU seconds that each role and each owner gets. Memory goes with CPUs, but not in proportion."""

    def __init__(self, rng, fewest=3, most=6):
        super().__init__()
        self.rng, self.machines = rng, [rng.choice(MACHINES) for _ in range(rng.randint(fewest, most))]
        for number, (cpus, gpus) in enumerate(self.machines):
            self.agent(f"n{number}", f"cpus:{cpus};mem:{cpus * rng.choice([2, 4])};gpus:{gpus}")

    def whole_machine(self):
        cpus, gpus = self.rng.choice(self.machines)
        return f"cpus:{cpus};mem:{cpus};gpus:{gpus}"

    def small_shape(self):
        has_gpus = any(gpus for _, gpus in self.machines)
        return f"cpus:{self.rng.randint(1, 3)};mem:{self.rng.randint(1, 4)};gpus:{self.rng.choice([0, 0, has_gpus]):d}"

    def after(self, seconds, action, *arguments):
        """Tasks never end together, and never after their time limits."""
        super().after(seconds * self.rng.uniform(0.5, 1), action, *arguments)

    def shares_over(self, seconds, key):
        cpus = Counter()
        for _ in range(200):
            self.advance(seconds / 200)
            for task in self.tasks:
                cpus[key(task)] += task.resources.scalars["cpus"]
        return {name: amount / cpus.total() for name, amount in cpus.items()}


def test_no_demand_that_can_fit_starves_while_tasks_end(batch):
    for rng in [*seeds(batch, 8), *map(Random, () if batch else HARD_SEEDS)]:
        cluster = UnlikeAgents(rng, 2, 4)
        cluster.role("lab", weight=rng.choice([0.1, 1]), limit=rng.choice(["", "cpus:16"]))
        cluster.role("lab/x", member_limit=rng.choice(["", "cpus:16"]))
        for role in ("lab/x", "lab/y", "other"):
            seconds = rng.choice([4, 12, 30]) * HOUR
            cluster.want(role, cluster.small_shape(), seconds=seconds, limit=rng.choice([0, 2 * seconds]), owner="ann")
        cluster.advance(rng.uniform(0, 2 * DAY))
        large = [
            cluster.submit(role, cluster.whole_machine(), seconds=HOUR, owner="ann", framework=f"large{number}")
            for number, role in enumerate(rng.choices(["lab/x", "lab/z", "other"], k=3))
        ]
        cluster.advance(30 * DAY, until=lambda large=large: all(work.started for work in large))
        assert all(work.started for work in large)


def test_nor_does_demand_that_needs_a_guarantee_whether_its_own_or_a_borrowed_one(batch):
    for rng in [*seeds(batch, 8), *map(Random, () if batch else GUARANTEE_SEEDS)]:
        cluster, preemptible = UnlikeAgents(rng, 1, 3), rng.random() < 0.7
        cpus = max(cpus for cpus, _ in cluster.machines)
        spare = sum(cpus for cpus, _ in cluster.machines) - cpus
        cluster.role("idle", guarantee=f"cpus:{spare + 2 * preemptible}")
        cluster.role("lab", guarantee=rng.choice(["", "cpus:2"]))
        for role in ("lab", "other"):
            seconds, borrows = rng.choice([4, 12, 30]) * HOUR, rng.random() < 0.5
            cluster.want(role, cluster.small_shape(), seconds=seconds, preemptible=borrows, framework=f"small-{role}")
        cluster.advance(rng.uniform(0, 2 * DAY))
        large = cluster.submit("lab", f"cpus:{cpus};mem:{cpus}", seconds=HOUR, preemptible=preemptible)
        cluster.advance(30 * DAY, until=lambda large=large: large.started)
        assert large.started


class Exact(UnlikeAgents):
    """Every task runs for just its time limit."""

    after = BusyCluster.after


def test_with_true_time_limits_backfill_never_delays_a_hold(batch):
    backfilled = 0
    for rng in seeds(batch, 20):
        cluster = Exact(rng)
        # Its weight keeps it ahead of all that comes later.
        cluster.role("large", weight=1000)
        for _ in range(60):
            cluster.submit("small", cluster.small_shape(), limit=rng.uniform(600, 8 * HOUR))
        large = cluster.submit("large", cluster.whole_machine(), limit=HOUR)
        cluster.advance(31)
        promised = min((hold.until for hold in cluster.holds() if hold.role == "large"), default=None)
        while promised and not large.started:
            cluster.submit("small", cluster.small_shape(), rng.randint(1, 3), limit=rng.uniform(60, 2 * HOUR))
            held, before = {hold.agent_id for hold in cluster.holds() if hold.role == "large"}, len(cluster.starts)
            cluster.advance(300, until=lambda large=large: large.started)
            backfilled += sum(task.agent_id in held and task.role == "small" for _, task in cluster.starts[before:])
            assert cluster.now <= promised
    assert backfilled > 20


def test_long_run_shares_approach_the_weights_whatever_the_tasks_lengths_and_sizes(batch):
    for rng in [*seeds(batch, 2), *map(Random, () if batch else COARSE_SEEDS)]:
        cluster, weights = UnlikeAgents(rng), {role: rng.randint(1, 3) for role in "pqr"}
        for role, weight in weights.items():
            cpus = rng.choice([1, 2, 4])
            cluster.role(role, weight=weight)
            cluster.want(role, f"cpus:{cpus};mem:{cpus}", seconds=cpus * rng.choice([3, 8, 24]) * HOUR)
        cluster.advance(5 * DAY)
        shares = cluster.shares_over(20 * DAY, lambda task: task.role)
        due = {role: each / sum(weights.values()) for role, each in weights.items()}
        assert shares == pytest.approx(due, abs=0.05)


def test_tasks_larger_than_their_roles_entitlement_get_it_no_more_than_that(batch):
    for rng in seeds(batch, 3):
        cluster, weight = UnlikeAgents(rng, 2, 3), rng.randint(6, 10)
        cpus = min(cpus for cpus, _ in cluster.machines)
        cluster.role("small", weight=weight)
        cluster.want("small", "cpus:2;mem:2", seconds=24 * HOUR)
        cluster.want("large", f"cpus:{cpus};mem:{cpus}", seconds=rng.choice([4, 12]) * HOUR)
        cluster.advance(5 * DAY)
        shares = cluster.shares_over(30 * DAY, lambda task: task.role)
        assert shares["large"] == pytest.approx(1 / (1 + weight), abs=0.04)


def test_splitting_work_over_more_entries_or_frameworks_gains_an_owner_nothing(batch):
    for rng in seeds(batch, 4):
        cluster, shape = UnlikeAgents(rng), f"cpus:{rng.choice([1, 2, 4])};mem:1"
        for number in range(6):
            framework = f"split{number % rng.choice([1, 6])}"
            cluster.want("team", shape, seconds=12 * HOUR, owner="split", framework=framework, name=f"job{number}")
        cluster.want("team", shape, seconds=12 * HOUR, owner="whole")
        cluster.advance(DAY)
        assert cluster.shares_over(10 * DAY, lambda task: task.owner)["split"] <= 0.52


def test_understating_a_time_limit_gains_an_owner_nothing(batch):
    """Its tasks are stopped at what it said, and it gets no more of the cluster for starting them more easily."""
    for rng in seeds(batch, 3):
        cluster = UnlikeAgents(rng)
        cluster.want("large", cluster.whole_machine(), 1, seconds=4 * HOUR, limit=4 * HOUR)
        for owner, limit in {"honest": 16 * HOUR, "sly": rng.choice([2, 4]) * HOUR}.items():
            cluster.want("team", "cpus:2;mem:1", seconds=16 * HOUR, limit=limit, owner=owner, name=owner)
        cluster.advance(2 * DAY)
        shares = cluster.shares_over(10 * DAY, lambda task: task.owner)
        assert shares["sly"] <= 1.1 * shares["honest"]
        assert all(task.deadline < math.inf and cluster.now <= task.deadline for task in cluster.tasks)
