"""Makes random calls on an allocator, and mirrors each in the plain model."""

import dataclasses
import gc
import math
import types
from collections import Counter

import pytest

from evenhand.allocator import Allocator, TaskRequest
from evenhand.allocator.fairness.shares import Shares
from evenhand.allocator.placement.gpu_mix import GpuMix
from evenhand.allocator.resources.bundles import Codec
from evenhand.model import Demand, ErrorCode, EvenhandError, Resources, RolePolicy
from evenhand.model.resources import NOTHING
from tests.allocator import model_checks
from tests.allocator.plain_model import (
    Entry,
    Framework,
    Holding,
    PlainModel,
    Standing,
    holds,
    quantities,
    unreserved_part,
    usable,
)
from tests.allocator.random_inputs import MINIMUMS, ROLES, RandomInputs

_HOW_OFTEN = {
    "add_agent": 3,
    "remove_agent": 1,
    "set_agent_active": 2,
    "describe_framework": 3,
    "remove_framework": 1,
    "request": 6,
    "control_offers": 3,
    "set_paused": 1,
    "set_withheld": 2,
    "set_policies": 4,
    "advance": 2,
    "full_cycle": 12,
    "short_cycle": 3,
    "decline": 6,
    "accept": 7,
    "replace": 3,
    "adopt": 1,
    "release": 5,
    "rescind_over_quota": 2,
    "rescind_in_the_way": 2,
    "refused_call": 1,
}
CALLS = [name for name, times in _HOW_OFTEN.items() for _ in range(times)]
_AGENTS = ("n0", "n1", "n2", "n3")
_FRAMEWORKS = ("f0", "f1", "f2", "f3")


class RandomCalls:
    def __init__(self, seed):
        self.random = RandomInputs(seed)
        minimum = self.random.minimum()
        self.model = PlainModel(MINIMUMS[0] if minimum is None else minimum)
        self.allocator = Allocator(min_offer=self.model.min_offer)
        self.spent_offers = []
        for call in ("add_agent", "set_policies", "describe_framework", "request") * 2:
            self.make(call)

    def make(self, call):
        getattr(self, call)()

    def add_agent(self):
        name = self.random.choice(_AGENTS)
        if name not in self.model.agents:
            self.model.agents[name] = self.random.agent(name)
            self.allocator.add_agent(self.model.agents[name])

    def remove_agent(self):
        for name in self._one(self.model.agents):
            self.allocator.remove_agent(name)
            del self.model.agents[name]
            self.model.inactive.discard(name)
            self.model.drop(lambda each, name=name: each.agent == name)
            for framework in self.model.frameworks.values():
                framework.withheld.discard(name)
                for entry in (entry for standing in framework.roles.values() for entry in standing.entries):
                    entry.filters = [each for each in entry.filters if each[0] != name]

    def set_agent_active(self):
        for name in self._one(self.model.inactive if self.random.random() < 0.5 else self.model.agents):
            self.model.inactive ^= {name}
            self.allocator.set_agent_active(name, name not in self.model.inactive)

    def describe_framework(self):
        random, model = self.random, self.model
        name, roles = random.choice(_FRAMEWORKS), random.sample(random.roles, random.choice((1, 1, 1, 2)))
        is_new = name not in model.frameworks
        framework = model.frameworks.setdefault(name, Framework())
        if not is_new and random.random() < 0.7:
            roles = list(dict.fromkeys(random.some(framework.roles, 2) + roles[1:]))
        suppressed = [role for role in roles if random.random() < 0.1]
        framework.min_offer = random.minimum()
        describe = self.allocator.add_framework if is_new else self.allocator.update_framework
        describe(name, roles, suppressed=suppressed, min_offer=framework.min_offer)
        model.drop(lambda each: each.framework == name and each.role not in roles, tasks_too=False)
        framework.roles = {role: framework.roles.get(role) or Standing([Entry(None, model.serial)]) for role in roles}
        for role, standing in framework.roles.items():
            standing.suppressed = role in suppressed
            if "classic" not in random.features and not standing.requested:
                self._request(name, role)

    def remove_framework(self):
        for name in self._one(self.model.frameworks):
            self.allocator.remove_framework(name)
            del self.model.frameworks[name]
            self.model.drop(lambda each, name=name: each.framework == name)

    def request(self):
        for name, role in self._one(self._subscriptions()):
            self._request(name, role)

    def control_offers(self):
        for name in self._one(self.model.frameworks):
            standings = self.model.frameworks[name].roles
            call = self.random.choice(("suppress", "unsuppress", "clear_filters", "revive"))
            roles = self.random.some(standings, 1)
            getattr(self.allocator, call)(name, roles)
            for standing in (standings[role] for role in roles or standings):
                if call != "clear_filters":
                    standing.suppressed = call == "suppress"
                for entry in standing.entries if call in ("clear_filters", "revive") else ():
                    entry.filters = []

    def set_paused(self):
        paused = [name for name, framework in self.model.frameworks.items() if framework.paused]
        for name in self._one(paused or self.model.frameworks):
            self.model.frameworks[name].paused = not paused
            self.allocator.set_paused(name, not paused)

    def set_withheld(self):
        for name in self._one(self.model.frameworks):
            withheld = self.model.frameworks[name].withheld
            for agent in self._one(withheld or self.model.agents):
                withheld ^= {agent}
                self.allocator.set_withheld(name, agent, agent in withheld)

    def set_policies(self):
        random = self.random
        names = random.sample([*random.roles, "a"], random.randint(1, 2))
        changes = {name: None if random.random() < 0.15 else random.policy() for name in names}
        force, before = random.random() < 0.7, self._snapshot()
        try:
            self.allocator.set_policies(changes, force=force)
        except EvenhandError as error:
            assert error.code is ErrorCode.CONFLICT and self._snapshot() == before
            return
        for name, policy in changes.items() if not force else ():
            consumed = self.model.consumption(name, with_offers=False)
            old = self.model.policies.get(name, RolePolicy()).limit
            for each, limit in policy.limit.items() if policy else ():
                assert limit >= min(consumed[each], old.get(each, math.inf))
        self.model.policies = {name: each for name, each in (self.model.policies | changes).items() if each}

    def advance(self):
        self.model.now += self.random.choice((0.5, 1, 4, 5, 30))

    def full_cycle(self):
        had_work = self.allocator.has_work or self.allocator.next_filter_end <= self.model.now
        grants = self.allocator.allocate(self.model.now)
        assert had_work or not grants
        model_checks.record_cycle(self.model, grants)
        assert not self.model.possible_grants()
        assert not self.allocator.has_work

    def short_cycle(self):
        grants = self.allocator.allocate(self.model.now, max_steps=self.random.randint(0, 3))
        model_checks.record_cycle(self.model, grants)
        assert self.allocator.has_work or not self.model.possible_grants()

    def decline(self):
        for grant in self._one(self.model.offers):
            self._decline(grant, self.random.choice((0, 0.1, 5, 5, 30)))

    def accept(self):
        random, model = self.random, self.model
        for first in self._one(model.offers):
            place = (first.framework_id, first.role, first.agent_id)
            alike = [each for each in model.offers if (each.framework_id, each.role, each.agent_id) == place]
            grants = random.sample(alike, random.randint(1, len(alike)))
            offers = [model.offers[grant] for grant in grants]
            standing = model.frameworks[first.framework_id].roles[first.role]
            tasks = [self._task(standing, offers) for _ in range(random.choice((0, 1, 1, 2, 4)))]
            seconds = random.choice((None, None, 0, 5))
            results = self.allocator.accept(grants, tasks, model.now, seconds)
            left = self._book(standing, offers, zip(tasks, results, strict=True))
            for grant in grants:
                self.spent_offers.append(grant)
                shapes_too = seconds is not None or not tasks
                model.refuse(model.offers.pop(grant), left, 5 if seconds is None else seconds, shapes_too=shapes_too)

    def replace(self):
        random, model = self.random, self.model
        for room in self._one(model.tasks):
            held = model.tasks[room]
            place, old = (held.framework, held.role, held.agent), held.resources
            alike = [each for each in model.offers if (each.framework_id, each.role, each.agent_id) == place]
            grants = random.sample(alike, random.randint(0, len(alike)))
            offered = sum((grant.resources for grant in grants), NOTHING)
            task = TaskRequest(random.shape(), ports=random.sometimes("members", 0.5))
            result = self.allocator.replace(room, old.flattened().ports, grants, task, model.now, 0)
            assert holds(old + offered, task.resources, task.ports) != isinstance(result, EvenhandError)
            units = [entry for grant in grants for entry in model.offers.pop(grant).units]
            self.spent_offers += grants
            if isinstance(result, EvenhandError):
                continue
            result = result.resources
            assert holds(result, task.resources, task.ports) and offered.contains(result - old)
            assert quantities(result) == quantities(task.resources) + Counter(ports=task.ports * 1000)
            assert Counter((result - old).flattened().scalars) == Counter((task.resources - old.flattened()).scalars)
            held.resources += result - old
            for entry in ([each for each in units if each.shape == task.resources] + units)[:1]:
                if entry in model.frameworks[held.framework].roles[held.role].entries:
                    entry.count = max(0, entry.count - 1)

    def adopt(self):
        for name in self._one(self.model.frameworks):
            for agent in self._one(self.model.agents):
                role, resources = self.random.choice(ROLES), self.random.shape()
                if self.model.free(agent).contains(resources):
                    task = self.allocator.adopt(name, role, agent, resources)
                    self.model.tasks[task] = Holding(name, role, agent, resources)
                else:
                    self._refuses(self.allocator.adopt, name, role, agent, resources)

    def release(self):
        for task in self._one(self.model.tasks):
            self.allocator.release(task)
            del self.model.tasks[task]
            if self.random.random() < 0.1:
                self._refuses(self.allocator.release, task)

    def rescind_over_quota(self):
        for grant in model_checks.check_offers_over_quota(self.allocator, self.model):
            self._decline(grant, 0)

    def rescind_in_the_way(self):
        self.full_cycle()
        overdue = [grant for grant in self.model.offers if self.random.random() < 0.8]
        for grant in model_checks.check_offers_in_the_way(self.allocator, self.model, overdue):
            self._decline(grant, 0)

    def refused_call(self):
        allocator, now = self.allocator, self.model.now
        calls = [(allocator.remove_agent, "nobody"), (allocator.add_framework, "new", ["a", "b//c"])]
        calls += [(allocator.set_policies, {"a": RolePolicy(7), "-b": RolePolicy()})]
        calls += [(allocator.add_agent, spec) for spec in self.model.agents.values()]
        for name, role in self._subscriptions():
            calls += [(allocator.add_framework, name, ["a"]), (allocator.update_framework, name, ["c", ".."])]
            calls += [(allocator.suppress, name, [role, "c"]), (allocator.revive, name, [role, "c"])]
            calls += [(allocator.request, name, role, [Demand("twice")] * 2), (allocator.request, name, "c", [])]
        for grant in self.model.offers:
            fine, unknown = TaskRequest(Resources.of(cpus=0.5)), TaskRequest(demand_id="nobody")
            calls += [(allocator.decline, grant, now, math.nan), (allocator.accept, [grant, grant], [], now)]
            calls += [(allocator.accept, [grant], [fine, unknown], now)]
            calls += [(allocator.accept, [grant, spent], [fine], now) for spent in self.spent_offers[-1:]]
        calls += [(allocator.decline, spent, now) for spent in self.spent_offers[-2:]]
        self._refuses(*self.random.choice(calls))

    def check_books(self):
        model_checks.check_books(self.allocator, self.model)

    def remove_everything(self):
        """Afterwards the allocator refers to no record of anything."""
        while self.model.agents or self.model.frameworks:
            self.make(self.random.choice(("remove_agent", "remove_framework")))
        self.allocator.set_policies(dict.fromkeys(self.model.policies))
        assert self.allocator.allocate(self.model.now) == [] and list(self.allocator.roles()) == []
        assert self.allocator.next_filter_end == math.inf
        # Long enough for every memory to fade.
        self.allocator.set_time(self.model.now + 10**8)
        assert not _contents(self.allocator) - _contents(Allocator(min_offer=self.model.min_offer))

    def _request(self, name, role):
        random, demands = self.random, []
        known = self.model.frameworks[name].roles[role].latest_by_id
        for each in random.sample("stu", random.choice((0, 1, 1, 1, 1, 2, 2, 3))):
            demand = random.demand(each)
            if each in known and random.random() < 0.7:
                demand = dataclasses.replace(known[each].demand, count=demand.count if known[each].shape else None)
            demands.append(demand)
        self.allocator.request(name, role, demands)
        self.model.request(name, role, demands)

    def _decline(self, grant, seconds):
        self.allocator.decline(grant, self.model.now, seconds)
        self.spent_offers.append(grant)
        offer = self.model.offers.pop(grant)
        self.model.refuse(offer, offer.resources, seconds)

    def _task(self, standing, offers):
        random = self.random
        if any(offer.units for offer in offers) and random.random() < 0.6:
            return TaskRequest()
        shaped = [entry.demand.id for entry in standing.entries if entry.shape]
        if shaped and random.random() < 0.5:
            return TaskRequest(demand_id=random.choice(shaped))
        if random.random() < 0.2:
            return TaskRequest(offers[0].resources, exact=True)
        return TaskRequest(random.shape(), ports=random.sometimes("members", 0.2))

    def _book(self, standing, offers, outcomes):
        """Checks and records each task of an accept, and returns what is left."""
        left = sum((offer.resources for offer in offers), NOTHING)
        units = sum((Counter(offer.units) for offer in offers), Counter())
        for task, result in outcomes:
            if task.demand_id:
                entry = standing.latest_by_id[task.demand_id]
            else:
                alike = [each for each in +units if each.shape == task.resources]
                entry = next(iter([*alike, *+units, *units]), None)
            shape, ports = (task.resources, task.ports) if task.resources else (entry.shape, entry.demand.ports)
            fits = left.contains(shape) if task.exact else holds(left, shape, ports)
            assert fits != isinstance(result, EvenhandError)
            if not fits:
                continue
            taken = result.resources
            assert usable(left, offers[0].role).contains(taken) and holds(taken, shape.flattened(), ports)
            assert quantities(taken) == quantities(shape) + Counter(ports=ports * 1000)
            assert taken == shape if task.exact else taken.scalars == unreserved_part(shape, left)
            left -= taken
            self.model.tasks[result] = Holding(offers[0].framework, offers[0].role, offers[0].agent, taken)
            if entry in units:
                units[entry] -= 1
            if entry in standing.entries:
                entry.count = max(0, entry.count - 1)
        return left

    def _refuses(self, call, *arguments):
        before = self._snapshot()
        with pytest.raises(EvenhandError):
            call(*arguments)
        assert self._snapshot() == before

    def _snapshot(self):
        return model_checks.snapshot(self.allocator, self.model)

    def _subscriptions(self):
        return [(name, role) for name, framework in self.model.frameworks.items() for role in framework.roles]

    def _one(self, values):
        """A list of one at random, or an empty one."""
        values = sorted(values) if isinstance(values, set) else list(values)
        return self.random.sample(values, min(1, len(values)))


def _contents(allocator):
    """Counts its records and the filled containers in it, leaving out the codec's bounded caches and the GPU mix."""
    # Slots wait to be used again, the masks are one more bounded cache, and the two classic wants last for ever.
    pool, waiting = allocator._ledger.pool, allocator._ledger.waiting
    assert all(want.shape is None for want in waiting._needing_room)
    seen = set(map(id, (allocator, pool._spare_slots, pool.selectors._masks, waiting._needing_room)))
    found = [allocator]
    for each in found:
        if not isinstance(each, type | types.FunctionType | Codec | Shares | GpuMix):
            fresh = {id(other): other for other in gc.get_referents(each) if id(other) not in seen}
            seen.update(fresh)
            found += fresh.values()
    filled = [each for each in found if isinstance(each, dict | list | set) and each]
    records = [each for each in found if type(each).__module__.startswith("evenhand")]
    return Counter(map(type, filled + records))
