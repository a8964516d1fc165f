"""Which agents pass which constraints. Entries with the same constraints share one answer."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from evenhand.allocator.placement.agent_sets import AgentSet
from evenhand.allocator.resources import devices
from evenhand.allocator.resources.vectors import Vector
from evenhand.model.agents import AgentSpec, agent_passes, constraint_values, passes, values_by_gpu
from evenhand.model.constraints import Constraint, ConstraintTest
from evenhand.model.gpus import GPU_ATTRIBUTES

_CACHED_MASKS = 1024


@dataclass(slots=True, eq=False)
class Selector:
    constraints: tuple[Constraint, ...]
    agents: AgentSet
    # How many those are.
    passing: int
    users: int = 0
    # By slot, the GPUs that fail on an agent that passes with others.
    barred: dict[int, devices.Mask] = field(default_factory=dict)
    # Kept by Misses.
    misses: dict[Vector, int] = field(default_factory=dict)


class Selectors:
    def __init__(self) -> None:
        self._selectors: dict[tuple[Constraint, ...], Selector] = {}
        self._slots_by_value: dict[str, dict[str, list[int]]] = {}
        self._everyone = 0
        # The values of each GPU, on the agents where they differ.
        self.mixed: dict[int, list[dict[str, str]]] = {}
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
            for slot in self.mixed if any(rule.key in GPU_ATTRIBUTES for rule in constraints) else ():
                self._bar(selector, slot)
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
        if mixed := values_by_gpu(spec):
            self.mixed[slot] = mixed
        for selector in self._selectors.values():
            if agent_passes(spec, selector.constraints) if mixed else passes(values, selector.constraints):
                selector.agents.add(slot)
                selector.passing += 1
                self._bar(selector, slot)

    def remove_agent(self, slot: int, spec: AgentSpec) -> None:
        for key, value in constraint_values(spec).items():
            by_value = self._slots_by_value[key]
            by_value[value].remove(slot)
            if not by_value[value]:
                del by_value[value]
            if not by_value:
                del self._slots_by_value[key]
        self._everyone ^= 1 << slot
        self.mixed.pop(slot, None)
        self._masks.clear()
        for selector in self._selectors.values():
            if selector.agents.has(slot):
                selector.agents.discard(slot)
                selector.passing -= 1
                selector.barred.pop(slot, None)

    def _bar(self, selector: Selector, slot: int) -> None:
        by_gpu = enumerate(self.mixed.get(slot, ()) if selector.agents.has(slot) else ())
        if failing := [index for index, values in by_gpu if not passes(values, selector.constraints)]:
            selector.barred[slot] = devices.mask_of(failing)

    def _mask_of(self, rule: Constraint) -> int:
        mask = self._mask_by_agents_values(rule)
        if rule.key not in GPU_ATTRIBUTES:
            return mask
        passing = (slot for slot, gpus in self.mixed.items() if any(rule.allows(each.get(rule.key)) for each in gpus))
        return mask & ~_mask(self.mixed) | _mask(passing)

    def _mask_by_agents_values(self, rule: Constraint) -> int:
        if rule.negated:
            return ~self._mask_by_agents_values(Constraint(rule.key, rule.test, rule.values))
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
