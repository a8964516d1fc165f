"""Adds the cpus or mem that a shape or a task leaves out, so that a task is charged for all that it can use.

Without cpus, it gets one. Without mem, it gets its CPUs' share of the agent that has the least for each CPU, so that
memory never keeps such tasks from a free CPU. A role's limit counts as one more agent.
"""

import dataclasses
from collections import Counter
from collections.abc import Collection, Sequence
from fractions import Fraction

from evenhand.master.core.cluster import Cluster
from evenhand.master.core.offers import Offers
from evenhand.master.core.records import FrameworkRecord
from evenhand.model.agents import AgentSpec
from evenhand.model.amounts import MAX_THOUSANDTHS
from evenhand.model.demand import Demand, DemandStatus
from evenhand.model.errors import ErrorCode, EvenhandError
from evenhand.model.resources import Resources
from evenhand.model.roles import lineage_of

_ONE = 1000
# With less, hardly any program starts.
_LEAST = {"cpus": 100, "mem": 16 * _ONE}


class Sizes:
    def __init__(self, cluster: Cluster, offers: Offers) -> None:
        self._cluster = cluster
        self._offers = offers
        # How many agents have each amount of memory for one CPU.
        self._ratios: Counter[Fraction] = Counter()
        self._leanest: Fraction | None = None
        # How many have each number of CPUs, counted up to one.
        self._cpus: Counter[int] = Counter()
        # By framework and role, the shapes that are not whole, as they were asked for.
        self._asked: dict[FrameworkRecord, dict[str, dict[str, Resources]]] = {}
        self._stale: dict[FrameworkRecord, None] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._stale)

    def count_agent(self, spec: AgentSpec, step: int) -> None:
        """`step` is 1 as it comes, and -1 as it goes."""
        scalars, before = spec.resources.flattened().scalars, (self._leanest, max(self._cpus, default=0))
        if cpus := scalars.get("cpus"):
            self._cpus += Counter({min(cpus, _ONE): step})
        if cpus and (mem := scalars.get("mem")):
            ratio = Fraction(mem, cpus)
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
        self._stale = dict.fromkeys(self._asked)

    def request(self, framework: FrameworkRecord, role: str, entries: Sequence[Demand]) -> list[DemandStatus]:
        """Gives the allocator the demand, with whole shapes."""
        asked = {each.id: each.shape for each in entries if each.shape and not (each.growth or _is_whole(each.shape))}
        if asked:
            entries = [
                dataclasses.replace(each, shape=self._completed(asked[each.id], role)) if each.id in asked else each
                for each in entries
            ]
        statuses = self._cluster.allocator.request(framework.id, role, entries)
        if asked:
            self._asked.setdefault(framework, {})[role] = asked
        elif framework in self._asked:
            self._asked[framework].pop(role, None)
        return statuses

    def keep_roles(self, framework: FrameworkRecord, roles: Collection[str]) -> None:
        """Its demand in any other is gone."""
        if asked := {role: shapes for role, shapes in self._asked.pop(framework, {}).items() if role in roles}:
            self._asked[framework] = asked

    def refresh(self, most: int) -> None:
        """Brings about `most` waiting entries up to date with the agents and the limits."""
        while self._stale and most > 0:
            framework, _ = self._stale.popitem()
            for role, asked in self._asked.get(framework, {}).items():
                most -= len(asked)
                shapes = {entry_id: self._completed(shape, role) for entry_id, shape in asked.items()}
                outdated = self._cluster.allocator.reshape(framework.id, role, shapes)
                self._offers.rescind(outdated, "the default size of its tasks changed")

    def of_tasks(
        self, tasks: Sequence[Resources], role: str, agent: AgentSpec, available: Resources
    ) -> list[Resources | EvenhandError]:
        """Where `available` lacks the defaults, the tasks share what it has to spare. An empty size stays empty."""
        has, spare = agent.resources.flattened().scalars, available.flattened()
        for task in tasks:
            spare -= task if spare.contains(task) else Resources()
        sizes: list[Resources | EvenhandError] = list(tasks)
        for name in _LEAST:
            wanted = {
                index: self._default(name, size, role)
                for index, size in enumerate(sizes)
                if isinstance(size, Resources) and size.scalars and name in has and name not in size.scalars
            }
            left = spare.scalars.get(name, 0)
            part = min(Fraction(left, sum(wanted.values()) or 1), Fraction(1))
            for index, default in wanted.items():
                amount, size = max(int(default * part), min(default, _LEAST[name])), sizes[index]
                assert isinstance(size, Resources)
                if amount <= left:
                    sizes[index], left = size + Resources(scalars={name: amount}), left - amount
                else:
                    message = f"names no {name}, and the offers have too little left for the default"
                    sizes[index] = EvenhandError(ErrorCode.DOES_NOT_FIT, message, "resources")
        return sizes

    def _completed(self, size: Resources, role: str) -> Resources:
        for name in _LEAST:
            if name not in size.scalars:
                size += Resources(scalars={name: self._default(name, size, role)})
        return size

    def _default(self, name: str, size: Resources, role: str) -> int:
        """0 while no agent has the resource. A limit of 0 is left to refuse the task."""
        limits = [limit for each in lineage_of(role) if (limit := self._cluster.allocator.policy(each).limit).get(name)]
        if name == "cpus":
            amount = max(self._cpus, default=0)
        elif self._leanest is None:
            amount = 0
        else:
            ratio = min([self._leanest, *(Fraction(each["mem"], each["cpus"]) for each in limits if each.get("cpus"))])
            share = max(int(ratio * size.scalars.get("cpus", _ONE)), min(int(ratio * _ONE), _LEAST["mem"]), 1)
            amount = min(share - share % _ONE or share, MAX_THOUSANDTHS)
        return min([amount, *(each[name] for each in limits)])


def needs_defaults(size: Resources) -> bool:
    return bool(size.scalars) and not _is_whole(size)


def _is_whole(size: Resources) -> bool:
    scalars = size.scalars
    return "cpus" in scalars and "mem" in scalars
