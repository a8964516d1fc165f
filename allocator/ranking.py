"""Who is served next: the two-step rule of docs/reference/allocation.md, updated one path at a time.

The tree has a node per role, under it one *group* for the role's own frameworks, and under that a leaf per
framework. Each node keeps its waiting children sorted by held share. Levelled shares are brought up to date
only when step 2 needs them.
"""

import itertools
from bisect import bisect_left, insort
from typing import Generic, TypeVar

from evenhand.allocator.levelling import LevelledSum, Part
from evenhand.allocator.shares import Shares, rounded
from evenhand.allocator.vectors import Vector

# A node's tier is the best of its children's, and a better tier goes first whatever the shares.
OWED, WAITING, BORROWING, IDLE = 0, 1, 2, 3

# Weights are summed as integers, so that the sums never drift.
_WEIGHT_UNIT = 10**9

_Owner = TypeVar("_Owner")


class Node(Generic[_Owner]):
    __slots__ = (
        "active",
        "active_weight",
        "children",
        "held",
        "levels",
        "nested_children",
        "owner",
        "parent",
        "place",
        "queue",
        "served",
        "sole_child",
        "sub_roles",
        "tier",
        "wants",
        "weight",
        "weight_units",
    )

    def __init__(self, parent: "Node[_Owner] | None", served: int, owner: _Owner | None = None) -> None:
        self.parent = parent
        self.owner = owner
        self.weight = 1.0
        self.weight_units = _WEIGHT_UNIT
        self.held: Vector = 0
        self.served = served
        self.tier = IDLE
        self.wants = False
        self.active = False
        self.active_weight = 0
        self.children: dict[Node[_Owner], None] = {}
        # An only child has no rival, so `queue` is kept only while this is None.
        self.sole_child: Node[_Owner] | None = None
        self.queue: list[tuple[int, float, int, Node[_Owner]]] = []
        self.place: tuple[int, float, int, Node[_Owner]] | None = None
        self.sub_roles = 0
        # Children with sub-roles. Without any, levelled and held shares are the same and step 2 changes nothing.
        self.nested_children = 0
        self.levels: _Levels[_Owner] | None = None


class _Levels(Generic[_Owner]):
    """The levelled standing of a node's children."""

    def __init__(self, node: Node[_Owner], shares: Shares) -> None:
        self.stale = dict(node.children)
        self.parts: dict[Node[_Owner], tuple[int, Part, Node[_Owner]]] = {}
        self.queue: list[tuple[int, Part, Node[_Owner]]] = []
        # Nothing ranks the root, so it needs no vector.
        self.sum = None if node.parent is None else LevelledSum(shares.fractions(0))

    def forget(self, child: Node[_Owner]) -> None:
        if known := self.parts.pop(child, None):
            if known[0] != IDLE:
                del self.queue[bisect_left(self.queue, known)]
            if self.sum is not None:
                self.sum.remove(known[1])

    def record(self, child: Node[_Owner], vector: list[float]) -> None:
        self.forget(child)
        self.parts[child] = known = (child.tier, Part.of(vector, child.weight, child.served), child)
        if child.tier != IDLE:
            insort(self.queue, known)
        if self.sum is not None:
            self.sum.add(known[1])


class Ranking(Generic[_Owner]):
    def __init__(self) -> None:
        # A node that was never served counts as served long ago, the older ones first.
        self._births = itertools.count(-(2**59))
        self.clock = 0
        self.root: Node[_Owner] = Node(None, 0)
        self.shares = Shares()
        self._outdated = False

    def rescale(self, shares: Shares) -> None:
        """The cluster's totals changed. Many such changes cost one re-sort, at the next pick."""
        self.shares = shares
        self._outdated = True

    def add_role(self, parent: Node[_Owner]) -> Node[_Owner]:
        self._count_sub_role(parent, 1)
        return self._attach(parent, None)

    def add_group(self, role: Node[_Owner]) -> Node[_Owner]:
        return self._attach(role, None)

    def add_leaf(self, group: Node[_Owner], owner: _Owner) -> Node[_Owner]:
        return self._attach(group, owner)

    def remove_role(self, node: Node[_Owner]) -> None:
        assert node.parent is not None
        self._count_sub_role(node.parent, -1)
        self.remove(node)

    def remove(self, node: Node[_Owner]) -> None:
        """Takes out a node that is idle, inactive and childless."""
        parent = node.parent
        assert parent is not None and node.tier == IDLE and not node.active and not node.children
        del parent.children[node]
        node.owner = None
        if not parent.children:
            parent.levels = None
        elif parent.levels is not None:
            parent.levels.stale.pop(node, None)
            parent.levels.forget(node)
        if len(parent.children) <= 1:
            self._sort_children(parent)

    def set_weight(self, node: Node[_Owner], weight: float) -> None:
        assert node.parent is not None
        units = round(weight * _WEIGHT_UNIT)
        if node.active:
            node.parent.active_weight += units - node.weight_units
        node.weight, node.weight_units = weight, units
        self._update_path(node, 0, None)

    def set_tier(self, leaf: Node[_Owner], tier: int) -> None:
        if leaf.tier != tier:
            leaf.tier = tier
            self._update_path(leaf, 0, None)

    def set_wants(self, leaf: Node[_Owner], wants: bool) -> None:
        leaf.wants = wants
        self._update_activity(leaf)

    def serve(self, leaf: Node[_Owner], amount: Vector) -> None:
        """A grant to a waiting leaf."""
        self.clock += 1
        self._update_path(leaf, amount, self.clock)

    def adjust(self, leaf: Node[_Owner], amount: Vector) -> None:
        """Any other change to what a leaf holds; `amount` may be negated."""
        self._update_path(leaf, amount, None)
        if not leaf.wants:
            self._update_activity(leaf)

    def first(self) -> _Owner | None:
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
                node = node.queue[0][3]
            else:
                node = self._levels_of(node).queue[0][2]
            entitlement = per_weight * node.weight
        while node.owner is None:
            node = node.sole_child or node.queue[0][3]
        return node.owner

    def entitlement(self, node: Node[_Owner]) -> float:
        """Zero for a node that neither holds nor wants anything."""
        entitlement = 1.0 if node.active else 0.0
        while entitlement and node.parent is not None:
            entitlement *= node.weight_units / node.parent.active_weight
            node = node.parent
        return entitlement

    def standing(self, node: Node[_Owner]) -> float:
        """Among siblings, the lowest goes first by step 1."""
        return self._place_of(node)[1]

    def _update_path(self, node: Node[_Owner], amount: Vector, served: int | None) -> None:
        while (parent := node.parent) is not None:
            node.held += amount
            if served is not None:
                node.served = served
            if parent.levels is not None:
                parent.levels.stale[node] = None
            if parent.sole_child is not None:
                parent.tier = node.tier
            else:
                queue, place = parent.queue, node.place
                if place is not None:
                    del queue[0 if queue[0] is place else bisect_left(queue, place)]
                    node.place = None
                if node.tier != IDLE:
                    node.place = place = self._place_of(node)
                    if queue and place < queue[-1]:
                        insort(queue, place)
                    else:
                        queue.append(place)
                parent.tier = queue[0][0] if queue else IDLE
            node = parent

    def _place_of(self, node: Node[_Owner]) -> tuple[int, float, int, Node[_Owner]]:
        return node.tier, rounded(self.shares.dominant(node.held) / node.weight), node.served, node

    def _update_activity(self, node: Node[_Owner]) -> None:
        active = node.wants or node.held != 0
        while active != node.active and (parent := node.parent) is not None:
            node.active = active
            parent.active_weight += node.weight_units if active else -node.weight_units
            node, active = parent, parent.active_weight > 0

    def _levels_of(self, node: Node[_Owner]) -> _Levels[_Owner]:
        if node.levels is None:
            node.levels = _Levels(node, self.shares)
        levels = node.levels
        for child in levels.stale:
            levels.record(child, self._levelled(child) if child.sub_roles else self.shares.fractions(child.held))
        levels.stale.clear()
        return levels

    def _levelled(self, node: Node[_Owner]) -> list[float]:
        levels = self._levels_of(node)
        assert levels.sum is not None
        return levels.sum.vector(levels.queue[0][1] if levels.queue else None)

    def _attach(self, parent: Node[_Owner], owner: _Owner | None) -> Node[_Owner]:
        node = Node(parent, next(self._births), owner)
        parent.children[node] = None
        if len(parent.children) <= 2:
            self._sort_children(parent)
        return node

    def _count_sub_role(self, node: Node[_Owner], change: int) -> None:
        was_nested = node.sub_roles > 0
        node.sub_roles += change
        if node.parent is not None:
            node.parent.nested_children += (node.sub_roles > 0) - was_nested

    def _sort_children(self, node: Node[_Owner]) -> None:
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
