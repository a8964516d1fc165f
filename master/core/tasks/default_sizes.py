"""Adds the cpus or mem that a shape or a task leaves out, so that a task is charged for all that it can use.

Without cpus, it gets one. Without mem, it gets its CPUs' share of the agent that has the least for each CPU, so that
memory never keeps such tasks from a free CPU. A role's limit counts as one more agent.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from evenhand.allocator.explain.preview import Shapes
from evenhand.allocator.state.role_changes import Changes
from evenhand.master.core.offers.lifecycle import Offers
from evenhand.master.core.state import Cluster, FrameworkRecord
from evenhand.model.agents import AgentSpec
from evenhand.model.amounts import MAX_THOUSANDTHS
from evenhand.model.demand import Demand, DemandStatus
from evenhand.model.errors import ErrorCode, EvenhandError
from evenhand.model.resources import Resources
from evenhand.model.roles import DEFAULT_POLICY, lineage_of

_ONE = 1000
# With less, hardly any program starts.
_LEAST = {"cpus": 100, "mem": 16 * _ONE}
_MOST_SQUEEZE = 4


class _Defaults(NamedTuple):
    """The default sizes in one role. An amount is 0 while no agent has the resource."""

    cpus: int
    mem_per_cpu: Fraction
    most_mem: int

    def amount(self, name: str, size: Resources) -> int:
        if name == "cpus":
            return self.cpus
        ratio = self.mem_per_cpu
        share = max(int(ratio * size.scalars.get("cpus", _ONE)), min(int(ratio * _ONE), _LEAST["mem"]), 1)
        return min(share - share % _ONE or share, self.most_mem) if ratio else 0

    def completed(self, size: Resources) -> Resources:
        for name in _LEAST:
            if name not in size.scalars:
                size += Resources(scalars={name: self.amount(name, size)})
        return size


class _Asked(NamedTuple):
    """The shapes that are not whole, by entry id, as they were asked for, and the defaults that last completed them."""

    shapes: dict[str, Resources]
    defaults: _Defaults

    def completed(self) -> dict[str, Resources]:
        complete = functools.cache(self.defaults.completed)
        return {entry_id: complete(shape) for entry_id, shape in self.shapes.items()}


class DefaultSizes:
    def __init__(self, cluster: Cluster, offers: Offers) -> None:
        self._cluster = cluster
        self._offers = offers
        # How many agents have each amount of memory for one CPU.
        self._ratios: Counter[Fraction] = Counter()
        self._leanest: Fraction | None = None
        # How many have each number of CPUs, counted up to one.
        self._cpus: Counter[int] = Counter()
        # By framework, and then by role.
        self._asked: dict[FrameworkRecord, dict[str, _Asked]] = {}
        self._stale: dict[tuple[FrameworkRecord, str], None] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._stale)

    def count_agent(self, spec: AgentSpec, step: int) -> None:
        """Counts an agent in, with a `step` of 1, or out, with -1."""
        before = self._leanest, max(self._cpus, default=0)
        if cpus := spec.resources.flattened().scalars.get("cpus"):
            self._cpus += Counter({min(cpus, _ONE): step})
        if ratio := _mem_per_cpu(spec.resources):
            self._ratios[ratio] += step
            if self._ratios[ratio]:
                self._leanest = min(ratio, self._leanest or ratio)
            else:
                del self._ratios[ratio]
                if ratio == self._leanest:
                    self._leanest = min(self._ratios, default=None)
        if before != (self._leanest, max(self._cpus, default=0)):
            self.defaults_changed()

    def defaults_changed(self) -> None:
        self._stale = {(framework, role): None for framework, role, _ in self._outdated({})}

    def shapes_after(self, changes: Changes) -> Shapes:
        """The waiting shapes that these changes of policy would alter."""
        return {(framework.id, role): asked.completed() for framework, role, asked in self._outdated(changes)}

    def request(self, framework: FrameworkRecord, role: str, entries: Sequence[Demand]) -> list[DemandStatus]:
        """Gives the allocator the demand, with whole shapes."""
        shapes = {each.id: each.shape for each in entries if each.shape and not (each.growth or _is_whole(each.shape))}
        if asked := _Asked(shapes, self._defaults(role, {})) if shapes else None:
            whole = asked.completed()
            entries = [
                dataclasses.replace(each, shape=whole[each.id]) if each.id in whole else each for each in entries
            ]
        statuses = self._cluster.allocator.request(framework.id, role, entries)
        if asked:
            self._asked.setdefault(framework, {})[role] = asked
        elif framework in self._asked:
            self._asked[framework].pop(role, None)
        return statuses

    def keep_roles(self, framework: FrameworkRecord, roles: Collection[str]) -> None:
        """Forgets the framework's demand in all other roles."""
        if kept := {role: asked for role, asked in self._asked.pop(framework, {}).items() if role in roles}:
            self._asked[framework] = kept

    def refresh(self, most: int) -> int:
        """Brings about `most` waiting entries up to date. Returns how many offers that took back."""
        rescinded = 0
        while self._stale and most > 0:
            (framework, role), _ = self._stale.popitem()
            if asked := self._asked.get(framework, {}).get(role):
                asked = self._asked[framework][role] = _Asked(asked.shapes, self._defaults(role, {}))
                outdated = self._cluster.allocator.reshape(framework.id, role, asked.completed())
                self._offers.rescind(outdated, "the default size of its tasks changed")
                most, rescinded = most - len(asked.shapes), rescinded + len(outdated)
        return rescinded

    def of_tasks(
        self, tasks: Sequence[Resources], role: str, agent: AgentSpec, available: Resources, *, replacing: bool
    ) -> list[Resources | EvenhandError]:
        """The tasks' whole sizes. An empty size stays empty.

        Where `available` lacks the defaults, the tasks share what it has to spare.
        Waiting beats starting with a small part of the default, unless the task that is replaced had no more.
        """
        has, defaults = agent.resources.flattened().scalars, self._defaults(role, {})
        spare = offered = available.flattened()
        for task in tasks:
            spare -= task if spare.contains(task) else Resources()
        sizes: list[Resources | EvenhandError] = list(tasks)
        for name, least in _LEAST.items():
            wanted = {
                index: defaults.amount(name, size) or least
                for index, size in enumerate(sizes)
                if isinstance(size, Resources) and size.scalars and name in has and name not in size.scalars
                # One that is too large as it stands is the allocator's to refuse.
                if offered.contains(tasks[index])
            }
            left = spare.scalars.get(name, 0)
            part = min(Fraction(left, sum(wanted.values()) or 1), Fraction(1))
            for index, default in wanted.items():
                floor = max(min(default, least), 0 if replacing else default // _MOST_SQUEEZE)
                amount, size = max(int(default * part), floor), sizes[index]
                assert isinstance(size, Resources)
                if amount <= left:
                    sizes[index], left = size + Resources(scalars={name: amount}), left - amount
                else:
                    message = f"names no {name}, and the offers have too little left for the default"
                    sizes[index] = EvenhandError(ErrorCode.DOES_NOT_FIT, message, "resources")
        return sizes

    def _outdated(self, changes: Changes) -> Iterator[tuple[FrameworkRecord, str, _Asked]]:
        """The demand whose defaults differ once `changes` are made, with the new ones."""
        defaults_of: Callable[[str], _Defaults] = functools.cache(lambda role: self._defaults(role, changes))
        for framework, by_role in self._asked.items():
            for role, asked in by_role.items():
                if asked.defaults != defaults_of(role):
                    yield framework, role, _Asked(asked.shapes, defaults_of(role))

    def _defaults(self, role: str, changes: Changes) -> _Defaults:
        """A limit of 0 is left to refuse the task."""
        policy_of = self._cluster.allocator.policy
        cpus, ratio, most_mem = max(self._cpus, default=0), self._leanest or Fraction(0), MAX_THOUSANDTHS
        for name in lineage_of(role):
            limit = (changes.get(name, policy_of(name)) or DEFAULT_POLICY).limit
            cpus, most_mem = min(cpus, limit.get("cpus") or cpus), min(most_mem, limit.get("mem") or most_mem)
            if limit.get("cpus") and limit.get("mem"):
                ratio = min(ratio, Fraction(limit["mem"], limit["cpus"]))
        return _Defaults(cpus, ratio, most_mem)


def needs_defaults(size: Resources) -> bool:
    return bool(size.scalars) and not _is_whole(size)


def lacking_in(booked: Resources, agent: AgentSpec) -> str:
    """Which of cpus and mem the task could use on that agent, and is not charged for. Empty if neither."""
    if _is_whole(booked):
        return ""
    names = agent.resources.flattened().scalars.keys() - booked.flattened().scalars.keys()
    return " and no ".join(name for name in _LEAST if name in names)


def _is_whole(size: Resources) -> bool:
    scalars = size.scalars
    return "cpus" in scalars and "mem" in scalars


def _mem_per_cpu(resources: Resources) -> Fraction | None:
    """Where memory is reserved and CPUs are not, other roles find the agent leaner than it is as a whole."""
    parts = (resources.scalars, resources.flattened().scalars)
    return min(
        (Fraction(each["mem"], each["cpus"]) for each in parts if "mem" in each and "cpus" in each), default=None
    )
