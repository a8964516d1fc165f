"""How a run stood at evenly spaced moments."""

import functools
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from statistics import fmean

from evenhand.allocator import Allocator
from evenhand.allocator.fairness.shares import Shares
from evenhand.allocator.resources.devices import Devices, places_for
from evenhand.allocator.resources.vectors import Vector, fits
from evenhand.model import AgentSpec, RolePolicy
from evenhand.model.roles import lineage_of
from evenhand.simulator.simulation.machine_index import MachineIndex
from evenhand.simulator.simulation.outcome import Attempt, Kind, Outcome

POINTS = 200
_SAMPLES_PER_POINT = 5

_QUEUED, _STARTED, _ENDED = range(3)

# A role and a resource.
_Limit = tuple[str, str]


@dataclass(frozen=True, slots=True)
class Timeline:
    """A run's time series: POINTS means each, over equal parts of the period. A role's cover its subtree."""

    utilisation: Mapping[str, Sequence[float]]
    waiting_tasks: Sequence[float]
    stranded_gpus: Sequence[float]
    shares: Mapping[str, Sequence[float]]
    entitlements: Mapping[str, Sequence[float]]


def timeline_of(outcome: Outcome, machines: Sequence[AgentSpec], roles: Sequence[str], seconds: float) -> Timeline:
    state, entitlements = _State(machines, outcome.policy.roles), _Entitlements(outcome.policy.roles)
    samples: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    moments = [
        (sample + 0.5) * seconds / (POINTS * _SAMPLES_PER_POINT) for sample in range(POINTS * _SAMPLES_PER_POINT)
    ]
    for _ in state.played(outcome.attempts, moments):
        entitled = entitlements.given(frozenset(+state.present))
        for role in roles:
            samples["share", role].append(state.shares.dominant(state.used[role]))
            samples["entitlement", role].append(entitled.get(role, 0.0))
        for name, fraction in state.utilisation().items():
            samples["utilisation", name].append(fraction)
        samples["waiting", ""].append(state.waiting.total())
        samples["stranded", ""].append(state.stranded_gpus())

    def series(what: str) -> dict[str, list[float]]:
        steps = range(0, len(moments), _SAMPLES_PER_POINT)
        return {
            name: [fmean(values[step : step + _SAMPLES_PER_POINT]) for step in steps]
            for (each, name), values in samples.items()
            if each == what
        }

    waiting, stranded = series("waiting")[""], series("stranded")[""]
    return Timeline(series("utilisation"), waiting, stranded, series("share"), series("entitlement"))


class _State:
    def __init__(self, machines: Sequence[AgentSpec], policies: Mapping[str, RolePolicy]) -> None:
        self._index = index = MachineIndex(machines)
        self._limits = [
            (role, name, most)
            for role, policy in policies.items()
            for name, most in policy.limit.items()
            if name in index.lanes.scalar
        ]
        self._need = functools.cache(lambda kind: index.pack(kind.shape))
        self._gpus = functools.partial(index.lanes.amount, name="gpus")
        self._total = sum(index.sizes.values())
        self._free = dict(index.sizes)
        self._free_gpus = {machine: index.all_devices(machine) for machine in index.sizes}
        self.shares = Shares(self._total, index.lanes.scalar.values())
        self.waiting: Counter[Kind] = Counter()
        # By role, the tasks that wait or run.
        self.present: Counter[str] = Counter()
        # By subtree, of which "" is the whole cluster.
        self.used: defaultdict[str, Vector] = defaultdict(int)

    def played(self, attempts: Sequence[Attempt], moments: Sequence[float]) -> Iterator[None]:
        """Replays the attempts, and pauses at each moment."""
        in_order = sorted(
            (
                (time, step, each)
                for each in attempts
                for step, time in enumerate((each.queued_at, each.started_at, each.ended_at))
            ),
            key=itemgetter(0, 1),
        )
        changes = iter(in_order)
        change = next(changes, None)
        for moment in moments:
            while change is not None and change[0] <= moment:
                self._apply(*change[1:])
                change = next(changes, None)
            yield

    def utilisation(self) -> dict[str, float]:
        used, total = map(self._index.lanes.unpack, (self.used[""], self._total))
        return {name: used.get(name, 0) / amount for name, amount in total.items()}

    def stranded_gpus(self) -> float:
        """Free GPUs that would be enough for waiting tasks, if they and all else were on the right devices."""
        if not self._gpus(self._total):
            return 0.0
        headroom = self._headroom_under_limits()
        wanting = [kind for kind in self.waiting if self._gpus(self._need(kind)) and self._allowed(kind, headroom)]
        spare = {machine: free for machine, free in self._free.items() if self._gpus(free)} if wanting else {}
        unplaced, usable = set[Kind](), set[str]()
        for constraints in {kind.constraints for kind in wanting}:
            machines = self._index.allowed(constraints) & spare.keys()
            sizes = Counter((spare[machine], self._free_gpus[machine]) for machine in machines)
            gpus = self._gpus(sum(map(spare.__getitem__, machines)))
            for kind in (each for each in wanting if each.constraints == constraints):
                if self._gpus(self._need(kind)) * kind.members <= gpus and not self._has_places(kind, sizes):
                    unplaced.add(kind)
                    usable |= machines
        wanted = self._gpus_within(headroom, [kind for kind in wanting if kind in unplaced])
        return min(wanted, sum(self._gpus(spare[machine]) for machine in usable)) / 1000

    def _has_places(self, kind: Kind, sizes: Mapping[tuple[Vector, Devices], int]) -> bool:
        """Whether a task of the kind fits, on so many machines with each amount free. It overlooks a gang's `same`."""
        need, left = self._need(kind), kind.members
        most = (kind.gang and kind.gang.per_agent) or left
        for (free, free_gpus), machines in sizes.items():
            for _ in range(min(most, places_for(free_gpus, self._gpus(need)))):
                if not fits(need, free):
                    break
                free, left = free - need, left - machines
                if left <= 0:
                    return True
        return False

    def _headroom_under_limits(self) -> dict[_Limit, int]:
        return {
            (role, name): max(0, most - self._index.lanes.amount(self.used[role], name))
            for role, name, most in self._limits
        }

    def _allowed(self, kind: Kind, headroom: Mapping[_Limit, int]) -> int:
        """How many of the kind's waiting tasks the limits allow."""
        return min([self.waiting[kind], *(headroom[limit] // amount for limit, amount in _charges(kind, headroom))])

    def _gpus_within(self, headroom: dict[_Limit, int], kinds: Sequence[Kind]) -> int:
        """The GPUs that their waiting tasks ask for, within the limits. Each kind uses up `headroom` for the next."""
        gpus = 0
        for kind in kinds:
            tasks = self._allowed(kind, headroom)
            gpus += tasks * kind.members * self._gpus(self._need(kind))
            for limit, amount in _charges(kind, headroom):
                headroom[limit] -= tasks * amount
        return gpus

    def _apply(self, step: int, attempt: Attempt) -> None:
        kind = attempt.kind
        if step == _QUEUED:
            self.waiting[kind] += 1
            self.present[kind.role] += 1
            return
        if step == _STARTED:
            self.waiting[kind] -= 1
            if not self.waiting[kind]:
                del self.waiting[kind]
        else:
            self.present[kind.role] -= 1
        change = self._need(kind) if step == _STARTED else -self._need(kind)
        for machine in attempt.machines:
            self._free[machine] -= change
        for machine, gpus in attempt.gpus:
            self._free_gpus[machine] -= gpus if step == _STARTED else -gpus
        for role in ("", *lineage_of(kind.role)):
            self.used[role] += change * kind.members


def _charges(kind: Kind, limits: Container[_Limit]) -> Iterator[tuple[_Limit, int]]:
    """What one task takes of each limit that it is under."""
    for role in lineage_of(kind.role):
        for name, amount in kind.shape.scalars.items():
            if (role, name) in limits:
                yield (role, name), amount * kind.members


class _Entitlements:
    """Roles' entitlements, from an allocator without agents in which only the roles that have work are active."""

    def __init__(self, policies: Mapping[str, RolePolicy]) -> None:
        self._allocator = Allocator()
        self._allocator.set_policies(policies, force=True)
        self._active = frozenset[str]()
        self._latest: dict[str, float] = {}

    def given(self, active: frozenset[str]) -> Mapping[str, float]:
        if active != self._active:
            for role in self._active - active:
                self._allocator.remove_framework(role)
            for role in sorted(active - self._active):
                self._allocator.add_framework(role, [role])
            self._active, self._latest = active, {role.name: role.entitlement for role in self._allocator.roles()}
        return self._latest
