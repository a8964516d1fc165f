"""A master's core in a random but repeatable state: two of one seed are twins, and stay so under the same moves."""

import contextlib
import itertools
import random

from evenhand.model import (
    Constraint,
    Demand,
    EvenhandError,
    Resources,
    RoleChange,
    ShardMode,
    ShardSpec,
    TaskReason,
    TaskSpec,
    calls,
)
from evenhand.model.agent_messages import KillLaunch
from tests.master.driver import Driver

ROLES = ["a", "a/x", "a/y", "b", "c"]
_AGENTS = ["cpus:4;mem:4096;ports:[1-9]", "cpus:8;mem:4096", "cpus:2;mem:1024;gpus:1", "cpus:2;mem:2048;cpus(a):2"]
_SHAPES = [Resources.parse(text) for text in ("cpus:1;mem:128", "cpus:1", "cpus:3;mem:512", "cpus:1;gpus:1")]


class RandomCluster:
    def __init__(self, seed):
        self.random = pick = random.Random(seed)
        timeouts = {"offer_timeout_seconds": 10**6, "rescind_after_seconds": 10**6, "agent_timeout_seconds": 10**6}
        self.driver = driver = Driver(**timeouts, hold_after_seconds=5, min_runtime_seconds=5)
        self._task_ids = itertools.count()
        self.agents = [driver.agent(f"n{n}", pick.choice(_AGENTS), rack=str(n % 2)) for n in range(pick.randint(2, 5))]
        if pick.random() < 0.2:
            driver.operations.set_shards([ShardSpec("s", ["b"], max_agents=1, mode=pick.choice(list(ShardMode)))])
        self.frameworks = [
            driver.framework(f"f{n}", pick.choice(ROLES), demand=None if pick.random() < 0.2 else 0)
            for n in range(pick.randint(2, 5))
        ]
        for framework in self.frameworks:
            if pick.random() < 0.8:
                self._request(framework)
        self.move(pick.randint(2, 12))
        if pick.random() < 0.15:
            driver.operations.remove_agent(self.agents.pop(0).spec.id, force=True)

    def changes(self):
        pick = self.random

        def amounts():
            cpus = [{"cpus": 1000 * pick.randint(0, 8)} for _ in range(3)]
            return pick.choice([None, {}, *cpus, {"mem": 512_000}, {"cpus": 4000, "mem": 1_024_000}])

        roles = pick.sample(ROLES, pick.randint(1, 2))
        return [
            RoleChange(role, pick.choice([None, 1, 4]), **{pick.choice(["limit", "guarantee"]): amounts()})
            for role in roles
        ]

    def move(self, times):
        moves = [self._launch] * 4 + [
            self._request,
            self._decline,
            self._finish,
            self._wait,
            self._set_roles,
            self._rare,
        ]
        for _ in range(times):
            self.random.choice(moves)(self.random.choice(self.frameworks))

    def end_victims(self):
        """All at once, as a preview has them."""
        victims = [(agent, kill) for agent in self.agents for kill in agent.take(KillLaunch)]
        for agent, _ in victims:
            agent.receive_launches()
        with _without_settling(self.driver):
            for agent, kill in victims:
                agent.update(kill.launch_id, "KILLED", reason=kill.reason)
        return [kill.launch_id for _, kill in victims if kill.reason is TaskReason.EVICTED]

    def decline_unwanted(self):
        """Offers for entries that have since been withdrawn, which are no demand's to lose."""
        for framework in self.frameworks:
            offers = self.driver.core.cluster.frameworks[framework.id].offers.values()
            framework.decline([offer for offer in offers if not _is_wanted(offer.grant)], 0)

    def _held_by(self, framework):
        return [each.offer for each in self.driver.views.offers() if each.framework_id == framework.id]

    def _request(self, framework):
        pick, entries = self.random, []
        for name in "pq"[: pick.randint(1, 2)]:
            rules = [Constraint.parse("rack=1")] * (pick.random() < 0.15)
            shape, count = pick.choice(_SHAPES), pick.choice([None, 1, 3, 6, 20])
            shaped = Demand(name, shape, count, constraints=rules, preemptible=pick.random() < 0.5)
            entries.append(shaped if pick.random() < 0.9 else Demand(f"any-{name}", constraints=rules))
        framework.call(calls.RequestResources("", entries))

    def _launch(self, framework):
        for offer in self._held_by(framework):
            entries = [name for name, units in offer.entries.items() for _ in range(units)]
            tasks = [TaskSpec(f"t{next(self._task_ids)}", "true", demand_id=name) for name in entries]
            framework.accept([offer], *tasks or [TaskSpec(f"t{next(self._task_ids)}", "true", _SHAPES[0])])

    def _decline(self, framework):
        framework.decline(self._held_by(framework)[:2], self.random.choice([0, 1000]))

    def _finish(self, _):
        agent = self.random.choice(self.agents)
        for task in self.driver.core.cluster.agents[agent.spec.id].live_tasks[:2]:
            agent.update(task.launch.launch_id, "FINISHED")

    def _wait(self, _):
        self.driver.advance(self.random.choice([0.3, 6]))
        self.end_victims()

    def _set_roles(self, _):
        with contextlib.suppress(EvenhandError):
            self.driver.operations.update_roles(self.changes(), force=True)

    def _rare(self, framework):
        if self.random.random() < 0.5:
            framework.call(calls.Suppress())
        else:
            self.driver.operations.drain_agent(self.random.choice(self.agents).spec.id, 10**6)


def _is_wanted(grant):
    takes_classic = any(entry.shape_class.shape is None for entry in grant.client.entries)
    return all(entry.position is not None for entry in grant.units) and (takes_classic or not grant.classic)


@contextlib.contextmanager
def _without_settling(driver):
    driver.settle = lambda: None
    yield
    del driver.settle
    driver.settle()
