"""Every change to who holds what goes through here, so the agent, the ranking and the quota always agree."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter

from evenhand.allocator.bundles import Bundle, Codec
from evenhand.allocator.by_age import TasksByAge
from evenhand.allocator.demand_book import DemandBook
from evenhand.allocator.placement import Blocker, Placer
from evenhand.allocator.pool import Pool
from evenhand.allocator.quota import Quota
from evenhand.allocator.ranking import Ranking
from evenhand.allocator.reach import Reach
from evenhand.allocator.records import Agent, Allocation, Client, Entry, Grant
from evenhand.allocator.role_tree import RoleTree
from evenhand.allocator.vectors import Vector
from evenhand.allocator.waiting import Waiting

_KIND = attrgetter("client", "preemptible")


class Ledger:
    def __init__(self, codec: Codec | None = None, reach: Reach | None = None) -> None:
        self.codec = codec or Codec()
        self.pool = Pool(self.codec)
        self.ranking: Ranking[Client] = Ranking()
        self.roles = RoleTree(self.ranking)
        self.quota = Quota()
        self.reach = reach or Reach()
        self.placer = Placer(self.codec, self.pool, self.quota, self.reach)
        self.waiting = Waiting(self.ranking, self.pool, self.quota, self.placer, self.reach)
        self.demand = DemandBook(self.codec, self.pool, self.quota, self.ranking, self.waiting)
        self.last_serial = 0
        # Not counting evictions.
        self.tasks_ended = 0
        self.preemptible = TasksByAge()
        # Those of them that are being evicted.
        self.doomed_tasks: dict[Allocation, None] = {}

    def run_cycle(self, steps: range) -> list[Grant]:
        """Each step gives the first in line one grant, or finds that it can be given none."""
        waiting, first, place = self.waiting, self.ranking.first, self.placer.place
        take, serve = self.pool.take, self.ranking.serve
        if self.pool.grown:
            waiting.take_in_growth()
        waiting.drop_hopeless()
        grants: list[Grant] = []
        # Ordinary offers, and preemptible ones.
        growing: list[defaultdict[Client, dict[Agent, Grant]]] = [defaultdict(dict), defaultdict(dict)]
        for _ in steps:
            if not waiting.hopeful or (client := first()) is None:
                waiting.hopeful.clear()
                break
            if client.awake and not client.owed:
                entry = client.entries[client.awake[0]]
                placement = place(entry, False)
            else:
                entry = client.entries[(client.owed or client.borrowing)[0]]
                placement = self.placer.place_widely(entry, len(client.owed) > 0)
            if not isinstance(placement, tuple):
                waiting.park(entry, placement)
                waiting.drop_hopeless()
                continue
            agent, bundle, units = placement
            take(agent, bundle)
            serve(client.node, bundle.total)
            preemptible = entry.preemptible
            if client.role.bounds or preemptible:
                self.quota.charge(client.role, bundle.vector, preemptible)
            # A client that has sent no request takes all it may have on an agent at once, so its offers never grow.
            if client.requested and (grant := growing[preemptible][client].get(agent)):
                grant.bundle += bundle
            else:
                self.last_serial += 1
                grant = Grant(self.codec, client, agent, bundle, self.last_serial, preemptible)
                client.offers[grant] = agent.offers[grant] = None
                grants.append(grant)
                if client.requested:
                    growing[preemptible][client][agent] = grant
            if not units:
                grant.classic = True
                continue
            grant.add_units(entry, units)
            entry.offered += units
            client.offered_units += units
            if entry.offered >= entry.count:
                waiting.park(entry, Blocker.SATISFIED)
        return grants

    def offer(self, entry: Entry, agent: Agent, bundle: Bundle) -> Grant:
        """One unit, out of turn."""
        client = entry.client
        self.take(client, agent, bundle, entry.preemptible)
        self.last_serial += 1
        grant = Grant(self.codec, client, agent, bundle, self.last_serial, entry.preemptible)
        client.offers[grant] = agent.offers[grant] = None
        grant.add_units(entry, 1)
        entry.offered += 1
        client.offered_units += 1
        return grant

    def close_offer(self, grant: Grant) -> None:
        """Ends the offer. The caller gives its resources back or books them."""
        del grant.client.offers[grant], grant.agent.offers[grant]
        if grant.client.offered_units:
            self.demand.reopen(grant)
            if grant is grant.client.offer_from_hold:
                grant.client.offer_from_hold = None

    def withdraw_offers(self, grants: Iterable[Grant]) -> None:
        """A run of one client's offers moves it in the ranking only once."""
        for (client, preemptible), run in itertools.groupby(grants, key=_KIND):
            total = unreserved = 0
            for grant in run:
                self.close_offer(grant)
                self.pool.give_back(grant.agent, grant.bundle)
                total += grant.bundle.total
                unreserved += grant.bundle.vector
            self._credit(client, total, unreserved, preemptible)

    def take(self, client: Client, agent: Agent, bundle: Bundle, preemptible: bool = False) -> None:
        """Charges resources that were never on offer."""
        self.pool.take(agent, bundle)
        self.ranking.adjust(client.node, bundle.total)
        self.quota.charge(client.role, bundle.vector, preemptible)
        self.waiting.owed_changed(client.role)

    def give_back(self, client: Client, agent: Agent, bundle: Bundle, preemptible: bool = False) -> None:
        self.pool.give_back(agent, bundle)
        self._credit(client, bundle.total, bundle.vector, preemptible)

    def _credit(self, client: Client, total: Vector, unreserved: Vector, preemptible: bool) -> None:
        self.ranking.adjust(client.node, -total)
        if client.role.bounds or preemptible:
            self.quota.charge(client.role, -unreserved, preemptible)
            self.waiting.consumption_fell(client.role)
        if not client.subscribed:
            self.remove_if_empty(client)

    def start_task(self, client: Client, agent: Agent, bundle: Bundle, preemptible: bool, now: float) -> Allocation:
        """Books resources that the client already holds."""
        allocation = Allocation(self.codec, client, agent, bundle, preemptible, now)
        client.tasks[allocation] = agent.tasks[allocation] = None
        agent.used += bundle.total
        client.used += bundle.total
        client.used_unreserved += bundle.vector
        if preemptible:
            client.used_preemptible += bundle.vector
            self.preemptible.add(allocation)
        return allocation

    def grow_task(self, allocation: Allocation, growth: Bundle) -> None:
        """Adds resources that the client already holds."""
        allocation.bundle += growth
        allocation.agent.used += growth.total
        allocation.client.used += growth.total
        allocation.client.used_unreserved += growth.vector
        if allocation.preemptible:
            allocation.client.used_preemptible += growth.vector

    def resize_task(self, allocation: Allocation, bundle: Bundle) -> None:
        """What it gains must be free. To give something up counts as an ending, since room comes free by it."""
        client, agent, old = allocation.client, allocation.agent, allocation.bundle
        if not bundle.contains(old):
            self._count_ending(allocation)
        allocation.bundle = bundle
        agent.used += bundle.total - old.total
        client.used += bundle.total - old.total
        client.used_unreserved += bundle.vector - old.vector
        if allocation.preemptible:
            client.used_preemptible += bundle.vector - old.vector
        self.give_back(client, agent, old, allocation.preemptible)
        self.take(client, agent, bundle, allocation.preemptible)

    def end_task(self, allocation: Allocation) -> None:
        client, agent, bundle = allocation.client, allocation.agent, allocation.bundle
        del client.tasks[allocation], agent.tasks[allocation]
        self._count_ending(allocation)
        agent.used -= bundle.total
        client.used -= bundle.total
        client.used_unreserved -= bundle.vector
        if allocation.preemptible:
            client.used_preemptible -= bundle.vector
            self.doomed_tasks.pop(allocation, None)
            self.preemptible.remove(allocation)
        self.give_back(client, agent, bundle, allocation.preemptible)

    def _count_ending(self, allocation: Allocation) -> None:
        if allocation not in self.doomed_tasks:
            self.tasks_ended += 1
            allocation.client.was_evicted = False
            for limiter in allocation.client.role.limiters:
                limiter.last_ending = self.tasks_ended
        allocation.agent.last_ending = self.tasks_ended

    def remove_if_empty(self, client: Client) -> None:
        if not client.tasks and not client.offers:
            self.roles.remove_client(client)

    def reserve(self, agent: Agent, sign: int) -> None:
        """Counts (1) or stops counting (-1) the agent's static reservations as consumed."""
        for name, part in agent.total.reserved.items():
            role = self.roles.ensure(name)
            role.reservation += sign * part.vector
            self.quota.charge(role, sign * part.vector)
            if sign < 0:
                self.waiting.consumption_fell(role)
                self.roles.prune(role)

    def reread_policies(self) -> None:
        roles = self.roles.by_name.values()
        self.quota.rebuild(roles, self.codec.lanes)
        for role in roles:
            for client in role.clients:
                self.demand.refresh(client)
