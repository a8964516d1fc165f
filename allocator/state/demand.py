"""What each client wants, what it has refused, and whether it takes offers at all."""

import contextlib
import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter

from evenhand.allocator.fairness.order import Order
from evenhand.allocator.placement.agent_sets import Scope
from evenhand.allocator.placement.pool import Pool
from evenhand.allocator.resources.bundles import Bundle, Codec
from evenhand.allocator.resources.vectors import Vector, fits, lanes_of
from evenhand.allocator.state.deadlines import Deadlines
from evenhand.allocator.state.filters import Filters
from evenhand.allocator.state.quota import Quota
from evenhand.allocator.state.records import Agent, Arrival, Client, Entry, Framework, Grant, ShapeClass, Subscription
from evenhand.allocator.state.waiting import Waiting
from evenhand.model.demand import Demand
from evenhand.model.gpus import GpuName
from evenhand.model.resources import Resources, assemble

MinOffer = Sequence[Mapping[str, int]]

_MOST_ARRIVALS = 256
_NEED = attrgetter(
    "shape",
    "ports",
    "constraints",
    "preemptible",
    "time_limit_seconds",
    "endless",
    "gang",
    "per_agent",
    "same",
    "avoid_gpus",
)


class DemandBook:
    def __init__(self, codec: Codec, pool: Pool, quota: Quota, order: Order[Client], waiting: Waiting) -> None:
        self._codec = codec
        self._pool = pool
        self._quota = quota
        self._order = order
        self._waiting = waiting
        self.shapes: dict[tuple[Resources, int], ShapeClass] = {}
        self._anything = ShapeClass(None)
        self._anything_by_own_minimum = ShapeClass(None, takes_scraps=True)
        self.filter_ends: Deadlines[Entry] = Deadlines()
        # The clients that take offers, and have asked for something that is still to launch.
        self.asking: dict[Client, None] = {}
        # The clients that are taken to wait for a classic offer, with the size of the task that they launched last.
        self.classic_sizes: dict[Client, Vector] = {}
        # Those that came after the allocator was last told the time.
        self._undated: list[Arrival] = []
        self.avoided_by_owner: dict[str, Collection[GpuName]] = {}
        # The entries that have, or have had, GPUs to avoid, and those of them that came since they were last taken.
        self.avoiding: dict[Entry, None] = {}
        self._newly_avoiding: dict[Entry, None] = {}

    def describe(self, framework: Framework, min_offer: MinOffer | None) -> None:
        """Sets its least classic offer, or reads it again after the lanes or the default have changed."""
        framework.min_offer = min_offer
        framework.minimum = self._pool.minimum if min_offer is None else self._codec.minimum(min_offer)
        for client in framework.clients:
            self._waiting.withdraw(client)
            for entry in client.entries:
                if entry.shape_class.shape is None:
                    entry.shape_class = self._class_for(client, None)
                    self._pool.unhide_all(entry)
            self.refresh(client)

    def rename(self, framework: Framework, name: str) -> None:
        framework.name = name

    def set_paused(self, framework: Framework, paused: bool) -> None:
        framework.paused = paused
        self.refresh_all(framework.clients)

    def set_withheld(self, framework: Framework, slot: int, withheld: bool) -> None:
        """Its clients are to be refreshed if it regains the agent."""
        (framework.withheld.add if withheld else framework.withheld.discard)(slot)

    def set_standing(self, subscription: Subscription, *, subscribed: bool, suppressed: bool) -> None:
        subscription.subscribed, subscription.suppressed = subscribed, suppressed
        self.refresh_all(subscription.by_owner.values())

    def replace(
        self,
        subscription: Subscription,
        demands: Sequence[tuple[Client, Demand | None]],
        serial: int,
        now: float,
        standing: tuple[bool, bool] | None = None,
    ) -> None:
        """A demand of None is the classic standing before any request. `serial` is the latest offer's.

        `standing` is whether it is subscribed and whether it is suppressed from now on.
        """
        subscription.subscribed, subscription.suppressed = standing or (
            subscription.subscribed,
            subscription.suppressed,
        )
        clients = subscription.by_owner.values()
        for client in clients:
            self._waiting.withdraw(client)
            client.entries, client.unfinished_entries = [], 0
        before = subscription.entries
        subscription.requested = not demands or demands[0][1] is not None
        subscription.entries = [self._entry_for(client, demand, serial, now) for client, demand in demands]
        for entry in before:
            entry.position = None
        for entry in subscription.entries:
            entry.position = len(entry.client.entries)
            entry.client.entries.append(entry)
            entry.client.unfinished_entries += entry.count > 0
            if entry.demand is not None:
                subscription.entries_by_id[entry.demand.id] = entry
        for entry in before:
            if entry.position is None:
                self._retire(entry)
        self.refresh_all(clients)

    def reshape(self, subscription: Subscription, shapes: Mapping[str, Resources], serial: int) -> list[Grant]:
        """Gives entries, by id, other shapes. They keep their waits. Returns the offers made for the old ones."""
        before, demands = subscription.entries, list[tuple[Client, Demand | None]]()
        for entry in before:
            assert entry.demand is not None
            shape = shapes.get(entry.demand.id, entry.demand.shape)
            count = None if entry.count == math.inf else int(entry.count) * entry.size
            demands.append((entry.client, dataclasses.replace(entry.demand, shape=shape, count=count)))
        changed = {old for old, (_, new) in zip(before, demands, strict=True) if not _same_need(old.demand, new)}
        if changed:
            self.replace(subscription, demands, serial, 0.0)
            for old, new in zip(before, subscription.entries, strict=True):
                new.arrivals = old.arrivals
        offers = (grant for client in subscription.by_owner.values() for grant in client.offers)
        return [grant for grant in offers if not changed.isdisjoint(grant.units)]

    def restore(self, entry: Entry, count: float, arrivals: list[Arrival], launched_at: float) -> None:
        """Makes an entry of a copy of the books like its original."""
        entry.client.unfinished_entries += (count > 0) - (entry.count > 0)
        entry.count, entry.arrivals, entry.launched_at = count, arrivals, launched_at

    def set_avoided_gpus(self, owner: str, gpus: Collection[GpuName], clients: Iterable[Client]) -> None:
        self.avoided_by_owner[owner] = gpus
        for entry in (each for client in clients if client.member.owner == owner for each in client.entries):
            self._note_avoiding(entry, entry.demand)
        if not gpus:
            del self.avoided_by_owner[owner]

    def take_newly_avoiding(self) -> Iterable[Entry]:
        new, self._newly_avoiding = self._newly_avoiding, {}
        return new

    def date_arrivals(self, now: float) -> None:
        while self._undated:
            self._undated.pop().since = now

    @contextlib.contextmanager
    def imagined(self, client: Client, demand: Demand, now: float) -> Iterator[Entry]:
        """An entry to explain, which takes no part in allocation. Its id must be new to the subscription."""
        entry = self._entry_for(client, demand, 0, now)
        try:
            yield entry
        finally:
            self._retire(entry)

    def refresh(self, client: Client) -> None:
        """Acts on a change to whether the client takes offers, or to anything else that could unblock it."""
        subscription = client.subscription
        is_stopped = subscription.suppressed or client.framework.paused or self._quota.is_unsure_of(client.role)
        client.enabled = subscription.subscribed and not is_stopped
        if not client.enabled or client.role.longest_seconds < math.inf:
            self._waiting.withdraw(client)
        self._note_wanting(client)
        for entry in client.entries if client.enabled else ():
            self._waiting.wake(entry)

    def refresh_all(self, clients: Iterable[Client]) -> None:
        for client in clients:
            self.refresh(client)

    def repack_shapes(self) -> None:
        """Only a lane that no agent uses can have passed to another name."""
        in_use = lanes_of(self._pool.total)
        for (shape, ports), shape_class in self.shapes.items():
            if shape_class.need is None or shape_class.need.vector & ~in_use:
                shape_class.need = self._codec.need(shape, ports)

    def count_launch(self, entry: Entry, now: float) -> None:
        if entry.position is not None and entry.count > 0:
            entry.count, entry.launched_at = entry.count - 1, now
            entry.arrivals[0].tasks -= 1
            if not entry.arrivals[0].tasks:
                del entry.arrivals[0]
            if not entry.count:
                client = entry.client
                client.unfinished_entries -= 1
                if not client.unfinished_entries:
                    # The order counts on whoever waits being active.
                    self._waiting.withdraw(client)
                    self._note_wanting(client)

    def note_classic_answer(self, client: Client, launched: Vector, unused: Vector) -> None:
        """It is taken to want more tasks like its last, until it leaves room for one unused."""
        size = launched or self.classic_sizes.get(client)
        if size and client.node.wants and not fits(size, unused):
            self.classic_sizes[client] = size
        else:
            self.classic_sizes.pop(client, None)

    def stand_ins(self) -> Iterator[Entry]:
        """Shaped entries for what classic clients are taken to want. They take no part in allocation."""
        for client, size in self.classic_sizes.items():
            if entry := next((each for each in client.entries if not each.shape_class.shape and each.is_open), None):
                shape = assemble(self._codec.lanes.unpack(size), {}, {}, {})
                yield dataclasses.replace(entry, shape_class=ShapeClass(shape, 0, self._codec.need(shape, 0)))

    def reopen(self, entry: Entry) -> None:
        """Some of its units are no longer on offer."""
        if entry.position is None:
            self._forget_if_settled(entry)
        else:
            self._waiting.wake(entry)

    def refuse(self, grant: Grant, refused: Bundle, end: float) -> None:
        """Filters what was left of `grant`, for the entries that are older than it."""
        for entry in grant.units:
            if entry.position is not None and entry.filters_after < grant.serial:
                self._add_filter(entry, grant.agent, end, None)
        if grant.classic:
            self.refuse_amounts(grant, refused, end)

    def refuse_amounts(self, grant: Grant, refused: Bundle, end: float) -> None:
        """The classic filter alone: it withholds what `refused` contains."""
        agent = grant.agent
        for entry in grant.client.subscription.entries:
            if entry.filters_after < grant.serial:
                need = entry.shape_class.need
                if entry.shape_class.shape is None:
                    self._add_filter(entry, agent, end, refused)
                elif need is not None and self._codec.draw(refused, need, entry.client.role.lineage):
                    self._add_filter(entry, agent, end, None)

    def clear_filters(self, subscription: Subscription) -> None:
        for entry in subscription.entries:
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

    def forget_agent(self, agent: Agent, framework: Framework) -> None:
        framework.withheld.discard(agent.slot)
        for subscription in framework.subscriptions.values():
            for entry in subscription.entries:
                if agent.slot in entry.filters.by_slot:
                    entry.filters.drop_agent(agent.slot)
                    self._pool.unhide(agent.slot, entry)

    def _note_avoiding(self, entry: Entry, demand: Demand | None) -> None:
        if demand is None or not (demand.avoid_gpus or entry.client.member.owner in self.avoided_by_owner):
            return
        if demand.shape and "gpus" in demand.shape.scalars:
            self.avoiding[entry] = self._newly_avoiding[entry] = None

    def _note_wanting(self, client: Client) -> None:
        wants = client.enabled and client.unfinished_entries > 0
        self._order.set_wants(client.node, wants)
        if wants and client.subscription.requested:
            self.asking[client] = None
        else:
            self.asking.pop(client, None)
        if not wants:
            self.classic_sizes.pop(client, None)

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

    def _entry_for(self, client: Client, demand: Demand | None, serial: int, now: float) -> Entry:
        entry = None if demand is None else client.subscription.entries_by_id.get(demand.id)
        count = math.inf if demand is None or demand.count is None else demand.count
        is_gang, size = demand is not None and demand.gang, 1
        if is_gang:
            count, size = min(count, 1), int(count) or (entry.size if entry else 1)
        if entry is None or entry.client is not client or entry.size != size or not _same_need(entry.demand, demand):
            entry = Entry(client, demand, self._anything, Scope(withheld=client.framework.withheld), count=0)
            entry.preemptible = demand is not None and demand.preemptible
            entry.is_gang, entry.size = is_gang, size
        if entry.position is None:
            entry.shape_class, entry.scope.reach = self._class_for(client, demand), client.subscription.own_agents
            if demand is not None and demand.constraints:
                entry.selector = self._pool.selectors.acquire(tuple(demand.constraints))
                entry.scope.within = entry.selector.agents
            self._note_avoiding(entry, demand)
            entry.filters_after = serial
        elif count and not entry.count:
            self._clear_filters(entry)
            entry.filters_after = serial
        if count != entry.count:
            self._recount_arrivals(entry, count, now)
        entry.demand, entry.count = demand, count
        return entry

    def _recount_arrivals(self, entry: Entry, count: float, now: float) -> None:
        """More tasks wait from now on. With fewer, the newest have gone."""
        arrivals, left = entry.arrivals, count
        if count < entry.count:
            for arrival in arrivals:
                arrival.tasks = min(arrival.tasks, left)
                left -= arrival.tasks
            entry.arrivals = [arrival for arrival in arrivals if arrival.tasks]
        elif len(arrivals) >= _MOST_ARRIVALS:
            arrivals[-1].tasks += count - entry.count
        else:
            arrivals.append(Arrival(now, count - entry.count))
            self._undated.append(arrivals[-1])

    def _class_for(self, client: Client, demand: Demand | None) -> ShapeClass:
        if demand is None or demand.shape is None:
            return self._anything if client.framework.min_offer is None else self._anything_by_own_minimum
        key = (demand.shape, demand.ports)
        shape_class = self.shapes.get(key)
        if shape_class is None:
            shape_class = self.shapes[key] = ShapeClass(*key, self._codec.need(*key))
        shape_class.users += 1
        return shape_class

    def _retire(self, entry: Entry) -> None:
        self._clear_filters(entry)
        self.avoiding.pop(entry, None)
        self._newly_avoiding.pop(entry, None)
        if entry.selector is not None:
            self._pool.selectors.release(entry.selector)
        shape_class = entry.shape_class
        if shape_class.shape is not None:
            shape_class.users -= 1
            if not shape_class.users:
                del self.shapes[shape_class.shape, shape_class.ports]
                self._waiting.forget(shape_class)
        self._forget_if_settled(entry)

    def _forget_if_settled(self, entry: Entry) -> None:
        """A withdrawn entry is remembered while it has units on offer, which count again if it comes back."""
        known = entry.client.subscription.entries_by_id
        if not entry.offered and entry.demand is not None and known.get(entry.demand.id) is entry:
            del known[entry.demand.id]


def _same_need(old: Demand | None, new: Demand | None) -> bool:
    if old is None or new is None:
        return False
    return _NEED(old) == _NEED(new)
