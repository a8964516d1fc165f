"""Copies of the allocator's state, on which a change can be tried.

Taking a snapshot is one quick step: it notes the records, and the values of those fields that change. Making a copy
from it takes far longer, and is done in short steps between which the original may go on.
"""

import copy
import dataclasses
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, Generic, TypeVar

from evenhand.allocator.agent_sets import AgentSet
from evenhand.allocator.ledger import Ledger
from evenhand.allocator.ranking import Node
from evenhand.allocator.records import Agent, Allocation, Client, Entry, Framework, Grant, Hold
from evenhand.allocator.reviews import Reviews
from evenhand.allocator.shares import Shares
from evenhand.allocator.steps import paced

# A step is about a millisecond of work.
_AGENTS_PER_STEP = 50
_RECORDS_PER_STEP = 250
_CLIENTS_PER_STEP = 25

_FRAMEWORK_FIELDS = ("name", "min_offer", "minimum", "paused")
_CLIENT_FIELDS = (
    "subscribed",
    "suppressed",
    "unfinished_entries",
    "used",
    "used_unreserved",
    "used_preemptible",
    "penalty_seconds",
    "no_holds_until",
    "was_evicted",
)

_Record = TypeVar("_Record")


class _Noted(Generic[_Record]):
    """Records with some of their fields, as a list per field: a tuple per record would wake the collector."""

    def __init__(self, records: Iterable[_Record], *fields: str) -> None:
        self.records = list(records)
        self._columns = [list(map(attrgetter(field), self.records)) for field in fields]

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return zip(self.records, *self._columns, strict=True)


class Snapshot:
    """Copies share the original's codec, and read its filters, which matter only where `hidden` does not cover them."""

    def __init__(self, ledger: Ledger, reviews: Reviews, frameworks: Iterable[Framework]) -> None:
        pool, roles, flat = ledger.pool, ledger.roles.by_name.values(), itertools.chain.from_iterable
        self.codec, self.reach, self.minimum, self.settings = (
            ledger.codec,
            ledger.reach.copy(),
            pool.minimum,
            reviews.settings,
        )
        self.quota = copy.copy(ledger.quota)
        self.counters = ledger.last_serial, ledger.tasks_ended, ledger.ranking.clock
        self.agents = _Noted(pool.by_slot.values(), "free", "active", "used", "shard", "last_ending")
        self.grown = list(pool.grown)
        self.roles = _Noted(roles, "policy", "last_ending", "node.served")
        self.frameworks = _Noted(frameworks, *_FRAMEWORK_FIELDS)
        self.withheld = {each: AgentSet(each.withheld) for each in self.frameworks.records if each.withheld}
        clients = [client for role in roles for client in role.clients]
        standing = ("node.held", "node.served", "node.parent.served")
        self.clients = _Noted(clients, "requested", "entries", *standing, *_CLIENT_FIELDS)
        self.entries = _Noted(flat(each.entries for each in clients), "count", "cut_to", "filters.by_slot")
        self.hidden = {each: AgentSet(each.scope.hidden) for each in self.entries.records if each.scope.hidden}
        self.offers = list(flat(each.offers for each in clients))
        self.tasks = _Noted(flat(map(attrgetter("tasks"), self.agents.records)), "bundle")
        self.preemptible = list(flat(ledger.preemptible.by_role.values()))
        self.doomed = list(ledger.doomed_tasks)
        self.holds = [dataclasses.replace(hold, loans=set(hold.loans)) for hold in reviews.holds.all]
        waits = reviews.large_tasks.watched.values()
        self.watched = list(flat(waits))
        self.waits = _Noted(flat(each.values() for each in waits), "due_at", "expiries", "expired_on")


class Copy:
    """Empty until the steps of `fill` have been taken. Its dicts give each original's copy; `tasks` if preemptible."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.ledger = Ledger(snapshot.codec, snapshot.reach)
        self.reviews = Reviews(self.ledger, *snapshot.settings)
        self.frameworks: dict[Framework, Framework] = {}
        self.entries: dict[Entry, Entry] = {}
        self.offers: dict[Grant, Grant] = {}
        self.tasks: dict[Allocation, Allocation] = {}
        self._agents: dict[Agent, Agent] = {}
        self._clients: dict[Client, Client] = {}

    def fill(self) -> Iterator[None]:
        ledger, snapshot = self.ledger, self._snapshot
        ledger.last_serial, ledger.tasks_ended, ledger.ranking.clock = snapshot.counters
        ledger.quota.usage_known = snapshot.quota.usage_known
        ledger.quota.has_preemptible = snapshot.quota.has_preemptible
        yield from paced(self._add_roles(), _RECORDS_PER_STEP)
        yield from paced(self._add_agents(), _AGENTS_PER_STEP)
        ledger.ranking.rescale(Shares(ledger.pool.total, ledger.codec.lanes.scalar.values()))
        yield from paced(self._add_clients(), _CLIENTS_PER_STEP)
        for part in (self._add_offers, self._add_tasks, self._add_holds, self._add_filters):
            yield from paced(part(), _RECORDS_PER_STEP)
        ledger.quota.rebuild(ledger.roles.by_name.values(), ledger.codec.lanes)
        yield from paced(map(ledger.demand.refresh, self._clients.values()), _CLIENTS_PER_STEP)

    def dismantle(self) -> Generator[None, None, None]:
        """Unties its reference cycles, which a master's collector may never look at. It may be begun again."""
        yield from paced(self._untie(), _RECORDS_PER_STEP)

    def _add_roles(self) -> Iterator[None]:
        for original, policy, last_ending, served in self._snapshot.roles:
            role = self.ledger.roles.ensure(original.name)
            role.policy, role.last_ending, role.node.served = policy, last_ending, served
            self.ledger.ranking.set_weight(role.node, policy.weight if policy else 1.0)
            yield

    def _add_agents(self) -> Iterator[None]:
        ledger, pool, snapshot = self.ledger, self.ledger.pool, self._snapshot
        pool.minimum, originals = snapshot.minimum, snapshot.agents.records
        for original in sorted(originals, key=attrgetter("slot")):
            # The pool gives the next slot, and sets of agents are by slot, so gaps are stopped for the time being.
            while len(pool.by_slot) < original.slot:
                pool.by_slot[len(pool.by_slot)] = original
            self._agents[original] = pool.add(original.spec, original.total)
            yield
        pool.by_slot = {original.slot: self._agents[original] for original in originals}
        for count, (original, free, active, *fields) in enumerate(snapshot.agents):
            agent = self._agents[original]
            agent.free, (agent.used, agent.shard, agent.last_ending) = free, fields
            ledger.reserve(agent, 1)
            pool.set_active(agent, active)
            if not count % _AGENTS_PER_STEP:
                # The pool files agents when it is next searched, which for all at once would be one long step.
                pool.best_fit(ledger.codec.lanes.unlimited, lambda _: None)
            yield
        pool.grown = dict.fromkeys(self._agents[original] for original in snapshot.grown)

    def _add_clients(self) -> Iterator[None]:
        ledger, snapshot = self.ledger, self._snapshot
        for original, *fields in snapshot.frameworks:
            withheld = AgentSet(snapshot.withheld.get(original, ()))
            self.frameworks[original] = _given(Framework(original.id, withheld=withheld), _FRAMEWORK_FIELDS, fields)
            yield
        for original, requested, entries, held, served, group_served, *fields in snapshot.clients:
            client = ledger.roles.add_client(self.frameworks[original.framework], original.role.name)
            self._clients[original] = client
            assert client.role.group is not None
            client.node.served, client.role.group.served = served, group_served
            ledger.reach.place(client)
            ledger.ranking.adjust(client.node, held)
            if entries:
                ledger.demand.replace(client, [each.demand for each in entries] if requested else None, 0)
            self.entries.update(zip(entries, client.entries, strict=True))
            _given(client, _CLIENT_FIELDS, fields)
            yield from itertools.repeat(None, 1 + len(entries))

    def _add_offers(self) -> Iterator[None]:
        for original in self._snapshot.offers:
            client, agent = self._clients[original.client], self._agents[original.agent]
            grant = Grant(self.ledger.codec, client, agent, original.bundle, original.serial, original.preemptible)
            client.offers[grant] = agent.offers[grant] = None
            self.offers[original], grant.classic = grant, original.classic
            for entry, units in original.units.items():
                if entry in self.entries:
                    grant.add_units(self.entries[entry], units)
                    self.entries[entry].offered += units
                    client.offered_units += units
            yield

    def _add_tasks(self) -> Iterator[None]:
        ledger, snapshot = self.ledger, self._snapshot
        for original, bundle in snapshot.tasks:
            client, agent = self._clients[original.client], self._agents[original.agent]
            task = Allocation(ledger.codec, client, agent, bundle, original.preemptible, original.started_at)
            client.tasks[task] = agent.tasks[task] = None
            task.offer_serial = original.offer_serial
            if task.preemptible:
                self.tasks[original] = task
            yield
        for original in snapshot.preemptible:
            ledger.preemptible.add(self.tasks[original])
            yield
        ledger.doomed_tasks = dict.fromkeys(self.tasks[original] for original in snapshot.doomed)

    def _add_holds(self) -> Iterator[None]:
        snapshot = self._snapshot
        for noted in snapshot.holds:
            entry, agent = self.entries[noted.entry], self._agents[noted.agent]
            # A victim that had ended stands for itself.
            awaited = [self.tasks.get(task, task) for task in noted.awaited]
            hold: Hold = dataclasses.replace(noted, entry=entry, agent=agent, awaited=awaited, loans=set(noted.loans))
            self.reviews.holds.all[hold] = entry.client.holds[hold] = None
            agent.holds += (hold,)
            yield
        for original, (wait, due_at, expiries, expired_on) in zip(snapshot.watched, snapshot.waits, strict=True):
            if entry_now := self.entries.get(original):
                twin = dataclasses.replace(
                    wait, due_at=due_at, expiries=expiries, expired_on=self._agents.get(expired_on)
                )
                self.reviews.large_tasks.watched.setdefault(entry_now.want, {})[entry_now] = twin
            yield

    def _add_filters(self) -> Iterator[None]:
        """And the entries' counts. A classic entry must look again at any agent on which more may come free."""
        may_grow = AgentSet()
        for agent in self._agents.values():
            if agent.offers or agent.holds or any(task.preemptible for task in agent.tasks):
                may_grow.add(agent.slot)
            yield
        for original, count, cut_to, filters in self._snapshot.entries:
            entry = self.entries[original]
            entry.count, entry.cut_to, entry.filters.by_slot = count, cut_to, filters
            entry.scope.hidden.update(self._snapshot.hidden.get(original, ()))
            if entry.want.shape is None:
                entry.scope.hidden.discard_all(may_grow)
            yield

    def _untie(self) -> Iterator[None]:
        for originals in (self.entries, self.offers, self.tasks):
            originals.clear()
            yield from itertools.repeat(None, _RECORDS_PER_STEP)
        for agent in self._agents.values():
            agent.offers, agent.tasks, agent.holds, agent.hiders = {}, {}, (), None
            yield
        for role in self.ledger.roles.by_name.values():
            for client in role.clients:
                size = 1 + len(client.tasks) + len(client.offers) + len(client.entries)
                for entry in client.entries:
                    entry.want.parked.clear()
                client.offers, client.tasks, client.holds, client.offer_from_hold = {}, {}, {}, None
                client.entries, client.entries_by_id, client.framework.clients = [], {}, {}
                _untie_node(client.node)
                yield from itertools.repeat(None, size)
            role.clients, role.stopped_by_limit, role.claimants = {}, {}, {}
            role.limiters = role.guarantors = role.bounds = ()
            _untie_node(role.group)
            _untie_node(role.node)
        _untie_node(self.ledger.ranking.root)


def _given(record: _Record, fields: Sequence[str], values: Sequence[object]) -> _Record:
    for field, value in zip(fields, values, strict=True):
        setattr(record, field, value)
    return record


def _untie_node(node: Node[Client] | None) -> None:
    if node is not None:
        node.children, node.queue = {}, []
        node.owner = node.place = node.sole_child = node.levels = None
