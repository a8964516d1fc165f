"""Tries out what would be free and allowed if some holdings came or went."""

from typing import Generic, TypeVar

from evenhand.allocator.bundles import Bundle
from evenhand.allocator.ledger import Ledger
from evenhand.allocator.records import Agent, Entry, Holding, Role
from evenhand.allocator.vectors import Vector, excess, lane_min

_Holding = TypeVar("_Holding", bound=Holding)


class Trial(Generic[_Holding]):
    """It changes the quota's books alone, and `close` puts those back."""

    def __init__(self, ledger: Ledger) -> None:
        self._quota = ledger.quota
        self._charges: dict[tuple[Role, bool], Vector] = {}
        self._free = ledger.pool.free
        self._free_on: dict[Agent, Bundle] = {}
        self.returned: dict[_Holding, None] = {}

    def free_on(self, agent: Agent) -> Bundle:
        return self._free_on.get(agent, agent.free)

    def take(self, role: Role, agent: Agent, bundle: Bundle, preemptible: bool) -> None:
        self._free_on[agent] = self.free_on(agent) - bundle
        self._charge(role, agent, bundle.vector, preemptible)

    def free_up(self, role: Role, agent: Agent, bundle: Bundle, preemptible: bool) -> None:
        self._free_on[agent] = self.free_on(agent) + bundle
        self._charge(role, agent, -bundle.vector, preemptible)

    def give_back(self, holding: _Holding) -> None:
        self.free_up(holding.client.role, holding.agent, holding.bundle, holding.preemptible)
        self.returned[holding] = None

    def keep(self, holding: _Holding) -> None:
        self.take(holding.client.role, holding.agent, holding.bundle, holding.preemptible)
        del self.returned[holding]

    def allowed(self, entry: Entry, amount: Vector) -> Vector:
        allowance = self._quota.allowance(entry.client.role, self._free, entry.preemptible)
        return amount if allowance is None else lane_min(amount, allowance)

    def owed_over_free(self) -> Vector:
        return excess(self._quota.owed, self._free + self._quota.evictable)

    def close(self) -> None:
        for (role, preemptible), amount in self._charges.items():
            self._quota.charge(role, -amount, preemptible)

    def _charge(self, role: Role, agent: Agent, amount: Vector, preemptible: bool) -> None:
        self._quota.charge(role, amount, preemptible)
        self._charges[role, preemptible] = self._charges.get((role, preemptible), 0) + amount
        if agent.active:
            self._free -= amount
