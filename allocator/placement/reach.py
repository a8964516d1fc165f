"""Which agents each subscription may use, given the shard that `sharding` has chosen for each agent."""

import copy
from collections.abc import Iterable, Sequence

from evenhand.allocator.placement.agent_sets import AgentSet
from evenhand.allocator.state.records import Agent, Subscription
from evenhand.model.shards import ShardMode, ShardSpec

SHARED_POOL = ""


class Reach:
    def __init__(self) -> None:
        # By shard, with the shared pool. Empty without shards, so that no entry has a set to test.
        self._agents: dict[str, AgentSet] = {}
        self._soft_shards: set[str] = set()
        self._by_role: dict[str, str] = {}
        self._by_framework: dict[str, str] = {}
        # The agents of all soft shards.
        self.lendable = AgentSet()

    def set_shards(self, specs: Sequence[ShardSpec], agents: Iterable[Agent]) -> None:
        """Every subscription must then be placed again."""
        self._agents = {name: AgentSet() for name in (SHARED_POOL, *(spec.name for spec in specs))} if specs else {}
        self._soft_shards = {spec.name for spec in specs if spec.mode is ShardMode.SOFT}
        self._by_role = {role: spec.name for spec in specs for role in spec.roles}
        self._by_framework = {framework: spec.name for spec in specs for framework in spec.frameworks}
        self.lendable.clear()
        for agent in agents:
            self.add(agent, agent.shard if agent.shard in self._agents else SHARED_POOL)

    def copy(self) -> "Reach":
        twin = copy.copy(self)
        twin._agents = {name: AgentSet(agents) for name, agents in self._agents.items()}
        twin.lendable = AgentSet(self.lendable)
        return twin

    @property
    def is_in_use(self) -> bool:
        return bool(self._agents)

    def has_shard(self, name: str) -> bool:
        return name == SHARED_POOL or name in self._agents

    def add(self, agent: Agent, shard: str = SHARED_POOL) -> None:
        agent.shard = shard
        if self._agents:
            self._agents[shard].add(agent.slot)
            if shard in self._soft_shards:
                self.lendable.add(agent.slot)

    def remove(self, agent: Agent) -> None:
        if self._agents:
            self._agents[agent.shard].discard(agent.slot)
            self.lendable.discard(agent.slot)

    def shard_of(self, framework_id: str, framework_name: str, lineage: Iterable[str]) -> str:
        listed = self._by_framework.get(framework_id) or self._by_framework.get(framework_name)
        return listed or next((self._by_role[role] for role in lineage if role in self._by_role), SHARED_POOL)

    def place(self, subscription: Subscription) -> None:
        if self._agents or subscription.own_agents is not None:
            subscription.shard = self.shard_of(
                subscription.framework.id, subscription.framework.name, subscription.role.lineage
            )
            subscription.own_agents = self._agents.get(subscription.shard)
            for entry in subscription.entries:
                entry.scope.reach = subscription.own_agents

    def widened(self, subscription: Subscription) -> AgentSet | None:
        """Its own agents and those that it may borrow. None means all."""
        if subscription.own_agents is None or not self.lendable:
            return subscription.own_agents
        own = subscription.own_agents
        return AgentSet({number: own.get(number, 0) | self.lendable.get(number, 0) for number in own | self.lendable})

    def may_use(self, subscription: Subscription, agent: Agent) -> bool:
        return agent.shard == subscription.shard or agent.shard in self._soft_shards
