"""What the core stores, and what a core made from that does."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand.agent.core import (
    AdoptProcess,
    AgentCore,
    Connected,
    Disconnect,
    Exited,
    KillProcess,
    MachineRestarted,
    NeverStarted,
    ProcessEnded,
    ProcessStarted,
    Resume,
    StartProcess,
    Stored,
    StoreEffect,
    StoreTerm,
)
from evenhand.model import AgentSpec, ErrorCode, EvenhandError, Gpu, Resources, TaskReason, TaskState, TaskUpdate
from evenhand.model.agent_messages import Confirm, Forget, KillLaunch, Register, Registered
from evenhand.model.events import Closed
from evenhand.model.terms import Term
from tests.agent.stand_in import launch_of

SPEC = AgentSpec("agent", Resources.parse("cpus:4;gpus:2;ports:[10-19]"))
TERM = Term("cluster", 5)


class Machine:
    """A core and its store."""

    def __init__(self):
        self.stored = Stored()
        self.restart()

    def restart(self, spec=SPEC, gpu_devices=("5", "3"), now=0.0):
        self.core = AgentCore(replace(spec, gpus=[*map(Gpu, gpu_devices)]), key="secret", stored=self.stored)
        return self.feed(Resume(), Connected(), Registered(TERM), now=now)

    def feed(self, *events, now=0.0):
        effects = [effect for event in events for effect in self.core.handle(event, now)]
        for effect in effects:
            if isinstance(effect, StoreEffect):
                self.stored.apply(effect)
        return [effect for effect in effects if not isinstance(effect, StoreEffect)]


@pytest.fixture
def machine():
    return Machine()


def closed(code):
    return Closed(EvenhandError(code, "no"))


def test_a_restart_reports_launches_as_they_came_but_for_the_environment(machine):
    launch = replace(launch_of("a"), owner="ann", user="ann2", framework_owner="jobs", signature=b"\0\xff")
    _, running = machine.feed(replace(launch, task=replace(launch.task, env={"A": "b"})), ProcessStarted("a"))
    adoption, register = machine.restart()
    assert adoption == AdoptProcess("a")
    assert [(task.launch, task.updates) for task in register.tasks] == [(launch, (running,))]
    assert (register.key, register.term, register.rejoining) == ("secret", TERM, False)


def test_a_kill_survives_with_its_reason_and_earliest_deadline(machine):
    machine.feed(launch_of("a"), KillLaunch("a", 60, TaskReason.AGENT_DRAINED), KillLaunch("a", 10, TaskReason.NONE))
    assert machine.restart(now=4)[1] == KillProcess("a", 6)
    assert machine.restart(now=40)[1] == KillProcess("a", 0)
    [ending] = machine.feed(ProcessEnded("a", Exited(signal=9, killed=True)))
    assert (ending.sequence, ending.state, ending.reason) == (2, TaskState.KILLED, TaskReason.AGENT_DRAINED)


def test_gpus_and_ports_stay_held(machine):
    machine.feed(launch_of("a", resources="gpus:1;ports:[10]", gpus="5"))
    machine.restart()
    refusals = machine.feed(launch_of("b", resources="ports:[10]"), launch_of("c", resources="gpus:1", gpus="5"))
    assert [refusal.state for refusal in refusals] == [TaskState.DROPPED] * 2
    free = launch_of("d", resources="gpus:1", gpus="3")
    assert machine.feed(free) == [StartProcess(free)]


def test_what_was_taken_away_does_not_return_with_a_lost_task(machine):
    machine.feed(launch_of("a", resources="gpus:1;ports:[10]", gpus="5"))
    machine.restart(AgentSpec("agent", Resources.parse("gpus:1")), ["3"])
    machine.feed(ProcessEnded("a", MachineRestarted()))
    refusals = machine.feed(launch_of("b", resources="ports:[10]"), launch_of("c", resources="gpus:1", gpus="5"))
    assert [refusal.state for refusal in refusals] == [TaskState.DROPPED] * 2


@pytest.mark.parametrize(("events", "state"), [([], TaskState.DROPPED), ([ProcessStarted("a")], TaskState.GONE)])
def test_only_a_task_that_never_ran_is_dropped(machine, events, state):
    machine.feed(launch_of("a"), *events)
    machine.restart()
    assert machine.feed(ProcessEnded("a", NeverStarted()))[0].state is state


def test_no_order_counts_before_registered_or_from_a_deposed_master(machine):
    machine.feed(launch_of("live"), launch_of("ended"), ProcessEnded("ended", Exited(0)))
    orders = [launch_of("new"), KillLaunch("live", 0, TaskReason.NONE), Forget("ended")]
    machine.feed(closed(ErrorCode.UNAVAILABLE), Connected())
    [effect] = machine.feed(*orders, Registered(Term("cluster", 4)), *orders, Registered(TERM), *orders)
    assert isinstance(effect, Disconnect)
    assert (list(machine.stored.tasks), machine.stored.term) == (["live", "ended"], TERM)


@pytest.mark.parametrize("term", [Term("cluster", 6), Term("another", 1)])
def test_a_later_term_or_another_clusters_is_stored(machine, term):
    machine.feed(closed(ErrorCode.UNAVAILABLE), Connected())
    assert machine.core.handle(Registered(term), 0) == [StoreTerm(term), Confirm()]


@pytest.mark.parametrize("code", ["NOT_LEADER", "NOT_STORED", "OVERLOADED", "UNAVAILABLE", "INTERNAL"])
def test_a_passing_refusal_changes_nothing(machine, code):
    machine.feed(launch_of("a"))
    assert machine.feed(closed(ErrorCode[code])) == []
    assert machine.core.refusal is None


def test_a_removed_agent_keeps_no_record(machine):
    machine.feed(launch_of("a"), launch_of("b"), ProcessEnded("b", Exited(0)), closed(ErrorCode.REMOVED))
    machine.feed(ProcessEnded("a", Exited(signal=15, killed=True)))
    assert (machine.stored.tasks, machine.stored.forgotten) == ({}, ["b", "a"])


STEPS = st.tuples(
    st.sampled_from(["launch", "start", "end", "kill", "forget"]),
    st.sampled_from("abcd"),
    st.none() | st.integers(0, 3),
)


@given(st.lists(STEPS, min_size=30, max_size=100))
def test_a_crash_between_any_two_effects_repeats_no_start_and_changes_no_update(steps):
    machine, outcomes, heard = Machine(), {}, {}

    def perform(effects):
        for effect in effects:
            if isinstance(effect, StoreEffect):
                machine.stored.apply(effect)
            elif isinstance(effect, StartProcess):
                assert effect.launch.launch_id not in outcomes
                outcomes[effect.launch.launch_id] = None
            elif isinstance(effect, TaskUpdate):
                assert heard.setdefault((effect.launch_id, effect.sequence), effect) == effect
                assert effect.state is not TaskState.DROPPED or effect.launch_id not in outcomes
            elif isinstance(effect, Register):
                reported = {task.launch.launch_id for task in effect.tasks}
                assert reported >= {name for name, outcome in outcomes.items() if outcome is None}
                perform(update for task in effect.tasks for update in task.updates)

    for now, (step, name, crash_after) in enumerate(steps):
        if step in ("start", "end") and outcomes.get(name, "unstarted") is not None:
            continue
        if step == "end":
            outcomes[name] = Exited(now)
        event = {
            "launch": launch_of(name),
            "start": ProcessStarted(name),
            "end": ProcessEnded(name, Exited(now)),
            "kill": KillLaunch(name, 1, TaskReason.NONE),
            "forget": Forget(name),
        }[step]
        perform(machine.core.handle(event, now)[:crash_after])
        if crash_after is not None:
            effects = machine.restart(now=now)
            perform(effects)
            for adopted in (effect.launch_id for effect in effects if isinstance(effect, AdoptProcess)):
                if outcome := outcomes.get(adopted, NeverStarted()):
                    perform(machine.core.handle(ProcessEnded(adopted, outcome), now))
    exit_codes = {name: update.exit_code for (name, _), update in heard.items() if update.exit_code is not None}
    assert exit_codes == {name: outcome.exit_code for name, outcome in outcomes.items() if outcome}
