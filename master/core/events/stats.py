"""Running totals for the metrics, since this master began to lead."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

from evenhand.allocator import HoldOutcome
from evenhand.model.holds import HoldCause
from evenhand.model.tasks import TaskState

MOST_EVICTED_ROLES = 500


class Histogram:
    """Counts of values: one for each upper bound, and a last for what is above them all. They are not cumulative."""

    def __init__(self, *bounds: float) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


@dataclass(slots=True)
class Stats:
    # By outcome: "abandoned" is by a framework that left, and "expired" is taken back for want of an answer.
    offers: dict[str, int] = field(
        default_factory=lambda: dict.fromkeys(("accepted", "declined", "rescinded", "expired", "abandoned"), 0)
    )
    ended_tasks: Counter[TaskState] = field(default_factory=Counter)
    holds_begun: Counter[HoldCause] = field(default_factory=Counter)
    holds_ended: Counter[HoldOutcome] = field(default_factory=Counter)
    # Tasks that were told to make way.
    evictions: Counter[HoldCause] = field(default_factory=Counter)
    # The same by their role. Users can invent roles, so only the first few get a count.
    evictions_by_role: dict[str, Counter[HoldCause]] = field(default_factory=dict)
    # Agents that joined a shard, left one, or passed from one to another.
    shard_moves: int = 0
    # The time spent in one allocation cycle, without that of other work between its slices.
    cycle_seconds: Histogram = field(
        default_factory=lambda: Histogram(0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3)
    )
    # From a request to the framework's next offer.
    offer_wait_seconds: Histogram = field(
        default_factory=lambda: Histogram(0.001, 0.01, 0.1, 1, 10, 60, 600, 3600, 6 * 3600)
    )

    def count_evictions(self, cause: HoldCause, role: str, tasks: int) -> None:
        self.evictions[cause] += tasks
        if role in self.evictions_by_role or len(self.evictions_by_role) < MOST_EVICTED_ROLES:
            self.evictions_by_role.setdefault(role, Counter())[cause] += tasks
