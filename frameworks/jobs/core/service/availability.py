"""How many of a service's instances must stay available, and which tasks may therefore be stopped."""

from collections.abc import Collection

from evenhand.frameworks.jobs.core.records import Attempt, Instance
from evenhand.frameworks.jobs.spec import stated_minimum


def minimum_of(min_available: int | str | None, *, size: int, size_before: int, up: int) -> int:
    """`up` counts the instances that are available, or were when the update began.

    Those that were never up must not hold an update up. So they are left out of "all but one", and out of a part as
    far as the service has grown. A count stands as it is.
    """
    absent = max(0, size - up)
    if min_available is None:
        return max(0, size - absent - 1)
    promised = stated_minimum(min_available, min(size, size_before))
    return min(size, max(stated_minimum(min_available, size) - absent, promised))


def is_counted(instance: Instance) -> bool:
    """A new task is not relied on until it has passed its watch."""
    step = instance.working_step
    if step is None or step.passed:
        return instance.is_available
    return any(attempt.is_available and attempt.version != instance.version for attempt in instance.attempts)


class Budget:
    """The instances that count as available, against the minimum. It is good until the next event."""

    def __init__(self, instances: Collection[Instance], minimum: int) -> None:
        self.minimum = minimum
        self._counted = {instance.index for instance in instances if is_counted(instance)}

    @property
    def counted(self) -> int:
        return len(self._counted)

    def can_spare(self, instance: Instance) -> bool:
        return len(self._counted) - (instance.index in self._counted) >= self.minimum

    def may_stop(self, instance: Instance, attempt: Attempt) -> bool:
        stays_up = any(other.is_available for other in instance.attempts if other is not attempt)
        return not attempt.may_be_serving or stays_up or self.can_spare(instance)

    def write_off(self, instance: Instance) -> None:
        self._counted.discard(instance.index)

    def recount(self, instance: Instance) -> None:
        """After one of its tasks was stopped."""
        if not is_counted(instance):
            self.write_off(instance)
