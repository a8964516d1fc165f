"""An allocator driven with text, for tests that read as examples."""

from evenhand.allocator import Allocator, TaskRequest
from evenhand.model import AgentSpec, Constraint, Demand, Resources, RolePolicy, parse_amounts


def policy(weight=1, guarantee="", limit="", member_limit="", **time_limits):
    return RolePolicy(weight, *map(parse_amounts, (guarantee, limit, member_limit)), **time_limits)


def entry(name, shape=None, count=None, *, ports=0, where=(), limit=0, **options):
    constraints = [Constraint.parse(each) for each in where]
    return Demand(
        name, shape and Resources.parse(shape), count, ports, constraints, time_limit_seconds=limit, **options
    )


def task(resources="", **options):
    return TaskRequest(Resources.parse(resources), **options)


def rows(offers):
    return sorted((offer.framework_id, offer.agent_id, str(offer.resources)) for offer in offers)


class Rig(Allocator):
    """Takes agents as `name="cpus:4"`. Any offer is large enough, and a framework is named after its role."""

    def __init__(self, settings=(), **agents):
        super().__init__(min_offer=[], **dict(settings))
        for name, resources in agents.items():
            self.agent(name, resources)

    def agent(self, name, resources, **attributes):
        self.add_agent(AgentSpec(name, Resources.parse(resources), f"{name}.example", attributes))

    def role(self, name, *, force=False, **settings):
        self.set_policies({name: policy(**settings)}, force=force)

    def join(self, role, *entries):
        self.add_framework(role, [role])
        return self.ask(role, *entries) if entries else None

    def ask(self, role, *entries):
        return self.request(role, role, entries)

    def run(self, role, agent, resources):
        return self.adopt(role, role, agent, Resources.parse(resources))

    def offers(self, now=0):
        return rows(self.allocate(now))

    def offer(self, now=0):
        [offer] = self.allocate(now)
        return offer

    def launch(self, offer, now=0):
        """One task per unit."""
        return self.accept([offer], [TaskRequest()] * sum(offer.entries.values()), now)

    def counts(self, role, name):
        [status] = self.demand_status(role, role, [name])
        return status.count, status.open
