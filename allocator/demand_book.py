"""What each client wants, what it has refused, and whether it takes offers at all."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from evenhand.allocator.agent_sets import Scope
from evenhand.allocator.bundles import Bundle, Codec
from evenhand.allocator.deadlines import Deadlines
from evenhand.allocator.filters import Filters
from evenhand.allocator.pool import Pool
from evenhand.allocator.quota import Quota
from evenhand.allocator.ranking import Ranking
from evenhand.allocator.records import Agent, Client, Entry, Grant, Want
from evenhand.allocator.vectors import lanes_of
from evenhand.allocator.waiting import Waiting
from evenhand.model.demand import Demand
from evenhand.model.resources import Resources


class DemandBook:
    def __init__(self, codec: Codec, pool: Pool, quota: Quota, ranking: Ranking[Client], waiting: Waiting) -> None:
        self._codec = codec
        self._pool = pool
        self._quota = quota
        self._ranking = ranking
        self._waiting = waiting
        self.shapes: dict[tuple[Resources, int], Want] = {}
        self._anything = Want(None)
        self._anything_by_own_minimum = Want(None, takes_scraps=True)
        self.filter_ends: Deadlines[Entry] = Deadlines()

    def replace(self, client: Client, demands: Sequence[Demand] | None, serial: int) -> None:
        """None is the classic standing of a client that has sent no request. `serial` is the latest offer's."""
        self._waiting.withdraw(client)
        before = client.entries
        client.requested = demands is not None
        listed: Sequence[Demand | None] = [None] if demands is None else demands
        client.entries = [self._entry_for(client, demand, serial) for demand in listed]
        for entry in before:
            entry.position = None
        for position, entry in enumerate(client.entries):
            entry.position = position
            if entry.demand is not None:
                client.entries_by_id[entry.demand.id] = entry
        for entry in before:
            if entry.position is None:
                self._retire(entry)
        client.unfinished_entries = sum(entry.count > 0 for entry in client.entries)
        self.refresh(client)

    def reshape(self, client: Client, shapes: Mapping[str, Resources], serial: int) -> list[Grant]:
        """Gives entries, by id, other shapes. Returns the offers that were made for the old ones."""
        demands, changed = [], set()
        for entry in client.entries:
            assert entry.demand is not None
            shape = shapes.get(entry.demand.id, entry.demand.shape)
            count = None if entry.count == math.inf else int(entry.count)
            demands.append(dataclasses.replace(entry.demand, shape=shape, count=count))
            if shape != entry.demand.shape:
                changed.add(entry)
        if changed:
            self.replace(client, demands, serial)
        return [grant for grant in client.offers if not changed.isdisjoint(grant.units)]

    @contextlib.contextmanager
    def imagined(self, client: Client, demand: Demand) -> Iterator[Entry]:
        """An entry to explain, which takes no part in allocation. Its id must be new to the client."""
        entry = self._entry_for(client, demand, 0)
        try:
            yield entry
        finally:
            self._retire(entry)

    def refresh(self, client: Client) -> None:
        """Acts on a change to whether the client takes offers, or to anything else that could unblock it."""
        held = client.framework.paused or self._quota.is_on_hold(client.role)
        client.enabled = client.subscribed and not client.suppressed and not held
        self._ranking.set_wants(client.node, client.enabled and client.unfinished_entries > 0)
        if client.enabled:
            for entry in client.entries:
                self._waiting.wake(entry)
        else:
            self._waiting.withdraw(client)

    def reread_minimum(self, client: Client) -> None:
        self._waiting.withdraw(client)
        for entry in client.entries:
            if entry.want.shape is None:
                entry.want = self._want_for(client, None)
                self._pool.unhide_all(entry)
        self.refresh(client)

    def repack_shapes(self) -> None:
        """Only a lane that no agent uses can have passed to another name."""
        in_use = lanes_of(self._pool.total)
        for (shape, ports), want in self.shapes.items():
            if want.need is None or want.need.vector & ~in_use:
                want.need = self._codec.need(shape, ports)

    def count_launch(self, entry: Entry) -> None:
        if entry.position is not None and entry.count > 0:
            entry.count -= 1
            if not entry.count:
                client = entry.client
                client.unfinished_entries -= 1
                if not client.unfinished_entries:
                    # The ranking counts on whoever waits being active.
                    self._waiting.withdraw(client)
                    self._ranking.set_wants(client.node, False)

    def reopen(self, grant: Grant) -> None:
        """The grant's units are no longer on offer."""
        for entry, units in grant.units.items():
            entry.offered -= units
            entry.client.offered_units -= units
            if entry.position is None:
                self._forget_if_settled(entry)
            else:
                self._waiting.wake(entry)

    def refuse(self, grant: Grant, refused: Bundle, end: float) -> None:
        """Filters what was left of `grant`, for the entries that are older than it."""
        for entry in grant.units:
            if entry.position is not None and entry.since < grant.serial:
                self._add_filter(entry, grant.agent, end, None)
        if grant.classic:
            self.refuse_amounts(grant, refused, end)

    def refuse_amounts(self, grant: Grant, refused: Bundle, end: float) -> None:
        """The classic filter alone: it withholds what `refused` contains."""
        agent = grant.agent
        for entry in grant.client.entries:
            if entry.since < grant.serial:
                need = entry.want.need
                if entry.want.shape is None:
                    self._add_filter(entry, agent, end, refused)
                elif need is not None and self._codec.draw(refused, need, entry.client.role.lineage):
                    self._add_filter(entry, agent, end, None)

    def clear_filters(self, client: Client) -> None:
        for entry in client.entries:
            if entry.filters.by_slot:
                self._clear_filters(entry)
                self._waiting.wake(entry)

    def expire_filters(self, now: float) -> None:
        while (entry := self.filter_ends.pop_due(now)) is not None:
            for slot in entry.filters.expire(now):
                self._pool.unhide(slot, entry)
            if entry.filters.next_end != math.inf:
                self.filter_ends.set(entry, entry.filters.next_end)
            self._waiting.wake(entry)

    def forget_agent(self, agent: Agent, clients: Iterable[Client]) -> None:
        for client in clients:
            for entry in client.entries:
                if agent.slot in entry.filters.by_slot:
                    entry.filters.drop_agent(agent.slot)
                    self._pool.unhide(agent.slot, entry)

    def _add_filter(self, entry: Entry, agent: Agent, end: float, refused: Bundle | None) -> None:
        if entry.filters.add(agent.slot, end, refused):
            self.filter_ends.bring_forward(entry, end)
        if refused is None:
            entry.scope.hidden.add(agent.slot)
        elif refused is agent.free:
            self._pool.hide(agent, entry)

    def _clear_filters(self, entry: Entry) -> None:
        self.filter_ends.cancel(entry)
        if entry.filters.next_end != math.inf:
            entry.filters = Filters()
        if entry.scope.hidden:
            self._pool.unhide_all(entry)

    def _entry_for(self, client: Client, demand: Demand | None, serial: int) -> Entry:
        entry = None if demand is None else client.entries_by_id.get(demand.id)
        count = math.inf if demand is None or demand.count is None else demand.count
        if entry is None or not _same_need(entry.demand, demand):
            entry = Entry(client, demand, self._anything, Scope(withheld=client.framework.withheld))
            entry.preemptible = demand is not None and demand.preemptible
        if entry.position is None:
            entry.want, entry.scope.reach = self._want_for(client, demand), client.own_agents
            if demand is not None and demand.constraints:
                entry.selector = self._pool.selectors.acquire(tuple(demand.constraints))
                entry.scope.within = entry.selector.agents
            entry.since = serial
        elif count and not entry.count:
            self._clear_filters(entry)
            entry.since = serial
        entry.demand, entry.count = demand, count
        return entry

    def _want_for(self, client: Client, demand: Demand | None) -> Want:
        if demand is None or demand.shape is None:
            return self._anything if client.framework.min_offer is None else self._anything_by_own_minimum
        key = (demand.shape, demand.ports)
        want = self.shapes.get(key)
        if want is None:
            want = self.shapes[key] = Want(*key, self._codec.need(*key))
        want.users += 1
        return want

    def _retire(self, entry: Entry) -> None:
        self._clear_filters(entry)
        if entry.selector is not None:
            self._pool.selectors.release(entry.selector)
        want = entry.want
        if want.shape is not None:
            want.users -= 1
            if not want.users:
                del self.shapes[want.shape, want.ports]
                self._waiting.forget(want)
        self._forget_if_settled(entry)

    def _forget_if_settled(self, entry: Entry) -> None:
        """A withdrawn entry is remembered while it has units on offer, which count again if it comes back."""
        known = entry.client.entries_by_id
        if not entry.offered and entry.demand is not None and known.get(entry.demand.id) is entry:
            del known[entry.demand.id]


def _same_need(old: Demand | None, new: Demand | None) -> bool:
    if old is None or new is None:
        return False
    is_same_task = (old.shape, old.ports, old.constraints) == (new.shape, new.ports, new.constraints)
    return is_same_task and old.preemptible == new.preemptible
