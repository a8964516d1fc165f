"""Room that is held for waiting tasks, and room that preemptible tasks use, summed for roles and agents."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from evenhand.master.core.machine import MasterCore
from evenhand.master.web.steps import Work, listed
from evenhand.model.holds import HoldStatus
from evenhand.model.roles import lineage_of


@dataclass(slots=True)
class Amounts:
    """Thousandths by name. `preemptible` is a part of what is used, and `held` is neither used nor offered."""

    held: Counter[str] = field(default_factory=Counter)
    preemptible: Counter[str] = field(default_factory=Counter)


_NONE = Amounts()


@dataclass(frozen=True, slots=True)
class Claims:
    """The holds, oldest first, and the amounts held and preemptible. A role's amounts cover its subtree."""

    holds: list[HoldStatus]
    cluster: Amounts
    roles: Mapping[str, Amounts]
    agents: Mapping[str, Amounts]

    def of_role(self, name: str) -> Amounts:
        return self.roles.get(name, _NONE)

    def of_agent(self, agent_id: str) -> Amounts:
        return self.agents.get(agent_id, _NONE)


def gather_claims(core: MasterCore) -> Work[Claims]:
    holds, cluster = (yield from listed(core.views.holds())), Amounts()
    roles: defaultdict[str, Amounts] = defaultdict(Amounts)
    agents: defaultdict[str, Amounts] = defaultdict(Amounts)

    def sums_for(role: str, agent_id: str) -> list[Amounts]:
        return [cluster, agents[agent_id], *(roles[each] for each in lineage_of(role))]

    for hold in holds:
        for amounts in sums_for(hold.role, hold.agent_id):
            amounts.held.update(hold.held)
        yield
    for agent in list(core.cluster.agents.values()):
        # Allocations and not tasks, since a task and its replacement share one.
        groups = core.allocations.groups_on(agent)
        for group in [group for group in groups if group.allocation and group.allocation.preemptible]:
            if allocation := group.allocation:
                scalars = allocation.resources.flattened().scalars
                for amounts in sums_for(allocation.role, agent.spec.id):
                    amounts.preemptible.update(scalars)
            yield
        yield
    return Claims(holds, cluster, roles, agents)
