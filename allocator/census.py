"""Counts, for one entry, which agents could serve it and what rules out the others."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from evenhand.allocator.bundles import Bundle
from evenhand.allocator.ledger import Ledger
from evenhand.allocator.records import Agent, Entry
from evenhand.allocator.selectors import Selector
from evenhand.allocator.vectors import Vector, closest_to, excess, fits
from evenhand.model.constraints import Constraint
from evenhand.model.reasons import ReasonKind
from evenhand.model.roles import is_within

# For an inactive agent's id: why it is inactive.
Absence = Callable[[str], ReasonKind]

# Agents that look the same to every entry, constraints and filters aside.
_Alike = list[Agent]


@dataclass(slots=True)
class Census:
    ruled_out: Counter[ReasonKind] = field(default_factory=Counter)
    with_room: int = 0
    # Of the agents with room, or failing those the filtered, or the backed off: enough to stand for all.
    examples: list[Agent] = field(default_factory=list)
    filtered_until: float = math.inf
    # By framework id, the agents on which its offers hold the room.
    holders: Counter[str] = field(default_factory=Counter)
    reserved_for: str = ""
    # By cause, the id of one inactive agent.
    absent: dict[ReasonKind, str] = field(default_factory=dict)
    # By constraint, the agents that it is the first to rule out.
    failures: dict[Constraint, int] = field(default_factory=dict)
    # Summed over the active agents that lack room, but would do if they were empty.
    free: Vector = 0
    # An agent, and what it lacks.
    nearest: tuple[Agent, Vector] | None = None


@dataclass(slots=True)
class _Sorted:
    too_small: list[_Alike] = field(default_factory=list)
    inactive: list[_Alike] = field(default_factory=list)
    on_offer: list[_Alike] = field(default_factory=list)
    full: list[_Alike] = field(default_factory=list)
    roomy: list[_Alike] = field(default_factory=list)


class CensusTaker:
    """For the agents of one moment. `steps` grows by one for each agent or group of them that it looks at."""

    def __init__(self, ledger: Ledger, absence: Absence) -> None:
        self._ledger = ledger
        self._absence = absence
        groups: defaultdict[object, _Alike] = defaultdict(list)
        for agent in ledger.pool.by_slot.values():
            # By identity where hashing is slow. Equal values are mostly shared, and a split group does no harm.
            free = agent.free
            reserved = free.reserved and [(role, part.vector, id(part.members)) for role, part in free.reserved.items()]
            groups[agent.total, free.vector, id(free.members), agent.used, agent.active, *reserved].append(agent)
        self._within: dict[Selector | None, list[_Alike]] = {None: list(groups.values())}
        self._shared: dict[object, Census] = {}
        self.steps = len(ledger.pool.by_slot)

    def of_all(self, entry: Entry) -> Census:
        framework = entry.client.framework
        role = entry.client.role if self._ledger.pool.reservations else None
        is_own = entry.filters.by_slot or framework.withheld
        key = entry if is_own else (entry.want, entry.selector, role, framework.minimum)
        if key not in self._shared:
            self._shared[key] = self._with_failures(self._take(entry, self._passing(entry.selector)), entry)
        return self._shared[key]

    def of_one(self, entry: Entry, agent: Agent) -> Census:
        passes = entry.selector is None or entry.selector.agents.has(agent.slot)
        return self._with_failures(self._take(entry, [[agent]] * passes), entry, agent.slot)

    def _with_failures(self, census: Census, entry: Entry, slot: int | None = None) -> Census:
        if entry.selector is not None:
            census.failures = self._ledger.pool.selectors.failures(entry.selector.constraints, slot)
            census.ruled_out[ReasonKind.CONSTRAINT] = sum(census.failures.values())
        return census

    def _passing(self, selector: Selector | None) -> list[_Alike]:
        if selector is not None and selector not in self._within:
            slots = set(selector.agents.slots())
            parts = ([agent for agent in agents if agent.slot in slots] for agents in self._within[None])
            self._within[selector] = list(filter(None, parts))
            self.steps += len(self._ledger.pool.by_slot)
        return self._within[selector]

    def _take(self, entry: Entry, groups: Sequence[_Alike]) -> Census:
        census, found = Census(), self._sort(entry, groups)
        self._count_too_small(entry, found.too_small, census)
        for agent_id in (agent.spec.id for agents in found.inactive for agent in agents):
            census.ruled_out[cause := self._absence(agent_id)] += 1
            census.absent.setdefault(cause, agent_id)
        census.holders.update(next(iter(each.offers)).framework_id for agents in found.on_offer for each in agents)
        census.ruled_out[ReasonKind.IN_OFFER] = _count(found.on_offer)
        census.ruled_out[ReasonKind.CLUSTER_FULL] = _count(found.full)
        self._count_roomy(entry, found.roomy, census)
        self.steps += len(groups) + _count(found.inactive) + _count(found.on_offer)
        if not census.with_room:
            self._find_nearest(entry, found, census)
        return census

    def _sort(self, entry: Entry, groups: Sequence[_Alike]) -> _Sorted:
        cut, found = self._ledger.placer.cut, _Sorted()
        need, total, is_large = self._ledger.placer.plain_need(entry), None, False
        for agents in groups:
            agent = agents[0]
            # Where only amounts matter, `cut` comes down to `fits`, which is ten times as quick.
            is_plain = need is not None and not agent.total.reserved
            if agent.total is not total:
                total = agent.total
                is_large = (need is None or fits(need, total.total)) and (is_plain or bool(cut(entry, total)))
            has_room = is_large and (need is None or fits(need, agent.free.total))
            is_on_offer = bool(agent.offers) and (need is None or fits(need, total.total - agent.used))
            if not is_plain and (has_room or is_on_offer):
                self.steps += 10
                has_room = bool(cut(entry, agent.free))
                is_on_offer = is_on_offer and bool(cut(entry, sum((each.bundle for each in agent.offers), agent.free)))
            if not is_large:
                found.too_small.append(agents)
            elif not agent.active:
                found.inactive.append(agents)
            else:
                (found.roomy if has_room else found.on_offer if is_on_offer else found.full).append(agents)
        return found

    def _count_too_small(self, entry: Entry, groups: Sequence[_Alike], census: Census) -> None:
        lineage, cut = entry.client.role.lineage, self._ledger.placer.cut
        for agents in (each for each in groups if each[0].total.reserved):
            total, self.steps = agents[0].total, self.steps + 10
            others = (role for role in total.reserved if role not in lineage)
            if role := next((role for role in others if cut(entry, _as_unreserved(total, role))), ""):
                census.ruled_out[ReasonKind.RESERVED] += len(agents)
                census.reserved_for = census.reserved_for or role
        census.ruled_out[ReasonKind.FITS_NO_AGENT] = _count(groups) - census.ruled_out[ReasonKind.RESERVED]

    def _count_roomy(self, entry: Entry, groups: Sequence[_Alike], census: Census) -> None:
        usable, refused = [agent for agents in groups for agent in agents], list[Agent]()
        if withheld := entry.client.framework.withheld:
            self.steps += len(usable)
            slots = set(withheld.slots())
            refused = [agent for agent in usable if agent.slot in slots]
            usable = [agent for agent in usable if agent.slot not in slots]
            census.ruled_out[ReasonKind.BACKED_OFF] = len(refused)
        if entry.filters.by_slot:
            self.steps += 2 * len(usable)
            ends = self._filter_ends(entry, usable)
            refused, usable = list(ends) or refused, [agent for agent in usable if agent not in ends]
            census.ruled_out[ReasonKind.FILTERED] = len(ends)
            census.filtered_until = min(ends.values(), default=math.inf)
        census.with_room, census.examples = len(usable), usable or refused
        if self._ledger.placer.plain_need(entry) is not None:
            # Only what is reserved for the entry makes one agent count differently against a limit than another.
            lineage = entry.client.role.lineage
            reserved = (
                agent for agent in census.examples if agent.free.reserved and agent.free.reserved.keys() & lineage
            )
            unlike = {(agent.total, agent.free.total, agent.free.vector): agent for agent in reserved}
            census.examples = [*unlike.values(), *census.examples[:1]]

    def _filter_ends(self, entry: Entry, agents: Sequence[Agent]) -> dict[Agent, float]:
        placer, filters, ends = self._ledger.placer, entry.filters, {}
        allowance = placer.allowance(entry.client.role)
        for agent in agents:
            if agent.slot in filters.by_slot:
                offer = agent.free
                # A shaped entry's filters do not look at the amounts.
                if entry.want.shape is None:
                    offer = placer.cut(entry, offer, allowance) or placer.cut(entry, offer) or offer
                if (end := filters.withholds_until(agent.slot, offer)) is not None:
                    ends[agent] = end
        return ends

    def _find_nearest(self, entry: Entry, found: _Sorted, census: Census) -> None:
        lineage, need = entry.client.role.lineage, self._ledger.placer.least_need(entry)
        groups = [*found.full, *found.on_offer]
        bundles = [agents[0].free for agents in groups] or [agents[0].total for agents in found.too_small]
        vectors = [each.usable_by(lineage).total if each.reserved else each.vector for each in bundles]
        census.free = sum(len(agents) * vector for agents, vector in zip(groups, vectors, strict=False))
        if vectors and (lacks := excess(need, vectors[index := closest_to(need, vectors)])):
            census.nearest = (groups or found.too_small)[index][0], lacks


def _count(groups: Sequence[_Alike]) -> int:
    return sum(map(len, groups))


def _as_unreserved(bundle: Bundle, role: str) -> Bundle:
    """What `role` could use of it."""
    parts = (part for name, part in bundle.reserved.items() if is_within(role, name))
    return sum(parts, Bundle(bundle.vector, bundle.members))
