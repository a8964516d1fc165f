"""Textbook batch schedulers on one pooled machine: the yardstick for how well Evenhand schedules a log."""

import heapq
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import fmean

from benchmarks.measure import Figures
from evenhand.simulator.simulation.figures import bounded_slowdown
from evenhand.simulator.workload import Workload

_FIRST_GUESS_SECONDS = 3600.0
_HALF_LIFE_SECONDS = 7 * 86400.0


@dataclass(eq=False, slots=True)
class _Job:
    arrival: float
    run: float
    cpus: int
    limit: float
    user: str
    guess: float = 0.0
    start: float = 0.0


_Seconds = Callable[[_Job], float]


class _Machine:
    def __init__(self, cpus: int) -> None:
        self.now, self.free = 0.0, cpus
        self.queue: list[_Job] = []
        self.usage: defaultdict[str, float] = defaultdict(float)
        self._held: defaultdict[str, int] = defaultdict(int)
        self._last_runs: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=2))
        self._running: list[tuple[float, int, _Job]] = []
        self._serials = itertools.count()

    def replay(self, jobs: Iterable[_Job], scheduler: "Callable[[_Machine], None]") -> None:
        arrivals, running = deque(jobs), self._running
        while arrivals or running:
            self._advance(min(arrivals[0].arrival if arrivals else math.inf, running[0][0] if running else math.inf))
            while arrivals and arrivals[0].arrival <= self.now:
                job = arrivals.popleft()
                runs = self._last_runs[job.user]
                job.guess = min(job.limit, max(1, fmean(runs)) if runs else _FIRST_GUESS_SECONDS)
                self.queue.append(job)
            if self.queue:
                scheduler(self)

    def start(self, job: _Job) -> None:
        job.start = self.now
        self.queue.remove(job)
        self.free -= job.cpus
        self._held[job.user] += job.cpus
        heapq.heappush(self._running, (self.now + job.run, next(self._serials), job))

    def backfill(self, in_order: Iterable[_Job], length: _Seconds, end: _Seconds, *, shortest_first: bool) -> None:
        """Starts jobs in order. The first that does not fit gets a reservation, which no later one may delay."""
        jobs = deque(in_order)
        while jobs and jobs[0].cpus <= self.free:
            self.start(jobs.popleft())
        if not jobs or not self.free:
            return
        blocked, free_then, reserved_at = jobs.popleft(), self.free, math.inf
        for time, cpus in sorted((end(job), job.cpus) for _, _, job in self._running):
            if free_then >= blocked.cpus and time > reserved_at:
                break
            free_then, reserved_at = free_then + cpus, time
        spare = free_then - blocked.cpus
        for job in sorted(jobs, key=length) if shortest_first else jobs:
            ends_in_time = self.now + length(job) <= reserved_at < math.inf
            if job.cpus <= self.free and (ends_in_time or job.cpus <= spare):
                spare -= 0 if ends_in_time else job.cpus
                self.start(job)

    def _advance(self, now: float) -> None:
        kept = 0.5 ** ((now - self.now) / _HALF_LIFE_SECONDS)
        for user, held in self._held.items():
            self.usage[user] = self.usage[user] * kept + held * (1 - kept)
        self.now = now
        while self._running and self._running[0][0] <= now:
            _, _, job = heapq.heappop(self._running)
            self.free += job.cpus
            self._held[job.user] -= job.cpus
            self._last_runs[job.user].append(job.run)


def _whatever_fits(machine: _Machine) -> None:
    for job in list(machine.queue):
        if job.cpus <= machine.free:
            machine.start(job)


def _backfill_by_limits(machine: _Machine, in_order: Iterable[_Job]) -> None:
    machine.backfill(in_order, lambda job: job.limit, lambda job: job.start + job.limit, shortest_first=False)


def _easy(machine: _Machine) -> None:
    _backfill_by_limits(machine, machine.queue)


def _easy_plus_plus(machine: _Machine) -> None:
    """Tsafrir, Etsion and Feitelson, 2007: run times are guessed, and the shortest job is backfilled first."""

    def end(job: _Job) -> float:
        return job.start + (job.guess if machine.now - job.start < job.guess else job.limit)

    machine.backfill(machine.queue, lambda job: job.guess, end, shortest_first=True)


def _fair_easy(machine: _Machine) -> None:
    """Like Slurm with only fair share in its priority: decayed usage orders the queue."""
    _backfill_by_limits(machine, sorted(machine.queue, key=lambda job: (machine.usage[job.user], job.arrival)))


SCHEDULERS = {"fits": _whatever_fits, "easy": _easy, "easy++": _easy_plus_plus, "fair_easy": _fair_easy}


def replay(workload: Workload, scheduler: str) -> Figures:
    """The waits under one of SCHEDULERS. Only CPUs count, and every task must fit the machines together."""
    jobs = [
        _Job(task.arrival, task.duration, task.shape.scalars["cpus"], task.time_limit or math.inf, task.owner)
        for task in workload.tasks
        for _ in range(task.copies)
    ]
    _Machine(workload.total["cpus"]).replay(jobs, SCHEDULERS[scheduler])
    waits = [job.start - job.arrival for job in jobs]
    slowdown = fmean(bounded_slowdown(job.start - job.arrival, job.run) for job in jobs)
    return {"mean_seconds": fmean(waits), "longest_days": max(waits) / 86400, "slowdown": slowdown}
