"""Whether an agent counts: connected, away for a moment, awaited after a restart, or unreachable."""

from evenhand.master.core.offers.backoff import AgentBackoff
from evenhand.master.core.offers.lifecycle import Offers
from evenhand.master.core.records import AgentRecord
from evenhand.master.core.shards.rounds import Shards
from evenhand.master.core.state import Cluster
from evenhand.master.core.tasks.allocations import Rooms
from evenhand.master.core.tasks.lifecycle import Tasks
from evenhand.master.core.tasks.reconciliation import Reconciliation
from evenhand.master.core.timeouts import Patience
from evenhand.model.agents import AgentSpec
from evenhand.model.errors import EvenhandError


class Presence:
    def __init__(
        self,
        cluster: Cluster,
        offers: Offers,
        backoff: AgentBackoff,
        rooms: Rooms,
        tasks: Tasks,
        reconciliation: Reconciliation,
        shards: Shards,
    ) -> None:
        self._cluster = cluster
        self._offers = offers
        self._backoff = backoff
        self._rooms = rooms
        self._tasks = tasks
        self._reconciliation = reconciliation
        self._shards = shards
        self._patience = Patience(cluster, self._give_up)

    def expect(self, agent: AgentRecord) -> None:
        """For an agent from the store, which was there when the last master was."""
        cluster = self._cluster
        try:
            self.count_in(agent, agent.spec)
        except EvenhandError:
            return
        if not cluster.awaited:
            cluster.allocator.set_usage_known(False)
        cluster.awaited[agent] = None
        self._patience.wait(agent, cluster.settings.agent_timeout_seconds)

    def count_in(self, agent: AgentRecord, spec: AgentSpec) -> None:
        """Gives the allocator the agent as `spec`, with its tasks. If that is refused, it stays as it was."""
        allocator, was_counted = self._cluster.allocator, not agent.unreachable
        if was_counted and spec == agent.spec:
            return
        self._count_out(agent)
        try:
            allocator.add_agent(spec)
        except EvenhandError:
            if was_counted:
                self.count_in(agent, agent.spec)
            raise
        agent.spec, agent.unreachable = spec, False
        allocator.set_agent_active(spec.id, False)
        if shard := self._cluster.shards.owner_of(spec.id):
            allocator.set_shard_of_agent(spec.id, shard)
        self._rooms.book_all(agent)

    def detach(self, agent: AgentRecord, why: str) -> None:
        if agent.link is not None:
            agent.link.agent = None
            agent.link = None
            self._offers.review_agent(agent, why)
            self._patience.wait(agent, self._cluster.settings.agent_timeout_seconds)

    def term_confirmed(self, agent: AgentRecord) -> None:
        agent.knows_term = True
        self._reconciliation.agent_changed(agent.spec.id)

    def stop_waiting(self, agent: AgentRecord) -> None:
        """The master now knows all that it will of the agent."""
        cluster = self._cluster
        self._patience.cancel(agent)
        self._reconciliation.agent_changed(agent.spec.id)
        self._shards.agents_changed()
        if agent in cluster.awaited:
            del cluster.awaited[agent]
            if not cluster.awaited:
                cluster.allocator.set_usage_known(True)
                cluster.record("master.all_reported", "no agent is awaited any more")

    def forget(self, agent: AgentRecord) -> None:
        self._count_out(agent)
        self.stop_waiting(agent)

    def _give_up(self, agent: AgentRecord) -> None:
        self.forget(agent)
        for task in agent.live_tasks:
            self._tasks.announce(task)
        self._cluster.save_soon(agent)
        self._cluster.record("agent.unreachable", f"agent {agent.spec.id!r} is unreachable", agent)

    def _count_out(self, agent: AgentRecord) -> None:
        if not agent.unreachable:
            agent.unreachable = True
            self._backoff.forget_agent(agent)
            self._cluster.allocator.remove_agent(agent.spec.id)
            self._rooms.unbook_all(agent)
