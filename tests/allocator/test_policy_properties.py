"""Holds, evictions and shards on random clusters, judged from outside by the rules in docs/reference/allocation.md."""

import contextlib
import math
from collections import Counter
from fractions import Fraction

import pytest

from evenhand.allocator import Eviction, HoldBegan
from evenhand.model import EvenhandError, HoldCause, ShardMode, ShardSpec
from evenhand.model.roles import is_within
from tests.allocator.busy_cluster import BusyCluster
from tests.allocator.depth import DEEP, TIME_LIMIT, seeds

pytestmark = TIME_LIMIT
BATCHES = range(200 if DEEP else 1)
ROLES = ("a", "b", "c", "a/x", "a/y", "b/x")


class CheckedCluster(BusyCluster):
    def __init__(self, rng, *, one_resource=False):
        super().__init__({"hold_for_seconds": rng.choice([60, 900])})
        self.rng, self.one_resource, self.causes = rng, one_resource, Counter()
        self.started_at, self.specs = {}, {}
        for _ in range(rng.randint(1, 4)):
            self.add_random_agent()
        for role in rng.sample(ROLES, 4):
            self.set_random_policy(role)

    def add_random_agent(self):
        name, more = f"n{len(self.specs)}", self.rng.choice(["", "", ";cpus(a):2"]) + ";mem:8;ports:[1-20]"
        self.specs[name] = f"cpus:{self.rng.choice([4, 8])}" + ("" if self.one_resource else more)
        self.agent(name, self.specs[name])

    def set_random_policy(self, role):
        rng = self.rng
        guarantees = ["", "", "cpus:2", "cpus:3", *([] if self.one_resource else ["mem:3", "cpus:2;mem:4"])]
        with contextlib.suppress(EvenhandError):
            limit = rng.choice(["", "", "", "cpus:6", "cpus:10"])
            self.role(role, weight=rng.choice([1, 1, 3]), guarantee=rng.choice(guarantees), limit=limit)

    def want_random(self, role, seconds=math.inf):
        rng = self.rng
        shape = f"cpus:{rng.choice([1, 1, 1, 2, 3, 7])}" + ("" if self.one_resource else f";mem:{rng.randint(0, 3)}")
        ports = 0 if self.one_resource else rng.choice([0, 0, 2])
        name, preemptible = rng.choice("uv"), rng.random() < 0.7
        count = rng.choice([None, None, 1, 3, 0])
        self.want(role, shape, count, seconds=seconds, name=name, preemptible=preemptible, ports=ports)

    def take_in(self, notices):
        super().take_in(notices)
        self.started_at.update((task, time) for time, task in self.starts[len(self.started_at) :])
        holds = [each.hold for each in notices if isinstance(each, HoldBegan) and each.hold.evicting]
        evictions = [each for each in notices if isinstance(each, Eviction)]
        # A guarantee may go past any entitlement, and then these would tell nothing of the others.
        is_all_fair_share = all(each.cause is HoldCause.FAIR_SHARE for each in (*evictions, *holds))
        for eviction in evictions:
            self.causes[eviction.cause] += 1
            if eviction.cause is HoldCause.FAIR_SHARE:
                assert self.now - self.started_at[eviction.allocation] >= 60 - 1e-9
            for role in self.roles() if self.one_resource else ():
                loses, gains = (is_within(each, role.name) for each in (eviction.allocation.role, eviction.role))
                lead = self.foreseen(role.name) / self.total["cpus"] - role.entitlement
                if loses and not gains:
                    assert self.foreseen(role.name) >= role.policy.guarantee.get("cpus", 0), eviction
                    assert lead >= -1e-9 or not is_all_fair_share, eviction
                # What victims leave over may take a parent past its entitlement, like any free room.
                if role.name == eviction.role and role.name not in ("a", "b") and is_all_fair_share:
                    assert lead <= 1e-9, eviction

    def foreseen(self, role):
        """Its CPUs once the evictions under way are through."""
        tasks = [task.resources for task in self.tasks.keys() - self.evicting if is_within(task.role, role)]
        holds = [hold for hold in self.holds() if is_within(hold.role, role)]
        coming = [hold.demand.shape for hold in holds if hold.evicting or hold.cause is not HoldCause.LARGE_TASK]
        return sum(each.scalars["cpus"] for each in (*tasks, *coming))

    def check_books(self):
        ledger = self._ledger
        for agent in ledger.pool.by_id.values():
            parts = [*(task.bundle for task in agent.tasks), *(slot.kept[agent] for slot in agent.kept_for)]
            whole = sum(parts, agent.free)
            assert whole.contains(agent.total) and agent.total.contains(whole)
        assert not self.usage().offered
        for role in self.roles():
            holds = (hold for hold in self.holds() if hold.cause is HoldCause.LARGE_TASK and not hold.evicting)
            held = sum(hold.held.get("cpus", 0) for hold in holds if is_within(hold.role, role.name))
            if not role.reserved and not is_within(role.name, "a"):
                assert role.used.get("cpus", 0) + held <= role.policy.limit.get("cpus", math.inf)
        assert all(reason != "READY" for name, _ in self.work for reason in self.reasons(name))
        kept = (ledger.quota.owed, ledger.quota.evictable)
        ledger.reread_policies()
        assert kept == (ledger.quota.owed, ledger.quota.evictable)
        started = len(self.starts)
        self.settle()
        assert len(self.starts) == started, "demand that could be served was not woken"


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("one_resource", [True, False])
def test_with_steady_demand_evictions_stop(batch, one_resource):
    causes = Counter()
    for rng in seeds(batch, 60):
        cluster = CheckedCluster(rng, one_resource=one_resource)
        for _ in range(rng.randint(2, 7)):
            cluster.want_random(rng.choice(ROLES))
            cluster.advance(rng.choice([0, 1, 100]))
        cluster.advance(3000)
        evictions = len(cluster.evictions)
        cluster.advance(10_000)
        assert len(cluster.evictions) == evictions
        cluster.check_books()
        causes += cluster.causes
    assert causes[HoldCause.GUARANTEE] and causes[HoldCause.FAIR_SHARE]


@pytest.mark.parametrize("batch", BATCHES)
def test_like_preemptible_tasks_end_up_at_every_guarantee_and_entitlement(batch):
    for rng in seeds(batch, 30):
        cluster = BusyCluster(a="cpus:8", b="cpus:8", c="cpus:8")
        weights = {role: rng.randint(1, 3) for role in "pqrs"}
        guaranteed = rng.random() < 0.5
        for role, weight in weights.items():
            cluster.role(role, weight=weight, guarantee=f"cpus:{rng.randint(0, 6) * guaranteed}")
        for role in weights:
            cluster.want(role, "cpus:1", preemptible=True)
            cluster.advance(rng.choice([0, 100]))
        cluster.advance(600)
        for role in cluster.roles():
            due = 0 if guaranteed else math.floor(Fraction(24 * weights[role.name], sum(weights.values()))) - 2
            assert cluster.running(role.name) >= max(role.policy.guarantee.get("cpus", 0) // 1000, due)


@pytest.mark.parametrize("batch", BATCHES)
def test_the_books_hold_under_turnover_with_all_three_policies(batch):
    causes, outcomes = Counter(), Counter()
    for rng in seeds(batch, 25):
        cluster = CheckedCluster(rng)
        for _ in range(25):
            change_something(cluster, rng)
            cluster.advance(rng.choice([0, 1, 20, 70]))
            cluster.check_books()
        for framework in {name for name, _ in cluster.work}:
            cluster.remove_framework(framework)
        ledger = cluster._ledger
        assert not (
            cluster.holds() or ledger.preemptible or ledger.evicting or ledger.keeping or ledger.quota.evictable
        )
        causes += cluster.causes
        outcomes.update(cluster.outcomes())
    assert len(causes) >= 2 and len(outcomes) >= 4


def change_something(cluster, rng):
    agent = rng.choice(list(cluster.specs))
    match rng.choice(["demand"] * 5 + ["policy", "agent", "activity", "shards", "move", "move", "lose"]):
        case "demand":
            cluster.want_random(rng.choice(ROLES), rng.choice([math.inf, 25, 90]))
        case "policy":
            cluster.set_random_policy(rng.choice(ROLES))
        case "agent":
            cluster.add_random_agent()
        case "activity":
            cluster.set_agent_active(agent, rng.random() < 0.6)
        case "shards":
            specs = [ShardSpec(role, roles=[role], mode=rng.choice(list(ShardMode))) for role in rng.sample("abc", 2)]
            cluster.set_shards(specs[: rng.randint(0, 2)])
        case "move":
            with contextlib.suppress(EvenhandError):
                cluster.set_shard_of_agent(agent, rng.choice(["", "a", "b", "c"]))
        case "lose":
            for task in [task for task in cluster.tasks if task.agent_id == agent]:
                del cluster.tasks[task]
            cluster.remove_agent(agent)
            cluster.agent(agent, cluster.specs[agent])
