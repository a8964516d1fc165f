"""Takes back what preemptible tasks have borrowed, for whoever it belongs to.

docs/reference/allocation.md has the rules.
"""

import dataclasses
import functools
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from evenhand.allocator.budget import Budget
from evenhand.allocator.fairness.shares import is_below
from evenhand.allocator.placement.agent_sets import AgentSet, Scope
from evenhand.allocator.placement.gangs import groups_of, most_per_agent
from evenhand.allocator.policy.holds import Holds
from evenhand.allocator.policy.rounds import Round
from evenhand.allocator.policy.victims import Claim, branch_of, standing, start_of, youngest_first
from evenhand.allocator.resources.bundles import Bundle
from evenhand.allocator.resources.vectors import excess, overlap, times
from evenhand.allocator.state.ledger import Ledger
from evenhand.allocator.state.plan import Line, Plan
from evenhand.allocator.state.records import Agent, Allocation, Entry, Holding, Places, Role
from evenhand.model.holds import HoldCause

_MOST_SLOTS = 1024
# Once one agent would do, so many more are tried for fewer or younger victims.
_FURTHER_AGENTS = 16
# Of the values of a gang's attribute.
_GROUPS_TRIED = 8

# Where a claim is known to find no victims.
_Tried = set[tuple[Entry, HoldCause, tuple[Role, ...], Agent]]


@dataclass(frozen=True, slots=True)
class _Choice:
    entry: Entry
    places: Places
    cause: HoldCause
    victims: list[Allocation]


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
                search = _Search(plan, holds, now - self._min_runtime_seconds, self._tried)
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

    def _claims(self, search: "_Search", plan: Plan, entries: Sequence[Entry]) -> Iterator[_Choice]:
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

    def __init__(self, plan: Plan, holds: Holds, old_enough_at: float, tried: _Tried) -> None:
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
        self._overdue_beside_guarantees = {slot.hold.entry for slot in holds.waiting if slot.kept_beside_guarantees}
        # A gang's search cannot go on in another review, so it is not stopped.
        self._may_stop = True
        plan.release(holds.slots)
        for task in self._ledger.evicting:
            plan.free(task)
        for slot in holds.evicting:
            self._book(slot.hold.entry, slot.places)

    def recall_loans(self) -> Iterator[_Choice]:
        for slot in self._holds.waiting:
            entry = slot.hold.entry
            lent = [each for each in slot.awaited if each.lent_by is entry and each.is_booked]
            borrowers = youngest_first(each for each in lent if isinstance(each, Allocation))
            places = slot.places or self._ledger.placer.present_places(entry) if borrowers else None
            if places and self._is_open(entry) and self._ledger.now >= entry.client.no_holds_until:
                recall = functools.partial(self._recall, entry, slot.cause, borrowers)
                steps = (functools.partial(recall, agent) for agent, tasks in places.items() for _ in range(tasks))
                if choice := self._adopt_all(entry, steps):
                    yield choice

    def _recall(self, entry: Entry, cause: HoldCause, borrowers: list[Allocation], agent: Agent) -> _Choice | None:
        claim = Claim(self._plan, entry, cause, {})
        victims = claim.victims_on(agent, set(borrowers).__contains__, borrowers) if claim.shortfall(agent) else []
        return None if victims is None else _Choice(entry, {agent: 1}, cause, victims)

    def has_claim(self, entry: Entry) -> bool:
        group = entry.client.role.group
        assert group is not None
        if not self._is_open(entry) or self._is_owed(entry):
            return self._is_open(entry)
        must_wait = (
            not entry.preemptible and self._overdue_beside_guarantees and entry not in self._overdue_beside_guarantees
        )
        return not must_wait and is_below(*standing(self._plan, group))

    def choose_for(self, entry: Entry) -> _Choice | None:
        if not self._ledger.placer.fits_an_empty_agent(entry):
            return None
        if entry.is_gang:
            return self._choose_for_gang(entry)
        choice = self._choose_for_task(entry, entry)
        return choice and self._adopt(choice)

    def _choose_for_task(self, entry: Entry, holder: Entry) -> _Choice | None:
        for cause in [HoldCause.GUARANTEE] * self._is_owed(entry) + [HoldCause.FAIR_SHARE]:
            claim = Claim(self._plan, entry, cause, self._kept_from(holder) if cause is HoldCause.FAIR_SHARE else {})
            if choice := self._choose(entry, claim):
                return choice
        return None

    def _kept_from(self, entry: Entry) -> dict[Agent, Bundle]:
        """Only a guarantee may take what is held for another."""
        return {agent: kept for agent, kept in self._kept.items() if self._held[agent].hold.entry is not entry}

    def _choose_for_gang(self, entry: Entry) -> _Choice | None:
        """Each of its tasks in turn takes free room, or claims some as a single task would."""
        pool, gangs = self._ledger.pool, self._ledger.placer.gangs
        if not self._is_owed(entry) and Claim(self._plan, entry, HoldCause.FAIR_SHARE, {}).would_pass_entitlement(
            branch_of(entry.client.role)[:1], entry.size
        ):
            return None
        agents = self._plan.budget.over([pool.by_slot[slot] for slot in Scope(entry.scope.within).each(pool.active)])

        def at_best(agent: Agent) -> int:
            taken = (task.bundle for task in self._plan.budget.over(agent.tasks) if task.preemptible)
            return min(
                gangs.places_in(entry, agent.total),
                times(entry.need.vector, agent.free.total + sum(each.total for each in taken)),
            )

        groups = [group for group in groups_of(entry, agents) if sum(map(at_best, group)) >= entry.size]
        groups.sort(key=lambda group: -sum([gangs.places_in(entry, agent.free) for agent in group]))
        self._may_stop = False
        choices = (self._adopt_all(entry, self._steps_in(entry, group)) for group in groups[:_GROUPS_TRIED])
        choice, self._may_stop = next(filter(None, choices), None), True
        return choice

    def _steps_in(self, entry: Entry, agents: list[Agent]) -> Iterator[Callable[[], _Choice | None]]:
        within, scope, tasks, kept = AgentSet(), entry.scope, Counter[Agent](), self._kept_from(entry)
        for agent in agents:
            within.add(agent.slot)
        narrowed = Scope(within, scope.withheld, scope.reach, scope.hidden)
        task = dataclasses.replace(entry, is_gang=False, size=1, selector=None, scope=narrowed)

        def step() -> _Choice | None:
            room, free = (
                self._ledger.placer.fit(task, task.preemptible),
                Claim(self._plan, task, HoldCause.FAIR_SHARE, kept),
            )
            if room and free.shortfall(agent := next(iter(room))):
                within.discard(agent.slot)
                return step()
            choice = (
                _Choice(task, dict.fromkeys(room, 1), free.cause, []) if room else self._choose_for_task(task, entry)
            )
            for agent in choice.places if choice else ():
                tasks[agent] += 1
                if tasks[agent] == most_per_agent(entry):
                    within.discard(agent.slot)
            return choice

        return itertools.repeat(step, entry.size)

    def _adopt_all(self, entry: Entry, steps: Iterable[Callable[[], _Choice | None]]) -> _Choice | None:
        """One unit from a choice for each of its tasks. Nothing stays if one fails, or none has victims."""
        plan, choices, vacated, placed = self._plan, list[_Choice](), dict(self._vacated), len(self._plan.placed)
        for step in steps:
            if (choice := step()) is None:
                break
            choices.append(self._adopt(choice))
        for choice in choices:
            self._planned[choice.entry] -= 1
        victims = [victim for choice in choices for victim in choice.victims]
        places = Counter(agent for choice in choices for agent in choice.places)
        if len(choices) == entry.size and (victims or (entry.is_gang and not vacated.keys().isdisjoint(places))):
            self._planned[entry] += 1
            return _Choice(entry, places, max(choices, key=lambda each: bool(each.victims)).cause, victims)
        for task in list(plan.placed)[placed:]:
            plan.free(task)
        for victim in victims:
            plan.restore(victim)
        self._vacated = vacated
        self._survivors.clear()
        return None

    def _is_open(self, entry: Entry) -> bool:
        return entry.offered + self._planned[entry] < entry.count

    def _is_owed(self, entry: Entry) -> bool:
        return overlap(self._ledger.quota.claim(entry.client.role), entry.need.vector)

    def _choose(self, entry: Entry, claim: Claim) -> _Choice | None:
        ledger, client, scope, budget = self._ledger, entry.client, entry.scope, self._plan.budget
        if claim.cause is HoldCause.FAIR_SHARE and claim.would_pass_entitlement(branch_of(client.role)[:1]):
            return None
        if claim.cause is HoldCause.GUARANTEE:
            scope = Scope(scope.within, scope.withheld, ledger.reach.widened(client.subscription), scope.hidden)
        for agent in budget.over(self._vacated):
            if agent.active and scope.admits(agent.slot) and claim.is_served_on(agent):
                return _Choice(entry, {agent: 1}, claim.cause, [])
        roomy = ledger.placer.present_fit(entry)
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
    ) -> _Choice | None:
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
        if entry.selector is not None and entry.selector.passing <= _FURTHER_AGENTS:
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
            if self._may_stop and not self._plan.budget.allows_more():
                self.was_stopped = True
                break
            further -= best is not None
            if best and not claim.could_do_with(
                len(best.victims) - (started_at <= min(map(start_of, best.victims))), agent
            ):
                continue
            if not (victims := claim.victims_on(agent, is_eligible, youngest())):
                self._tried.update([key] if self._may_stop else [])
            elif best is None or _cost(victims) < _cost(best.victims):
                best = _Choice(entry, {agent: 1}, claim.cause, victims)
        return best

    def _survivors_in(self, role: Role, latest_start: float) -> "_Survivors":
        if (role, latest_start) not in self._survivors:
            tasks = _Survivors(self._ledger.youngest_preemptible(role), latest_start, self._plan.freed)
            self._survivors[role, latest_start] = tasks
            self.youngest_due = min([self.youngest_due, *map(start_of, self._plan.budget.over(tasks.too_young)[-1:])])
        self._survivors[role, latest_start].drop_gone()
        return self._survivors[role, latest_start]

    def _adopt(self, choice: _Choice) -> _Choice:
        for victim in choice.victims:
            self._plan.free(victim)
            self._vacated[victim.agent] = None
        self._book(choice.entry, choice.places)
        return choice

    def _book(self, entry: Entry, places: Places) -> None:
        self._planned[entry] += 1
        parts = ((agent, self._ledger.placer.gangs.draw(entry, agent.free, tasks)) for agent, tasks in places.items())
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


def _cost(victims: Sequence[Allocation]) -> tuple[int, float]:
    return len(victims), -sum(map(start_of, victims))
