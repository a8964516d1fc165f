"""The faults that the stateful tests of jobs have in common."""

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from evenhand.agent.core import Exited
from evenhand.agent.core.events import SupervisorLost

picks = st.integers(0, 100)
jobs_is_up = precondition(lambda self: self.rig.node.scheduler is not None)


class Faults(RuleBasedStateMachine):
    """A subclass sets `rig`, whose job "web" has its tasks broken, and the set `draining`. It has `check_the_end`."""

    is_disturbed = was_drained = False

    @rule(seconds=st.sampled_from([0.5, 1, 3, 7, 30]))
    def wait(self, seconds):
        self.rig.advance(seconds)

    @rule(pick=picks, how=st.sampled_from(["exit", "fall ill", "be lost"]))
    def break_a_task(self, pick, how):
        if processes := self.rig.processes():
            process = processes[pick % len(processes)]
            if how == "exit":
                process.machine.end(process, Exited(exit_code=1))
            elif how == "be lost":
                process.machine.end(process, SupervisorLost("it was killed"))
            else:
                process.machine.judge(process, False)
            self.rig.settle()

    @jobs_is_up
    @rule(moment=st.sampled_from(["now", "store", "act"]))
    def crash_jobs(self, moment):
        if moment == "now":
            self.rig.node.crash()
        else:
            self.rig.node.crash_at = moment

    @precondition(lambda self: self.rig.node.scheduler is None)
    @rule()
    def start_jobs(self):
        self.rig.restart_jobs()

    @rule(seconds=st.sampled_from([-3600, 3600]))
    def step_the_clock(self, seconds):
        self.rig.node.clocks.step += seconds
        self.rig.settle()

    @rule()
    def restart_master(self):
        self.rig.restart_master()

    @rule(pick=picks)
    def drain_or_activate(self, pick):
        agent = self.rig.machines[pick % len(self.rig.machines)].spec.id
        self.draining ^= {agent}
        self.was_drained = True
        if agent in self.draining:
            self.rig.master.operations.drain_agent(agent, 40)
        else:
            self.rig.master.operations.activate_agent(agent)
        self.rig.settle()

    @rule(pick=picks, seconds=st.sampled_from([3, 90]))
    def cut_off_an_agent(self, pick, seconds):
        """The master's word on its tasks is out of date meanwhile, which no updater can make up for."""
        machine = self.rig.machines[pick % len(self.rig.machines)]
        self.is_disturbed = True
        machine.disconnect()
        self.rig.advance(seconds)
        machine.connect()
        if self.rig.node.scheduler is None:
            self.rig.restart_jobs()
        self.rig.settle()
        self.is_disturbed = False

    def teardown(self):
        """Leaves the jobs framework up for good before the last checks."""
        if not hasattr(self, "rig"):
            return
        self.rig.node.crash_at = None
        if self.rig.node.scheduler is None:
            self.rig.restart_jobs()
        self.check_the_end()
