"""Victims for all the tasks of a gang, or for none."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from evenhand.allocator.placement.gangs import groups_of, most_per_agent
from evenhand.allocator.policy.victims import Choice, start_of
from evenhand.allocator.resources.vectors import excess, fits, times
from evenhand.allocator.state.plan import Plan
from evenhand.allocator.state.quota import limits_of
from evenhand.allocator.state.records import Agent, Allocation, Entry
from evenhand.model.holds import HoldCause

# Of the values of a gang's attribute.
_GROUPS_TRIED = 8
# A gang's search cannot go on in another review, so it has ten times the budget, and then the gang waits for its hold.
_MOST_STEPS = 250_000

# The victims for one more task on an agent, which may be none. None if it cannot go there.
Step = Callable[[Agent], Choice | None]


class GangClaim:
    """Each method leaves the plan as it was. It calls `undone` whenever it has put victims back."""

    def __init__(self, plan: Plan, entry: Entry, undone: Callable[[], None]) -> None:
        self._plan, self._ledger = plan, plan.ledger
        self._entry = entry
        self._undone = undone
        self._last_step = plan.budget.steps + _MOST_STEPS

    def anywhere(self, agents: Sequence[Agent], on_free_room: Step, by_eviction: Step) -> Choice | None:
        """Free places come first, and then the agents that could take most, of those the one with the youngest task."""
        entry, places_on = self._entry, self._ledger.placer.gangs.places_on
        if not self._could_be_within_limits():
            return None
        prospects = {agent: self._prospect(agent) for agent in self._plan.budget.over(agents)}
        free = {agent: places_on(entry, agent) for agent, (places, _) in prospects.items() if places}
        groups = [each for each in groups_of(entry, free) if sum([prospects[one][0] for one in each]) >= entry.size]
        for group in sorted(groups, key=lambda group: -sum(map(free.__getitem__, group)))[:_GROUPS_TRIED]:
            group.sort(key=lambda agent: (free[agent], *prospects[agent]), reverse=True)
            most = dict.fromkeys(group, most_per_agent(entry))
            if choice := self.within(most, on_free_room, by_eviction):
                return choice
        return None

    def within(self, most: dict[Agent, int], on_free_room: Step, by_eviction: Step) -> Choice | None:
        """With at most so many tasks on each agent."""
        choice = self._fill(most, on_free_room, by_eviction, None)
        gangs = [each for each in choice.victims if each.gang] if choice else []
        if choice and 0 < len(gangs) < len(choice.victims):
            # A gang frees more than it was taken for, which may make other victims needless.
            return self._fill(most, on_free_room, by_eviction, Choice(self._entry, {}, choice.cause, gangs)) or choice
        return choice

    def _fill(
        self, most: dict[Agent, int], on_free_room: Step, by_eviction: Step, first: Choice | None
    ) -> Choice | None:
        plan, entry, places = self._plan, self._entry, Counter[Agent]()
        choices, placed, left = [first] if first else [], list[Allocation](), entry.size
        self._free(first.victims if first else ())
        for step in (on_free_room, lambda agent: on_free_room(agent) or by_eviction(agent)):
            for agent, bound in most.items():
                while left and places[agent] < bound and plan.budget.steps < self._last_step and (each := step(agent)):
                    self._free(each.victims)
                    drawn = self._ledger.placer.cut(entry, agent)
                    assert drawn is not None
                    placed += plan.place(entry, {agent: drawn}, self._ledger.now, preemptible=False)
                    choices.append(each)
                    places[agent], left = places[agent] + 1, left - 1
        victims = [victim for each in choices for victim in each.victims]
        for task in placed:
            plan.free(task)
        for victim in victims:
            plan.restore(victim)
        self._undone()
        cause = next((each.cause for each in choices if each.victims), HoldCause.FAIR_SHARE)
        return None if left else Choice(entry, places, cause, victims)

    def _free(self, victims: Iterable[Allocation]) -> None:
        for victim in victims:
            self._plan.free(victim)

    def _prospect(self, agent: Agent) -> tuple[int, float]:
        """How many places it could have at best, and when its youngest preemptible task started."""
        entry, tasks = self._entry, [task for task in self._plan.budget.over(agent.tasks) if task.preemptible]
        amounts = agent.free.total + sum([task.bundle.total for task in tasks if task not in self._plan.freed])
        return min(times(entry.need.vector, amounts), most_per_agent(entry)), max(map(start_of, tasks), default=0.0)

    def _could_be_within_limits(self) -> bool:
        """If every preemptible task of another role went. A reservation gets round a limit."""
        client, pool = self._entry.client, self._ledger.pool
        if not (limits := limits_of(client)) or not pool.reservations.keys().isdisjoint(client.role.lineage):
            return True
        roles = (role for role in self._ledger.preemptible if role is not client.role)
        others = [each for role in roles for each in self._plan.budget.over(role.clients)]
        for limit in limits:
            evictable = sum([each.used_preemptible for each in others if limit in limits_of(each)])
            if not fits(excess(limit.consumption, evictable) + self._entry.whole, limit.limit):
                return False
        return True
