"""A service's instances, with those that only wait set aside, so that a pass over it costs nothing for them."""

import heapq
import math
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from evenhand.frameworks.jobs.core.records import Instance, StepState

Group = OrderedDict[int, Instance]


class GroupKey(NamedTuple):
    """All that the service's decisions and its status read of an instance without a task."""

    version: int
    is_delayed: bool
    in_canary: bool
    before: int
    after: int
    was_running: bool
    state: StepState
    was_launched: bool


class Roster:
    """The busy instances, and groups of idle ones that are alike. Each must be woken whenever it is changed."""

    def __init__(self, instances: Iterable[Instance]) -> None:
        self.reset(instances)

    def reset(self, instances: Iterable[Instance]) -> None:
        """Makes them all busy."""
        self._busy = {instance.index: instance for instance in instances}
        self.groups: dict[GroupKey, Group] = {}
        self._idle: dict[int, GroupKey] = {}
        # Heaps of times and indexes. Those of instances that were woken are dropped as they come up.
        self._delays: list[tuple[float, int]] = []
        self._deadlines: list[tuple[float, int]] = []

    @property
    def busy_count(self) -> int:
        return len(self._busy)

    def busy(self) -> list[Instance]:
        """By index."""
        return [self._busy[index] for index in sorted(self._busy)]

    def tally(self) -> list[tuple[Instance, int]]:
        """By index, each busy instance and the first of each group, with how many it stands for."""
        firsts = ((next(iter(group.values())), len(group)) for group in self.groups.values())
        return sorted([*((each, 1) for each in self._busy.values()), *firsts], key=lambda each: each[0].index)

    def set_aside(self, instance: Instance, now: float, *, in_canary: bool) -> None:
        """Does nothing to one that has a task, or a place in the update's batch."""
        index, step, working = instance.index, instance.step, instance.working_step
        if instance.attempts or step is None or (working and (step.in_batch or step.surges)):
            return
        progress = (step.before, step.after, step.was_running, step.state, bool(step.timed))
        key = self._idle[index] = GroupKey(instance.version, instance.not_before > now, in_canary, *progress)
        if key not in self.groups:
            self.groups[key] = OrderedDict()
        self.groups[key][index] = self._busy.pop(index)
        if key.is_delayed:
            heapq.heappush(self._delays, (instance.not_before, index))
        if working:
            heapq.heappush(self._deadlines, (step.deadline, index))

    def wake(self, instance: Instance) -> None:
        if key := self._idle.pop(instance.index, None):
            self._busy[instance.index] = self.groups[key].pop(instance.index)
            if not self.groups[key]:
                del self.groups[key]

    def end_delays(self, now: float) -> float:
        """Wakes those whose delay is over. Returns when the next one is."""
        while self._delays:
            time, index = self._delays[0]
            if instance := self._idle_instance(index):
                if time > now:
                    return time
                self.wake(instance)
            heapq.heappop(self._delays)
        return math.inf

    def first_deadline(self) -> tuple[float, Instance] | None:
        while self._deadlines:
            time, index = self._deadlines[0]
            if (instance := self._idle_instance(index)) and (step := instance.working_step) and step.deadline == time:
                return time, instance
            heapq.heappop(self._deadlines)
        return None

    def _idle_instance(self, index: int) -> Instance | None:
        return self.groups[self._idle[index]][index] if index in self._idle else None
