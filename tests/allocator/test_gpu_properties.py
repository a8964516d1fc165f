"""Random work on unlike GPU agents: no device is overbooked, none is idle that could serve, and nothing starves."""

from collections import Counter

import pytest

from evenhand.allocator import TaskRequest
from evenhand.allocator.budget import finished
from evenhand.model import AgentSpec, EvenhandError, Gpu, GpuName, Resources
from tests.allocator.busy_cluster import DAY, HOUR, BusyCluster
from tests.allocator.depth import DEEP, TIME_LIMIT, seeds
from tests.allocator.rig import policy

pytestmark = [*TIME_LIMIT, pytest.mark.parametrize("batch", range(30 if DEEP else 1))]
SIZES = (0.1, 0.25, 0.4, 0.6, 0.75, 1, 1, 2)


class GpuCluster(BusyCluster):
    """It keeps its own books, from what the tasks are told."""

    def __init__(self, rng):
        super().__init__()
        self.rng, self.specs, self.disabled = rng, {}, set()
        for name in "lmn"[: rng.randint(1, 3)]:
            count, reserved = rng.choice([1, 2, 4]), rng.choice([0, 0, 1])
            models = rng.choice(["x", "xy"])
            gpus = [Gpu(str(number), model=rng.choice(models)) for number in range(count + reserved)]
            resources = Resources.parse(f"cpus:{rng.choice([8, 32])};gpus:{count};gpus(c):{reserved}")
            self.specs[name] = AgentSpec(name, resources, gpus=gpus)
            self.add_agent(self.specs[name])
        self.names = [GpuName(name, gpu.id) for name, spec in self.specs.items() for gpu in spec.gpus]

    def _answer(self, offer):
        before = len(self.starts)
        super()._answer(offer)
        for _, task in self.starts[before:]:
            demand = self.tasks[task].demand
            self.check_task(task, task.gpus, demand.shape)
            models = {self.specs[task.agent_id].gpus[int(each)].model for each in task.gpus}
            assert all(rule.allows(model) for rule in demand.constraints for model in models)
        self.check_devices()

    def check_task(self, task, gpus, shape):
        size = shape.scalars["gpus"]
        assert list(gpus.values()) == ([size] if size < 1000 else [1000] * (size // 1000))
        assert self.disabled.isdisjoint(GpuName(task.agent_id, each) for each in gpus)

    def use(self):
        return sum((Counter({GpuName(t.agent_id, i): n for i, n in t.gpus.items()}) for t in self.tasks), Counter())

    def check_devices(self):
        assert max(self.use().values(), default=0) <= 1000
        for agent in self._ledger.pool.by_id.values():
            whole = sum(
                [task.bundle for task in (*agent.tasks, *agent.offers)], agent.free + agent.kept + agent.set_aside
            )
            assert whole.contains(agent.total) and agent.total.contains(whole)

    def has_room(self, work, use):
        """For one task, on devices that are not reserved."""
        size, avoided = work.demand.shape.scalars["gpus"], work.demand.avoid_gpus
        for name, spec in self.specs.items():
            gpus = spec.gpus[: spec.resources.scalars["gpus"] // 1000]
            gpus = [
                GpuName(name, each.id) for each in gpus if all(r.allows(each.model) for r in work.demand.constraints)
            ]
            free = [1000 - use[each] for each in gpus if each not in self.disabled and each not in avoided]
            cpus = sum(task.resources.scalars["cpus"] for task in self.tasks if task.agent_id == name) if use else 0
            is_enough = max(free, default=0) >= size if size < 1000 else free.count(1000) * 1000 >= size
            if is_enough and cpus + 1000 <= spec.resources.scalars["cpus"]:
                return True
        return False

    def add_work(self, *, once, framework=None):
        rng = self.rng
        options = {"preemptible": rng.random() < 0.3, "seconds": rng.uniform(3, 30) * HOUR}
        options |= {"where": ["gpu_model=x"] * (rng.random() < 0.2), "gang": once and rng.random() < 0.2}
        options |= {"avoid_gpus": rng.sample(self.names, rng.random() < 0.3), "name": f"job{len(self.work)}"}
        count = rng.randint(1, 3) if once else None
        return self.want(
            rng.choice("abc"), f"cpus:1;gpus:{rng.choice(SIZES)}", count, once=once, framework=framework, **options
        )

    def toggle_gpu(self):
        name = self.rng.choice(self.names)
        self.disabled ^= {name}
        self.set_gpus_disabled(name.agent_id, [each.gpu_id for each in self.disabled if each.agent_id == name.agent_id])

    def replace_task(self):
        """With another size, from an offer of more or from its own room alone."""
        rng = self.rng
        if not (tasks := [each for each in self.tasks if not each.gang and each not in self.evicting]):
            return
        old, shape = rng.choice(tasks), Resources.of(cpus=1, gpus=rng.choice(SIZES))
        self.want(old.role, "gpus:0.25", 0, name="growth")
        growth = self.work[old.role, "growth"].demand
        self.request(old.role, old.role, [type(growth)("growth", Resources.of(gpus=rng.choice(SIZES)), 1)])
        offers = self.allocate(self.now)
        own = [
            each for each in offers if (each.role, each.agent_id, False) == (old.role, old.agent_id, old.preemptible)
        ]
        booking = self.replace(old, old.resources.ports, own, TaskRequest(shape), self.now, 0, old.gpus)
        self.check_devices()
        if not isinstance(booking, EvenhandError):
            self.check_task(old, booking.gpus, shape)
            self.resize(old, booking.resources, booking.gpus)
            assert old.gpus == booking.gpus
        self.decline([each for each in offers if each not in own], self.now, 0)
        self._restate(old.role)

    def step(self):
        self.rng.choice(
            [
                *[lambda: self.add_work(once=True)] * 3,
                lambda: self.add_work(once=False),
                *[lambda: self.advance(self.rng.choice([60, HOUR, 10 * HOUR]))] * 3,
                self.toggle_gpu,
                self.replace_task,
                lambda: finished(self.preview_policies({"a": policy(limit="gpus:0.5")}, self.now, force=True)),
            ]
        )()
        self.settle()


def test_no_device_is_overbooked_and_none_is_idle_that_could_serve(batch):
    starts = 0
    for rng in seeds(batch, 40):
        cluster = GpuCluster(rng)
        for step in range(25):
            cluster.step()
            cluster.check_devices()
            for work in cluster.work.values():
                is_open = work.demand.count is None or (work.once and work.started < work.demand.count)
                if is_open and not work.demand.gang and not cluster.holds():
                    assert not cluster.has_room(work, cluster.use())
            for name in {work.framework for work in cluster.work.values()} if step % 12 == 11 else ():
                for waiting in cluster.explain(name):
                    assert waiting.agents_with_room + sum(waiting.ruled_out.values()) == waiting.agents
                    assert waiting.reasons[0].kind.name != "READY"
        starts += len(cluster.starts)
    assert starts > 500


def test_no_gpu_task_starves_among_parts(batch):
    for rng in seeds(batch, 10):
        cluster = GpuCluster(rng)
        cluster.toggle_gpu()
        for _ in range(3):
            cluster.add_work(once=False)
            cluster.advance(rng.uniform(0, 10 * HOUR))
        # Behind endless entries of its own framework, it would wait by that framework's choice.
        work = cluster.add_work(once=True, framework="late")
        if not work.demand.gang and cluster.has_room(work, Counter()):
            cluster.advance(30 * DAY, until=lambda work=work: work.started)
            assert work.started
