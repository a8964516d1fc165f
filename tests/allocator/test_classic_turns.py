"""A framework that asks for nothing in particular has its turn before holds for those behind it."""

from collections import Counter
from random import Random

import pytest

from evenhand.allocator import TaskRequest
from evenhand.model import Resources
from tests.allocator.busy_cluster import DAY, HOUR, BusyCluster

ONE_GPU = Resources.parse("cpus:1;mem:32;gpus:1")
MACHINE = "cpus:16;mem:512;gpus:8"


class WithClassic(BusyCluster):
    """The framework `classic` starts up to `wanted` tasks of one GPU, and never suppresses its offers."""

    def __init__(self, wanted, seconds, **agents):
        super().__init__(**agents)
        self.wanted, self.seconds, self.rng = wanted, seconds, Random(1)
        self.add_framework("classic", ["classic"])

    def _answer(self, offer):
        if offer.framework_id != "classic":
            return super()._answer(offer)
        count = min(self.wanted, offer.resources.scalars.get("gpus", 0) // 1000)
        self.wanted -= count
        for task in self.accept([offer], [TaskRequest(ONE_GPU)] * count, self.now, HOUR):
            self.tasks[task] = None
            self.after(self.seconds * self.rng.uniform(0.9, 1), self._end_classic, task)

    def _end_classic(self, task):
        del self.tasks[task]
        self.release(task, self.now)


@pytest.mark.parametrize("agents", ["a", "ab"])
def test_beside_a_queue_of_large_jobs_it_gets_about_its_share(agents):
    cluster, gpus = WithClassic(10**6, 4 * HOUR, **dict.fromkeys(agents, MACHINE)), Counter()
    for size in cluster.rng.choices([2, 4, 8], k=60):
        cluster.submit("jobs", f"cpus:1;gpus:{size}", limit=cluster.rng.uniform(2, 8) * HOUR)
    for _ in range(5 * 24):
        cluster.advance(HOUR)
        for task in cluster.tasks:
            gpus[task.role] += task.resources.scalars["gpus"]
    assert gpus["classic"] / gpus.total() == pytest.approx(0.5, abs=0.07)


def test_once_it_has_left_room_unused_it_keeps_no_hold_back():
    cluster = WithClassic(1, 30 * DAY, a="cpus:1;mem:32;gpus:1")
    cluster.settle()
    cluster.role("classic", weight=100)
    cluster.agent("b", MACHINE)
    for number in range(8):
        cluster.submit("sweep", "cpus:1;gpus:1", limit=(number + 1) * 600)
    cluster.want("sweep", "cpus:1;gpus:1", limit=2 * HOUR)
    large = cluster.submit("large", "cpus:1;gpus:8")
    cluster.advance(2.1 * HOUR)
    assert large.started
