"""Why tasks wait, in the words of the allocator's own explanations."""

import bisect
import functools
import itertools
import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from evenhand.allocator import Allocator
from evenhand.model import AgentSpec, ReasonKind, RolePolicy
from evenhand.simulator.simulation.frameworks import Framework, Queue
from evenhand.simulator.simulation.outcome import Cause, Kind

_SAMPLES = 200
_MIN_SAMPLES_PER_ROLE = 10
_FEW_QUEUES = 4
_HOLDS = (ReasonKind.HOLDING, ReasonKind.EVICTING, ReasonKind.HELD)
_ANSWERING = Cause(ReasonKind.IN_OFFER)


def unrunnable_kinds(
    machines: Sequence[AgentSpec], roles: Mapping[str, RolePolicy], kinds: Iterable[Kind]
) -> dict[Kind, Cause]:
    """The kinds of task that would not start even alone on the empty cluster."""
    allocator, found = Allocator(), {}
    allocator.set_policies(roles, force=True)
    for machine in machines:
        allocator.add_agent(machine)

    @functools.cache
    def cause_of(kind: Kind) -> Cause | None:
        allocator.add_framework("probe", [kind.role])
        allocator.request("probe", kind.role, [kind.demand("task", 1)])
        cause = None if allocator.allocate(0) else Cause.of(allocator.explain("probe")[0].reasons[0])
        allocator.remove_framework("probe")
        return cause

    # Alone, all owners fare alike, and so do all time limits unless a role has a maximum.
    has_maximum = any(policy.max_time_limit_seconds for policy in roles.values())
    for kind in kinds:
        if cause := cause_of(kind._replace(owner="", time_limit=kind.time_limit if has_maximum else 0.0)):
            found[kind] = cause
    return found


class CauseSampler:
    """Divides each role's waiting between its causes, from samples.

    Explaining every task at every step would take far longer than the simulation. So a role's queues are sampled each
    time that its waiting has grown by a fixed part, and their reasons share all the waiting since the last time. Of
    many queues, one is picked for each such part that this waiting makes up.
    """

    def __init__(self, allocator: Allocator, roles: int, rng: random.Random) -> None:
        self._allocator = allocator
        self._rng = rng
        self._part = 1 / max(_MIN_SAMPLES_PER_ROLE, _SAMPLES / roles)
        self._explained: defaultdict[Framework, float] = defaultdict(float)
        self._unexplained: defaultdict[Framework, float] = defaultdict(float)
        self.seconds: defaultdict[str, defaultdict[Cause, float]] = defaultdict(lambda: defaultdict(float))

    def wait(self, framework: Framework, seconds: float) -> None:
        """Counts `seconds` more for each of the framework's waiting tasks."""
        unexplained = self._unexplained[framework] = self._unexplained[framework] + framework.waiting * seconds
        if unexplained > self._part * self._explained[framework]:
            self._explained[framework] += unexplained
            self._unexplained[framework] = 0.0
            parts = self._sample(framework, math.ceil(unexplained / self._explained[framework] / self._part))
            for queue, cause, tasks in self._causes(framework, parts):
                self.seconds[framework.role][cause] += unexplained * parts[queue] * tasks / len(queue.attempts)

    def tasks_by_cause(self, framework: Framework) -> Counter[Cause]:
        """How many of the framework's tasks wait for each cause."""
        found = Counter[Cause]()
        for _, cause, tasks in self._causes(framework, framework.queues.values()):
            found[cause] += tasks
        return found

    def _sample(self, framework: Framework, samples: int) -> dict[Queue, float]:
        """Queues, each with the part of the waiting tasks that it stands for."""
        queues = list(framework.queues.values())
        if len(queues) <= max(samples, _FEW_QUEUES):
            return {queue: len(queue.attempts) / framework.waiting for queue in queues}
        ends = list(itertools.accumulate(len(queue.attempts) for queue in queues))
        # One task from each equal stretch of the queues varies less than as many from anywhere.
        places = ((sample + self._rng.random()) * framework.waiting / samples for sample in range(samples))
        picks = Counter(queues[bisect.bisect_left(ends, min(place, framework.waiting))] for place in places)
        return {queue: times / samples for queue, times in picks.items()}

    def _causes(self, framework: Framework, queues: Iterable[Queue]) -> Iterator[tuple[Queue, Cause, int]]:
        """Each queue's causes, with the number of its tasks that wait for each."""
        entries = list(self._allocator.open_entries(framework.framework_id))
        by_id = {entry.demand.id: entry for entry in entries if entry.demand}
        explainer = self._allocator.explainer(lambda _: ReasonKind.AGENT_AWAY, is_brief=True)
        for queue in queues:
            entry, left = by_id.get(queue.id), len(queue.attempts)
            if not entries or (entry is None and framework.offers):
                yield queue, _ANSWERING, left
                continue
            waiting = explainer.explain(entry) if entry else explainer.explain_unasked(entries[0].client, queue.demand)
            first, *others = waiting.reasons
            if entry is None and first.kind is ReasonKind.READY:
                # The task fits, so the cause is whatever keeps the framework from hearing of that room.
                first, *others = explainer.explain(entries[-1]).reasons
            # Held room would serve about one task to an agent. Those further back in the queue wait for something else.
            while others and first.kind in _HOLDS and left > (served := max(1, first.agents)):
                yield queue, Cause.of(first), served
                left, first = left - served, others.pop(0)
            yield queue, Cause.of(first), left
