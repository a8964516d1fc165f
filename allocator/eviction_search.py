"""One review's search for the roles and the agent to evict from, for one claim after another."""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from evenhand.allocator.agent_sets import Scope
from evenhand.allocator.by_age import Survivors, start_of
from evenhand.allocator.holds import Holds
from evenhand.allocator.large_tasks import borrowers_of
from evenhand.allocator.ledger import Ledger
from evenhand.allocator.records import Agent, Allocation, Entry, Role
from evenhand.allocator.shares import is_below
from evenhand.allocator.vectors import excess, overlap
from evenhand.allocator.victims import Claim, Outlook, path_of
from evenhand.model.holds import HoldCause

_STEPS_PER_REVIEW = 20_000
# Once one agent would do, so many more are tried for fewer or younger victims.
_FURTHER_AGENTS = 16

# Where a claim is known to find no victims.
Tried = set[tuple[Entry, HoldCause, tuple[Role, ...], Agent]]


@dataclass(frozen=True, slots=True)
class Plan:
    entry: Entry
    agent: Agent
    cause: HoldCause
    victims: list[Allocation]


class Search:
    def __init__(
        self,
        ledger: Ledger,
        outlook: Outlook,
        old_enough_at: float,
        tried: Tried,
    ) -> None:
        self._ledger = ledger
        self._outlook = outlook
        self._old_enough_at = old_enough_at
        self._tried = tried
        self._survivors: dict[tuple[Role, float], Survivors] = {}
        self._planned: dict[Entry, int] = {}
        # Agents on which victims leave more than is claimed so far.
        self._vacated: dict[Agent, None] = {}
        self._held: list[Agent] = []
        # The start of the oldest task that was passed over as too young.
        self.youngest_due = math.inf
        # Steps that must not cut one claim's search short, since each review would spend them again.
        self._skimmed = self._passed_over = 0

    @property
    def steps(self) -> int:
        return self._outlook.steps + self._skimmed + self._passed_over

    @property
    def is_spent(self) -> bool:
        return self._outlook.steps > _STEPS_PER_REVIEW

    @property
    def is_long(self) -> bool:
        """No further claim is begun."""
        return self.is_spent or self._passed_over > _STEPS_PER_REVIEW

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
        self._skimmed, outlook.steps = outlook.steps, 0

    def recall_loans(self, holds: Holds) -> Iterator[Plan]:
        for hold in holds.all:
            if hold.is_waiting and (borrowers := set(borrowers_of(hold))):
                claim = Claim(self._ledger, self._outlook, hold.entry, hold.cause)
                if victims := claim.victims_on(hold.agent, borrowers.__contains__):
                    yield self._adopt(Plan(hold.entry, hold.agent, hold.cause, victims))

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

    def plan_for(self, entry: Entry) -> Plan | None:
        self._outlook.steps += 10
        if not self._ledger.placer.fits_an_empty_agent(entry):
            return None
        for cause in [HoldCause.GUARANTEE] * self._is_owed(entry) + [HoldCause.FAIR_SHARE]:
            if plan := self._plan(entry, Claim(self._ledger, self._outlook, entry, cause)):
                return self._adopt(plan)
        return None

    def _is_owed(self, entry: Entry) -> bool:
        return overlap(self._ledger.quota.claim(entry.client.role), self._ledger.placer.least_need(entry))

    def _plan(self, entry: Entry, claim: Claim) -> Plan | None:
        ledger, client, scope = self._ledger, entry.client, entry.scope
        if claim.cause is HoldCause.FAIR_SHARE and claim.would_pass_entitlement(path_of(client.role)[:1]):
            return None
        if claim.cause is HoldCause.GUARANTEE:
            scope = Scope(scope.within, scope.withheld, ledger.reach.widened(client), scope.hidden)
        self._outlook.steps += 20 + 5 * len(ledger.preemptible.by_role)
        roomy = ledger.placer.present_fit(entry)
        if roomy is not None and roomy not in self._vacated and not claim.shortfall(roomy):
            # It could be offered that, so it must have refused it, and evicting would gain it nothing.
            return None
        for agent in [*self._vacated, *(self._held if claim.cause is HoldCause.GUARANTEE else ())]:
            self._outlook.steps += 2
            if agent.active and scope.admits(agent.slot) and claim.is_served_on(agent):
                return Plan(entry, agent, claim.cause, [])
        roles = sorted(
            filter(claim.may_take_from, ledger.preemptible.by_role), key=lambda role: -self._lead(role, claim)
        )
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
    ) -> Plan | None:
        """Agents are tried in the order of their youngest tasks."""
        latest_start = self._old_enough_at if claim.cause is HoldCause.FAIR_SHARE else math.inf

        def is_eligible(task: Allocation) -> bool:
            if not task.preemptible or task.client.role not in roles or task.started_at > latest_start:
                return False
            # Held room that was lent goes back to its hold, unless it is guaranteed.
            holds = (hold for hold in task.agent.holds if hold.entry is not entry)
            return claim.cause is HoldCause.GUARANTEE or not any(task.offer_serial in hold.loans for hold in holds)

        lists = [self._survivors_in(role, latest_start) for role in roles]

        def youngest() -> Iterator[Allocation]:
            return heapq.merge(*lists, key=start_of, reverse=True)

        best, further, seen = None, _FURTHER_AGENTS, set[Agent]()
        stops: Iterable[tuple[Agent, float]] = ((task.agent, task.started_at) for task in youngest())
        if entry.selector is not None and entry.selector.size <= _FURTHER_AGENTS:
            stops = ((self._ledger.pool.by_slot[slot], math.inf) for slot in entry.selector.agents.slots())
        for agent, started_at in itertools.chain([(roomy, math.inf)] if roomy else [], stops):
            if best and (further <= 0 or (len(best.victims) == 1 and started_at <= best.victims[0].started_at)):
                break
            if agent in seen:
                continue
            seen.add(agent)
            self._passed_over += len(agent.tasks) // 2
            if (
                not agent.active
                or not scope.admits(agent.slot)
                or (key := (entry, claim.cause, roles, agent)) in self._tried
            ):
                continue
            if self.is_spent:
                break
            further -= best is not None
            if best and not claim.could_do_with(
                len(best.victims) - (started_at <= min(map(start_of, best.victims))), agent
            ):
                continue
            if not (victims := claim.victims_on(agent, is_eligible, youngest())):
                self._tried.add(key)
            elif best is None or _cost(victims) < _cost(best.victims):
                best = Plan(entry, agent, claim.cause, victims)
        return best

    def _survivors_in(self, role: Role, latest_start: float) -> Survivors:
        if (role, latest_start) not in self._survivors:
            tasks = Survivors(self._ledger.preemptible.youngest_first(role), latest_start, self._outlook.returned)
            self._survivors[role, latest_start] = tasks
            self.youngest_due = min(self.youngest_due, tasks.earliest_start)
            self._skimmed += tasks.too_young // 10
        self._survivors[role, latest_start].drop_gone()
        return self._survivors[role, latest_start]

    def _adopt(self, plan: Plan) -> Plan:
        for victim in plan.victims:
            self._outlook.give_back(victim)
            self._vacated[victim.agent] = None
        self._book(plan.entry, plan.agent)
        return plan

    def _book(self, entry: Entry, agent: Agent) -> None:
        self._planned[entry] = self._planned.get(entry, 0) + 1
        if drawn := self._ledger.placer.cut(entry, self._outlook.free_on(agent)):
            # As not preemptible, since no other claim can evict what has yet to start.
            self._outlook.take(entry.client.role, agent, drawn, False)


def _cost(victims: Sequence[Allocation]) -> tuple[int, float]:
    return len(victims), -sum(map(start_of, victims))
