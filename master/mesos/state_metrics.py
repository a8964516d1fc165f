"""Those of Mesos' metrics that mean the same here."""

from collections import Counter
from collections.abc import Iterator

from evenhand.master.core.machine import MasterCore
from evenhand.master.mesos.bodies import encoded
from evenhand.master.mesos.state_stream import Text
from evenhand.model.amounts import SCALAR_NAMES
from evenhand.model.status import RoleStatus
from evenhand.model.tasks import TaskState

_AGENT_COUNTS = ("active", "inactive", "connected", "disconnected", "unreachable")
_FRAMEWORK_COUNTS = ("active", "inactive", "connected", "disconnected")


def snapshot(core: MasterCore) -> Text:
    counts: Counter[str] = Counter()
    for names in _things_counted(core):
        counts.update(names)
        yield b""
    cluster, stats = core.views.cluster(""), core.cluster.stats
    metrics: dict[str, float] = {"master/elected": 1, "master/outstanding_offers": cluster.offers}
    for name in (*(f"slaves_{n}" for n in _AGENT_COUNTS), *(f"frameworks_{n}" for n in _FRAMEWORK_COUNTS)):
        metrics[f"master/{name}"] = counts[name]
    for state in TaskState:
        if state is not TaskState.UNKNOWN:
            tasks = stats.ended_tasks[state] if state.is_terminal else counts[state.name]
            metrics[f"master/tasks_{state.value}"] = tasks
    metrics |= {"master/tasks_starting": 0, "master/tasks_lost": 0}
    for name in SCALAR_NAMES:
        total, used = cluster.total.get(name, 0) / 1000, cluster.used.get(name, 0) / 1000
        metrics |= {f"master/{name}_total": total, f"master/{name}_used": used}
        metrics[f"master/{name}_percent"] = used / total if total else 0
    yield encoded({name: float(value) for name, value in metrics.items()})[:-1]
    for role in core.cluster.allocator.roles():
        yield b"," + encoded(_of_role(role))[1:-1]
    yield b"}"


def _things_counted(core: MasterCore) -> Iterator[tuple[str, ...]]:
    """For each agent, framework and task, the counts that it adds to."""
    for agent in list(core.cluster.agents.values()):
        if agent.unreachable:
            yield ("slaves_unreachable",)
        elif agent.link is None:
            yield "slaves_disconnected", "slaves_inactive"
        else:
            yield "slaves_connected", "slaves_active" if agent.drain_deadline is None else "slaves_inactive"
    for framework in list(core.cluster.frameworks.values()):
        kinds = ("disconnected", "inactive") if framework.link is None else ("connected", "active")
        yield () if framework.removed else tuple(f"frameworks_{kind}" for kind in kinds)
    for task in list(core.cluster.tasks.values()):
        unreachable = task.agent.unreachable and not task.latest.state.is_terminal
        yield ((TaskState.UNREACHABLE if unreachable else task.latest.state).name,)


def _of_role(role: RoleStatus) -> dict[str, float]:
    metrics = {f"allocator/mesos/roles/{role.name}/shares/dominant": role.share / role.policy.weight}
    for kind, amounts in (("guarantee", role.policy.guarantee), ("limit", role.policy.limit)):
        for name, amount in amounts.items():
            prefix = f"allocator/mesos/quota/roles/{role.name}/resources/{name}"
            metrics[f"{prefix}/{kind}"] = amount / 1000
            metrics[f"{prefix}/offered_or_allocated"] = (role.used.get(name, 0) + role.offered.get(name, 0)) / 1000
    return metrics
