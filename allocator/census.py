"""Counts, for one entry, which agents could serve it and what rules out the others."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from evenhand.allocator.bundles import Bundle
from evenhand.allocator.ledger import Ledger
from evenhand.allocator.records import Agent, Entry
from evenhand.allocator.vectors import Vector, excess, sum_of_fractions
from evenhand.model.reasons import ReasonKind

# For an inactive agent's id: why it is inactive.
Absence = Callable[[str], ReasonKind]


@dataclass(slots=True)
class Census:
    ruled_out: Counter[ReasonKind] = field(default_factory=Counter)
    # One agent for each way in which what is free could serve the entry, with how many agents are like it.
    with_room: list[tuple[Agent, int]] = field(default_factory=list)
    # One of each kind that only a filter or a back-off rules out, and the first filter to end.
    refused: dict[ReasonKind, list[Agent]] = field(default_factory=dict)
    filtered_until: float = math.inf
    # By framework id, the agents on which its offers hold the room.
    holders: Counter[str] = field(default_factory=Counter)
    reserved_for: str = ""
    # Summed over the active agents that would do if they were empty.
    free: Vector = 0
    nearest: tuple[Agent, Vector] | None = None
    nearest_gap: tuple[bool, float] = (True, math.inf)


class AgentClasses:
    """The agents of one moment, with those that look alike taken together, since a cluster has few kinds."""

    def __init__(self, ledger: Ledger, absence: Absence) -> None:
        self._ledger = ledger
        classes: dict[object, list[Agent]] = {}
        for agent in ledger.pool.by_slot.values():
            standing = agent.active or absence(agent.spec.id)
            key = agent if agent.total.reserved else (agent.total.vector, agent.free.vector, agent.used, standing)
            classes.setdefault(key, []).append(agent)
        self._classes = list(classes.values())
        self._absence = absence
        self._shared: dict[object, Census] = {}
        self.steps = len(ledger.pool.by_slot)

    def census(self, entry: Entry) -> Census:
        framework = entry.client.framework
        if entry.filters.by_slot or framework.withheld:
            return self._count(entry)
        role = entry.client.role if self._ledger.pool.reservations else None
        key = (entry.want, entry.selector, role, framework.minimum)
        if key not in self._shared:
            self._shared[key] = self._count(entry)
        return self._shared[key]

    def census_of(self, entry: Entry, agent: Agent) -> Census:
        """Of one agent, which passes the entry's constraints."""
        self._judge(entry, [agent], census := Census())
        return census

    def _count(self, entry: Entry) -> Census:
        census = Census()
        for agents in self._alike_for(entry, census):
            self._judge(entry, agents, census)
        return census

    def _alike_for(self, entry: Entry, census: Census) -> Iterator[list[Agent]]:
        """Counts those that fail its constraints, and yields the rest."""
        within = None if entry.selector is None else set(entry.selector.agents.slots())
        need = entry.want.need
        for everyone in self._classes:
            agents = everyone if within is None else [agent for agent in everyone if agent.slot in within]
            self.steps += 1 if within is None else len(everyone)
            if len(agents) < len(everyone):
                census.ruled_out[ReasonKind.CONSTRAINT] += len(everyone) - len(agents)
            if need is not None and not need.is_plain:
                # It names ports or members, which equal amounts say nothing of.
                self.steps += len(agents)
                yield from ([agent] for agent in agents)
            elif agents:
                yield agents

    def _judge(self, entry: Entry, agents: list[Agent], census: Census) -> None:
        cut, agent = self._ledger.placer.cut, agents[0]
        if cut(entry, agent.total) is None:
            self._note_too_small(entry, agents, census)
        elif not agent.active:
            census.ruled_out[self._absence(agent.spec.id)] += len(agents)
        elif cut(entry, agent.free) is not None:
            census.free += len(agents) * agent.free.usable_by(entry.client.role.lineage).total
            self._note_room(entry, agents, census)
        else:
            usable = agent.free.usable_by(entry.client.role.lineage).total
            census.free += len(agents) * usable
            self._note_miss(entry, agent, usable, census, too_small=False)
            self._note_no_room(entry, agents, census)

    def _note_too_small(self, entry: Entry, agents: list[Agent], census: Census) -> None:
        agent, lineage = agents[0], entry.client.role.lineage
        others = [role for role in agent.total.reserved if role not in lineage]
        if others and self._ledger.placer.cut(entry, _without_reservations(agent.total)) is not None:
            census.ruled_out[ReasonKind.RESERVED] += len(agents)
            census.reserved_for = census.reserved_for or others[0]
        else:
            census.ruled_out[ReasonKind.FITS_NO_AGENT] += len(agents)
        self._note_miss(entry, agent, agent.total.usable_by(lineage).total, census, too_small=True)

    def _note_room(self, entry: Entry, agents: list[Agent], census: Census) -> None:
        withheld, filters = entry.client.framework.withheld, entry.filters
        usable = agents
        if withheld or filters.by_slot:
            self.steps += len(agents)
            usable, refused = [], {}
            for agent in agents:
                if withheld.has(agent.slot):
                    census.ruled_out[ReasonKind.BACKED_OFF] += 1
                    refused[ReasonKind.BACKED_OFF] = agent
                elif agent.slot in filters.by_slot and (end := self._filter_end(entry, agent)) is not None:
                    census.ruled_out[ReasonKind.FILTERED] += 1
                    census.filtered_until = min(census.filtered_until, end)
                    refused[ReasonKind.FILTERED] = agent
                else:
                    usable.append(agent)
            for kind, agent in refused.items():
                census.refused.setdefault(kind, []).append(agent)
        if usable:
            census.with_room.append((usable[0], len(usable)))

    def _filter_end(self, entry: Entry, agent: Agent) -> float | None:
        placer = self._ledger.placer
        allowance = placer.allowance(entry.client.role) if entry.want.shape is None else None
        bundle = placer.cut(entry, agent.free, allowance) or placer.cut(entry, agent.free)
        return None if bundle is None else entry.filters.withholds_until(agent.slot, bundle)

    def _note_no_room(self, entry: Entry, agents: list[Agent], census: Census) -> None:
        agent = agents[0]
        unused = sum((grant.bundle for grant in agent.offers), agent.free)
        if agent.offers and self._ledger.placer.cut(entry, unused) is not None:
            census.ruled_out[ReasonKind.IN_OFFER] += len(agents)
            census.holders.update(next(iter(each.offers)).client.framework.id for each in agents)
            self.steps += len(agents)
        else:
            census.ruled_out[ReasonKind.CLUSTER_FULL] += len(agents)

    def _note_miss(self, entry: Entry, agent: Agent, has: Vector, census: Census, *, too_small: bool) -> None:
        need = self._ledger.placer.least_need(entry)
        if lacks := excess(need, has):
            gap = too_small, sum_of_fractions(lacks, need)
            if gap < census.nearest_gap:
                census.nearest, census.nearest_gap = (agent, lacks), gap


def _without_reservations(bundle: Bundle) -> Bundle:
    return sum(bundle.reserved.values(), Bundle(bundle.vector, bundle.members))
