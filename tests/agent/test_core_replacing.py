"""Replacing launches, in the core."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand.agent.core import (
    AdoptProcess,
    Exited,
    KillProcess,
    NeverStarted,
    ProcessEnded,
    ProcessStarted,
    Refused,
    StartFailed,
    StartProcess,
    Stop,
    StoreEffect,
)
from evenhand.model import AgentSpec, HealthCheck, Resources, TaskReason, TaskState, TaskUpdate
from evenhand.model.agent_messages import Forget, KillLaunch, Register
from tests.agent.stand_in import launch_of
from tests.agent.test_core_restarts import Machine

HOLDING = "gpus:1;ports:[10]"
NO_USER = StartFailed("no such user", 126)


def successor(launch_id, old, resources=HOLDING, **task):
    gpus = "358"[: int(Resources.parse(resources).amount("gpus"))]
    return launch_of(launch_id, resources=resources, gpus=gpus, replaces=old, env={"NAME": launch_id}, **task)


def killed(launch_id):
    return ProcessEnded(launch_id, Exited(signal=15, killed=True))


def told(effects):
    """In short: `b killed/replaced`, `kill a` and `start b`."""
    lines = []
    for effect in effects:
        if isinstance(effect, TaskUpdate):
            lines.append(f"{effect.launch_id} {effect.state.value}/{effect.reason.value}")
        elif isinstance(effect, KillProcess):
            lines.append(f"kill {effect.launch_id}")
        elif isinstance(effect, StartProcess):
            lines.append(f"start {effect.launch.launch_id}")
    return lines


@pytest.fixture
def machine():
    """It runs `a`, on the second of its two GPUs."""
    machine = Machine()
    machine.feed(launch_of("first", resources="gpus:1", gpus="5"))
    machine.feed(launch_of("a", resources=HOLDING, gpus="3", grace_seconds=7))
    machine.feed(ProcessStarted("a"), killed("first"), Forget("first"))
    return machine


def test_the_new_task_starts_on_the_old_ones_gpu_once_that_is_gone(machine):
    killing, kill = machine.feed(successor("b", "a"))
    assert (killing.reason, kill) == (TaskReason.REPLACED, KillProcess("a", 7))
    ending, start = machine.feed(killed("a"))
    assert (ending.state, ending.reason) == (TaskState.KILLED, TaskReason.REPLACED)
    assert start == StartProcess(successor("b", "a"))
    assert told(machine.feed(launch_of("c", resources="ports:[10]"))) == ["c dropped/does_not_fit"]


def test_growth_is_held_at_once_and_the_surplus_until_the_old_task_is_gone(machine):
    machine.feed(successor("b", "a", "gpus:2;ports:[11]"))
    others = [launch_of(f"n{port}", resources=f"ports:[{port}]") for port in (10, 11)]
    others.append(launch_of("n", resources="gpus:1", gpus="5"))
    assert [effect.state for effect in machine.feed(*others)] == [TaskState.DROPPED] * 3
    assert told(machine.feed(killed("a"), launch_of("c", resources="ports:[10]")))[1:] == ["start b", "start c"]


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        (Refused(successor("b", "a"), NO_USER), "failed/start_failed"),
        (successor("b", "a", "gpus:3"), "dropped/does_not_fit"),
        (successor("b", "a", "ports:[9-10]"), "dropped/does_not_fit"),
        (successor("b", "a", health=HealthCheck(port_index=1)), "error/start_failed"),
        (replace(successor("b", "a"), framework_id="another"), "dropped/nothing_to_replace"),
    ],
)
def test_a_refusal_kills_nothing_and_frees_nothing(machine, event, expected):
    assert told(machine.feed(event)) == [f"b {expected}"]
    assert told(machine.feed(launch_of("c", resources=HOLDING, gpus="3"))) == ["c dropped/does_not_fit"]


@pytest.mark.parametrize("old", ["a", "first", "unknown", "b"])
def test_with_nothing_left_to_kill_it_starts_at_once(machine, old):
    machine.feed(killed("a"))
    assert told(machine.feed(successor("b", old))) == ["start b"]


def test_an_earlier_kill_keeps_its_reason_and_grace(machine):
    machine.feed(KillLaunch("a", 60, TaskReason.KILLED_BY_OPERATOR))
    assert told(machine.feed(successor("b", "a"), killed("a"))) == ["a killed/killed_by_operator", "start b"]


def test_a_waiting_task_is_killed_at_once_and_gives_back_only_its_growth(machine):
    machine.feed(successor("b", "a", "gpus:2;ports:[10-11]"))
    assert told(machine.feed(KillLaunch("b", 5, TaskReason.KILLED_BY_FRAMEWORK))) == ["b killed/killed_by_framework"]
    effects = machine.feed(
        launch_of("c", resources="ports:[10]"), launch_of("d", resources="gpus:1;ports:[11]", gpus="5")
    )
    assert told(effects + machine.feed(killed("a"))) == ["c dropped/does_not_fit", "start d", "a killed/replaced"]


def test_of_a_chain_only_the_last_starts_and_it_is_reported_as_replacing_the_first(machine):
    machine.feed(successor("b", "a"))
    assert told(machine.feed(successor("c", "b"), successor("d", "c"))) == ["b killed/replaced", "c killed/replaced"]
    assert told(machine.feed(successor("rival", "a"))) == ["rival dropped/nothing_to_replace"]
    machine.feed(*map(Forget, ["b", "c", "rival"]))
    *_, register = machine.restart()
    assert [(task.launch.task.replaces, task.launch.task.env) for task in register.tasks] == [("", {}), ("a", {})]
    _, start = machine.feed(killed("a"))
    assert (start.launch.task.env, start.launch.gpus) == ({"NAME": "d"}, {"3": 1000})


def test_replacing_a_launch_that_was_just_refused_replaces_the_task_that_it_left_running(machine):
    machine.feed(Refused(successor("b", "a"), NO_USER))
    assert told(machine.feed(successor("c", "b"))) == ["a killing/replaced", "kill a"]


@pytest.mark.parametrize("one_waits", [False, True])
def test_a_line_whose_middle_is_forgotten_still_ends_what_is_in_its_room(machine, one_waits):
    def in_room(launch_id, old):
        return replace(successor(launch_id, old, "cpus:1"), first_launch_id="a")

    if one_waits:
        machine.feed(in_room("w", "a"))
    machine.feed(Refused(in_room("b", "w" if one_waits else "a"), NO_USER), Refused(in_room("c", "b"), NO_USER))
    expected = ["w killed/replaced"] if one_waits else ["a killing/replaced", "kill a"]
    assert told(machine.feed(Forget("b"), in_room("d", "c"))) == expected
    assert told(machine.feed(killed("a"))) == ["a killed/replaced", "start d"]


def test_stopping_starts_no_waiting_task(machine):
    machine.feed(successor("b", "a"))
    assert told(machine.feed(Stop(), killed("a"))) == ["kill a", "b killed/agent_stopped", "a killed/replaced"]
    assert machine.core.finished


@pytest.mark.parametrize(("resources", "devices"), [("gpus:2;ports:[10]", "53"), ("gpus:2;ports:[10-11]", "93")])
def test_a_restart_with_too_little_drops_the_waiting_task(machine, resources, devices):
    machine.feed(successor("b", "a", "gpus:2;ports:[10-11]"))
    *_, register = machine.restart(AgentSpec("agent", Resources.parse(resources)), devices)
    assert told(register.tasks[1].updates) == ["b dropped/does_not_fit"]


STEPS = st.tuples(st.sampled_from(["replace", "replace", "refuse", "end", "forget"]), st.none() | st.integers(0, 5))


@given(st.lists(STEPS, min_size=5, max_size=30))
def test_whenever_it_crashes_one_task_runs_at_a_time_and_the_last_stored_launch_is_the_one_left(steps):
    machine, started, running, doomed, launches = Machine(), set(), set(), set(), ["n"]

    def handle(event, crash_after=None):
        perform(machine.core.handle(event, 0)[:crash_after])
        if crash_after is not None:
            doomed.clear()
            perform(machine.restart())

    def perform(effects):
        adopted = [effect.launch_id for effect in effects if isinstance(effect, AdoptProcess)]
        for effect in effects:
            if isinstance(effect, StoreEffect):
                machine.stored.apply(effect)
            elif isinstance(effect, KillProcess):
                doomed.add(effect.launch_id)
            elif isinstance(effect, StartProcess):
                name = effect.launch.launch_id
                assert not running and name not in started and effect.launch.task.env == {"NAME": name}
                started.add(name)
                running.add(name)
            elif isinstance(effect, Register):
                assert sum(not task.updates or not task.updates[-1].state.is_terminal for task in effect.tasks) <= 2
        for name in sorted(set(adopted) - running):
            handle(killed(name) if name in started else ProcessEnded(name, NeverStarted()))

    handle(successor("n", "nothing"))
    for number, (step, crash_after) in enumerate(steps):
        launch = successor(f"n{number}", launches[-1])
        if step == "replace":
            handle(launch, crash_after)
            launches += [launch.launch_id] * machine.core.knows(launch.launch_id)
        elif step == "refuse":
            handle(Refused(launch, NO_USER), crash_after)
        elif step == "forget":
            for name in launches:
                handle(Forget(name))
        elif running & doomed:
            handle(killed(running.pop()), crash_after)
    if running & doomed:
        handle(killed(running.pop()))
    assert running == {launches[-1]} and not running & doomed
