"""An allocator in virtual time, among frameworks that launch all they are offered and ask again for what is evicted."""

import dataclasses
import heapq
import itertools
import math
from collections import Counter
from dataclasses import dataclass

from evenhand.allocator import Eviction, HoldBegan, HoldEnded, TaskRequest
from evenhand.model import Demand
from tests.allocator.rig import Rig, entry

GRACE_SECONDS = 5
HOUR, DAY = 3600, 86400


@dataclass
class Work:
    """`demand.count` is how many it wants to have running, or None for all it can get. `seconds` is a task's life.

    Work that runs `once` wants so many tasks to start, and replaces none.
    """

    framework: str
    role: str
    demand: Demand
    seconds: float
    declines: bool
    once: bool
    started: int = 0


class BusyCluster(Rig):
    def __init__(self, settings=(), **agents):
        super().__init__(settings, **agents)
        self.now = 0.0
        self.work, self.tasks, self.evicting = {}, {}, set()
        self.evictions, self.began, self.ended, self.starts = [], [], [], []
        self._timers, self._order = [], itertools.count()

    def want(self, role, shape, count=None, *, seconds=math.inf, framework=None, name="work", **options):
        framework, manner = framework or role, (options.pop("declines", False), options.pop("once", False))
        if not any(work.framework == framework for work in self.work.values()):
            self.add_framework(framework, [role])
        work = self.work[framework, name] = Work(
            framework, role, entry(name, shape, count, **options), seconds, *manner
        )
        self._restate(framework)
        self.settle()
        return work

    def submit(self, role, shape, count=1, **options):
        return self.want(role, shape, count, **{"name": f"job{len(self.work)}", "once": True} | options)

    def running(self, role=None):
        counts = Counter(task.role for task in self.tasks)
        return counts if role is None else counts[role]

    def end(self, task):
        if work := self.tasks.pop(task, None):
            self.evicting.discard(task)
            self.release(task, self.now)
            self._restate(work.framework)

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._timers, (self.now + seconds, next(self._order), action, arguments))

    def advance(self, seconds, until=lambda: False):
        """Returns how long it took."""
        start = self.now
        self.settle()
        while self.now < start + seconds and not until():
            self.now = min(start + seconds, self.next_review, self.next_filter_end, *(t[0] for t in self._timers[:1]))
            self.settle()
        return self.now - start

    def settle(self):
        for _ in range(10_000):
            if self.has_notices:
                self.take_in(self.take_notices())
            elif self._timers and self._timers[0][0] <= self.now:
                _, _, action, arguments = heapq.heappop(self._timers)
                action(*arguments)
            elif self.has_work or self.next_filter_end <= self.now:
                for offer in self.allocate(self.now):
                    self._answer(offer)
            elif self.next_review <= self.now:
                self.review(self.now)
            else:
                return
        raise AssertionError("it never comes to rest")

    def take_in(self, notices):
        for notice in notices:
            {Eviction: self.evictions, HoldBegan: self.began, HoldEnded: self.ended}[type(notice)].append(notice)
            if isinstance(notice, Eviction):
                assert notice.allocation.preemptible and notice.allocation not in self.evicting
                self.evicting.add(notice.allocation)
                self.after(GRACE_SECONDS, self.end, notice.allocation)

    def outcomes(self):
        return [notice.outcome.name for notice in self.ended]

    def reasons(self, framework):
        return [reason.kind.name for waiting in self.explain(framework) for reason in waiting.reasons]

    def _answer(self, offer):
        units = [self.work[offer.framework_id, name] for name, count in offer.entries.items() for _ in range(count)]
        if units[0].declines:
            self.decline(offer, self.now)
            return
        tasks = self.accept([offer], [TaskRequest(demand_id=work.demand.id) for work in units], self.now)
        for task, work in zip(tasks, units, strict=True):
            assert task.preemptible == work.demand.preemptible
            self.tasks[task] = work
            work.started += 1
            self.starts.append((self.now, task))
            if (seconds := min(work.seconds, task.time_limit)) < math.inf:
                self.after(seconds, self.end, task)

    def _restate(self, framework):
        entries = []
        for work in (work for work in self.work.values() if work.framework == framework):
            count, had = (
                work.demand.count,
                work.started if work.once else sum(each is work for each in self.tasks.values()),
            )
            had = count if work.demand.gang and had else had
            entries.append(dataclasses.replace(work.demand, count=None if count is None else max(0, count - had)))
            role = work.role
        self.request(framework, role, entries)
