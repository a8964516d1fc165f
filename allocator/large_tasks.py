"""Holds an agent's freed room for a task that the gaps between smaller ones never fit.

docs/reference/allocation.md has the rules.
"""

import functools
import heapq
import itertools
import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass

from evenhand.allocator.bundles import Bundle
from evenhand.allocator.holds import HoldOutcome, Holds
from evenhand.allocator.ledger import Ledger
from evenhand.allocator.records import Agent, Allocation, Client, Entry, Grant, Hold, Role, Want
from evenhand.allocator.rests import Rests, turned_over
from evenhand.allocator.standing import Standing, lacking_under, turn_of
from evenhand.allocator.vectors import closest_to, excess, fits, lane_max, overlap
from evenhand.model.holds import HoldCause

_AGENTS_PER_HOLD = 10
_MOST_HOLDS = 16
_MOST_BUSY_AGENTS = 200
_LOANS_PER_REVIEW = 64
_STEPS_PER_REVIEW = 30_000


@dataclass(slots=True)
class _Wait:
    """Of an open entry that has fitted no agent since it was first seen."""

    since: float
    due_at: float
    # The ledger's count when it began.
    tasks_ended: int
    # When it began, or when its hold last ran out.
    untried_since: float
    # How often its hold has run out, and on which agent last.
    expiries: int = 0
    expired_on: Agent | None = None
    # Only agents' rests put off `due_at`.
    awaits_rest: bool = False


class LargeTasks:
    def __init__(self, ledger: Ledger, holds: Holds, after_seconds: float, for_seconds: float) -> None:
        self._ledger = ledger
        self._holds = holds
        self._after_seconds = after_seconds
        self._for_seconds = for_seconds
        self._rests = Rests(ledger.placer, for_seconds)
        self.watched: dict[Want, dict[Entry, _Wait]] = {}
        # Preemptible demand that the next cycle is to try on held room.
        self.borrowers: list[Entry] = []
        self.steps = 0

    def review(self, now: float, entries: Sequence[Entry]) -> float:
        """`entries` is the open shaped demand. Returns when time alone could change something."""
        served, self.steps, self._rests.steps = self._holds.take_served(), 0, 0
        if not self._for_seconds:
            return math.inf
        before, self.watched, waits = self.watched, {}, dict[Entry, _Wait]()
        has_eased = self._rests.take_easing(now)
        for entry in entries:
            wait = None if entry in served else before.get(entry.want, {}).get(entry)
            wait = wait or _Wait(now, now + self._after_seconds, self._ledger.tasks_ended, now)
            if has_eased and wait.awaits_rest:
                wait.due_at = now
            wait.due_at = max(wait.due_at, entry.client.no_holds_until)
            waits[entry] = self.watched.setdefault(entry.want, {})[entry] = wait
        standing = Standing(self._ledger, {entry: wait.tasks_ended for entry, wait in waits.items()}, self._own_holds())
        for hold in self._own_holds():
            self._end_if_over(hold, now, standing, waits.get(hold.entry))
        self._begin_holds({entry: wait for entry, wait in waits.items() if wait.due_at <= now}, standing, now)
        own = self._own_holds()
        self.borrowers = [entry for entry in entries if entry.preemptible] if own else []
        is_cut_short = self._has_done_enough
        self.steps += standing.steps + self._rests.steps + len(own) * len(self.borrowers)
        if is_cut_short:
            return now
        times = (*(wait.due_at for wait in waits.values()), *(hold.until for hold in own))
        return min((time for time in times if time > now), default=math.inf)

    def note_growth(self, now: float) -> None:
        """Demand that fits for a moment is not starved by its size, even if someone who is ahead gets that room."""
        most = functools.reduce(lane_max, {agent.free.total for agent in self._ledger.pool.grown}, 0)
        for want in [want for want in self.watched if want.need and fits(want.need.vector, most)]:
            for entry in list(self.watched[want]):
                if entry.position is not None and (agent := self._ledger.placer.present_fit(entry)):
                    if hold := hold_for_size(entry):
                        self._move(hold, agent, now)
                    else:
                        del self.watched[want][entry]
            if not self.watched[want]:
                del self.watched[want]

    def lend(self) -> list[Grant]:
        """Offers held room to preemptible demand, unless getting back what is lent would complete the hold already."""
        borrowers, self.borrowers, grants = self.borrowers, [], []
        for hold in self._own_holds():
            # Offers count too, or frameworks that sit on them in turn would keep a part of the room out for ever.
            on_offer = [grant for grant in hold.agent.offers if grant.serial in hold.loans]
            tasks, need = borrowers_of(hold), hold.entry.want.need
            lent = sum(each.bundle.total for each in (*on_offer, *tasks))
            if hold.kept.total and need and not hold.awaited and not fits(need.vector, hold.kept.total + lent):
                self._holds.let_go(hold)
                loans = self._lend_on(hold.agent, [entry for entry in borrowers if entry is not hold.entry])
                hold.loans = {task.offer_serial for task in tasks} | {grant.serial for grant in (*on_offer, *loans)}
                grants += loans
                self._holds.take_part(hold)
        return grants

    def _lend_on(self, agent: Agent, entries: list[Entry]) -> list[Grant]:
        ledger, grants = self._ledger, list[Grant]()
        untried: dict[Client, deque[Entry]] = {}
        for entry in entries:
            is_wanted = entry.position is not None and entry.client.enabled
            if is_wanted and fits(ledger.placer.least_need(entry), agent.free.total) and entry.scope.admits(agent.slot):
                untried.setdefault(entry.client, deque()).append(entry)
        queue = [(turn_of(ledger, own[0]), number, own) for number, own in enumerate(untried.values())]
        heapq.heapify(queue)
        while queue and len(grants) < _LOANS_PER_REVIEW:
            before, number, own = heapq.heappop(queue)
            while own and not (bundle := self._loan_for(own[0], agent)):
                own.popleft()
            if own and bundle:
                # A loan to another framework of its role may have moved it back.
                if turn_of(ledger, own[0]) <= before:
                    grants.append(ledger.offer(own[0], agent, bundle))
                heapq.heappush(queue, (turn_of(ledger, own[0]), number, own))
        return grants

    def _loan_for(self, entry: Entry, agent: Agent) -> Bundle | None:
        ledger, role = self._ledger, entry.client.role
        bundle = ledger.placer.cut(entry, agent.free, ledger.placer.allowance(role, True))
        # A task that goes towards a guarantee could not be evicted again.
        is_loan = bundle and entry.offered < entry.count and not overlap(ledger.quota.claim(role), bundle.vector)
        return bundle if is_loan else None

    @property
    def _has_done_enough(self) -> bool:
        return self.steps + self._rests.steps > _STEPS_PER_REVIEW

    def _own_holds(self) -> list[Hold]:
        return [hold for hold in self._holds.all if hold.cause is HoldCause.LARGE_TASK]

    def _end_if_over(self, hold: Hold, now: float, standing: Standing, wait: _Wait | None) -> None:
        if now >= hold.until:
            if hold.kept.total:
                self._rests.note_expiry(hold, now)
            self._holds.end(hold, HoldOutcome.EXPIRED)
            if wait is not None:
                # Its agent's tasks may never end, and then a hold only idles room that smaller tasks could use.
                wait.due_at = now + self._rests.seconds(wait.expiries)
                wait.expiries, wait.expired_on, wait.untried_since = wait.expiries + 1, hold.agent, now
        elif not hold.awaited and not (wait and self._qualifies(hold.entry, wait, standing)):
            self._holds.end(hold, HoldOutcome.UNQUALIFIED)

    def _begin_holds(self, due: dict[Entry, _Wait], standing: Standing, now: float) -> None:
        """The role that is furthest behind goes first, and takes the place of an idle hold. Equals take turns."""
        ledger, turn = self._ledger, functools.partial(turn_of, self._ledger)

        def turn_of_holder(hold: Hold) -> tuple[float, float]:
            # With what it keeps, each holder would seem ahead of its rival, and they would swap for ever.
            return turn(hold.entry, hold.kept.total)

        holds = {hold.entry.client.role: hold for hold in self._own_holds()}
        most = min(max(1, len(ledger.pool.by_id) // _AGENTS_PER_HOLD), _MOST_HOLDS)
        turns = {client: turn(entry) for client, entry in {each.client: each for each in due}.items()}
        for entry in sorted(due, key=lambda entry: (turns[entry.client], due[entry].untried_since)):
            if entry.client.role in holds or any(hold.entry is entry for hold in entry.client.holds):
                continue
            idle = [hold for hold in holds.values() if hold.is_idle and hold.since < now]
            last = max(idle, key=turn_of_holder, default=None) if len(holds) >= most else None
            has_no_place = len(holds) >= most and (not last or turn_of_holder(last) <= turn(entry))
            if has_no_place or self._has_done_enough:
                return
            if not self._qualifies(entry, wait := due[entry], standing):
                continue
            self.steps += 20
            wait.due_at, wait.awaits_rest = now + self._after_seconds, False
            if not ledger.placer.present_fit(entry) and (agent := self._best_agent(entry, wait, last, now)):
                if last is not None:
                    self._holds.end(holds.pop(last.entry.client.role), HoldOutcome.UNQUALIFIED)
                until = now + self._for_seconds
                holds[entry.client.role] = self._holds.begin(entry, agent, HoldCause.LARGE_TASK, now, until)

    def _qualifies(self, entry: Entry, wait: _Wait, standing: Standing) -> bool:
        if not standing.could_run(entry):
            return False
        if standing.is_behind(entry.client.role):
            return True
        if entry.preemptible and entry.client.was_evicted and standing.has_several_roles:
            # It would be evicted again, and get the next hold, without end.
            return False
        # Until a task has ended and left too little, it may be only the full cluster that stops it. A hold would then
        # give it the next room that comes free, ahead of the roles that are behind.
        is_passed_over = self._ledger.tasks_ended > wait.tasks_ended
        return standing.is_first_in_line(entry) and (is_passed_over or not standing.has_role_behind)

    def _best_agent(self, entry: Entry, wait: _Wait, ending: Hold | None, now: float) -> Agent | None:
        """Of those that would fit it when empty, the one that lacks least, unless there is a sign of a quicker one."""
        placer, lineage = self._ledger.placer, entry.client.role.lineage
        self.steps += 2 * len(self._ledger.pool.by_id)
        fits_total = functools.cache(lambda total: bool(placer.cut(entry, total)))
        agents = [
            agent
            for agent in self._ledger.pool.by_slot.values()
            if agent.active and agent.holds in ((), (ending,)) and fits_total(agent.total)
        ]
        agents = [agent for agent in agents if entry.scope.admits(agent.slot)]
        for limiter in entry.client.role.limiters:
            agents = self._freeing_enough_of(limiter, entry, agents)
        agents = self._without_resting(agents, entry, wait, now)
        agents = [agent for agent in agents if agent is not wait.expired_on] or agents
        busy = itertools.islice((agent for agent in agents if agent.last_ending > wait.tasks_ended), _MOST_BUSY_AGENTS)
        agents = [agent for agent in busy if self._has_turned_over(agent, entry, wait.since)] or agents
        free = [agent.free.usable_by(lineage).total if agent.free.reserved else agent.free.total for agent in agents]
        return agents[closest_to(placer.least_need(entry), free)] if agents else None

    def _without_resting(self, agents: list[Agent], entry: Entry, wait: _Wait, now: float) -> list[Agent]:
        """If all of them rest, the entry is due when the first rest ends, along with its rivals."""
        barred = self._rests.barred(agents, entry, wait.since, now)
        others = [agent for agent in agents if agent not in barred] if barred else agents
        if agents and not others:
            wait.due_at, wait.awaits_rest = min(now + self._for_seconds, *barred.values()), True
        return others

    def _freeing_enough_of(self, limiter: Role, entry: Entry, agents: list[Agent]) -> list[Agent]:
        """A hold takes room only while the limit allows, so what the limit lacks must come free on the same agent."""
        if not (lacking := lacking_under(self._ledger, limiter, entry)):
            return agents
        under: Counter[Agent] = Counter()
        for role in self._ledger.roles.by_name.values():
            for client in role.clients if limiter in role.limiters else ():
                self.steps += len(client.tasks)
                for task in client.tasks:
                    under[task.agent] += task.bundle.vector
        return [agent for agent in agents if fits(lacking, under[agent])]

    def _has_turned_over(self, agent: Agent, entry: Entry, since: float) -> bool:
        """Whether a hold from then on would be complete by now. An agent that lacks little may lack it for ever."""
        self.steps += len(agent.tasks)
        return fits(self._ledger.placer.least_need(entry), turned_over(agent, since))

    def _move(self, hold: Hold, agent: Agent, now: float) -> None:
        """It has waited for its turn, and what it holds may be all that keeps its role's limit from allowing this."""
        entry = hold.entry
        if agent.holds or hold.awaited or not entry.scope.admits(agent.slot):
            return
        placer = self._ledger.placer
        allowance, drawn = placer.allowance(entry.client.role), placer.cut(entry, agent.free)
        if drawn and allowance is not None and not fits(excess(drawn.vector, hold.kept.vector), allowance):
            return
        self._holds.end(hold, HoldOutcome.SUPERSEDED)
        self._holds.begin(entry, agent, HoldCause.LARGE_TASK, now, hold.until)


def hold_for_size(entry: Entry) -> Hold | None:
    return next(
        (hold for hold in entry.client.holds if hold.entry is entry and hold.cause is HoldCause.LARGE_TASK), None
    )


def borrowers_of(hold: Hold) -> list[Allocation]:
    return [task for task in hold.agent.tasks if task.offer_serial in hold.loans] if hold.loans else []
