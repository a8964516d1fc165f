"""How near the allocator's expected starts come to the real ones, on the KTH log."""

from collections import Counter
from statistics import fmean

from benchmarks.measure import Figures, Run, expect, percentile
from benchmarks.scheduling import KTH, first_jobs
from evenhand.allocator import Allocator
from evenhand.model import ExpectedStart, ReasonKind, StartBasis
from evenhand.simulator.inputs import read_workload
from evenhand.simulator.simulation.frameworks import Framework
from evenhand.simulator.simulation.outcome import Attempt, Policy
from evenhand.simulator.simulation.run import simulate

# Answering an offer takes a moment, which an estimate leaves out.
_SLACK_SECONDS = 1.0


class _Asker:
    """Asks when a task will start, as its owner might a minute after submitting it."""

    after_seconds = 60.0

    def __init__(self) -> None:
        self.estimates: dict[Attempt, ExpectedStart] = {}
        self.counts = Counter[str]()

    def still_waits(self, attempt: Attempt, framework: Framework, allocator: Allocator) -> None:
        self.counts["waited"] += 1
        # An estimate is for an entry's next task only.
        for entry in allocator.open_entries(framework.framework_id):
            if entry.demand and framework.queues[entry.demand.id].attempts[0] is attempt:
                self.counts["asked"] += 1
                if expected := allocator.explainer(lambda _: ReasonKind.AGENT_AWAY).explain(entry).expected_start:
                    self.estimates[attempt] = expected
                return


def expected_starts(run: Run) -> Figures:
    with first_jobs(run, KTH) as log:
        workload, asker = read_workload(log, None, role_column="user"), _Asker()
    outcome = simulate(workload, Policy("benchmark"), watcher=asker)
    expect("tasks that never started", dict(outcome.never_started), {})
    expect("any task with an estimate", bool(asker.estimates), True)
    by_basis = {
        basis.value: _accuracy(estimates)
        for basis in StartBasis
        if (estimates := {attempt: each for attempt, each in asker.estimates.items() if each.basis is basis})
    }
    return {**asker.counts, **_accuracy(asker.estimates), **by_basis}


def _accuracy(estimates: dict[Attempt, ExpectedStart]) -> Figures:
    waits = [(attempt.waited, each.at - attempt.queued_at) for attempt, each in estimates.items()]
    errors = [abs(real - expected) for real, expected in waits]
    return {
        "estimated": len(waits),
        "median_wait_seconds": percentile([real for real, _ in waits], 50),
        "median_error_seconds": percentile(errors, 50),
        "p90_error_seconds": percentile(errors, 90),
        "within_twice_percent": 100 * fmean(real / 2 <= expected <= real * 2 for real, expected in waits),
        "no_later_percent": 100 * fmean(real <= expected + _SLACK_SECONDS for real, expected in waits),
    }
