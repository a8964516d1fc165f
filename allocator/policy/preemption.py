"""Takes back what preemptible tasks have borrowed, for whoever it belongs to.

docs/reference/allocation.md has the rules.
"""

import dataclasses
import functools
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from operator import attrgetter

from evenhand.allocator.budget import Budget
from evenhand.allocator.fairness.shares import is_below
from evenhand.allocator.placement.agent_sets import Scope
from evenhand.allocator.policy.gang_claims import GangClaim
from evenhand.allocator.policy.holds import Holds
from evenhand.allocator.policy.rounds import Round
from evenhand.allocator.policy.victims import Choice, Claim, branch_of, standing, start_of, youngest_first
from evenhand.allocator.resources.bundles import Bundle
from evenhand.allocator.resources.vectors import excess
from evenhand.allocator.state.ledger import Ledger
from evenhand.allocator.state.plan import Line, Plan
from evenhand.allocator.state.records import Agent, Allocation, Entry, Holding, Places, Role
from evenhand.model.holds import HoldCause

_MOST_SLOTS = 1024
# Once one agent would do, so many more are tried for fewer or younger victims.
_FURTHER_AGENTS = 16

# Where a claim is known to find no victims.
_Tried = set[tuple[Entry, HoldCause, tuple[Role, ...], Agent]]


class Preemption:
    def __init__(self, ledger: Ledger, holds: Holds, min_runtime_seconds: float) -> None:
        self._ledger = ledger
        self._holds = holds
        self._min_runtime_seconds = min_runtime_seconds
        self.round = Round()
        self._tried: _Tried = set()

    @property
    def is_at_capacity(self) -> bool:
        return len(self._holds.evicting) >= _MOST_SLOTS

    def review(self, entries: Sequence[Entry], budget: Budget) -> float:
        """`entries` is the open shaped demand. Returns when there could be more to do, if nothing else changes."""
        now, holds, times = self._ledger.now, self._holds, []
        if entries and self._ledger.preemptible:
            with Plan(self._ledger, budget) as plan:
                search = _Search(plan, holds, entries, now - self._min_runtime_seconds, self._tried)
                choices = [*search.recall_loans(), *self._claims(search, plan, entries)]
            for choice in choices:
                holds.evict_for(choice.entry, choice.places, choice.cause, choice.victims)
            times = [search.youngest_due + self._min_runtime_seconds, *(each.client.no_holds_until for each in entries)]
        if budget.is_spent:
            self.round.cut_short()
        else:
            self._tried.clear()
        if self.round.end_search():
            return now
        return min(
            [time for time in (*times, *(slot.until for slot in holds.evicting)) if time > now], default=math.inf
        )

    def _claims(self, search: "_Search", plan: Plan, entries: Sequence[Entry]) -> Iterator[Choice]:
        """One task at a time, in the one order."""
        # Searches in vain are the costly ones, so a framework with many must not make the others wait for them all.
        late = set(self.round.tried_clients)
        entries = [each for each in entries if self._ledger.now >= each.client.no_holds_until]
        to_search = self.round.resume(entries)
        entries = [each for each in entries if each in to_search and search.has_claim(each)]
        slots = _MOST_SLOTS - len(self._holds.evicting)
        with Line(plan, entries, late=late) as line:
            while slots > 0 and not plan.budget.is_spent and (entry := line.first()):
                if search.has_claim(entry) and (choice := search.choose_for(entry)):
                    slots -= 1
                    yield choice
                    continue
                line.drop(entry)
                late.add(entry.client)
                if not search.was_stopped:
                    self.round.note_tried(entry)
                    # That is progress, so the budget counts from here at the latest.
                    plan.budget.allows_more()


class _Search:
    """One review's search for the roles and the agent to evict from, for one claim after another.

    Its plan has the books as they will be once the evictions under way are through.
    """

    def __init__(self, plan: Plan, holds: Holds, entries: Iterable[Entry], old_enough_at: float, tried: _Tried) -> None:
        self._plan, self._ledger, self._holds = plan, plan.ledger, holds
        self._old_enough_at = old_enough_at
        self._tried = tried
        self._survivors: dict[tuple[Role, float], _Survivors] = {}
        self._planned = Counter[Entry]()
        # Agents on which victims leave more than is claimed so far.
        self._vacated = {task.agent: None for task in self._ledger.evicting}
        # The start of the oldest task that was passed over as too young.
        self.youngest_due = math.inf
        # The budget ran out in the middle of a claim's search.
        self.was_stopped = False
        self._held = {agent: slot for slot in holds.waiting for agent in slot.kept}
        # Evictions on an overdue hold's agents could put it off for ever.
        self._kept = {agent: agent.total if slot.overdue else slot.kept[agent] for agent, slot in self._held.items()}
        # Overdue holds count on their roles' guarantees, and on what others' leave. No later claim may take either.
        quota, overdue = self._ledger.quota, {slot.hold.entry for slot in holds.waiting if slot.overdue}
        later = [each for each in entries if each not in overdue] if overdue else []
        self._not_owed = {each for each in later if not quota.is_owed(each, beside_holds=True)}
        bound = later if any(slot.kept_beside_guarantees for slot in holds.waiting) else []
        self._must_wait = {each for each in bound if not (each.preemptible and quota.may_borrow(each.client.role))}
        plan.release(holds.slots)
        for task in self._ledger.evicting:
            plan.free(task)
        for slot in holds.evicting:
            self._book(slot.hold.entry, slot.places)

    def recall_loans(self) -> Iterator[Choice]:
        for slot in self._holds.waiting:
            entry = slot.hold.entry
            lent = [each for each in slot.awaited if each.lent_by is entry and each.is_booked]
            borrowers = youngest_first(each for each in lent if isinstance(each, Allocation))
            places = slot.places or self._ledger.placer.present_places(entry) if borrowers else None
            if places and self._is_open(entry) and self._ledger.now >= entry.client.no_holds_until:
                claim = Claim(self._plan, entry, slot.cause, {})
                steps = (
                    functools.partial(_on_free_room, entry, claim),
                    functools.partial(_recall, entry, claim, borrowers),
                )
                choice = GangClaim(self._plan, entry, self._survivors.clear).within(dict(places), *steps)
                if choice and choice.victims:
                    yield self._adopt(choice)

    def has_claim(self, entry: Entry) -> bool:
        group = entry.client.role.group
        assert group is not None
        if not self._is_open(entry) or self._is_owed(entry):
            return self._is_open(entry)
        return entry not in self._must_wait and is_below(*standing(self._plan, group))

    def choose_for(self, entry: Entry) -> Choice | None:
        if not self._ledger.placer.fits_an_empty_agent(entry):
            return None
        choice = self._choose_for_gang(entry) if entry.is_gang else self._choose_for_task(entry, self._kept_from(entry))
        return choice and self._adopt(choice)

    def _choose_for_task(self, entry: Entry, kept: dict[Agent, Bundle], on: Agent | None = None) -> Choice | None:
        for cause in [HoldCause.GUARANTEE] * self._is_owed(entry) + [HoldCause.FAIR_SHARE]:
            if choice := self._choose(
                entry, Claim(self._plan, entry, cause, kept if cause is HoldCause.FAIR_SHARE else {}), on
            ):
                return choice
        return None

    def _kept_from(self, entry: Entry) -> dict[Agent, Bundle]:
        """Only a guarantee may take what is held for another."""
        return {agent: kept for agent, kept in self._kept.items() if self._held[agent].hold.entry is not entry}

    def _choose_for_gang(self, entry: Entry) -> Choice | None:
        """Each of its tasks takes free room, or claims some as a single task would."""
        pool, kept, is_owed = self._ledger.pool, self._kept_from(entry), self._is_owed(entry)
        claim = Claim(self._plan, entry, HoldCause.FAIR_SHARE, {} if is_owed else kept)
        if not is_owed and claim.would_pass_entitlement(branch_of(entry.client.role)[:1], entry.size):
            return None
        agents = [pool.by_slot[slot] for slot in self._scope_for(entry, is_owed=is_owed).each(pool.active)]
        steps = (functools.partial(_on_free_room, entry, claim), functools.partial(self._choose_for_task, entry, kept))
        choice = GangClaim(self._plan, entry, self._survivors.clear).anywhere(agents, *steps)
        if choice and not choice.victims:
            # It has refused that room, unless others' victims have yet to leave it.
            is_new = not self._vacated.keys().isdisjoint(choice.places)
            return (
                dataclasses.replace(choice, cause=HoldCause.GUARANTEE if is_owed else choice.cause) if is_new else None
            )
        return choice

    def _scope_for(self, entry: Entry, *, is_owed: bool) -> Scope:
        scope, wide = entry.scope, self._ledger.reach.widened(entry.client.subscription)
        return Scope(scope.within, scope.withheld, wide, scope.hidden) if is_owed else scope

    def _is_open(self, entry: Entry) -> bool:
        return entry.offered + self._planned[entry] < entry.count

    def _is_owed(self, entry: Entry) -> bool:
        return entry not in self._not_owed and self._ledger.quota.is_owed(entry)

    def _choose(self, entry: Entry, claim: Claim, on: Agent | None) -> Choice | None:
        """With `on`, for one of a gang's tasks, and on that agent only."""
        ledger, budget = self._ledger, self._plan.budget
        if claim.cause is HoldCause.FAIR_SHARE and claim.would_pass_entitlement(branch_of(entry.client.role)[:1]):
            return None
        scope = self._scope_for(entry, is_owed=claim.cause is HoldCause.GUARANTEE)
        for agent in () if on else budget.over(self._vacated):
            if agent.active and scope.admits(agent.slot) and claim.is_served_on(agent):
                return Choice(entry, {agent: 1}, claim.cause, [])
        roomy = on or ledger.placer.present_fit(entry)
        if roomy is not None and roomy not in self._vacated and not claim.shortfall(roomy):
            # It has refused that room, or is about to get it from a hold, so evicting would gain it nothing.
            return None
        roles = list(filter(claim.may_take_from, budget.over(ledger.preemptible)))
        roles.sort(key=lambda role: -self._lead(role, claim))
        for group in [*((role,) for role in roles), *([tuple(roles)] if len(roles) > 1 else [])]:
            if choice := self._best_choice(entry, claim, group, scope, roomy):
                return choice
        return None

    def _lead(self, role: Role, claim: Claim) -> float:
        """How far it is above its own guarantee, or its own entitlement."""
        assert role.group is not None
        share, entitlement = standing(self._plan, role.group)
        if claim.cause is HoldCause.GUARANTEE:
            guarantee = role.guarantors[0].guarantee if role.guarantors else 0
            return self._ledger.order.shares.dominant(excess(role.group.held, guarantee))
        return share - entitlement

    def _best_choice(
        self, entry: Entry, claim: Claim, roles: tuple[Role, ...], scope: Scope, roomy: Agent | None
    ) -> Choice | None:
        """Agents are tried in the order of their youngest tasks."""
        latest_start = self._old_enough_at if claim.cause is HoldCause.FAIR_SHARE else math.inf

        def is_eligible(task: Allocation) -> bool:
            if not task.preemptible or task.client.role not in roles or task.started_at > latest_start:
                return False
            # Held room that was lent goes back to its hold, unless it is guaranteed.
            lender = task.lent_by
            is_lent = lender is not None and lender is not entry and self._holds.waiting_hold(lender) is not None
            return claim.cause is HoldCause.GUARANTEE or not is_lent

        lists = [self._survivors_in(role, latest_start) for role in roles]

        def youngest() -> Iterator[Allocation]:
            return iter(lists[0]) if len(lists) == 1 else heapq.merge(*lists, key=start_of, reverse=True)

        best, further, seen = None, _FURTHER_AGENTS, set[Agent]()
        stops: Iterable[tuple[Agent, float]] = map(attrgetter("agent", "started_at"), youngest())
        if entry.is_gang:
            stops = ()
        elif entry.selector is not None and entry.selector.passing <= _FURTHER_AGENTS:
            stops = ((self._ledger.pool.by_slot[slot], math.inf) for slot in entry.selector.agents.slots())
        for agent, started_at in itertools.chain([(roomy, math.inf)] if roomy else [], stops):
            if best and (further <= 0 or (len(best.victims) == 1 and started_at <= best.victims[0].started_at)):
                break
            if agent in seen:
                continue
            seen.add(agent)
            self._plan.budget.over(agent.tasks)
            key = (entry, claim.cause, roles, agent)
            if not agent.active or not scope.admits(agent.slot) or key in self._tried:
                continue
            if not entry.is_gang and not self._plan.budget.allows_more():
                self.was_stopped = True
                break
            further -= best is not None
            if best and not claim.could_do_with(
                len(best.victims) - (started_at <= min(map(start_of, best.victims))), agent
            ):
                continue
            if not (victims := claim.victims_on(agent, is_eligible, youngest())):
                if not entry.is_gang:
                    self._tried.add(key)
            elif best is None or _cost(victims) < _cost(best.victims):
                best = Choice(entry, {agent: 1}, claim.cause, victims)
        return best

    def _survivors_in(self, role: Role, latest_start: float) -> "_Survivors":
        if (role, latest_start) not in self._survivors:
            tasks = _Survivors(self._ledger.youngest_preemptible(role), latest_start, self._plan.freed)
            self._survivors[role, latest_start] = tasks
            self.youngest_due = min([self.youngest_due, *map(start_of, self._plan.budget.over(tasks.too_young)[-1:])])
        self._survivors[role, latest_start].drop_gone()
        return self._survivors[role, latest_start]

    def _adopt(self, choice: Choice) -> Choice:
        for victim in choice.victims:
            self._plan.free(victim)
            self._vacated[victim.agent] = None
        self._book(choice.entry, choice.places)
        return choice

    def _book(self, entry: Entry, places: Places) -> None:
        self._planned[entry] += 1
        parts = ((agent, self._ledger.placer.draw(entry, agent, tasks)) for agent, tasks in places.items())
        if room := {agent: drawn for agent, drawn in parts if drawn}:
            # As not preemptible, since no other claim can evict what has yet to start.
            self._plan.place(entry, room, self._ledger.now, preemptible=False)


class _Survivors:
    """One role's tasks that had started by `latest_start`, youngest first. It may be read again as `gone` grows."""

    def __init__(self, tasks: Iterator[Allocation], latest_start: float, gone: Container[Holding]) -> None:
        self._tasks, self._gone = tasks, gone
        self.too_young: list[Allocation] = []
        while (task := next(self._from_the_front(), None)) and task.started_at > latest_start:
            self.too_young.append(next(self._tasks))

    def __iter__(self) -> Iterator[Allocation]:
        return itertools.filterfalse(self._gone.__contains__, self._from_the_front())

    def drop_gone(self) -> None:
        """From the front, where victims mostly come from."""
        while next(self._from_the_front(), None) in self._gone:
            next(self._tasks)

    def _from_the_front(self) -> Iterator[Allocation]:
        self._tasks, reader = itertools.tee(self._tasks)
        return reader


def _on_free_room(entry: Entry, claim: Claim, agent: Agent) -> Choice | None:
    return None if claim.shortfall(agent) else Choice(entry, {agent: 1}, claim.cause, [])


def _recall(entry: Entry, claim: Claim, borrowers: list[Allocation], agent: Agent) -> Choice | None:
    victims = claim.victims_on(agent, lambda task: task.lent_by is entry, borrowers)
    return Choice(entry, {agent: 1}, claim.cause, victims) if victims else None


def _cost(victims: Sequence[Allocation]) -> tuple[int, float]:
    return len(victims), -sum(map(start_of, victims))
