"""Who may be evicted for one task, and the fewest and youngest of them that make room for it on one agent."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

from evenhand.allocator.bundles import EMPTY, Bundle
from evenhand.allocator.by_age import start_of
from evenhand.allocator.ledger import Ledger
from evenhand.allocator.ranking import Node
from evenhand.allocator.records import Agent, Allocation, Client, Entry, Role
from evenhand.allocator.shares import is_below
from evenhand.allocator.trial import Trial
from evenhand.allocator.vectors import Vector, excess, fits, fraction_covered, lane_max, lanes_of, overlap
from evenhand.model.holds import HoldCause

_STEPS_PER_CHANGE = 10
# How many tasks on other agents are considered when only a limit or a guarantee is in the way.
_FROM_ELSEWHERE = 256


class Outlook(Trial[Allocation]):
    """The books as they will be once the evictions under way are through. `steps` counts about a microsecond each."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._ranking = ledger.ranking
        self._held_changes: dict[Node[Client], Vector] = {}
        self.steps = 0

    def take(self, role: Role, agent: Agent, bundle: Bundle, preemptible: bool) -> None:
        super().take(role, agent, bundle, preemptible)
        self._change_held(role, bundle.total)

    def free_up(self, role: Role, agent: Agent, bundle: Bundle, preemptible: bool) -> None:
        super().free_up(role, agent, bundle, preemptible)
        self._change_held(role, -bundle.total)

    def held(self, node: Node[Client]) -> Vector:
        return node.held + self._held_changes.get(node, 0)

    def standing(self, node: Node[Client], more: Vector = 0) -> tuple[float, float]:
        """Its share with `more`, and its entitlement."""
        return self._ranking.shares.dominant(self.held(node) + more), self._ranking.entitlement(node)

    def _change_held(self, role: Role, amount: Vector) -> None:
        self.steps += _STEPS_PER_CHANGE
        for node in path_of(role):
            self._held_changes[node] = self._held_changes.get(node, 0) + amount


class Claim:
    """One task of `entry`. Each method leaves the outlook as it found it."""

    def __init__(self, ledger: Ledger, outlook: Outlook, entry: Entry, cause: HoldCause) -> None:
        assert entry.want.need is not None
        self._ledger = ledger
        self._outlook = outlook
        self._entry, self._need, self._role = entry, entry.want.need, entry.client.role
        self.cause = cause

    def may_take_from(self, victim: Role) -> bool:
        """As far as the claimant's standing goes."""
        if self.cause is HoldCause.GUARANTEE:
            return overlap(self._owed_against(victim), self._need.vector)
        own, other = _branches(self._role, victim)
        is_ahead = all(is_below(*reversed(self._outlook.standing(node))) for node in other)
        return bool(own) and is_ahead and not self.would_pass_entitlement(own)

    def would_pass_entitlement(self, nodes: Iterable[Node[Client]]) -> bool:
        return any(is_below(*reversed(self._outlook.standing(node, self._need.vector))) for node in nodes)

    def drawn_on(self, agent: Agent) -> Bundle | None:
        return self._ledger.codec.draw(self._free_on(agent), self._need, self._role.lineage)

    def shortfall(self, agent: Agent) -> Vector:
        """What the agent lacks for it, or else what its role is not allowed."""
        if (drawn := self.drawn_on(agent)) is not None:
            return drawn.vector - self._outlook.allowed(self._entry, drawn.vector)
        usable = self._free_on(agent).usable_by(self._role.lineage)
        return excess(self._need.vector, usable.total) or self._need.vector

    def is_served_on(self, agent: Agent) -> bool:
        """A task in a reservation meets no more of a guarantee, so evicting for it would never stop."""
        if (drawn := self.drawn_on(agent)) is None or self.shortfall(agent):
            return False
        return self.cause is not HoldCause.GUARANTEE or overlap(self._ledger.quota.claim(self._role), drawn.vector)

    def could_do_with(self, count: int, agent: Agent) -> bool:
        """False only if no `count` victims there would make room. Much quicker than finding them."""
        self._outlook.steps += len(agent.tasks) // 2
        largest = functools.reduce(lane_max, {task.bundle.total for task in agent.tasks if task.preemptible}, 0)
        return fits(self._need.vector, self._free_on(agent).total + count * largest)

    def victims_on(
        self, agent: Agent, is_eligible: Callable[[Allocation], bool], elsewhere: Iterable[Allocation] = ()
    ) -> list[Allocation] | None:
        """None if no eviction would do. `elsewhere` has tasks of any agent, youngest first."""
        outlook = self._outlook
        outlook.steps += len(agent.tasks)
        here = youngest_first(task for task in agent.tasks if task not in outlook.returned and is_eligible(task))
        if not fits(self._need.vector, self._free_on(agent).total + sum(task.bundle.total for task in here)):
            return None
        contested = lanes_of(self.shortfall(agent))
        if self.cause is HoldCause.GUARANTEE and self._has_its_guarantee_of(contested):
            return None
        victims: list[Allocation] = []
        self._gather(agent, here, victims, contested, lambda: self.drawn_on(agent) is not None)
        if self.drawn_on(agent) is not None and (gap := self.shortfall(agent)):
            others = (task for task in itertools.islice(elsewhere, _FROM_ELSEWHERE) if task not in outlook.returned)
            others = (task for task in others if is_eligible(task))
            here = youngest_first(dict.fromkeys([*here, *others]))
            contested |= lanes_of(gap)
            self._gather(agent, here, victims, contested, lambda: False)
        is_enough = not self.shortfall(agent)
        if is_enough:
            self._spare_the_needless(agent, victims)
            self._swap_for_younger(agent, here, victims, contested)
            is_enough = self.is_served_on(agent)
        for victim in victims:
            outlook.keep(victim)
        return victims if is_enough else None

    def _free_on(self, agent: Agent) -> Bundle:
        """In the outlook, room that is held for a large task is free. Only a guarantee may take it."""
        free = self._outlook.free_on(agent)
        for hold in agent.holds if self.cause is HoldCause.FAIR_SHARE else ():
            if hold.is_waiting and hold.entry is not self._entry:
                free = free - hold.kept if free.contains(hold.kept) else EMPTY
        return free

    def _gather(
        self,
        agent: Agent,
        candidates: Sequence[Allocation],
        victims: list[Allocation],
        contested: Vector,
        is_done: Callable[[], bool],
    ) -> None:
        """Takes whatever covers most of what is still short, which gives the fewest if one resource is."""
        left = [task for task in candidates if task not in self._outlook.returned]
        while (gap := self.shortfall(agent)) and not is_done():
            self._outlook.steps += len(left) // 4
            covers = {size: fraction_covered(gap, size) for size in {task.bundle.total for task in left}}
            self._outlook.steps += 3 * len(covers)
            if not (most := max(covers.values(), default=0)):
                return
            task = next(task for task in left if covers[task.bundle.total] == most)
            left.remove(task)
            if self._try_to_take(task, contested):
                victims.append(task)

    def _spare_the_needless(self, agent: Agent, victims: list[Allocation]) -> None:
        for victim in youngest_first(victims)[::-1] if len(victims) > 1 else ():
            self._outlook.keep(victim)
            if self.shortfall(agent):
                self._outlook.give_back(victim)
            else:
                victims.remove(victim)

    def _swap_for_younger(
        self, agent: Agent, candidates: Sequence[Allocation], victims: list[Allocation], contested: Vector
    ) -> None:
        outlook = self._outlook
        for old in youngest_first(victims)[::-1]:
            younger = [each for each in candidates if each.started_at > old.started_at and each not in outlook.returned]
            if not younger:
                return
            outlook.keep(old)
            gap, chosen = self.shortfall(agent), old
            for task in (task for task in younger if fits(gap, task.bundle.total)):
                if self._try_to_take(task, contested):
                    if not self.shortfall(agent):
                        chosen = task
                        break
                    outlook.keep(task)
            if chosen is old:
                outlook.give_back(old)
            victims[victims.index(old)] = chosen

    def _try_to_take(self, task: Allocation, contested: Vector) -> bool:
        self._outlook.give_back(task)
        role = task.client.role
        guarantors = (each for each in role.guarantors if each not in self._role.guarantors or role is self._role)
        is_harmless = not any(_is_harmed(guarantor, task.bundle.vector, contested) for guarantor in guarantors)
        if is_harmless and self.cause is HoldCause.FAIR_SHARE:
            is_harmless = not any(is_below(*self._outlook.standing(node)) for node in _branches(self._role, role)[1])
        if not is_harmless:
            self._outlook.keep(task)
        return is_harmless

    def _owed_against(self, victim: Role) -> Vector:
        """A guarantee that covers both is no better met for moving room between them."""
        return sum(each.owed - each.owed_below for each in self._role.guarantors if each not in victim.guarantors)

    def _has_its_guarantee_of(self, contested: Vector) -> bool:
        """A role that is short of its memory must not evict for CPUs of which it has all that it was promised."""
        guaranteed = lanes_of(sum(each.guarantee for each in self._role.guarantors))
        return bool(contested & guaranteed & ~lanes_of(self._ledger.quota.claim(self._role)))


def path_of(role: Role) -> list[Node[Client]]:
    """From its own frameworks' node up to, but without, the root."""
    path, node = [], role.group
    while node is not None and node.parent is not None:
        path.append(node)
        node = node.parent
    return path


def youngest_first(tasks: Iterable[Allocation]) -> list[Allocation]:
    """Of tasks that started together, the one that was booked last."""
    return sorted(tasks, key=start_of)[::-1]


def _branches(one: Role, other: Role) -> tuple[list[Node[Client]], list[Node[Client]]]:
    """The nodes of each below where their paths part. Only those gain or lose by a task that changes hands."""
    own, others = path_of(one), path_of(other)
    return [node for node in own if node not in others], [node for node in others if node not in own]


def _is_harmed(guarantor: Role, taken: Vector, contested: Vector) -> bool:
    """With `taken` already off its books.

    A role that is short only of a resource that it is not using up, and that nobody contests, may lose a task while it
    keeps its guarantee of what is contested. Otherwise a guarantee of much memory would shield any number of CPUs.
    """
    short = lanes_of(excess(guarantor.guarantee, guarantor.consumption)) & lanes_of(taken)
    was_short = lanes_of(excess(guarantor.guarantee, guarantor.consumption + taken))
    return bool(short) and bool(short & (contested | ~was_short) or not contested & lanes_of(guarantor.guarantee))
