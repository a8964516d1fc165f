"""What a dry run of a role change costs the master's core, with 10,000 agents and 1,000 waiting frameworks."""

import itertools
import time
from typing import Any

from benchmarks.measure import Figures, Run, expect
from evenhand.master import MasterSettings
from evenhand.master.tuning import collect_all_if_tuned, tune_process
from evenhand.model import AgentSpec, Demand, Offer, Resources, RoleChange, RolePolicy, RolesPreview, TaskSpec, calls
from evenhand.simulator.simulation.virtual_master import VirtualMaster

_AGENT = Resources.parse("cpus:16;mem:64Gi;ports:[31000-32000]")


class _Offers(list[Offer]):
    def receive(self, link: Any, messages: list[Any]) -> None:
        self.extend(each for each in messages if isinstance(each, Offer))


def dry_runs(run: Run) -> Figures:
    agents, figures = run.sized(10_000, 100), Figures()

    def measure(name: str, master: VirtualMaster, change: RoleChange) -> RolesPreview:
        steps = master.core.operations.preview_roles([change], force=True)
        collect_all_if_tuned()
        tune_process()
        moments = [time.thread_time()]
        try:
            while True:
                next(steps)
                moments.append(time.thread_time())
        except StopIteration as end:
            moments.append(time.thread_time())
            preview: RolesPreview = end.value
        figures[f"{name}_seconds"] = moments[-1] - moments[0]
        figures[f"{name}_step_ms"] = 1000 * max(end - start for start, end in itertools.pairwise(moments))
        return preview

    raised = measure("start", _cluster(agents, {"eng": RolePolicy(limit={"cpus": 0})}), _limit("eng", agents))
    expect("tasks that would start", bool(raised.starting), True)
    lowered = measure("rescind", _cluster(agents, {}, hogs_per_agent=1), _limit("hog", 0))
    expect("offers that would be rescinded", len(lowered.rescinded) + lowered.more_rescinded, agents)
    full = _cluster(agents, {}, hogs_per_agent=10)
    expect("demand that would be blocked", bool(measure("block", full, _limit("eng", agents // 2)).stopping), True)
    claim = measure("evict", full, RoleChange("eng", guarantee={"cpus": agents * 50}))
    expect("tasks that would be evicted", bool(claim.evicted), True)
    return figures | {"longest_step_ms": max(value for name, value in figures.items() if name.endswith("_ms"))}


def _limit(role: str, cpus: int) -> RoleChange:
    return RoleChange(role, limit={"cpus": cpus * 1000})


def _cluster(agents: int, roles: dict[str, RolePolicy], hogs_per_agent: int = 0) -> VirtualMaster:
    """One hog to an agent stays on offer. More are launched, as preemptible tasks."""
    teams = [f"eng/t{number}" for number in range(100)]
    master, offers = VirtualMaster(MasterSettings(), roles, ["hog", *teams]), _Offers()
    for number in range(agents):
        master.attach(AgentSpec(f"a{number}", _AGENT), offers)
    if hogs_per_agent:
        hog, ids = master.subscribe("hog", offers), itertools.count()
        shape, launches = Resources.of(cpus=16 / hogs_per_agent, mem=128), hogs_per_agent > 1
        master.call(
            hog, calls.RequestResources("", [Demand("work", shape, agents * hogs_per_agent, preemptible=launches)])
        )
        master.settle()
        for offer in offers if launches else ():
            tasks = [TaskSpec(f"t{next(ids)}", "true") for _ in range(offer.entries["work"])]
            master.call(hog, calls.Accept([offer.id], tasks))
    for number in range(agents // 10):
        demand = Demand("work", Resources.of(cpus=1, mem=128 + number % 7), 20)
        master.call(master.subscribe(teams[number % len(teams)], offers), calls.RequestResources("", [demand]))
    master.settle()
    return master
