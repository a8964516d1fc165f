"""Takes back what preemptible tasks have borrowed, for whoever it belongs to. docs/holds.md has the rules."""

import contextlib
import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from evenhand.allocator.agent_sets import Scope
from evenhand.allocator.holds import HoldOutcome, Holds, penalise
from evenhand.allocator.large_tasks import borrowers_of, hold_for_size
from evenhand.allocator.ledger import Ledger
from evenhand.allocator.records import Agent, Allocation, Entry, Role
from evenhand.allocator.shares import is_below
from evenhand.allocator.vectors import excess, overlap
from evenhand.allocator.victims import Claim, Outlook, path_of
from evenhand.model.holds import HoldCause

# The longest grace period that the master grants a victim, and time for the agent to report.
EVICTION_SECONDS = 90.0

_MOST_HOLDS = 1024
_STEPS_PER_REVIEW = 30_000
# Once one agent would do, so many more are tried for fewer or younger victims.
_FURTHER_AGENTS = 32


@dataclass(frozen=True, slots=True)
class _Plan:
    entry: Entry
    agent: Agent
    cause: HoldCause
    victims: list[Allocation]


class Reclaim:
    def __init__(self, ledger: Ledger, holds: Holds, min_runtime_seconds: float) -> None:
        self._ledger = ledger
        self._holds = holds
        self._min_runtime_seconds = min_runtime_seconds
        # Where a search that was cut short goes on: entries that are done, and the agents tried for the next.
        self._searched: set[Entry] = set()
        self._tried: set[tuple[Entry, HoldCause, tuple[Role, ...], Agent]] = set()
        self.steps = 0

    def review(self, now: float, entries: Sequence[Entry]) -> float:
        """`entries` is the open shaped demand. Returns when there could be more to do, if nothing else changes."""
        self.steps = 0
        self._end_spent_holds(now)
        due = math.inf
        if self._ledger.preemptible_tasks or self._holds.all:
            with contextlib.closing(Outlook(self._ledger)) as outlook:
                search = _Search(self._ledger, outlook, now - self._min_runtime_seconds, self._tried)
                search.foresee(self._holds)
                plans = [*search.recall_loans(self._holds), *self._claims(search, entries, now)]
            self.steps = outlook.steps
            for plan in plans:
                self._carry_out(plan, now)
            due = now if search.is_spent else search.youngest_due + self._min_runtime_seconds
            if not search.is_spent:
                self._searched.clear()
                self._tried.clear()
            penalties = (entry.client.no_holds_until for entry in entries)
            due = min(due, min((time for time in penalties if time > now), default=math.inf))
        return min(due, min((hold.until for hold in self._holds.all if not hold.is_waiting), default=math.inf))

    def _end_spent_holds(self, now: float) -> None:
        for hold in [hold for hold in self._holds.all if not hold.is_waiting]:
            if now >= hold.until:
                self._holds.end(hold, HoldOutcome.EXPIRED)
            elif not hold.still_awaited and self._ledger.doomed_tasks.keys().isdisjoint(hold.agent.tasks):
                # Its victims are gone and it is still short, so something changed meanwhile, such as a limit.
                self._holds.end(hold, HoldOutcome.UNQUALIFIED)
                penalise(hold.entry.client, now)

    def _claims(self, search: "_Search", entries: Sequence[Entry], now: float) -> Iterator[_Plan]:
        """One task at a time, for whoever is furthest behind."""
        entries = [each for each in entries if now >= each.client.no_holds_until and each not in self._searched]
        queue = [(rank, number) for number, entry in enumerate(entries) if (rank := search.rank(entry))]
        heapq.heapify(queue)
        room = _MOST_HOLDS - len(self._holds.all)
        while queue and room > 0 and not search.is_spent:
            before, number = heapq.heappop(queue)
            entry = entries[number]
            if (rank := search.rank(entry)) is None:
                continue
            if rank == before:
                if (plan := search.plan_for(entry)) is None:
                    if not search.is_spent:
                        self._searched.add(entry)
                    continue
                room -= 1
                yield plan
            heapq.heappush(queue, (rank, number))

    def _carry_out(self, plan: _Plan, now: float) -> None:
        hold, until = hold_for_size(plan.entry), now + EVICTION_SECONDS
        if plan.cause is not HoldCause.LARGE_TASK:
            if hold is not None and hold.is_waiting:
                self._holds.end(hold, HoldOutcome.SUPERSEDED)
            # It may count on room that others' victims free.
            doomed = [task for task in plan.agent.tasks if task in self._ledger.doomed_tasks]
            hold = self._holds.begin(plan.entry, plan.agent, plan.cause, now, until, [*doomed, *plan.victims])
        elif hold is not None:
            hold.until, hold.awaited = max(hold.until, until), plan.victims
        if hold is not None:
            self._holds.evict_for(hold, plan.victims)


class _Search:
    def __init__(
        self,
        ledger: Ledger,
        outlook: Outlook,
        old_enough_at: float,
        tried: set[tuple[Entry, HoldCause, tuple[Role, ...], Agent]],
    ) -> None:
        self._ledger = ledger
        self._outlook = outlook
        self._old_enough_at = old_enough_at
        self._tried = tried
        self._by_age: dict[Role, dict[Allocation, None]] = {}
        self._planned: dict[Entry, int] = {}
        # Agents on which victims leave more than is claimed so far.
        self._vacated: dict[Agent, None] = {}
        self._held: list[Agent] = []
        # The start of the oldest task that was passed over as too young.
        self.youngest_due = math.inf

    @property
    def is_spent(self) -> bool:
        return self._outlook.steps > _STEPS_PER_REVIEW

    def foresee(self, holds: Holds) -> None:
        """What is held for a large task is left out, or it would count towards a guarantee that it does not meet."""
        outlook = self._outlook
        for task in self._ledger.doomed_tasks:
            outlook.give_back(task)
            self._vacated[task.agent] = None
        for hold in holds.all:
            outlook.free_up(hold.entry.client.role, hold.agent, hold.kept, False)
        for hold in holds.all:
            if hold.is_waiting:
                self._held.append(hold.agent)
            else:
                self._book(hold.entry, hold.agent)
        # However many evictions are under way, the search itself gets its full time.
        outlook.steps = 0

    def recall_loans(self, holds: Holds) -> Iterator[_Plan]:
        for hold in holds.all:
            if hold.is_waiting and (borrowers := set(borrowers_of(hold))):
                claim = Claim(self._ledger, self._outlook, hold.entry, hold.cause)
                if victims := claim.victims_on(hold.agent, borrowers.__contains__):
                    yield self._adopt(_Plan(hold.entry, hold.agent, hold.cause, victims))

    def rank(self, entry: Entry) -> tuple[bool, float, float] | None:
        """None if it has no claim."""
        client = entry.client
        if entry.offered + self._planned.get(entry, 0) >= entry.count or client.role.group is None:
            return None
        self._outlook.steps += 5
        (share, entitlement), is_owed = self._outlook.standing(client.role.group), self._is_owed(entry)
        if not is_owed and not is_below(share, entitlement):
            return None
        return not is_owed, share / (entitlement or 1), self._ledger.ranking.shares.dominant(client.node.held)

    def plan_for(self, entry: Entry) -> _Plan | None:
        for cause in [HoldCause.GUARANTEE] * self._is_owed(entry) + [HoldCause.FAIR_SHARE]:
            if plan := self._plan(entry, Claim(self._ledger, self._outlook, entry, cause)):
                return self._adopt(plan)
        return None

    def _is_owed(self, entry: Entry) -> bool:
        return overlap(self._ledger.quota.claim(entry.client.role), self._ledger.placer.least_need(entry))

    def _plan(self, entry: Entry, claim: Claim) -> _Plan | None:
        ledger, client, scope = self._ledger, entry.client, entry.scope
        if claim.cause is HoldCause.FAIR_SHARE and claim.would_pass_entitlement(path_of(client.role)[:1]):
            return None
        if claim.cause is HoldCause.GUARANTEE:
            scope = Scope(scope.within, scope.withheld, ledger.reach.widened(client), scope.hidden)
        self._outlook.steps += 20 + 5 * len(ledger.preemptible_tasks)
        roomy = ledger.placer.present_fit(entry)
        if roomy is not None and roomy not in self._vacated and not claim.shortfall(roomy):
            # It could be offered that, so it must have refused it, and evicting would gain it nothing.
            return None
        for agent in [*self._vacated, *(self._held if claim.cause is HoldCause.GUARANTEE else ())]:
            self._outlook.steps += 2
            if agent.active and scope.admits(agent.slot) and not claim.shortfall(agent):
                return _Plan(entry, agent, claim.cause, [])
        roles = sorted(filter(claim.may_take_from, ledger.preemptible_tasks), key=lambda role: -self._lead(role, claim))
        for group in [*((role,) for role in roles), *([tuple(roles)] if len(roles) > 1 else [])]:
            if plan := self._best_plan(entry, claim, group, scope, roomy):
                return plan
        return None

    def _lead(self, role: Role, claim: Claim) -> float:
        """How far it is above its own guarantee, or its own entitlement."""
        assert role.group is not None
        if claim.cause is HoldCause.GUARANTEE:
            guarantee = role.guarantors[0].guarantee if role.guarantors else 0
            return self._ledger.ranking.shares.dominant(excess(self._outlook.held(role.group), guarantee))
        share, entitlement = self._outlook.standing(role.group)
        return share - entitlement

    def _best_plan(
        self, entry: Entry, claim: Claim, roles: tuple[Role, ...], scope: Scope, roomy: Agent | None
    ) -> _Plan | None:
        """Agents are tried in the order of their youngest tasks."""
        latest_start = self._old_enough_at if claim.cause is HoldCause.FAIR_SHARE else math.inf

        def is_eligible(task: Allocation) -> bool:
            if not task.preemptible or task.client.role not in roles or task.started_at > latest_start:
                return False
            # Held room that was lent goes back to its hold, unless it is guaranteed.
            holds = (hold for hold in task.agent.holds if hold.entry is not entry)
            return claim.cause is HoldCause.GUARANTEE or not any(task.offer_serial in hold.loans for hold in holds)

        best, further, seen = None, _FURTHER_AGENTS, set[Agent]()
        stops = ((task.agent, task.started_at) for task in self._youngest(roles, latest_start))
        for agent, started_at in itertools.chain([(roomy, math.inf)] if roomy else [], stops):
            if best and (further <= 0 or (len(best.victims) == 1 and started_at <= best.victims[0].started_at)):
                break
            key = (entry, claim.cause, roles, agent)
            if agent in seen or not agent.active or not scope.admits(agent.slot) or key in self._tried:
                continue
            if self.is_spent:
                break
            seen.add(agent)
            further -= best is not None
            if not (victims := claim.victims_on(agent, is_eligible, self._youngest(roles, latest_start))):
                self._tried.add(key)
            elif best is None or _cost(victims) < _cost(best.victims):
                best = _Plan(entry, agent, claim.cause, victims)
        return best

    def _youngest(self, roles: Sequence[Role], latest_start: float) -> Iterator[Allocation]:
        for role in roles:
            if role not in self._by_age:
                tasks = (task for task in self._ledger.preemptible_tasks[role] if task not in self._outlook.returned)
                self._by_age[role] = dict.fromkeys(sorted(tasks, key=_start))
        for task in heapq.merge(*(reversed(self._by_age[role]) for role in roles), key=_start, reverse=True):
            if task.started_at <= latest_start:
                yield task
            else:
                self.youngest_due = min(self.youngest_due, task.started_at)

    def _adopt(self, plan: _Plan) -> _Plan:
        for victim in plan.victims:
            self._outlook.give_back(victim)
            self._by_age.get(victim.client.role, {}).pop(victim, None)
            self._vacated[victim.agent] = None
        self._book(plan.entry, plan.agent)
        return plan

    def _book(self, entry: Entry, agent: Agent) -> None:
        self._planned[entry] = self._planned.get(entry, 0) + 1
        if drawn := self._ledger.placer.cut(entry, self._outlook.free_on(agent)):
            # As not preemptible, since no other claim can evict what has yet to start.
            self._outlook.take(entry.client.role, agent, drawn, False)


def _start(task: Allocation) -> float:
    return task.started_at


def _cost(victims: Sequence[Allocation]) -> tuple[int, float]:
    return len(victims), -sum(map(_start, victims))
