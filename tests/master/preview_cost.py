"""What a dry run costs a large master: `python -m tests.master.preview_cost`. docs/allocation.md has the figures."""

import itertools
import time

from evenhand.master.tuning import collect_all_if_tuned, tune_process
from evenhand.model import Resources, RoleChange, TaskSpec
from tests.master.driver import Driver

AGENTS, FRAMEWORKS = 10_000, 1000


def large_cluster(*, units_per_agent=0, launched=False, preemptible=False):
    driver = Driver(offer_timeout_seconds=10**6, rescind_after_seconds=10**6)
    for number in range(AGENTS):
        driver.agent(f"a{number}", "cpus:16;mem:64Gi;ports:[31000-32000]")
    if units_per_agent:
        hog, ids = driver.framework("hog", "hog", demand=0), itertools.count()
        hog.request(AGENTS * units_per_agent, Resources.of(cpus=16 / units_per_agent, mem=128), preemptible=preemptible)
        for offer in hog.offers() if launched else ():
            hog.accept([offer], *(TaskSpec(f"t{next(ids)}", "true") for _ in range(offer.entries["work"])))
    else:
        driver.operations.update_roles([RoleChange("eng", limit={"cpus": 0})])
    for number in range(FRAMEWORKS):
        framework = driver.framework(f"f{number}", f"eng/t{number % 100}", demand=0)
        framework.request(20, Resources.of(cpus=1, mem=128 + number % 7))
    return driver


def measure(title, change, **state):
    steps = large_cluster(**state).core.operations.preview_roles([change], force=True)
    collect_all_if_tuned()
    tune_process()
    moments = [time.thread_time(), *(time.thread_time() for _ in steps), time.thread_time()]
    longest = max(end - start for start, end in itertools.pairwise(moments))
    print(f"{title}: {moments[-1] - moments[0]:.1f} s in all, and {1000 * longest:.0f} ms for the longest step")


if __name__ == "__main__":
    full = {"units_per_agent": 10, "launched": True}
    measure("a raised limit starts 10,000 tasks", RoleChange("eng", limit={"cpus": 10**7}))
    measure("a limit rescinds 10,000 offers", RoleChange("hog", limit={"cpus": 0}), units_per_agent=1)
    measure("a limit blocks demand beside 100,000 tasks", RoleChange("eng", limit={"cpus": 5 * 10**6}), **full)
    measure(
        "a guarantee evicts among 100,000 tasks",
        RoleChange("eng", guarantee={"cpus": 5 * 10**5}),
        **full,
        preemptible=True,
    )
