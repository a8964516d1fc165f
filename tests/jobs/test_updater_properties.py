"""Whatever is applied, asked and broken, no kill takes a service below its minimum, and every update ends."""

import math
from fractions import Fraction

from hypothesis import Phase, event, settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule

from evenhand.frameworks.jobs import UpdateState
from evenhand.model import Constraint, ErrorCode, EvenhandError, Resources, TaskReason
from tests.jobs.fault_rules import Faults, jobs_is_up
from tests.jobs.rig import CHECK, Rig, cpus, service

MOST_INSTANCES, WATCH, DEADLINE, GRACE, LONGEST_DELAY = 6, 5, 20, 5, 300
# In each direction, an instance can stall, wait for room, be launched three times and be watched.
LONGEST_UPDATE = 2 * MOST_INSTANCES * (9 * (DEADLINE + GRACE) + 3 * WATCH)

policies = st.fixed_dictionaries(
    {
        "batch_size": st.integers(1, 3),
        "watch_seconds": st.just(WATCH),
        "start_deadline_seconds": st.just(DEADLINE),
        "min_available": st.sampled_from([None, None, 1, 2, 3, "50%", "80%", "100%"]),
        "surge": st.sampled_from([0, 0, 1, 2]),
        "max_failures": st.sampled_from([0, 0, 1, 5]),
        "rollback": st.sampled_from([True, True, False]),
        "fail_pending": st.sampled_from([False, False, True]),
        "canary": st.sampled_from([(), (), (0,)]),
    }
)
versions = st.builds(
    service,
    st.sampled_from(["good 1", "good 2", "good 3", "stubborn", "sick", "exit 0.5 1", "exit 3 1", "exit 12 0"]),
    st.sampled_from([4, 4, 4, 1, 2, 3, 5, MOST_INSTANCES]),
    update=policies,
    resources=st.sampled_from([cpus(1), cpus(1), cpus(2), cpus(0.5), Resources.of(cpus=1), Resources.of(cpus=0.5)]),
    health=st.sampled_from([CHECK, CHECK, None]),
    time_limit_seconds=st.sampled_from([0, 0, 0, 0, 4, 23]),
    ports=st.sampled_from([0, 1]),
    max_per_agent=st.sampled_from([0, 0, 0, 2]),
    constraints=st.sampled_from([(), (), (), (Constraint.parse("rack=other"),)]),
)


def promised(policy, sizes, serving):
    """The least that the docs promise, for an update between these sizes that finds so many instances serving."""
    size = min(sizes)
    if policy.min_available is None:
        return min(size, serving) - 1
    if isinstance(policy.min_available, int):
        return min(size, policy.min_available)
    return math.ceil(Fraction(int(policy.min_available[:-1]), 100) * size)


class Updates(Faults):
    @initialize(sizes=st.lists(st.integers(2, 5), min_size=2, max_size=3), rival=st.booleans(), spec=versions)
    def start(self, sizes, rival, spec):
        self.rig = Rig(*sizes)
        self.rig.on_kill, self.rig.on_start = self.check_kill, self.check_start
        self.minimum, self.breaches, self.draining = 0, [], set()
        self.rig.roll_out(service("good 0", 4, update={"watch_seconds": WATCH}))
        self.undo = None
        if rival:
            self.rig.add_rival()
        self.apply(spec)

    def check_kill(self, process, served):
        """A drain's deadline and the return of a task that was given up are not the updater's doing."""
        rig, agent = self.rig, process.machine.spec.id
        record = rig.master.core.cluster.tasks.get(process.launch.launch_id)
        is_ours = not (record and record.kill and record.kill.reason is TaskReason.AGENT_DRAINED)
        stays_up = any(other.serves and other.index == process.index for other in rig.processes())
        if served and is_ours and not stays_up and not self.is_disturbed:
            event("a serving instance was stopped")
            # One that has reached its time limit counts as if it had not been up when the update began.
            if rig.serving() < self.present_minimum() - len({each.index for each in rig.timeouts}):
                self.breaches.append(f"killing {process.index} on {agent} left {rig.serving()} of {self.minimum}")

    def present_minimum(self):
        """Once an update has been undone, the settings are those of the version that it returned to."""
        if (
            self.rig.node.scheduler is None
            or (job := self.rig.job()).updater.is_updating
            or not job.updater.update.backward
        ):
            return self.minimum
        return min(self.minimum, promised(job.spec.update, [job.spec.instances], job.spec.instances))

    def check_start(self, process):
        """Tasks that were told to stop, or were given up with their agent, do not count."""
        rig = self.rig
        if rig.node.scheduler is None or self.is_disturbed:
            return
        job, agent = rig.job(), process.machine.spec.id
        alive = [each for each in rig.processes() if not each.was_killed]
        here = sum(each.machine is process.machine for each in alive)
        if 0 < job.spec.max_per_agent < here and not process.launch.task.replaces:
            self.breaches.append(f"starting {process.index} put too many on {agent}")
        surging = sum(bool(each.working_step and each.step.surges) for each in job.instances.values())
        if surging > job.updater.policy.surge:
            self.breaches.append(f"{surging} instances surge, of {job.updater.policy.surge}")
        twins = [each for each in alive if each.index == process.index and each.serves]
        if len(twins) > 2 and not (self.was_drained or job.spec.max_per_agent):
            self.breaches.append(f"instance {process.index} is served three times, and is not moving")

    @jobs_is_up
    @rule(spec=versions)
    def apply(self, spec):
        rig, self.latest = self.rig, spec
        if not rig.status().update.state.is_terminal:
            self.let_it_end()
        rig.timeouts.clear()
        sizes = (spec.instances, sum(each.version != 0 for each in rig.job().instances.values()))
        minimum, self.minimum = self.minimum, promised(spec.update, sizes, rig.serving())
        try:
            changed = rig.apply(spec).changed
        except EvenhandError as error:
            assert error.field == "update.min_available" and not spec.update.surge
            assert spec.update.min_available is not None
            changed = False
        self.minimum, self.undo = (self.minimum, (spec.update, sizes)) if changed else (minimum, self.undo)

    @jobs_is_up
    @rule()
    def apply_again(self):
        self.apply(self.latest)

    @jobs_is_up
    @rule(action=st.sampled_from(["pause", "resume", "abort", "rollback"]))
    def control(self, action):
        minimum = self.minimum
        if action == "rollback":
            if self.undo is None:
                return
            if self.rig.status().update.state.is_terminal:
                self.minimum = promised(*self.undo, self.rig.serving())
        try:
            self.rig.control(action)
        except EvenhandError as error:
            assert error.code is ErrorCode.CONFLICT and self.rig.status().update.state.is_terminal
            self.minimum = minimum

    @rule()
    def add_room(self):
        if len(self.rig.machines) < 5:
            self.rig.add_machine(3)
            self.rig.settle()

    @invariant()
    def the_minimum_held(self):
        assert not self.breaches

    @jobs_is_up
    @invariant()
    def all_is_stored(self):
        self.rig.node.check_store()
        self.rig.node.check_rosters()

    def check_convergence(self):
        """With room and no faults, each instance comes to run its version once, within the most per agent."""
        rig, job = self.rig, self.rig.job()
        assigned = {index: job.specs[each.version] for index, each in job.instances.items() if each.version}
        if not all(spec.command.startswith(("good", "stubborn")) for spec in assigned.values()):
            return
        for _ in range(MOST_INSTANCES // 2):
            rig.add_machine(4)
        wanted, most = [(index, spec.command) for index, spec in assigned.items()], job.spec.max_per_agent

        def has_converged():
            running = [(process.index, process.command) for process in rig.processes()]
            is_spread = not most or all(count <= most for count in rig.per_agent().values())
            # Under a short limit, one or another may always be starting.
            is_serving = all(each.serves or each.launch.task.time_limit_seconds for each in rig.processes())
            return running == wanted and is_serving and is_spread

        rig.run_until(has_converged, LONGEST_DELAY + DEADLINE + 2 * GRACE)
        event("it converged")

    def let_it_end(self):
        rig = self.rig
        rig.node.crash_at = None
        for _ in range(2):
            if rig.status().update.state is UpdateState.PAUSED:
                rig.control("resume")
            rig.run_until(
                lambda: rig.status().update.state.name not in ("ROLLING_FORWARD", "ROLLING_BACK"), LONGEST_UPDATE
            )
        assert rig.status().update.state.is_terminal
        event(rig.status().update.state.value)

    def check_the_end(self):
        rig = self.rig
        self.let_it_end()
        rig.advance(2 * GRACE)
        if rig.rival is None:
            self.check_convergence()
        rig.node.check_store()
        assert not self.breaches
        known = {attempt.task_id for each in rig.job().instances.values() for attempt in each.attempts}
        assert {process.launch.task.id for process in rig.processes()} <= known
        self.is_disturbed = True
        rig.control("kill")
        rig.run_until(lambda: rig.status().state.is_terminal, 2 * GRACE)
        assert not rig.processes()
        assert not rig.master.core.cluster.allocator.framework_usage(rig.node.session.framework_id).used


TestUpdates = Updates.TestCase
TestUpdates.settings = settings(
    max_examples=max(60, settings().max_examples // 2), stateful_step_count=25, phases=[Phase.generate]
)
