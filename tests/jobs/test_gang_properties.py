"""Whatever breaks, a gang never runs in part for longer than a kill takes, never runs twice at once, and ends."""

from collections import defaultdict

from hypothesis import Phase, event, settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule

from evenhand.agent.core import Exited
from evenhand.frameworks.jobs import JobSpec, JobState
from tests.jobs.fault_rules import Faults, jobs_is_up, picks
from tests.jobs.rig import Rig, cpus

GRACE = 5
NAMES = ("web", "rival")

gangs = st.fixed_dictionaries(
    {
        "command": st.sampled_from(["good", "stubborn", "exit 20 0", "exit 4 1"]),
        "instances": st.integers(1, 4),
        "per_agent": st.sampled_from([0, 2]),
        "retries": st.sampled_from([0, 2, 5]),
        "priority": st.sampled_from([0, 1]),
    }
)


class Gangs(Faults):
    @initialize(sizes=st.lists(st.integers(2, 3), min_size=2, max_size=3), first=gangs, second=gangs)
    def start(self, sizes, first, second):
        self.rig = Rig(*sizes)
        self.rig.on_start = self.check_start
        self.breaches, self.draining = [], set()
        self.attempts = defaultdict(list)
        for name, options in zip(NAMES, (first, second), strict=True):
            self.rig.apply(JobSpec(name, gang=True, resources=cpus(1), **options))

    def check_start(self, process):
        gang = process.launch.gang
        self.attempts[gang.gang_id].append(process)
        if any(each.launch.gang.gang_id != gang.gang_id for each in self.rig.processes(process.job)):
            self.breaches.append(f"{process.launch.task.id} started beside an earlier attempt")
        if gang.rank != process.index:
            self.breaches.append(f"instance {process.index} has the rank {gang.rank}")

    @rule(pick=picks)
    def finish_a_member(self, pick):
        if processes := [each for each in self.rig.processes() if not each.was_killed]:
            process = processes[pick % len(processes)]
            process.machine.end(process, Exited(exit_code=0))
            self.rig.settle()

    @invariant()
    def an_attempt_is_whole_or_being_stopped(self):
        assert not self.breaches
        self.rig.settle()
        for members in self.attempts.values():
            assert len({each.index for each in members}) == len(members)
            assert len({each.launch.task.env["EVENHAND_TASK_ATTEMPT"] for each in members}) == 1
            is_broken = any(each.was_killed or (each.ended and not each.has_finished) for each in members)
            if is_broken or len(members) < members[0].launch.gang.size:
                assert all(each.ended or each.was_killed for each in members)

    @jobs_is_up
    @invariant()
    def all_is_stored(self):
        self.rig.node.check_store()

    def check_the_end(self):
        rig = self.rig
        for agent in self.draining:
            rig.master.operations.activate_agent(agent)

        def let_all_finish():
            for process in [each for name in NAMES for each in rig.processes(name) if not each.was_killed]:
                rig.after(0, process.machine.end, process, Exited(exit_code=0))
            rig.settle()
            return all(rig.status(name).state.is_terminal for name in NAMES)

        for _ in range(200):
            if not let_all_finish():
                rig.advance(GRACE)
        for name in NAMES:
            self.check_outcome(name)
        assert not self.breaches
        assert not rig.master.core.cluster.allocator.framework_usage(rig.node.session.framework_id).used

    def check_outcome(self, name):
        status, job = self.rig.status(name), self.rig.job(name)
        attempts = [members for members in self.attempts.values() if members[0].job == name]
        event(f"{status.state.value} after {min(len(attempts), 3)} attempts or more")
        if status.state is JobState.FINISHED:
            assert sorted(each.index for each in attempts[-1] if each.has_finished) == list(range(status.instances))
        else:
            assert status.state is JobState.FAILED and status.first_cause is not None
            cause = job.instances[status.first_cause]
            assert cause.is_lost_too_often or len(attempts) >= cause.failures == job.spec.retries + 1


TestGangs = Gangs.TestCase
TestGangs.settings = settings(
    max_examples=max(60, settings().max_examples // 2), stateful_step_count=25, phases=[Phase.generate]
)
