"""What a change of policies would do. Two copies are played forward, one with the change, and then compared."""

import functools
import itertools
import math
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from evenhand.allocator.budget import finished, paced, parts_of
from evenhand.allocator.explain.held_back import HeldBack, held_back
from evenhand.allocator.explain.snapshot import Copy, Snapshot
from evenhand.allocator.placement.agent_sets import AgentSet
from evenhand.allocator.policy import rescinding
from evenhand.allocator.resources.vectors import Vector, excess
from evenhand.allocator.state import role_changes
from evenhand.allocator.state.ledger import Ledger
from evenhand.allocator.state.records import Allocation, Client, Entry, Grant, Holding, ShapeClass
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
    shape_classes: dict[Entry, ShapeClass] = field(default_factory=dict)
    cut_short: bool = False


def preview(snapshot: Snapshot, changes: role_changes.Changes, shapes: Shapes) -> Generator[None, None, Outcome]:
    before = yield from _Play(snapshot).run({}, {})
    after = yield from _Play(snapshot).run(changes, shapes)
    demand: list[DemandPreview] = []
    for number, (entry, count, *_) in enumerate(snapshot.entries, 1):
        demand += _effects_on(snapshot, entry, count, before, after)
        if not number % _ENTRIES_PER_STEP:
            yield
    evicted = [task for task in after.evicted if task not in before.evicted]
    return Outcome(after.rescinded, evicted, demand, before.cut_short or after.cut_short)


class _Play:
    """Does what the master would if no framework answered, and every victim ended at once."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._copy = Copy(snapshot)
        self._ledger, self._reviews = self._copy.ledger, self._copy.reviews
        self._future = _Future()
        self._steps_left, self._reviews_left = _MOST_CYCLE_STEPS, _MOST_REVIEWS

    def run(self, changes: role_changes.Changes, shapes: Shapes) -> Generator[None, None, _Future]:
        copy, future = self._copy, self._future
        try:
            yield from copy.fill()
            if changes:
                yield from self._change(changes, shapes)
            yield from self._allocate()
            yield from self._review()
            future.offered_first = yield from self._on_offer()
            while self._ledger.evicting:
                yield from self._end_victims()
                yield from self._review()
            future.offered = yield from self._on_offer()
            yield from paced(self._find_held_back(), _ENTRIES_PER_STEP)
            yield from copy.dismantle()
        except BaseException:
            finished(copy.dismantle())
            raise
        return future

    def _change(self, changes: role_changes.Changes, shapes: Shapes) -> Iterator[None]:
        role_changes.apply(self._ledger, changes)
        self._reviews.note_new_bounds()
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
        for each in dict.fromkeys(entry.client.subscription for entry in originals):
            if own := shapes.get((each.framework.id, each.role.name)):
                before, outdated = each.entries, self._ledger.demand.reshape(each, own, self._ledger.last_serial)
                self._reviews.note_change(each)
                for old, new in zip(before, each.entries, strict=True):
                    if new is not old:
                        self._copy.entries[originals[old]], self._future.shape_classes[originals[old]] = (
                            new,
                            new.shape_class,
                        )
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
        while ledger.waiting.runnable or ledger.pool.grown or self._reviews.has_work:
            if not self._steps_left:
                self._future.cut_short = True
                return
            self._steps_left -= 1
            yield
            ledger.update_order()
            self._reviews.run_cycle(_GRANTS_PER_STEP)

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
                self._ledger.demand.refresh_all(framework.clients)
        yield from self._allocate()

    def _review(self) -> Iterator[None]:
        """Until nothing more comes of it."""
        reviews = self._reviews
        while self._reviews_left:
            self._reviews_left -= 1
            yield
            reviews.holds.take_notices()
            self._ledger.update_order()
            reviews.review()
            self._future.cut_short |= reviews.preemption.is_at_capacity
            yield from self._allocate()
            if not reviews.holds.has_notices and not reviews.preemption.round.has_more:
                return
        self._future.cut_short = True

    def _end_victims(self) -> Iterator[None]:
        victims = dict(self._ledger.evicting)
        self._future.evicted |= {original: None for original, task in self._copy.tasks.items() if task in victims}
        yield from paced(map(functools.partial(self._ledger.end_task, ran_its_course=False), victims), _GRANTS_PER_STEP)
        yield from self._offer_again(victims)

    def _on_offer(self) -> Generator[None, None, dict[Entry, Vector]]:
        """Classic offers name no entry, so they count for their client's first that has no shape."""
        offered, counted = {}, set[Client]()
        for number, (original, entry) in enumerate(self._copy.entries.items(), 1):
            if entry.shape_class.shape is not None:
                offered[original] = entry.offered * self._ledger.placer.least_whole(entry)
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
    shape_class = after.shape_classes.get(entry, entry.shape_class)
    need, old_need = shape_class.need, entry.shape_class.need

    def in_new_shape(amount: Vector) -> Vector:
        """A task whose size changes is neither gained nor lost."""
        return amount // old_need.vector * need.vector if need and old_need else amount

    had, has = in_new_shape(before.offered.get(entry, 0)), after.offered.get(entry, 0)
    was_held, held = before.held.get(entry, _NOT_HELD), after.held.get(entry, _NOT_HELD)
    if had == has and was_held.tasks == held.tasks:
        return
    framework, demand = entry.client.framework, entry.demand
    if demand is not None:
        demand = replace(
            demand, shape=shape_class.shape, count=None if demand.count is None else int(count) * entry.size
        )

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
