"""The allocator's books in plain Resources, recomputed from scratch for every question.

It does not choose grants. It says which are allowed, and what could still be given.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

from evenhand.model import Demand, Resources, RolePolicy
from evenhand.model.resources import NOTHING, assemble
from evenhand.model.roles import is_within, parent_role


@dataclass(eq=False)
class Entry:
    demand: Demand | None
    since: int
    count: float = math.inf
    # Agent, end, and the refused resources or None for anything.
    filters: list = field(default_factory=list)

    @property
    def shape(self):
        return self.demand and self.demand.shape


@dataclass
class Standing:
    entries: list
    suppressed: bool = False
    requested: bool = False
    latest_by_id: dict = field(default_factory=dict)


@dataclass
class Framework:
    roles: dict = field(default_factory=dict)
    min_offer: list | None = None
    paused: bool = False
    withheld: set = field(default_factory=set)


@dataclass(eq=False)
class Holding:
    framework: str
    role: str
    agent: str
    resources: Resources
    serial: int = 0
    units: dict = field(default_factory=dict)
    classic: bool = False


def lineage(role):
    return [role, *lineage(parent_role(role))] if role else []


def usable(resources, role):
    reserved = {name: part for name, part in resources.reserved.items() if is_within(role, name)}
    return resources.unreserved() + assemble({}, {}, {}, reserved)


def quantities(resources):
    """Thousandths by name, with reservations, and with ranges and sets counted by their members."""
    flat = resources.flattened()
    counted = {name: spans.size * 1000 for name, spans in flat.ranges.items()}
    return Counter({**flat.scalars, **counted, **{name: len(each) * 1000 for name, each in flat.sets.items()}})


def holds(resources, shape, ports):
    flat = resources.flattened()
    return flat.contains(shape) and (flat.ports - shape.ports).size >= ports


def unreserved_part(shape, source):
    """The amounts that `shape` needs beyond the reservations in `source`."""
    return Counter(shape.scalars) - Counter((source - source.unreserved()).flattened().scalars)


class PlainModel:
    def __init__(self, min_offer):
        self.min_offer = min_offer
        self.agents = {}
        self.inactive = set()
        self.frameworks = {}
        self.policies = {}
        # By the allocator's handle.
        self.offers = {}
        self.tasks = {}
        self.now = 0.0
        self.serial = 0

    def holdings(self):
        return [*self.offers.values(), *self.tasks.values()]

    def free(self, agent):
        free = self.agents[agent].resources
        for holding in self.holdings():
            if holding.agent == agent:
                assert free.contains(holding.resources), f"{holding} is booked twice, or was never there"
                free -= holding.resources
        return free

    def free_amounts(self):
        return sum((Counter(self.free(each).scalars) for each in self.agents if each not in self.inactive), Counter())

    def consumption(self, role, *, with_offers=True):
        consumed = Counter()
        for holding in self.holdings() if with_offers else self.tasks.values():
            if is_within(holding.role, role):
                consumed.update(holding.resources.scalars)
        for spec in self.agents.values():
            for name, part in spec.resources.reserved.items():
                if is_within(name, role):
                    consumed.update(part.scalars)
        return consumed

    def owed(self, role="", sated=""):
        """What `role` ("" for the root) is owed; with `sated`, what it would be if that role had plenty."""
        guaranteed = {each for name, policy in self.policies.items() if policy.guarantee for each in lineage(name)}
        below = sum((self.owed(name, sated) for name in guaranteed if parent_role(name) == role), Counter())
        guarantee = self.policies.get(role, RolePolicy()).guarantee
        if not guarantee or is_within(sated, role):
            return below
        return (Counter(guarantee) - self.consumption(role)) | below

    def claim(self, role):
        return self.owed() - self.owed(sated=role)

    def shortfalls(self):
        """By how much each limit is passed, and each guarantee lacks room in the cluster or under a limit."""
        short = Counter({("cluster", name): amount for name, amount in (self.owed() - self.free_amounts()).items()})
        for role, policy in self.policies.items():
            if policy.limit:
                consumed, owed = self.consumption(role), self.owed(role)
                for name, limit in policy.limit.items():
                    short["limit", role, name] = consumed[name] - limit
                    short["room under limit", role, name] = consumed[name] + owed[name] - limit
        return +short

    def allowance(self, role):
        """The most of each unreserved amount that `role` can be given without making a shortfall worse."""
        free = self.free_amounts()
        allowance = (free - self.owed()) + self.claim(role)
        for above in lineage(role):
            for name, limit in self.policies.get(above, RolePolicy()).limit.items():
                room, owed = max(0, limit - self.consumption(above)[name]), self.owed(above)[name]
                allowance[name] = min(allowance[name], room, max(0, room - owed) + owed - self.owed(above, role)[name])
        return allowance

    def offered(self, entry):
        return sum(offer.units.get(entry, 0) for offer in self.offers.values())

    def open_entries(self):
        for name, framework in self.frameworks.items():
            for role, standing in framework.roles.items():
                if not framework.paused and not standing.suppressed:
                    yield from ((name, role, each) for each in standing.entries if self.offered(each) < each.count)

    def passes_constraints(self, entry, agent):
        spec = self.agents[agent]
        values = {"id": spec.id, "hostname": spec.hostname, **spec.attributes}
        return all(rule.allows(values.get(rule.key)) for rule in (entry.demand.constraints if entry.demand else ()))

    def admits(self, framework, entry, agent, resources):
        """Whether anything but room and quota speaks against offering `resources` to the entry."""
        if agent in self.inactive or agent in self.frameworks[framework].withheld:
            return False
        for where, end, refused in entry.filters:
            if where == agent and end > self.now and (refused is None or refused.contains(resources)):
                return False
        return self.passes_constraints(entry, agent) and bool(entry.shape or self._is_enough(framework, resources))

    def possible_grants(self):
        """Framework, role, entry and agent of every grant that is wanted and allowed now."""
        free = {agent: self.free(agent) for agent in self.agents}
        allowances, possible = {}, []
        for framework, role, entry in self.open_entries():
            if role not in allowances:
                allowances[role] = self.allowance(role)
            for agent in self.agents:
                room = usable(free[agent], role)
                if entry.shape:
                    fits = holds(room, entry.shape, entry.demand.ports)
                    fits = fits and not unreserved_part(entry.shape, room) - allowances[role]
                else:
                    fits = room = room - assemble(dict(Counter(room.scalars) - allowances[role]), {}, {}, {})
                if fits and self.admits(framework, entry, agent, room):
                    possible.append((framework, role, entry, agent))
        return possible

    def request(self, framework, role, demands):
        standing = self.frameworks[framework].roles[role]
        entries = []
        for demand in demands:
            entry = standing.latest_by_id.get(demand.id)
            count = math.inf if demand.count is None else demand.count
            need = (demand.shape, demand.ports, demand.constraints)
            if entry is None or (entry.shape, entry.demand.ports, entry.demand.constraints) != need:
                entry = standing.latest_by_id[demand.id] = Entry(demand, self.serial)
            if entry not in standing.entries or (count and not entry.count):
                entry.since, entry.filters = self.serial, []
            entry.demand, entry.count = demand, count
            entries.append(entry)
        standing.entries, standing.suppressed, standing.requested = entries, False, True
        if any(not demand.shape and not demand.constraints for demand in demands):
            for entry in entries:
                entry.filters = []

    def refuse(self, offer, left, seconds, *, shapes_too=True):
        end = self.now + max(seconds, 1)
        for entry in self.frameworks[offer.framework].roles[offer.role].entries if seconds and left else ():
            if entry.since >= offer.serial:
                continue
            if not entry.shape:
                if offer.classic:
                    entry.filters.append((offer.agent, end, left))
            elif (shapes_too and entry in offer.units) or (
                offer.classic and holds(left, entry.shape, entry.demand.ports)
            ):
                entry.filters.append((offer.agent, end, None))

    def drop(self, is_going, *, tasks_too=True):
        self.offers = {handle: each for handle, each in self.offers.items() if not is_going(each)}
        if tasks_too:
            self.tasks = {handle: each for handle, each in self.tasks.items() if not is_going(each)}

    def total(self):
        return Counter(sum((spec.resources.flattened() for spec in self.agents.values()), NOTHING).scalars)

    def _is_enough(self, framework, resources):
        own, have = self.frameworks[framework].min_offer, quantities(resources)
        alternatives = self.min_offer if own is None else own
        return bool(resources) and any(not Counter(each) - have for each in alternatives or [{}])
