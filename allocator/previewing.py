"""What a change of policies would do. Two copies are played forward, one with the change, and then compared."""

import itertools
import math
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from evenhand.allocator import policy_changes, rescinding
from evenhand.allocator.agent_sets import AgentSet
from evenhand.allocator.held_back import HeldBack, held_back
from evenhand.allocator.ledger import Ledger
from evenhand.allocator.records import Allocation, Client, Entry, Grant, Holding, Want
from evenhand.allocator.snapshot import Copy, Snapshot
from evenhand.allocator.steps import finished, paced, parts_of
from evenhand.allocator.vectors import Vector, excess
from evenhand.model.resources import Resources
from evenhand.model.role_previews import DemandEffect, DemandPreview

_GRANTS_PER_STEP = 50
_ENTRIES_PER_STEP = 100
# For each copy. They bound the work, whatever frameworks ask for.
_MOST_CYCLE_STEPS = 3000
_MOST_REVIEWS = 50
_NOT_HELD = HeldBack(0, ())

# By framework id and role, and then by entry id.
Shapes = Mapping[tuple[str, str], Mapping[str, Resources]]


@dataclass(frozen=True, slots=True)
class Outcome:
    """The offers and tasks are the allocator's own. With `cut_short`, only `rescinded` is exact."""

    rescinded: list[Grant]
    evicted: list[Allocation]
    demand: list[DemandPreview]
    cut_short: bool


@dataclass(slots=True)
class _Future:
    """Of one copy, by the original's records."""

    rescinded: list[Grant] = field(default_factory=list)
    evicted: dict[Allocation, None] = field(default_factory=dict)
    # What each entry has on offer at once, and after the evictions.
    offered_first: dict[Entry, Vector] = field(default_factory=dict)
    offered: dict[Entry, Vector] = field(default_factory=dict)
    held: dict[Entry, HeldBack] = field(default_factory=dict)
    # Of the entries that have got another shape.
    wants: dict[Entry, Want] = field(default_factory=dict)
    cut_short: bool = False


def preview(
    snapshot: Snapshot, changes: policy_changes.Changes, shapes: Shapes, now: float
) -> Generator[None, None, Outcome]:
    before = yield from _Play(snapshot, now).run({}, {})
    after = yield from _Play(snapshot, now).run(changes, shapes)
    demand: list[DemandPreview] = []
    for number, (entry, count, *_) in enumerate(snapshot.entries, 1):
        demand += _effects_on(snapshot, entry, count, before, after)
        if not number % _ENTRIES_PER_STEP:
            yield
    evicted = [task for task in after.evicted if task not in before.evicted]
    return Outcome(after.rescinded, evicted, demand, before.cut_short or after.cut_short)


class _Play:
    """Does what the master would if no framework answered, and every victim ended at once."""

    def __init__(self, snapshot: Snapshot, now: float) -> None:
        self._copy = Copy(snapshot)
        self._ledger, self._reviews, self._now = self._copy.ledger, self._copy.reviews, now
        self._future = _Future()
        self._steps_left, self._reviews_left = _MOST_CYCLE_STEPS, _MOST_REVIEWS

    def run(self, changes: policy_changes.Changes, shapes: Shapes) -> Generator[None, None, _Future]:
        copy, future = self._copy, self._future
        try:
            yield from copy.fill()
            if changes:
                yield from self._change(changes, shapes)
            yield from self._allocate()
            yield from self._review()
            future.offered_first = yield from self._on_offer()
            while self._ledger.doomed_tasks:
                yield from self._end_victims()
                yield from self._review()
            future.offered = yield from self._on_offer()
            yield from paced(self._find_held_back(), _ENTRIES_PER_STEP)
            yield from copy.dismantle()
        except BaseException:
            finished(copy.dismantle())
            raise
        return future

    def _change(self, changes: policy_changes.Changes, shapes: Shapes) -> Iterator[None]:
        policy_changes.apply(self._ledger, self._reviews, changes)
        yield
        over = yield from rescinding.offers_over_quota(self._ledger)
        yield from self._withdraw(over)
        if shapes:
            over += yield from self._reshape(shapes)
        originals = {grant: original for original, grant in self._copy.offers.items()}
        self._future.rescinded = [originals[grant] for grant in over]
        yield from self._offer_again(over)

    def _reshape(self, shapes: Shapes) -> Generator[None, None, list[Grant]]:
        """Gives the offers that it has withdrawn."""
        originals, withdrawn = {entry: original for original, entry in self._copy.entries.items()}, []
        for client in dict.fromkeys(entry.client for entry in originals):
            if own := shapes.get((client.framework.id, client.role.name)):
                before, outdated = client.entries, self._ledger.demand.reshape(client, own, self._ledger.last_serial)
                self._reviews.holds.end_unwanted(client.holds)
                for old, new in zip(before, client.entries, strict=True):
                    if new is not old:
                        self._copy.entries[originals[old]], self._future.wants[originals[old]] = new, new.want
                withdrawn += outdated
                yield from self._withdraw(outdated)
                yield
        return withdrawn

    def _withdraw(self, grants: list[Grant]) -> Iterator[None]:
        for part in parts_of(grants, _GRANTS_PER_STEP):
            yield
            self._ledger.withdraw_offers(part)

    def _allocate(self) -> Iterator[None]:
        ledger = self._ledger
        while ledger.waiting.hopeful or ledger.pool.grown or self._reviews.large_tasks.borrowers:
            if not self._steps_left:
                self._future.cut_short = True
                return
            self._steps_left -= 1
            yield
            self._reviews.before_cycle(self._now)
            ledger.run_cycle(range(_GRANTS_PER_STEP))

    def _offer_again(self, returned: Iterable[Holding]) -> Iterator[None]:
        """The master ends the back-offs from an agent that was returned, unless someone else then takes it all."""
        agents, serial = AgentSet(), self._ledger.last_serial
        yield from self._allocate()
        for agent in {holding.agent for holding in returned}:
            is_taken = agent.offers and next(reversed(agent.offers)).serial > serial
            if not is_taken or agent.shelf is self._ledger.pool.offerable:
                agents.add(agent.slot)
        for framework in self._copy.frameworks.values():
            if framework.withheld and agents:
                framework.withheld.discard_all(agents)
                for client in framework.clients.values():
                    self._ledger.demand.refresh(client)
        yield from self._allocate()

    def _review(self) -> Iterator[None]:
        """Until nothing more comes of it."""
        reviews = self._reviews
        while self._reviews_left:
            self._reviews_left -= 1
            yield
            reviews.holds.notices.clear()
            reviews.review(self._now)
            self._future.cut_short |= reviews.reclaim.is_at_capacity
            yield from self._allocate()
            if not reviews.holds.notices and not reviews.reclaim.was_cut_short:
                return
        self._future.cut_short = True

    def _end_victims(self) -> Iterator[None]:
        doomed = dict(self._ledger.doomed_tasks)
        self._future.evicted |= {original: None for original, task in self._copy.tasks.items() if task in doomed}
        yield from paced(map(self._ledger.end_task, doomed), _GRANTS_PER_STEP)
        yield from self._offer_again(doomed)

    def _on_offer(self) -> Generator[None, None, dict[Entry, Vector]]:
        """Classic offers name no entry, so they count for their client's first that has no shape."""
        offered, counted = {}, set[Client]()
        for number, (original, entry) in enumerate(self._copy.entries.items(), 1):
            if entry.want.shape is not None:
                offered[original] = entry.offered * self._ledger.placer.least_need(entry)
            elif entry.client not in counted:
                counted.add(entry.client)
                offered[original] = _in_classic_offers(self._ledger, entry.client)
            if not number % _ENTRIES_PER_STEP:
                yield
        return offered

    def _find_held_back(self) -> Iterator[None]:
        held = yield from held_back(self._ledger, self._copy.entries.values())
        self._future.held = {original: held[entry] for original, entry in self._copy.entries.items() if entry in held}


def _in_classic_offers(ledger: Ledger, client: Client) -> Vector:
    classic = [grant for grant in client.offers if grant.classic]
    shaped = itertools.chain.from_iterable(grant.units.items() for grant in classic) if client.offered_units else ()
    return sum(grant.bundle.total for grant in classic) - sum(ledger.placer.least_need(each) * n for each, n in shaped)


def _effects_on(
    snapshot: Snapshot, entry: Entry, count: float, before: _Future, after: _Future
) -> Iterator[DemandPreview]:
    want = after.wants.get(entry, entry.want)
    need, old_need = want.need, entry.want.need

    def in_new_shape(amount: Vector) -> Vector:
        """A task whose size changes is neither gained nor lost."""
        return amount // old_need.vector * need.vector if need and old_need else amount

    had, has = in_new_shape(before.offered.get(entry, 0)), after.offered.get(entry, 0)
    was_held, held = before.held.get(entry, _NOT_HELD), after.held.get(entry, _NOT_HELD)
    if had == has and was_held.tasks == held.tasks:
        return
    framework, demand = entry.client.framework, entry.demand
    if demand is not None:
        demand = replace(demand, shape=want.shape, count=None if demand.count is None else int(count))

    def units(amount: Vector) -> int:
        return amount // need.vector if need else 0

    def effect(kind: DemandEffect, tasks: float, amount: Vector = 0) -> DemandPreview:
        whose, amounts = (framework.id, framework.name, entry.client.role.name), snapshot.codec.lanes.unpack(amount)
        return DemandPreview(*whose, demand, kind, 0 if tasks == math.inf else int(tasks), amounts, held.reasons)

    gained, lost = excess(has, had), excess(had, has)
    at_once = excess(after.offered_first.get(entry, 0), in_new_shape(before.offered_first.get(entry, 0)))
    later = excess(gained, at_once)
    for kind, amount in (
        (DemandEffect.OFFERED, gained - later),
        (DemandEffect.OFFERED_AFTER_EVICTION, later),
        (DemandEffect.LOSES_OFFERS, lost),
    ):
        if snapshot.codec.lanes.unpack(amount):
            yield effect(kind, units(amount), amount)
    # Tasks that gain or lose an offer have been told of. Without a count, that is all of them.
    if was_held.tasks == held.tasks or (count == math.inf and had != has):
        return
    if (blocked := held.tasks - was_held.tasks - units(lost)) > 0:
        yield effect(DemandEffect.BLOCKED, blocked)
    elif (unblocked := was_held.tasks - held.tasks - units(gained)) > 0:
        yield effect(DemandEffect.UNBLOCKED, unblocked)
