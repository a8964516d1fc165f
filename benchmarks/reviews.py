"""How long holds and evictions keep the allocator in one step."""

import statistics
import time

from benchmarks.measure import Figures, Run, expect
from evenhand.allocator import Allocator, Eviction, TaskRequest
from evenhand.model import AgentSpec, Demand, Resources, RolePolicy

_TASK = Resources.of(cpus=1, mem=1024)
_TASKS_PER_AGENT = 20
_BORROWERS = 10


def reclaim(run: Run) -> Figures:
    """Ten roles fill 10,000 agents with preemptible tasks; 100 roles claim ten tasks of 4 CPUs each."""
    allocator, agents, owners = Allocator(), run.sized(10_000, 10), run.sized(100)
    for number in range(agents):
        allocator.add_agent(AgentSpec(f"a{number}", Resources.of(cpus=_TASKS_PER_AGENT, mem="1Ti")))
    for number in range(_BORROWERS):
        allocator.add_framework(f"spot{number}", [f"spot{number}"])
        allocator.request(f"spot{number}", f"spot{number}", [Demand("work", _TASK, preemptible=True)])
    for number in range(agents * _TASKS_PER_AGENT):
        role = f"spot{number // _TASKS_PER_AGENT % _BORROWERS}"
        allocator.adopt(role, role, f"a{number // _TASKS_PER_AGENT}", _TASK, number / 1000, preemptible=True)
    allocator.set_policies({f"owner{number}": RolePolicy(guarantee={"cpus": 40_000}) for number in range(owners)})
    for role in (f"owner{number}" for number in range(owners)):
        allocator.add_framework(role, [role])
        allocator.request(role, role, [Demand("work", Resources.of(cpus=4, mem=1024), 10)])
    start = now = 1000.0
    evicted, launched, reviews = 0, 0, []
    while launched < 10 * owners and now < start + 3600:
        now = max(now, allocator.next_review)
        began = time.perf_counter()
        allocator.review(now)
        reviews.append(1000 * (time.perf_counter() - began))
        for notice in allocator.take_notices():
            if isinstance(notice, Eviction):
                evicted += 1
                allocator.release(notice.allocation)
        for offer in allocator.allocate(now):
            launched += len(allocator.accept([offer], [TaskRequest()] * offer.entries["work"], now))
    expect("tasks launched and evicted", (launched, evicted), (10 * owners, 40 * owners))
    return {
        "longest_review_ms": max(reviews),
        "median_review_ms": statistics.median(reviews),
        "reviews": len(reviews),
        "virtual_seconds": now - start,
    }
