"""Who may be evicted for one task, and the fewest and youngest of them that make room for it on one agent."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from evenhand.allocator.fairness.order import Node, path_of
from evenhand.allocator.fairness.shares import is_below
from evenhand.allocator.resources import devices
from evenhand.allocator.resources.bundles import EMPTY, Bundle
from evenhand.allocator.resources.vectors import (
    Vector,
    excess,
    fits,
    fraction_covered,
    gpus_in,
    lane_max,
    lanes_of,
    overlap,
)
from evenhand.allocator.state.plan import Plan
from evenhand.allocator.state.records import Agent, Allocation, Client, Entry, Places, Role
from evenhand.model.gpus import WHOLE_GPU
from evenhand.model.holds import HoldCause

# How many tasks on other agents are considered when only a limit or a guarantee is in the way.
_FROM_ELSEWHERE = 256


@dataclass(frozen=True, slots=True)
class Choice:
    entry: Entry
    places: Places
    cause: HoldCause
    victims: list[Allocation]


class Claim:
    """One task of `entry`, which may not have what is `kept` on some agents. Each method leaves the plan as it was."""

    def __init__(self, plan: Plan, entry: Entry, cause: HoldCause, kept: Mapping[Agent, Bundle]) -> None:
        self._plan, self._ledger, self._over = plan, plan.ledger, plan.budget.over
        self._kept = kept
        self._entry, self._need, self._role = entry, entry.need, entry.client.role
        self.cause = cause

    def may_take_from(self, victim: Role) -> bool:
        """As far as the claimant's standing goes."""
        if self.cause is HoldCause.GUARANTEE:
            return overlap(self._owed_against(victim), self._need.vector)
        own, other = _branches(self._role, victim)
        is_ahead = all(is_below(*reversed(standing(self._plan, node))) for node in other)
        return bool(own) and is_ahead and not self.would_pass_entitlement(own)

    def would_pass_entitlement(self, nodes: Iterable[Node[Client]], tasks: int = 1) -> bool:
        return any(is_below(*reversed(standing(self._plan, node, self._need.vector * tasks))) for node in nodes)

    def drawn_on(self, agent: Agent) -> Bundle | None:
        return self._ledger.placer.draw(self._entry, agent, 1, self._free_on(agent))

    def shortfall(self, agent: Agent) -> Vector:
        """What the agent lacks for it, or else what its role is not allowed."""
        if (drawn := self.drawn_on(agent)) is not None:
            return self._ledger.placer.not_allowed(self._entry, drawn)
        usable = self._entry.usable(agent, self._free_on(agent))
        return excess(self._need.vector, usable.with_gpus_for_one_task().total) or self._need.vector

    def is_served_on(self, agent: Agent) -> bool:
        """A task in a reservation meets no more of a guarantee, so evicting for it would never stop."""
        if (drawn := self.drawn_on(agent)) is None or self.shortfall(agent):
            return False
        return self.cause is not HoldCause.GUARANTEE or overlap(self._ledger.quota.claim(self._role), drawn.vector)

    def could_do_with(self, count: int, agent: Agent) -> bool:
        """False only if no `count` victims there would make room. Much quicker than finding them."""
        largest = functools.reduce(lane_max, {task.bundle.total for task in agent.tasks if task.preemptible}, 0)
        return fits(self._need.vector, self._free_on(agent).total + count * largest)

    def victims_on(
        self, agent: Agent, is_eligible: Callable[[Allocation], bool], elsewhere: Iterable[Allocation] = ()
    ) -> list[Allocation] | None:
        """None if no eviction would do. `elsewhere` has tasks of any agent, youngest first."""
        plan = self._plan
        here = youngest_first(task for task in self._over(agent.tasks) if task not in plan.freed and is_eligible(task))
        if not fits(self._need.vector, self._free_on(agent).total + sum(task.bundle.total for task in here)):
            return None
        contested = lanes_of(self.shortfall(agent))
        if self.cause is HoldCause.GUARANTEE and self._has_its_guarantee_of(contested):
            return None
        victims: list[Allocation] = []
        self._gather(agent, here, victims, contested, useless := self._gpus_of_no_use(agent, here))
        if self.drawn_on(agent) is not None and (gap := self.shortfall(agent)):
            others = (task for task in itertools.islice(elsewhere, _FROM_ELSEWHERE) if task not in plan.freed)
            others = (task for task in others if is_eligible(task))
            here = youngest_first(dict.fromkeys([*here, *others]))
            contested |= lanes_of(gap)
            self._gather(agent, here, victims, contested, None)
        is_enough = not self.shortfall(agent)
        if is_enough:
            self._spare_the_needless(agent, victims)
            # A task on other devices cannot stand in for a victim, and trying them all would take long.
            here = [each for each in here if each.agent is not agent or not each.bundle.all_devices & useless]
            self._swap_for_younger(agent, here, victims, contested)
            is_enough = self.is_served_on(agent)
        for victim in victims:
            self._restore(victim)
        return [each for victim in victims for each in self._going_with(victim)] if is_enough else None

    def _gpus_of_no_use(self, agent: Agent, candidates: Sequence[Allocation]) -> devices.Mask:
        """All but those that the fewest victims would clear for it. `candidates` has the youngest first."""
        if not (need := self._need).gpus:
            return 0
        free = self._entry.usable(agent, self._free_on(agent)).all_devices
        freed = [self._entry.usable(agent, task.bundle) for task in candidates]
        useful = devices.cheapest_to_clear(free, [each.all_devices for each in freed], need.gpu_piece)
        is_shared = need.shares_a_gpu or any(0 < gpus_in(each.total) < WHOLE_GPU for each in freed)
        return ~devices.mask_of(useful[: need.gpus // need.gpu_piece] if is_shared else useful)

    def _going_with(self, task: Allocation) -> list[Allocation]:
        """A gang is taken whole or not at all."""
        return [each for each in task.together if each not in self._ledger.evicting]

    def _free(self, task: Allocation) -> None:
        for each in self._going_with(task):
            self._plan.free(each)

    def _restore(self, task: Allocation) -> None:
        for each in self._going_with(task):
            self._plan.restore(each)

    def _free_on(self, agent: Agent) -> Bundle:
        kept = self._kept.get(agent)
        return agent.free if kept is None else agent.free - kept if agent.free.contains(kept) else EMPTY

    def _gather(
        self,
        agent: Agent,
        candidates: Sequence[Allocation],
        victims: list[Allocation],
        contested: Vector,
        useless: devices.Mask | None,
    ) -> None:
        """Takes whatever covers most of what is still short, which gives the fewest if one resource is.

        With `useless` it only makes room on the agent, for which those GPUs do not count.
        """
        left = [task for task in candidates if task not in self._plan.freed]
        sizes = {task: task.bundle.without(useless or 0).total for task in left}
        while (gap := self.shortfall(agent)) and (useless is None or self.drawn_on(agent) is None):
            covers = {size: fraction_covered(gap, size) for size in {sizes[task] for task in self._over(left)}}
            if not (most := max(covers.values(), default=0)):
                return
            task = min((task for task in left if covers[sizes[task]] == most), key=lambda each: len(each.together))
            going = task.together
            left = [each for each in left if each not in going]
            if self._try_to_take(task, contested):
                victims.append(task)

    def _spare_the_needless(self, agent: Agent, victims: list[Allocation]) -> None:
        for victim in youngest_first(victims)[::-1] if len(victims) > 1 else ():
            self._restore(victim)
            if self.shortfall(agent):
                self._free(victim)
            else:
                victims.remove(victim)

    def _swap_for_younger(
        self, agent: Agent, candidates: Sequence[Allocation], victims: list[Allocation], contested: Vector
    ) -> None:
        plan = self._plan
        for old in youngest_first(victims)[::-1]:
            younger = [each for each in candidates if each.started_at > old.started_at and each not in plan.freed]
            if not younger:
                return
            self._restore(old)
            gap, chosen = self.shortfall(agent), old
            for task in (
                task for task in younger if fits(gap, task.bundle.total) and len(task.together) <= len(old.together)
            ):
                if self._try_to_take(task, contested):
                    if not self.shortfall(agent):
                        chosen = task
                        break
                    self._restore(task)
            if chosen is old:
                self._free(old)
            victims[victims.index(old)] = chosen

    def _try_to_take(self, task: Allocation, contested: Vector) -> bool:
        self._free(task)
        role, taken = task.client.role, sum([each.bundle.vector for each in self._going_with(task)])
        guarantors = (each for each in role.guarantors if each not in self._role.guarantors)
        harmed = [guarantor for guarantor in guarantors if _is_harmed(guarantor, taken, contested)]
        is_harmless = not harmed or (task.gang is not None and self._outranks_gang(harmed, taken, contested))
        if is_harmless and self.cause is HoldCause.FAIR_SHARE:
            is_harmless = not any(is_below(*standing(self._plan, node)) for node in _branches(self._role, role)[1])
        if not is_harmless:
            self._restore(task)
        return is_harmless

    def _outranks_gang(self, harmed: list[Role], taken: Vector, contested: Vector) -> bool:
        """A gang that passes a guarantee yields whole to what stays within one, so they cannot evict in turns."""
        claim = self._ledger.quota.claim(self._role)
        guaranteed = lanes_of(sum(each.guarantee for each in self._role.guarantors))
        is_within = self.cause is HoldCause.GUARANTEE and fits(self._entry.whole & guaranteed, claim)
        return is_within and all(
            excess(each.consumption + taken, each.guarantee) & contested & lanes_of(each.guarantee) for each in harmed
        )

    def _owed_against(self, victim: Role) -> Vector:
        """A guarantee that covers both is no better met for moving room between them."""
        return sum(each.owed - each.owed_below for each in self._role.guarantors if each not in victim.guarantors)

    def _has_its_guarantee_of(self, contested: Vector) -> bool:
        """A role that is short of its memory must not evict for CPUs of which it has all that it was promised."""
        guaranteed = lanes_of(sum(each.guarantee for each in self._role.guarantors))
        return bool(contested & guaranteed & ~lanes_of(self._ledger.quota.claim(self._role)))


def branch_of(role: Role) -> list[Node[Client]]:
    """From the node of its own work up to, but without, the root."""
    return list(path_of(role.group)) if role.group else []


def standing(plan: Plan, node: Node[Client], more: Vector = 0) -> tuple[float, float]:
    """Its share with `more`, and its entitlement."""
    order = plan.order
    return order.shares.dominant(node.held + more), order.entitlement(node)


def start_of(task: Allocation) -> float:
    return task.started_at


def youngest_first(tasks: Iterable[Allocation]) -> list[Allocation]:
    """Of tasks that started together, the one that was booked last."""
    return sorted(tasks, key=start_of)[::-1]


def _branches(one: Role, other: Role) -> tuple[list[Node[Client]], list[Node[Client]]]:
    """The nodes of each below where their paths part. Only those gain or lose by a task that changes hands."""
    own, others = branch_of(one), branch_of(other)
    return [node for node in own if node not in others], [node for node in others if node not in own]


def _is_harmed(guarantor: Role, taken: Vector, contested: Vector) -> bool:
    """With `taken` already off its books.

    A role that is short only of a resource that it is not using up, and that nobody contests, may lose a task while it
    keeps its guarantee of what is contested. Otherwise a guarantee of much memory would shield any number of CPUs.
    """
    short = lanes_of(excess(guarantor.guarantee, guarantor.consumption)) & lanes_of(taken)
    was_short = lanes_of(excess(guarantor.guarantee, guarantor.consumption + taken))
    return bool(short) and bool(short & (contested | ~was_short) or not contested & lanes_of(guarantor.guarantee))
