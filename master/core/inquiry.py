"""One look at why demand waits: the allocator's reasons, with what only the master knows, in words."""

import dataclasses

from evenhand.allocator.records import Entry
from evenhand.master.core.cluster import Cluster
from evenhand.master.core.offers import Offers
from evenhand.master.core.records import FrameworkRecord
from evenhand.master.core.wording import summary_of, worded
from evenhand.model.reasons import Reason, ReasonKind, Waiting

# What wording an entry costs, in looks at an agent.
_STEPS_PER_ENTRY = 100
_MOST_AGENTS_FOR_A_TIME = 1000


class Inquiry:
    """Good until the cluster next changes."""

    def __init__(self, cluster: Cluster, offers: Offers) -> None:
        self._cluster = cluster
        self._offers = offers
        self._explainer = cluster.allocator.explainer(self._absence)
        self._unreachable = len(cluster.agents) - self._explainer.steps
        self.entries = 0

    @property
    def steps(self) -> int:
        return self._explainer.steps + _STEPS_PER_ENTRY * self.entries

    def explain(self, entry: Entry, agent_id: str = "") -> Waiting:
        """With `agent_id`, as if that were the only agent."""
        self.entries += 1
        waiting = self._explainer.explain(entry, agent_id)
        waiting = waiting if agent_id else self._with_unreachable_agents(waiting)
        framework = self._cluster.frameworks[waiting.framework_id]
        watched = framework.waits.get(key_of(entry))
        waiting = dataclasses.replace(
            waiting,
            reasons=[self._completed(reason, framework) for reason in waiting.reasons],
            framework_name=framework.spec.name,
            since=watched.since if watched else framework.asked_at,
            declined=framework.declined,
        )
        return dataclasses.replace(waiting, summary=summary_of(waiting))

    def _absence(self, agent_id: str) -> ReasonKind:
        agent = self._cluster.agents[agent_id]
        return ReasonKind.AGENT_AWAY if agent.drain_deadline is None else ReasonKind.DRAINING

    def _with_unreachable_agents(self, waiting: Waiting) -> Waiting:
        """The allocator does not have them, so it would say that the cluster is smaller than it is."""
        if not self._unreachable:
            return waiting
        away = waiting.ruled_out.get(ReasonKind.AGENT_AWAY, 0) + self._unreachable
        reasons = waiting.reasons
        if not waiting.agents_with_room:
            kept = [each for each in reasons if each.kind not in (ReasonKind.NO_AGENTS, ReasonKind.AGENT_AWAY)]
            reasons = [*kept, Reason(ReasonKind.AGENT_AWAY, away)]
        ruled_out = {**waiting.ruled_out, ReasonKind.AGENT_AWAY: away}
        return dataclasses.replace(waiting, reasons=reasons, agents=len(self._cluster.agents), ruled_out=ruled_out)

    def _completed(self, reason: Reason, framework: FrameworkRecord) -> Reason:
        if (until := self._end_of(reason, framework)) is not None:
            reason = dataclasses.replace(reason, until=until)
        return worded(self._cluster, reason, framework.id)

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
