"""Which agents pass which constraints. Entries with the same constraints share one answer."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from evenhand.allocator.placement.agent_sets import AgentSet
from evenhand.allocator.resources.vectors import Vector
from evenhand.model.agents import AgentSpec, constraint_values, passes
from evenhand.model.constraints import Constraint, ConstraintTest

_CACHED_MASKS = 1024


@dataclass(slots=True, eq=False)
class Selector:
    constraints: tuple[Constraint, ...]
    agents: AgentSet
    # How many those are.
    passing: int
    users: int = 0
    # Kept by Misses.
    misses: dict[Vector, int] = field(default_factory=dict)


class Selectors:
    def __init__(self) -> None:
        self._selectors: dict[tuple[Constraint, ...], Selector] = {}
        self._slots_by_value: dict[str, dict[str, list[int]]] = {}
        self._everyone = 0
        # Whole-cluster bit masks, good until an agent joins or leaves.
        self._masks: dict[Constraint, int] = {}

    def acquire(self, constraints: tuple[Constraint, ...]) -> Selector:
        selector = self._selectors.get(constraints)
        if selector is None:
            mask = self._everyone
            for constraint in constraints:
                mask &= self._mask_of(constraint)
            selector = Selector(constraints, AgentSet.from_mask(mask), mask.bit_count())
            self._selectors[constraints] = selector
        selector.users += 1
        return selector

    def release(self, selector: Selector) -> None:
        selector.users -= 1
        if not selector.users:
            del self._selectors[selector.constraints]

    def failures(self, constraints: Iterable[Constraint], slot: int | None) -> dict[Constraint, int]:
        """How many agents each is the first to rule out, of all or of the one in `slot`."""
        left, failures = self._everyone if slot is None else 1 << slot, {}
        for rule in constraints:
            if failing := left & ~self._mask_of(rule):
                failures[rule] = failing.bit_count()
                left ^= failing
        return failures

    def add_agent(self, slot: int, spec: AgentSpec) -> None:
        values = constraint_values(spec)
        for key, value in values.items():
            self._slots_by_value.setdefault(key, {}).setdefault(value, []).append(slot)
        self._everyone |= 1 << slot
        self._masks.clear()
        for selector in self._selectors.values():
            if passes(values, selector.constraints):
                selector.agents.add(slot)
                selector.passing += 1

    def remove_agent(self, slot: int, spec: AgentSpec) -> None:
        for key, value in constraint_values(spec).items():
            by_value = self._slots_by_value[key]
            by_value[value].remove(slot)
            if not by_value[value]:
                del by_value[value]
            if not by_value:
                del self._slots_by_value[key]
        self._everyone ^= 1 << slot
        self._masks.clear()
        for selector in self._selectors.values():
            if selector.agents.has(slot):
                selector.agents.discard(slot)
                selector.passing -= 1

    def _mask_of(self, rule: Constraint) -> int:
        if rule.negated:
            return ~self._mask_of(Constraint(rule.key, rule.test, rule.values))
        mask = self._masks.pop(rule, None)
        if mask is None:
            by_value = self._slots_by_value.get(rule.key, {})
            listed = rule.test in (ConstraintTest.EQUALS, ConstraintTest.ONE_OF)
            values = rule.values if listed else filter(rule.allows, by_value)
            mask = _mask(slot for value in values for slot in by_value.get(value, ()))
        self._masks[rule] = mask
        if len(self._masks) > _CACHED_MASKS:
            del self._masks[next(iter(self._masks))]
        return mask


def _mask(slots: Iterable[int]) -> int:
    listed = list(slots)
    data = bytearray(max(listed, default=0) // 8 + 1)
    for slot in listed:
        data[slot >> 3] |= 1 << (slot & 7)
    return int.from_bytes(data, "little")
