"""The incremental ranking picks what the two-step rule, worked out afresh in exact fractions, picks."""

import itertools
from dataclasses import dataclass
from fractions import Fraction
from random import Random

from hypothesis import given
from hypothesis import strategies as st

from evenhand.allocator.fairness.order import IDLE, OWED, WAITING
from evenhand.allocator.fairness.shares import Shares
from evenhand.allocator.state.ledger import Ledger
from evenhand.allocator.state.records import Framework
from evenhand.model import RolePolicy
from tests.allocator.depth import TIME_LIMIT, fewer_examples

pytestmark = TIME_LIMIT
# A path is a role's parts, then this for the role's own frameworks, then an owner, then a framework's name.
OWN = "."
SHIFTS = (64, 128, 192)


@dataclass
class Leaf:
    held: tuple = (0, 0, 0)
    wants: bool = False
    tier: int = IDLE


class LiteralRule:
    def __init__(self):
        self.total = (12, 12, 12)
        self.leaves, self.weights, self.served = {}, {}, {}

    def pick(self):
        path, entitlement = (), Fraction(1)
        while path not in self.leaves:
            if not (waiting := self.waiting(path)):
                return None
            active = [child for child in self.children(path) if any(x.wants or any(x.held) for x in self.under(child))]
            per_weight = entitlement / sum(map(self.weight, active))
            below = [child for child in waiting if self.level(child, self.held(child)) < per_weight]
            vector = self.held if below else self.levelled
            path = min((self.level(child, vector(child)), self.served[child], child) for child in below or waiting)[2]
            entitlement = per_weight * self.weight(path)
        return path

    def levelled(self, path):
        if OWN in path:
            return self.held(path)
        vectors = {child: self.levelled(child) for child in self.children(path)}
        levels = {child: self.level(child, vector) for child, vector in vectors.items()}
        lowest = min((levels[child] for child in self.waiting(path)), default=max(levels.values()))
        scales = {child: lowest / level if level > lowest else 1 for child, level in levels.items()}
        return [sum(vectors[child][index] * scales[child] for child in vectors) for index in range(3)]

    def waiting(self, path):
        tiers = {child: min(leaf.tier for leaf in self.under(child)) for child in self.children(path)}
        return [child for child, tier in tiers.items() if tier == min(tiers.values()) != IDLE]

    def level(self, path, vector):
        return max(Fraction(amount, total) for amount, total in zip(vector, self.total, strict=True)) / self.weight(
            path
        )

    def held(self, path):
        return [sum(amounts) for amounts in zip(*(leaf.held for leaf in self.under(path)), strict=True)]

    def weight(self, path):
        return self.weights.get(path, 1)

    def children(self, path):
        return {each[: len(path) + 1] for each in self.leaves if each[: len(path)] == path}

    def under(self, path):
        return [leaf for each, leaf in self.leaves.items() if each[: len(path)] == path]


def packed(amounts):
    return sum(amount << shift for amount, shift in zip(amounts, SHIFTS, strict=True))


def prefixes(path):
    return [path[:length] for length in range(1, len(path) + 1)]


class BothRankings:
    def __init__(self, random):
        self.random, self.rule, self.ranking = random, LiteralRule(), (ledger := Ledger(0)).order
        self.roles, self.clients = ledger.roles, {}
        self.births, self.clock = itertools.count(-(10**6)), itertools.count()
        self.rescale()

    def rescale(self):
        self.rule.total = tuple(self.random.choice((12, 30, 60, 100)) for _ in SHIFTS)
        self.ranking.rescale(Shares(packed(self.rule.total), SHIFTS))

    def add(self):
        role = self.random.choices("abc", k=self.random.randint(1, 3))
        path = (*role, OWN, self.random.choice("uuv"), self.random.choice("fg"))
        if path not in self.clients:
            self.clients[path] = self.roles.client(
                self.roles.subscription(Framework(path[-1]), "/".join(role)), path[-2], 0
            )
            self.rule.leaves[path] = Leaf()
            for each in prefixes(path):
                self.rule.served.setdefault(each, next(self.births))
            self.set_standing(path, True, WAITING)

    def remove(self, path):
        self.set_standing(path, False, IDLE)
        self.hold(path, (0, 0, 0), self.ranking.adjust)
        self.roles.remove_if_unused(self.clients.pop(path), 0)
        del self.rule.leaves[path]
        for each in prefixes(path):
            if not self.rule.under(each):
                del self.rule.served[each]
                if self.rule.weights.pop(each, None):
                    self.roles.set_policy("/".join(each), None)

    def set_standing(self, path, wants, tier):
        leaf = self.rule.leaves[path]
        leaf.wants, leaf.tier = wants, tier
        self.ranking.set_wants(self.clients[path].node, wants)
        self.ranking.set_tier(self.clients[path].node, tier)

    def hold(self, path, held, tell):
        leaf = self.rule.leaves[path]
        tell(self.clients[path].node, packed(held) - packed(leaf.held))
        leaf.held = held

    def change_something(self):
        random, roll = self.random, self.random.random()
        if roll < 0.15 or not self.clients:
            return self.add()
        path = random.choice(list(self.clients))
        if roll < 0.45:
            tier = random.choice((WAITING,) * 8 + (IDLE,) * 4 + (OWED,))
            self.set_standing(path, tier != IDLE or random.random() < 0.5, tier)
        elif roll < 0.75:
            self.hold(path, tuple(random.choice((0, 0, 1, 6, 20)) for _ in SHIFTS), self.ranking.adjust)
        elif roll < 0.87:
            role = random.choice(prefixes(path[:-3]))
            self.rule.weights[role] = weight = random.choice((Fraction(1, 10), Fraction(1, 2), 1, 2, 3))
            self.roles.set_policy("/".join(role), RolePolicy(float(weight)))
        elif roll < 0.97:
            self.remove(path)
        else:
            self.rescale()

    def serve_first(self):
        path = self.rule.pick()
        assert self.ranking.first() is self.clients.get(path)
        if path is not None:
            held = tuple(amount + self.random.choice((0, 1, 3)) for amount in self.rule.leaves[path].held)
            self.hold(path, held, self.ranking.serve)
            self.rule.served |= dict.fromkeys(prefixes(path), next(self.clock))
            if self.rule.leaves[path].tier == OWED and self.random.random() < 0.5:
                self.set_standing(path, True, WAITING)


@fewer_examples(2)
@given(st.integers(0, 2**32), st.integers(2, 12))
def test_the_fast_ranking_agrees_with_the_literal_rule_pick_by_pick(seed, leaves):
    both = BothRankings(Random(seed))
    for _ in range(leaves):
        both.add()
    for _ in range(100):
        for _ in range(both.random.choice((0, 0, 1, 3))):
            both.change_something()
        both.serve_first()
