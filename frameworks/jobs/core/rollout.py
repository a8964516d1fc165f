"""What a service runs: its versions, and how they stand in its latest update. Its keeper and updater both read this."""

import abc

from evenhand.frameworks.jobs.core.availability import Budget, is_counted, minimum_of
from evenhand.frameworks.jobs.core.job import Job, Shared
from evenhand.frameworks.jobs.core.records import NO_VERSION, Instance, JobRecord, Step, Update
from evenhand.frameworks.jobs.core.roster import Roster
from evenhand.frameworks.jobs.spec import JobSpec, UpdatePolicy, runs_the_same


class Rollout(Job, abc.ABC):
    def __init__(
        self, shared: Shared, record: JobRecord, specs: dict[int, JobSpec], instances: dict[int, Instance]
    ) -> None:
        super().__init__(shared, record, specs, instances)
        self.roster = Roster(instances.values())

    @property
    def update(self) -> Update:
        """A service is created by its first update."""
        assert self.record.update is not None
        return self.record.update

    @property
    def is_updating(self) -> bool:
        return self.update.outcome is None

    @property
    def is_paused(self) -> bool:
        return self.update.paused_at is not None

    @property
    def policy(self) -> UpdatePolicy:
        """An update goes by its own settings in both directions."""
        return (self.specs[self.update.to_version] if self.is_updating else self.spec).update

    @property
    def canary(self) -> set[int]:
        """Empty unless only these instances may start."""
        return set(self.policy.canary) if self.is_updating and self.update.in_canary else set()

    @property
    def clock(self) -> float:
        return self.update.clock(self.shared.now)

    def is_due(self, time: float, not_before: float = 0.0) -> bool:
        """For a time on the update's clock. Otherwise the service is woken when it is."""
        due_at = max(time + self.update.paused_for, not_before)
        if self.shared.now < due_at:
            self.wake_by(due_at)
        return self.shared.now >= due_at

    def is_overdue(self, deadline: float) -> bool:
        return not self.update.is_refused and self.is_due(deadline, self.shared.judge_from)

    def save(self, instance: Instance) -> None:
        super().save(instance)
        self.roster.wake(instance)

    def wake_all(self) -> None:
        """For a change of course, which may concern any instance."""
        self.roster.reset(self.instances.values())

    def steps(self) -> list[tuple[Instance, Step]]:
        """Those of the busy instances, in the order of the update's direction."""
        steps = [(instance, instance.step) for instance in self.roster.busy() if instance.step is not None]
        return steps[::-1] if self.update.backward else steps

    def tally(self) -> list[tuple[Instance, Step, int]]:
        """The same for all instances, where one stands for a number that rest."""
        steps = [(instance, instance.step, count) for instance, count in self.roster.tally() if instance.step]
        return steps[::-1] if self.update.backward else steps

    def target(self, step: Step) -> int:
        return step.before if self.update.backward else step.after

    def runs_the_same(self, version: int, other: int) -> bool:
        if NO_VERSION in (version, other):
            return version == other
        return runs_the_same(self.specs[version], self.specs[other])

    def assign(self, instance: Instance, version: int) -> None:
        """Tasks that will do for this version take its number, so that comparing numbers is enough from then on."""
        if not self.runs_the_same(instance.version, version):
            # Each version has its own history of flapping.
            instance.failures, instance.losses, instance.not_before, instance.failed_on = 0, 0, 0.0, []
            instance.message = "" if version else instance.message
        instance.version = version
        for attempt in instance.attempts:
            if self.runs_the_same(attempt.version, version):
                attempt.version = version
        self.save(instance)

    def minimum(self) -> int:
        if not self.is_updating:
            size = sum(count for instance, count in self.roster.tally() if instance.version != NO_VERSION)
            return minimum_of(self.policy.min_available, size=size, size_before=size, up=size)
        steps = self.tally()
        sizes = [
            sum(count for _, step, count in steps if step.before != NO_VERSION),
            sum(count for _, step, count in steps if step.after != NO_VERSION),
        ]
        size_before, size = reversed(sizes) if self.update.backward else sizes
        up = sum(count for instance, step, count in steps if step.was_running or is_counted(instance))
        return minimum_of(self.policy.min_available, size=size, size_before=size_before, up=up)

    def budget(self) -> Budget:
        return Budget(self.roster.busy(), self.minimum())
