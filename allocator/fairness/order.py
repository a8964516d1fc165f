"""The one order: who is served next, by the two-step rule of docs/reference/allocation.md.

The tree has a node per role, under it one *group* for the role's own work, under that a node per owner, and under that
a leaf per framework. Each node keeps its waiting children sorted by held share, and a change updates one path.
Levelled shares are brought up to date only when step 2 needs them.
"""

import itertools
import math
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Generic, TypeVar

from evenhand.allocator.fairness.levelling import LevelledSum, Part
from evenhand.allocator.fairness.shares import Shares, rounded
from evenhand.allocator.resources.vectors import Vector

# A node's tier is the best of its children's, and a better tier goes first whatever the shares.
OWED, WAITING, BORROWING, IDLE = 0, 1, 2, 3
# A node that has used this many steps more than its siblings has half its weight, and one with as many fewer double.
STEPS_PER_DOUBLING = 64

# Weights are summed as integers, so that the sums never drift.
_WEIGHT_UNIT = 10**9

_Client = TypeVar("_Client")


class Node(Generic[_Client]):
    __slots__ = (
        "active",
        "active_weight",
        "base_weight",
        "children",
        "client",
        "held",
        "key",
        "lead",
        "levels",
        "nested_children",
        "parent",
        "past_share",
        "place",
        "queue",
        "served",
        "sole_child",
        "sub_roles",
        "task_share",
        "tier",
        "wants",
        "weight",
        "weight_units",
    )

    def __init__(self, parent: "Node[_Client] | None", served: int, key: Hashable, client: _Client | None) -> None:
        self.parent = parent
        # What its usage is filed under, which outlives the node.
        self.key = key
        self.client = client
        # How far its past use is above its siblings', in steps. It scales `base_weight` to `weight`, and breaks ties.
        self.lead = 0
        # It is ranked as if it held `task_share` more, but not more than `past_share` on that account.
        self.past_share = self.task_share = 0.0
        self.weight = self.base_weight = 1.0
        self.weight_units = _WEIGHT_UNIT
        self.held: Vector = 0
        self.served = served
        self.tier = IDLE
        self.wants = False
        self.active = False
        self.active_weight = 0
        self.children: dict[Node[_Client], None] = {}
        # An only child has no rival, so `queue` is kept only while this is None.
        self.sole_child: Node[_Client] | None = None
        self.queue: list[tuple[int, float, int, int, Node[_Client]]] = []
        self.place: tuple[int, float, int, int, Node[_Client]] | None = None
        self.sub_roles = 0
        # Children with sub-roles. Without any, levelled and held shares are the same and step 2 changes nothing.
        self.nested_children = 0
        self.levels: _Levels[_Client] | None = None


class _Levels(Generic[_Client]):
    """The levelled standing of a node's children."""

    def __init__(self, node: Node[_Client], shares: Shares) -> None:
        self.stale = dict(node.children)
        self.parts: dict[Node[_Client], tuple[int, Part, Node[_Client]]] = {}
        self.queue: list[tuple[int, Part, Node[_Client]]] = []
        # Nothing ranks the root, so it needs no vector.
        self.sum = None if node.parent is None else LevelledSum(shares.fractions(0))

    def forget(self, child: Node[_Client]) -> None:
        if known := self.parts.pop(child, None):
            if known[0] != IDLE:
                del self.queue[bisect_left(self.queue, known)]
            if self.sum is not None:
                self.sum.remove(known[1])

    def record(self, child: Node[_Client], vector: list[float]) -> None:
        self.forget(child)
        self.parts[child] = known = (child.tier, Part.of(vector, child.weight, child.lead, child.served), child)
        if child.tier != IDLE:
            insort(self.queue, known)
        if self.sum is not None:
            self.sum.add(known[1])


class Order(Generic[_Client]):
    def __init__(self) -> None:
        # A node that was never served counts as served long ago, the older ones first.
        self._births = itertools.count(-(2**59))
        self.clock = 0
        self.root: Node[_Client] = Node(None, 0, None, None)
        self.shares = Shares()
        # Some node has become active or inactive, or a weight or a total has changed, since usage scaled the weights.
        self.needs_scaling = False
        self._outdated = False
        # The leaves that `call` has put before all others, with the tiers that they go back to.
        self._called: dict[Node[_Client], int] = {}

    def rescale(self, shares: Shares) -> None:
        """The cluster's totals changed. Many such changes cost one re-sort, at the next pick."""
        self.shares = shares
        self._outdated = self.needs_scaling = True

    def add_role(self, parent: Node[_Client], key: Hashable = None) -> Node[_Client]:
        self._count_sub_role(parent, 1)
        return self.add(parent, key)

    def add(self, parent: Node[_Client], key: Hashable = None, client: _Client | None = None) -> Node[_Client]:
        """A group, an owner, or with `client` a leaf."""
        node = Node(parent, next(self._births), key, client)
        parent.children[node] = None
        if len(parent.children) <= 2:
            self._sort_children(parent)
        return node

    def remove_role(self, node: Node[_Client]) -> None:
        assert node.parent is not None
        self._count_sub_role(node.parent, -1)
        self.remove(node)

    def remove(self, node: Node[_Client]) -> None:
        """Takes out a node that is idle, inactive and childless."""
        parent = node.parent
        assert parent is not None and node.tier == IDLE and not node.active and not node.children
        del parent.children[node]
        node.client = None
        if not parent.children:
            parent.levels = None
        elif parent.levels is not None:
            parent.levels.stale.pop(node, None)
            parent.levels.forget(node)
        if len(parent.children) <= 1:
            self._sort_children(parent)

    def set_weight(self, node: Node[_Client], weight: float) -> None:
        node.base_weight, self.needs_scaling = weight, True
        self.set_lead(node, node.lead, node.past_share, node.task_share)

    def set_lead(self, node: Node[_Client], lead: int, past_share: float, task_share: float) -> None:
        assert node.parent is not None
        weight = node.base_weight * 2 ** -max(-1, min(1, lead / STEPS_PER_DOUBLING))
        units = round(weight * _WEIGHT_UNIT)
        if node.active:
            node.parent.active_weight += units - node.weight_units
        node.lead, node.weight, node.weight_units = lead, weight, units
        node.past_share, node.task_share = past_share, task_share
        self.shift(node, 0)

    def set_tier(self, leaf: Node[_Client], tier: int) -> None:
        if leaf.tier < OWED:
            self._called[leaf] = tier
        elif leaf.tier != tier:
            node, leaf.tier = leaf, tier
            # Most leaves are only children for some levels, and this runs twice for each offer that is declined.
            while (parent := node.parent) is not None and parent.sole_child is node and parent.levels is None:
                node, parent.tier = parent, tier
            self.shift(node, 0)

    def call(self, leaf: Node[_Client], tier: int) -> None:
        """Gives an active leaf a tier below OWED until it is dismissed, so that `first` picks among those called."""
        self._called.setdefault(leaf, leaf.tier)
        if leaf.tier != tier:
            leaf.tier = tier
            self.shift(leaf, 0)

    def dismiss(self, leaf: Node[_Client]) -> None:
        leaf.tier = self._called.pop(leaf)
        self.shift(leaf, 0)

    def set_wants(self, leaf: Node[_Client], wants: bool) -> None:
        leaf.wants = wants
        self._update_activity(leaf)

    def serve(self, leaf: Node[_Client], amount: Vector) -> None:
        """A grant to a waiting leaf."""
        self.clock = clock = self.clock + 1
        node = leaf
        while (parent := node.parent) is not None:
            node.held += amount
            node.served = clock
            if parent.levels is not None:
                parent.levels.stale[node] = None
            if parent.sole_child is None:
                self._requeue(node, parent)
            node = parent

    def adjust(self, leaf: Node[_Client], amount: Vector) -> None:
        """Any other change to what a leaf holds; `amount` may be negated."""
        self.shift(leaf, amount)
        if not leaf.wants:
            self._update_activity(leaf)

    def shift(self, node: Node[_Client], amount: Vector) -> None:
        """Like `adjust`, but every entitlement stays as it is. It also files the path anew after any other change."""
        while (parent := node.parent) is not None:
            node.held += amount
            if parent.levels is not None:
                parent.levels.stale[node] = None
            if parent.sole_child is None:
                self._requeue(node, parent)
            else:
                parent.tier = node.tier
            node = parent

    def set_served(self, leaf: Node[_Client], served: Mapping[Node[_Client], int]) -> None:
        """Puts back when the nodes of a leaf's path were last served."""
        for node in path_of(leaf):
            node.served = served[node]
        self.shift(leaf, 0)

    def first(self) -> _Client | None:
        if self._outdated:
            self._sort_everything()
        node = self.root
        if node.tier == IDLE:
            return None
        entitlement = 1.0
        while node.nested_children:
            per_weight = entitlement * _WEIGHT_UNIT / node.active_weight
            if node.sole_child is not None:
                node = node.sole_child
            elif node.queue[0][1] < rounded(per_weight):
                node = node.queue[0][4]
            else:
                node = self._levels_of(node).queue[0][2]
            entitlement = per_weight * node.weight
        while node.client is None:
            node = node.sole_child or node.queue[0][4]
        return node.client

    def entitlement(self, node: Node[_Client]) -> float:
        """Zero for a node that neither holds nor wants anything."""
        entitlement = 1.0 if node.active else 0.0
        while entitlement and node.parent is not None:
            entitlement *= node.weight_units / node.parent.active_weight
            node = node.parent
        return entitlement

    def standing(self, node: Node[_Client]) -> float:
        """Among siblings, the lowest goes first by step 1."""
        return self._place_of(node)[1]

    def _requeue(self, node: Node[_Client], parent: Node[_Client]) -> None:
        queue, place = parent.queue, node.place
        if place is not None:
            del queue[0 if queue[0] is place else bisect_left(queue, place)]
            node.place = None
        if node.tier != IDLE:
            held = self.shares.dominant(node.held)
            share = rounded((held if held >= node.past_share else _ranked(node, held)) / node.weight)
            node.place = place = node.tier, share, node.lead, node.served, node
            if queue and place < queue[-1]:
                insort(queue, place)
            else:
                queue.append(place)
        parent.tier = queue[0][0] if queue else IDLE

    def _place_of(self, node: Node[_Client]) -> tuple[int, float, int, int, Node[_Client]]:
        share = _ranked(node, self.shares.dominant(node.held))
        return node.tier, rounded(share / node.weight), node.lead, node.served, node

    def _update_activity(self, node: Node[_Client]) -> None:
        active = node.wants or node.held != 0
        while active != node.active and (parent := node.parent) is not None:
            node.active, self.needs_scaling = active, True
            parent.active_weight += node.weight_units if active else -node.weight_units
            node, active = parent, parent.active_weight > 0

    def _levels_of(self, node: Node[_Client]) -> _Levels[_Client]:
        if node.levels is None:
            node.levels = _Levels(node, self.shares)
        levels = node.levels
        for child in levels.stale:
            vector = self._levelled(child) if child.sub_roles else self.shares.fractions(child.held)
            levels.record(child, [_ranked(child, each) for each in vector] if child.past_share else vector)
        levels.stale.clear()
        return levels

    def _levelled(self, node: Node[_Client]) -> list[float]:
        levels = self._levels_of(node)
        assert levels.sum is not None
        return levels.sum.vector(levels.queue[0][1] if levels.queue else None)

    def _count_sub_role(self, node: Node[_Client], change: int) -> None:
        was_nested = node.sub_roles > 0
        node.sub_roles += change
        if node.parent is not None:
            node.parent.nested_children += (node.sub_roles > 0) - was_nested

    def _sort_children(self, node: Node[_Client]) -> None:
        node.sole_child = next(iter(node.children)) if len(node.children) == 1 else None
        for child in node.children:
            child.place = None if child.tier == IDLE or node.sole_child else self._place_of(child)
        node.queue = sorted(child.place for child in node.children if child.place is not None)

    def _sort_everything(self) -> None:
        self._outdated = False
        nodes = [self.root]
        for node in nodes:
            node.levels = None
            if node.sole_child is not None:
                nodes.append(node.sole_child)
            elif node.children:
                self._sort_children(node)
                nodes.extend(node.children)


def _ranked(node: Node[_Client], share: float) -> float:
    return max(share, min(share + node.task_share, node.past_share))


def path_of(node: Node[_Client]) -> Iterator[Node[_Client]]:
    """From the node up to, but without, the root."""
    while node.parent is not None:
        yield node
        node = node.parent


class Rivals(Generic[_Client]):
    """Entitlements as they would be if only these nodes were active."""

    def __init__(self, nodes: Iterable[Node[_Client]]) -> None:
        # By parent.
        self._weights: dict[Node[_Client] | None, float] = {}
        for node in {each: None for leaf in nodes for each in path_of(leaf)}:
            self._weights[node.parent] = self._weights.get(node.parent, 0.0) + node.weight

    def entitlement(self, node: Node[_Client]) -> float:
        return math.prod(each.weight / self._weights[each.parent] for each in path_of(node))
