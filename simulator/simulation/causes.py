"""Why tasks wait, in the words of the allocator's own explanations."""

import random
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from evenhand.allocator import Allocator
from evenhand.model import AgentSpec, Demand, ReasonKind, RolePolicy
from evenhand.simulator.simulation.outcome import Cause, Kind
from evenhand.simulator.simulation.teams import Team

_LOOKS = 200
_LEAST_LOOKS_PER_ROLE = 10
_HOLDS = (ReasonKind.HOLDING, ReasonKind.EVICTING, ReasonKind.HELD)
_ANSWERING = Cause(ReasonKind.IN_OFFER)


def hopeless_kinds(
    machines: Sequence[AgentSpec], roles: Mapping[str, RolePolicy], kinds: Iterable[Kind]
) -> dict[Kind, Cause]:
    """Those that would not start even alone on the empty cluster."""
    allocator, found = Allocator(), {}
    allocator.set_policies(roles, force=True)
    for machine in machines:
        allocator.add_agent(machine)
    for kind in kinds:
        allocator.add_framework("probe", [kind.role])
        demand = Demand("task", kind.shape, 1, constraints=kind.constraints, preemptible=kind.preemptible)
        allocator.request("probe", kind.role, [demand])
        if not allocator.allocate(0):
            found[kind] = Cause.of(allocator.explain("probe")[0].reasons[0])
        allocator.remove_framework("probe")
    return found


class CauseSampler:
    """Explaining every task at every step would take far longer than the simulation.

    So each time that a role's waiting has grown by a fixed part, one of its waiting tasks is picked at random, and
    that task's reason gets all the waiting since the last look.
    """

    def __init__(self, allocator: Allocator, roles: int, chance: random.Random) -> None:
        self._allocator = allocator
        self._chance = chance
        self._part = 1 / max(_LEAST_LOOKS_PER_ROLE, _LOOKS / roles)
        self._explained: defaultdict[Team, float] = defaultdict(float)
        self._unexplained: defaultdict[Team, float] = defaultdict(float)
        self.seconds: defaultdict[str, defaultdict[Cause, float]] = defaultdict(lambda: defaultdict(float))

    def wait(self, team: Team, seconds: float) -> None:
        """All that the team has waiting is about to wait so long."""
        unexplained = self._unexplained[team] = self._unexplained[team] + team.waiting * seconds
        if unexplained > self._part * self._explained[team]:
            self.seconds[team.role][self.cause_for(team)] += unexplained
            self._explained[team] += unexplained
            self._unexplained[team] = 0.0

    def cause_for(self, team: Team) -> Cause:
        queues = list(team.queues.values())
        [queue] = self._chance.choices(queues, [len(each.attempts) for each in queues])
        entries = list(self._allocator.open_entries(team.framework_id))
        entry = next((each for each in entries if each.demand and each.demand.id == queue.id), None)
        if not entries or (entry is None and team.offers):
            return _ANSWERING
        explainer = self._allocator.explainer(lambda _: ReasonKind.AGENT_AWAY, names_rivals=False)
        waiting = explainer.explain(entry) if entry else explainer.explain_unasked(entries[0].client, queue.demand)
        first, *others = waiting.reasons
        if entry is None and first.kind is ReasonKind.READY:
            # The task fits, so the cause is whatever keeps the team from hearing of that room.
            first, *others = explainer.explain(entries[-1]).reasons
        ahead = self._chance.randrange(len(queue.attempts))
        # Held room would serve about one task to an agent. Those further back in the queue wait for something else.
        while others and first.kind in _HOLDS and ahead >= (served := max(1, first.agents)):
            ahead, first = ahead - served, others.pop(0)
        return Cause.of(first)
