"""Decides who gets a hold, where, and for when. docs/reference/allocation.md has the rules."""

import functools
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Collection, Container, Sequence
from operator import attrgetter

from evenhand.allocator.budget import Budget
from evenhand.allocator.fairness.order import Rivals
from evenhand.allocator.placement.agent_sets import Scope
from evenhand.allocator.placement.gangs import groups_of
from evenhand.allocator.policy.holds import Holds, room_to_keep
from evenhand.allocator.policy.openings import (
    Opening,
    Openings,
    goes_by_limits,
    is_backlog,
    is_kept_out_by_guarantees,
    needs_gathering,
    within_limits,
)
from evenhand.allocator.policy.rounds import Round
from evenhand.allocator.resources.vectors import Vector, fits, lane_max, lane_min, lanes_of
from evenhand.allocator.state.ledger import Ledger
from evenhand.allocator.state.plan import Line, Plan
from evenhand.allocator.state.quota import EmptyCluster, limits_of
from evenhand.allocator.state.records import Agent, Client, Entry, Hold, HoldSlot, Member
from evenhand.model.holds import HoldCause, HoldState

OVERDUE_SECONDS = 86400.0
# An owner who has had more than its part still gets an overdue start this often.
SURE_START_SECONDS = 7 * 86400.0
AGENTS_PER_HOLD = 4
MOST_ON_AGENTS = 16
MOST_SLOTS = 64
_AGENTS_COMPARED = 64
_COMPARED_FOR_A_GANG = 256
_OPENINGS_TRIED = 4
# A hold gives up what it has gathered only for an agent that cuts its wait to this part.
_WORTH_MOVING = 0.75
# Holds last for hours, so a choice that took longer is not made again for each task that ends. They gather meanwhile.
_QUICK_STEPS = 4000
_LONGEST_PAUSE_SECONDS = 30.0
# With as many holds on agents as there may be, another choice can only swap one hold for another.
_PAUSES_WHEN_ALL_ARE_HELD = 4


class HoldPlanner:
    def __init__(self, ledger: Ledger, holds: Holds, after_seconds: float, within_seconds: float) -> None:
        self._ledger = ledger
        self._holds = holds
        self._after_seconds = after_seconds
        self._within_seconds = within_seconds
        self._round = Round()
        self._paused_until = -math.inf

    def review(self, entries: Sequence[Entry], budget: Budget) -> float:
        """`entries` is the open shaped demand. Returns when time alone could change something."""
        if not self._within_seconds:
            return math.inf
        now, holds, steps_before = self._ledger.now, self._holds, budget.steps
        if now < self._paused_until:
            return self._paused_until
        ready_at = {entry: self._ready_at(entry) for entry in entries}
        ready = {entry: None for entry, at in ready_at.items() if at <= now}
        due = [*ready_at.values(), *map(_overdue_at, ready)]
        if ready or holds.waiting:
            with Plan(self._ledger, budget) as plan:
                choice = _Choice(plan, holds, entries, ready, self._round, self._within_seconds)
                slots = choice.make()
            holds.set_waiting(slots)
            due += choice.times
        if self._round.end_search():
            return now
        pause = min(self._after_seconds, _LONGEST_PAUSE_SECONDS)
        if sum(slot.agent is not None for slot in holds.waiting) >= MOST_ON_AGENTS:
            self._paused_until = now + pause * _PAUSES_WHEN_ALL_ARE_HELD
        elif budget.steps - steps_before > _QUICK_STEPS:
            self._paused_until = now + pause
        return min([time for time in due if time > now], default=math.inf)

    def _ready_at(self, entry: Entry) -> float:
        """Demand whose tasks keep starting needs no hold, until one of them has waited a day."""
        waits_since = min(_waits_since(entry), entry.arrivals[0].since + OVERDUE_SECONDS)
        due = -math.inf if self._holds.waiting_hold(entry) else waits_since + self._after_seconds
        return max(due, entry.client.no_holds_until)


class _Choice:
    """One review's holds. They are all chosen afresh, but for the overdue."""

    def __init__(
        self,
        plan: Plan,
        holds: Holds,
        entries: Sequence[Entry],
        ready: dict[Entry, None],
        search: Round,
        within_seconds: float,
    ) -> None:
        self._plan, self._ledger, self._now = plan, plan.ledger, plan.ledger.now
        self._holds = holds
        # Classic frameworks take their turns, but get no holds.
        self._stand_ins = dict.fromkeys(plan.ledger.demand.stand_ins())
        self._entries, self._ready = [*entries, *self._stand_ins], ready
        self._round = search
        search.resume(ready)
        self._within_seconds = within_seconds
        self._searched: set[Entry] = set()
        self._chosen: list[HoldSlot] = []
        self._counts = Counter(slot.hold.entry for slot in holds.evicting)
        self._turns = self._turns_on_agents = 0
        self._had_overdue_turn: set[Member] = set()
        self._taken: set[Agent] = set()
        # Those of them on which room may be kept idle, and until when.
        self._gathering: dict[Agent, float] = {}
        self._agents: dict[object, dict[Agent, None]] = {}
        self._on_agents = Openings(plan.ledger)
        self._empty_clusters: dict[bool, EmptyCluster] = {}
        self._openings: dict[object, list[Opening]] = {}
        # When the choice could come out otherwise.
        self.times: list[float] = []

    def make(self) -> list[HoldSlot]:
        self._plan.release(self._holds.waiting)
        for slot in self._holds.waiting:
            if slot.overdue and slot.hold.entry in self._ready:
                self._give_slot(slot.hold.entry, None, overdue=True)
        if self._is_complete:
            return self._chosen
        with Line(self._plan, self._entries) as line:
            for overdue in self._overdue_entries():
                if overdue.client.member not in self._had_overdue_turn and not self._is_complete:
                    self._give_slot(overdue, line, overdue=True)
            while not self._is_complete and (entry := line.first()):
                is_ready = entry in self._ready or entry in self._stand_ins
                if not is_ready or not self._give_slot(entry, line, overdue=False):
                    line.drop(entry)
        return self._chosen

    @property
    def _is_complete(self) -> bool:
        has_no_agent_left = len(self._taken) >= len(self._ledger.pool.by_id) or self._turns_on_agents >= MOST_ON_AGENTS
        return self._turns >= MOST_SLOTS or (has_no_agent_left and not self._has_limited_demand)

    @functools.cached_property
    def _has_limited_demand(self) -> bool:
        return any(entry.client.role.limiters or entry.client.member_limits for entry in self._ready)

    def _most_for(self, entry: Entry) -> Vector:
        """A preemptible one may count on guarantees too, but not on those in use, whose room would never come free."""
        most = 0
        for borrowing in {False, entry.preemptible}:
            if borrowing not in self._empty_clusters:
                roles, total = self._plan.budget.over(self._ledger.roles.by_name), self._ledger.pool.total
                self._empty_clusters[borrowing] = EmptyCluster(roles, total, borrowing=borrowing)
            most = lane_max(most, self._empty_clusters[borrowing].most_for(entry.client))
        return most

    def _overdue_entries(self) -> list[Entry]:
        """First those that have gone longest without a start, so that no backlog takes every turn."""
        return sorted((entry for entry in self._ready if _overdue_at(entry) <= self._now), key=_waits_since)

    def _has_claim(self, entry: Entry) -> bool:
        """Its owner must be within its part: lately among all who wait, and in the long run among those with a backlog.

        Without the first, a backlog would make fair share first come, first served. Without the second, very long tasks
        would have more than their share.
        """
        member, usage, now = entry.client.member, self._ledger.usage, self._now
        if now - member.account.last_overdue_start >= SURE_START_SECONDS:
            return True
        reachable = sum([agent.total.total for agent in self._plan.budget.over(self._agents_for(entry))])
        whole = lane_min(reachable, self._most_for(entry)) & lanes_of(entry.need.vector)
        lately, in_the_long_run = (rivals.entitlement(member.node) for rivals in self._rivals)
        is_within_lately = usage.recent_share(member.account, whole, now) <= lately
        # Gathering leaves room idle, so two backlogs can both have less than their parts of the whole cluster.
        in_the_long_run *= self._usage_of_all if is_backlog(entry) else 1
        return is_within_lately and usage.share_of(member.node, self._ledger.pool.total, now) <= in_the_long_run

    @functools.cached_property
    def _usage_of_all(self) -> float:
        ledger = self._ledger
        roles = self._plan.budget.over(ledger.order.root.children)
        return sum([ledger.usage.share_of(role, ledger.pool.total, self._now) for role in roles])

    @functools.cached_property
    def _rivals(self) -> list[Rivals[Client]]:
        old = [entry for entry in self._entries if entry.arrivals[0].since + OVERDUE_SECONDS <= self._now]
        return [Rivals(dict.fromkeys(each.client.member.node for each in some)) for some in (self._entries, old)]

    def _give_slot(self, entry: Entry, line: Line | None, *, overdue: bool) -> bool:
        """Plans a hold for one more of its tasks, if it qualifies. `line` is None for an overdue slot that goes on."""
        if entry.offered + self._counts[entry] >= entry.count:
            return False
        hold = self._holds.waiting_hold(entry) or Hold(entry, HoldState.OPEN)
        slot = HoldSlot(hold, HoldCause.LARGE_TASK, {}, self._now, self._now, (), overdue)
        may_search = self._may_search(entry)
        if not may_search and self._counts[entry] >= len(hold.slots):
            return False
        if not fits(entry.whole, self._most_for(entry)):
            return False
        if overdue and line and not self._has_claim(entry):
            # Its owner's later entries wait too, or their starts would keep putting off its weekly one.
            self._had_overdue_turn.add(entry.client.member)
            return False
        if not (found := self._find(slot, line, may_search=may_search)):
            return False
        self._take(found)
        return True

    def _may_search(self, entry: Entry) -> bool:
        if entry in self._stand_ins or entry in self._searched:
            return self._plan.budget.allows_more()
        if may_try := self._round.may_try(entry, self._plan.budget):
            self._searched.add(entry)
        return may_try

    def _find(self, slot: HoldSlot, line: Line | None, *, may_search: bool) -> HoldSlot | None:
        plan, placer, entry = self._plan, self._ledger.placer, slot.hold.entry
        by_limits, roomy = goes_by_limits(slot), placer.present_places(entry)
        is_capped = roomy is not None and not placer.fit_in(entry, roomy, entry.preemptible)
        # A hold that gave up its agent whenever only a limit was short could lack one or the other for ever.
        if roomy is None or (is_capped and any(each.agent for each in slot.hold.slots)):
            openings, needs_agent = self._soonest(slot, may_search=may_search), True
        elif is_capped:
            openings = [Opening(self._now, roomy, [])]
            needs_agent = is_kept_out_by_guarantees(self._ledger, entry)
        else:
            # It has refused that room, or may backfill a hold that is behind it. Otherwise that hold has to make way.
            takes_it = slot.overdue or entry in self._stand_ins
            openings, needs_agent = [Opening(self._now, roomy, [])] if takes_it else [], True
        admits = _scope_of(entry).admits
        for on_agent in openings:
            if needs_agent and any(each in self._taken or not admits(each.slot) for each in on_agent.places):
                continue
            with plan.trying():
                opening = self._once_free(entry, on_agent, None if slot.overdue else line, by_limits=by_limits)
            if opening is None:
                continue
            if not slot.overdue and opening.at - self._within_seconds > self._now:
                self.times.append(opening.at - self._within_seconds)
                return None
            places = opening.places if needs_agent else {}
            compared = (on_agent.compared or places) if entry.is_gang and places else ()
            times = (self._now, opening.at, opening.awaited, slot.overdue)
            allowed_at = opening.at if opening is not on_agent else -math.inf
            return HoldSlot(slot.hold, slot.cause, places, *times, allowed_at, compared)
        return None

    def _once_free(self, entry: Entry, opening: Opening, line: Line | None, *, by_limits: bool) -> Opening | None:
        """The opening within the entry's limits, if it would be the entry's turn when the tasks in its way have ended.

        Otherwise large tasks would get more than their share, since room is gathered for them and not for small ones.
        """
        client = entry.client
        is_bound = bool(self._ledger.quota.owed or limits_of(client))
        has_rivals = line and any(each.client is not client and each.client in line for each in opening.awaited)
        if not is_bound and not has_rivals:
            return opening
        for holding in opening.awaited:
            self._plan.free(holding)
        allowed = within_limits(self._plan, entry, opening, by_limits=by_limits)
        first = line.first() if line and allowed else None
        return allowed if first is None or first.client is client else None

    def _take(self, slot: HoldSlot) -> None:
        """Uses up the entry's turn and the agent. If one task's end frees all that it needs, no hold comes of it."""
        entry = slot.hold.entry
        is_needless = entry in self._stand_ins or not needs_gathering(entry, slot.awaited)
        has_rivals = slot.overdue and len(self._ledger.demand.asking) + len(self._stand_ins) > 1
        if not is_needless or has_rivals or self._counts[entry] < len(slot.hold.slots):
            self._chosen.append(slot)
        self._counts[entry] += 1
        self._turns += 1
        if slot.overdue:
            self._had_overdue_turn.add(entry.client.member)
        self.times.append(slot.until)
        self._turns_on_agents += bool(slot.places)
        self._taken.update(slot.places)
        self._gathering |= {} if is_needless else dict.fromkeys(slot.places, slot.until)
        if not self._is_complete:
            self._plan.keep(slot, room_to_keep(self._ledger, slot, borrows=entry.preemptible))

    def _soonest(self, slot: HoldSlot, *, may_search: bool) -> list[Opening]:
        """On the agents that the entry may hold. One that it holds already is preferred."""
        entry, by_limits, scope = slot.hold.entry, goes_by_limits(slot), _scope_of(slot.hold.entry)
        if self._turns_on_agents >= MOST_ON_AGENTS:
            return []
        if entry.is_gang:
            return self._soonest_for_gang(slot, may_search=may_search)
        own = [each.agent for each in slot.hold.slots if each.agent and each.agent not in self._taken]
        openings = self._openings_on(entry, [agent for agent in own if scope.admits(agent.slot)], by_limits)
        if not may_search:
            return openings
        agents = self._agents_for(entry)
        if self._are_enough_gathering(slot):
            return []
        if all(agent in own or agent in self._taken for agent in agents):
            return openings

        def rank(opening: Opening, held: Container[Agent] = ()) -> tuple[bool, float]:
            wait = (opening.at - self._now) * (_WORTH_MOVING if opening.agent in held else 1)
            return is_backlog(entry) and not needs_gathering(entry, opening.awaited), wait

        if (key := (self._key_of(entry), by_limits, is_backlog(entry))) not in self._openings:
            roomiest = heapq.nlargest(_AGENTS_COMPARED, self._plan.budget.over(agents), key=attrgetter("free.total"))
            self._openings[key] = sorted(self._openings_on(entry, roomiest, by_limits), key=rank)
        others = (each for each in self._openings[key] if each.agent not in self._taken and each.agent not in own)
        most = _OPENINGS_TRIED + len(own)
        return sorted([*openings, *itertools.islice(others, most)], key=lambda each: rank(each, own))[:most]

    def _soonest_for_gang(self, slot: HoldSlot, *, may_search: bool) -> list[Opening]:
        entry, budget = slot.hold.entry, self._plan.budget
        agents = [agent for each in slot.hold.slots for agent in each.places]
        if may_search and self._are_enough_gathering(slot):
            if slot.overdue:
                self._taken.update(self._agents_for(entry))
            return []
        if may_search:
            agents += self._roomiest_for_gang(
                entry, [each for each in self._agents_for(entry) if each not in self._taken]
            )
        # An agent on which tasks are being evicted is spoken for.
        compared = {each: None for each in agents if each not in self._taken and not each.kept_for}
        budget.over(range(sum([len(agent.tasks) for agent in compared])))
        opening = self._on_agents.for_gang(budget.over(compared), slot, self._now)
        if opening is None and may_search and slot.overdue and self._lacks_only_taken_agents(entry):
            # It is next for them, or smaller holds could follow each other there for ever.
            self._taken.update(self._agents_for(entry))
        return [opening] if opening else []

    def _roomiest_for_gang(self, entry: Entry, agents: list[Agent]) -> list[Agent]:
        """Enough to choose from, in the groups that have most of its places free."""
        most, gangs = max(_COMPARED_FOR_A_GANG, 2 * entry.size), self._ledger.placer.gangs
        if len(agents) <= most:
            return agents
        by_room = sorted(self._plan.budget.over(agents), key=attrgetter("free.total"), reverse=True)
        groups = [group[:most] for group in groups_of(entry, by_room) if gangs.could_ever_take(entry, group[:most])]
        groups.sort(key=lambda group: -sum([gangs.places_on(entry, each) for each in group]))
        return list(itertools.islice(itertools.chain.from_iterable(groups), most))

    def _lacks_only_taken_agents(self, entry: Entry) -> bool:
        agents = self._agents_for(entry)
        is_crowded = not self._taken.isdisjoint(agents)
        return is_crowded and self._ledger.placer.gangs.could_ever_take(entry, agents)

    def _are_enough_gathering(self, slot: HoldSlot) -> bool:
        """Beside others, a gang counts with the fewest agents that it could do with."""
        entry = slot.hold.entry
        if not self._gathering or (slot.overdue and not entry.is_gang):
            return False
        agents, own = self._agents_for(entry), 1
        # An overdue gang waits for other holds, but not for very slow ones.
        latest = self._now + SURE_START_SECONDS if slot.overdue else math.inf
        if not (gathering := sum([each in agents and until <= latest for each, until in self._gathering.items()])):
            return False
        if entry.is_gang:
            roomiest = max(agents, key=attrgetter("total.total")).total
            own = math.ceil(entry.size / max(1, self._ledger.placer.gangs.places_in(entry, roomiest)))
        return gathering + own > len(agents) // AGENTS_PER_HOLD

    def _openings_on(self, entry: Entry, agents: Sequence[Agent], by_limits: bool) -> list[Opening]:
        """The soonest first. An agent on which tasks are being evicted is spoken for."""
        openings = []
        for agent in agents:
            self._plan.budget.over(agent.tasks)
            if not agent.kept_for and (each := self._on_agents.on(agent, entry, self._now, by_limits=by_limits)):
                openings.append(each)
        return sorted(openings, key=attrgetter("at"))

    def _agents_for(self, entry: Entry) -> Collection[Agent]:
        """Those in service on which it could ever run."""
        if (key := self._key_of(entry)) not in self._agents:
            pool, scope, could_run = self._ledger.pool, _scope_of(entry), self._ledger.placer.could_ever_run_on
            agents = [pool.by_slot[slot] for slot in scope.each(pool.active)]
            self._agents[key] = {agent: None for agent in self._plan.budget.over(agents) if could_run(entry, agent)}
        return self._agents[key]

    def _key_of(self, entry: Entry) -> object:
        """Entries with the same key could run on the same agents."""
        role = entry.client.role if self._ledger.pool.reservations else None
        return (
            entry
            if entry.scope.hidden or entry.avoided
            else (entry.shape_class, entry.selector, entry.client.subscription.shard, role)
        )


def _scope_of(entry: Entry) -> Scope:
    """A framework's back-off from an agent is over in seconds, so it costs no hold."""
    return Scope(entry.scope.within, None, entry.scope.reach, entry.scope.hidden)


def _waits_since(entry: Entry) -> float:
    return max(entry.arrivals[0].since, entry.launched_at)


def _overdue_at(entry: Entry) -> float:
    return _waits_since(entry) + OVERDUE_SECONDS
