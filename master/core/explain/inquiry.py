"""One look at why demand waits: the allocator's reasons, with what only the master knows, in words."""

import dataclasses
from collections import Counter

from evenhand.allocator.records import Entry
from evenhand.master.core.explain.wording import summary_of, worded
from evenhand.master.core.offers.lifecycle import Offers
from evenhand.master.core.records import FrameworkRecord
from evenhand.master.core.state import Cluster
from evenhand.model.agents import AgentSpec, constraint_values, passes
from evenhand.model.demand import Demand
from evenhand.model.reasons import Reason, ReasonKind, Waiting

# What wording an entry costs, in looks at an agent.
_STEPS_PER_ENTRY = 100
_MOST_AGENTS_FOR_A_TIME = 1000
_UNTRUE_IF_AWAY = (
    ReasonKind.NO_AGENTS,
    ReasonKind.CONSTRAINT,
    ReasonKind.FITS_NO_AGENT,
    ReasonKind.RESERVED,
    ReasonKind.AGENT_AWAY,
)


class Inquiry:
    """Good until the cluster next changes."""

    def __init__(self, cluster: Cluster, offers: Offers) -> None:
        self._cluster = cluster
        self._offers = offers
        self._explainer = cluster.allocator.explainer(self._absence)
        self._unreachable = [agent.spec for agent in cluster.agents.values() if agent.unreachable]
        self._own_steps = 0
        # What had been spent after the first entry, which no inquiry can do without.
        self._least_steps: int | None = None

    @property
    def steps(self) -> int:
        return self._explainer.steps + self._own_steps

    @property
    def further_steps(self) -> int:
        return 0 if self._least_steps is None else self.steps - self._least_steps

    def explain(self, entry: Entry, agent_id: str = "") -> Waiting:
        """With `agent_id`, as if that were the only agent."""
        waiting = self._explainer.explain(entry, agent_id)
        if agent_id:
            reasons = [
                dataclasses.replace(each, agent_id=agent_id) if each.agents else each for each in waiting.reasons
            ]
            waiting = dataclasses.replace(waiting, reasons=reasons)
        elif self._unreachable:
            waiting = self._with_unreachable_agents(waiting)
        framework = self._cluster.frameworks[waiting.framework_id]
        watched = framework.waits.get(key_of(entry))
        waiting = dataclasses.replace(
            waiting,
            reasons=[self._completed(reason, waiting) for reason in waiting.reasons],
            framework_name=framework.spec.name,
            since=watched.since if watched else start_of_wait(self._cluster, framework),
            declined=framework.declined,
        )
        self._own_steps += _STEPS_PER_ENTRY
        self._least_steps = self._least_steps or self.steps
        return dataclasses.replace(waiting, summary=summary_of(waiting))

    def _absence(self, agent_id: str) -> ReasonKind:
        agent = self._cluster.agents[agent_id]
        if agent.drain_deadline is not None:
            return ReasonKind.DRAINING
        return ReasonKind.AGENT_SICK if agent.problem else ReasonKind.AGENT_AWAY

    def _with_unreachable_agents(self, waiting: Waiting) -> Waiting:
        """The allocator does not have them, so it would say that the cluster is smaller than it is."""
        self._own_steps += 3 * len(self._unreachable)
        causes = {spec.id: _cause_for(spec, waiting.demand) for spec in self._unreachable}
        ruled_out, reasons = Counter(waiting.ruled_out) + Counter(causes.values()), list(waiting.reasons)
        away = [agent_id for agent_id, cause in causes.items() if cause is ReasonKind.AGENT_AWAY]
        if away and not waiting.agents_with_room:
            reasons = [each for each in reasons if each.kind not in _UNTRUE_IF_AWAY]
            reasons.append(Reason(ReasonKind.AGENT_AWAY, ruled_out[ReasonKind.AGENT_AWAY], agent_id=away[0]))
        return dataclasses.replace(
            waiting, reasons=reasons, agents=len(self._cluster.agents), ruled_out=dict(ruled_out)
        )

    def _completed(self, reason: Reason, waiting: Waiting) -> Reason:
        if (until := self._end_of(reason, self._cluster.frameworks[waiting.framework_id])) is not None:
            reason = dataclasses.replace(reason, until=until)
        return worded(self._cluster, reason, waiting)

    def _end_of(self, reason: Reason, framework: FrameworkRecord) -> float | None:
        cluster = self._cluster
        if reason.kind is ReasonKind.AGENTS_AWAITED:
            return max(cluster.now, cluster.strangers_expected_until)
        if reason.kind is ReasonKind.IN_OFFER:
            return self._offers.expiry_of_all(cluster.frameworks[reason.framework_id])
        if reason.kind is not ReasonKind.BACKED_OFF:
            return None
        if not reason.agents:
            return framework.paused_at + framework.pause_seconds
        withheld = cluster.allocator.withheld_from(framework.id, _MOST_AGENTS_FOR_A_TIME)
        return max(cluster.now, min(cluster.agents[each].waits[framework].ends_at for each in withheld))


def key_of(entry: Entry) -> tuple[str, str]:
    return entry.client.role.name, entry.demand.id if entry.demand else ""


def start_of_wait(cluster: Cluster, framework: FrameworkRecord) -> float:
    """For an entry that has not been looked at. The framework's oldest unanswered request may be another entry's."""
    return cluster.now if framework.asked_at is None or framework.waits else framework.asked_at


def _cause_for(unreachable: AgentSpec, demand: Demand | None) -> ReasonKind:
    if demand is not None and not passes(constraint_values(unreachable), demand.constraints):
        return ReasonKind.CONSTRAINT
    fits = demand is None or demand.shape is None or unreachable.resources.flattened().contains(demand.shape)
    return ReasonKind.AGENT_AWAY if fits else ReasonKind.FITS_NO_AGENT
