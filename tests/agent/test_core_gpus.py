"""The core's books of devices."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand.agent.core import (
    AgentCore,
    Connected,
    GpusChanged,
    ProcessStarted,
    StartProcess,
    TaskRecord,
    check_still_offered,
)
from evenhand.model import AgentSpec, Gpu, Resources, TaskReason, TaskState
from evenhand.model.agent_messages import Condition, KillLaunch, Rejoin
from tests.agent.stand_in import launch_of
from tests.agent.test_core import BROKEN
from tests.agent.test_core_replacing import killed, told
from tests.agent.test_core_restarts import SPEC, Machine


def on(launch_id, gpus, **task):
    return launch_of(launch_id, resources=f"gpus:{sum(gpus.values()) / 1000}", gpus=gpus, **task)


@pytest.fixture
def machine():
    return Machine()


def test_declared_gpus_are_listed():
    [register] = AgentCore(SPEC).handle(Connected(), 0)
    assert register.agent.gpus == (Gpu("0"), Gpu("1"))


def test_parts_share_a_device_until_it_is_full(machine):
    assert told(machine.feed(on("a", {"5": 500}), on("b", {"5": 250}))) == ["start a", "start b"]
    *_, register = machine.restart()
    assert [task.launch.gpus for task in register.tasks] == [{"5": 500}, {"5": 250}]
    refusal, start = machine.feed(on("c", {"5": 251}), on("d", {"5": 250}))
    assert refusal.message == "the task needs 0.251 of GPU 5, of which 0.25 is free"
    assert start.launch.launch_id == "d"


@pytest.mark.parametrize(
    ("amount", "gpus", "cause"),
    [
        (1, {}, "booked it none"),
        (0, {"5": 1000}, "has gpus:0"),
        (2, {"5": 1000}, "has gpus:2"),
        (1, {"5": 500, "3": 500}, "0.5 of 5, 0.5 of 3"),
        (0.5, {"5": 250, "3": 250}, "has gpus:0.5"),
        (0.5, {"5": 1000, "3": -500}, "has gpus:0.5"),
        (1.5, {"5": 500}, "has gpus:1.5"),
        (2, {"5": 2000}, "has gpus:2"),
        (1, {"0": 1000}, "no GPU '0'"),
    ],
)
def test_devices_that_are_unknown_or_not_the_amount_are_refused(machine, amount, gpus, cause):
    [refusal] = machine.feed(launch_of("a", resources=f"gpus:{amount}", gpus=gpus))
    assert (refusal.state, refusal.reason) == (TaskState.DROPPED, TaskReason.DOES_NOT_FIT) and cause in refusal.message


def test_a_replacement_holds_the_larger_part_of_each_device(machine):
    machine.feed(on("a", {"5": 600}), on("b", {"5": 700}, replaces="a"))
    assert told(machine.feed(on("c", {"5": 301}), on("d", {"5": 300}))) == ["c dropped/does_not_fit", "start d"]
    machine.feed(on("e", {"3": 100}, replaces="b"))
    assert told(machine.feed(on("f", {"5": 101}), on("g", {"5": 100}))) == ["f dropped/does_not_fit", "start g"]
    assert told(machine.feed(on("h", {"3": 1000}))) == ["h dropped/does_not_fit"]


def test_a_lost_device_keeps_its_task_and_takes_no_other(machine):
    machine.feed(on("a", {"5": 500}))
    loss, lost = GpusChanged(machine.core.spec, {"5": "GPU is lost"}), {"5": "GPU is lost"}
    assert machine.feed(loss, loss, Condition("full")) == [Condition("", lost), Condition("full", lost)]
    assert machine.feed(Condition("")) == [Condition("", lost)]
    effects = machine.feed(on("b", {"5": 500}), on("c", {"5": 500}, replaces="a"), on("d", {"3": 500}))
    assert told(effects) == ["b dropped/agent_fault", "c dropped/agent_fault", "start d"]
    assert effects[0].message == "GPU 5 is lost: GPU is lost"
    assert machine.feed(BROKEN, Connected())[0].lost_gpus == lost


def test_a_task_does_not_start_on_a_device_that_was_lost_while_it_waited(machine):
    machine.feed(on("a", {"5": 500}), on("b", {"5": 500}, replaces="a"), GpusChanged(machine.core.spec, {"5": "gone"}))
    assert told(machine.feed(killed("a"))) == ["a killed/replaced", "b dropped/agent_fault"]


def test_other_devices_are_registered_on_a_new_stream(machine):
    spec = replace(SPEC, gpus=[Gpu("5"), Gpu("9")])
    last, register = machine.feed(GpusChanged(spec, {}), on("a", {"5": 1000}), BROKEN, Connected())
    assert last == Rejoin() and (register.agent, register.tasks) == (spec, [])


def test_a_drivers_failure_is_reported_when_it_changes_and_at_each_registration(machine):
    failure = GpusChanged(machine.core.spec, {}, "mismatch")
    assert machine.feed(failure, failure) == [Condition("", {}, "mismatch")]
    assert machine.feed(BROKEN, Connected())[0].gpu_failure == "mismatch"
    assert machine.feed(GpusChanged(machine.core.spec, {})) == [Condition("")]


def test_a_task_that_was_stored_without_uuids_learns_them_once(machine):
    def look(*uuids):
        machine.feed(GpusChanged(replace(SPEC, gpus=[*map(Gpu, "53", uuids)]), {}))

    machine.feed(on("a", {"5": 500}), ProcessStarted("a"))
    assert machine.core.held_gpus == {"5": ""}
    look("GPU-a", "GPU-b")
    look("GPU-c", "GPU-b")
    machine.restart()
    assert machine.core.held_gpus == {"5": "GPU-a"}


def test_a_restart_judges_gpus_by_device_and_not_by_reservation(machine):
    launch = launch_of("a", resources="gpus(ml):1", gpus="3")
    machine.feed(launch, launch_of("b", resources="gpus(ml):1", gpus="3", replaces="a"))
    spec = AgentSpec("agent", Resources.parse("gpus(web):2"), gpus=[Gpu("5"), Gpu("3")])
    check_still_offered(spec, [TaskRecord(launch)])
    machine.restart(spec)
    assert told(machine.feed(killed("a")))[-1] == "start b"


PARTS = st.sampled_from(
    [{device: part} for device in "53" for part in (250, 400, 600, 1000)] + [{"5": 1000, "3": 1000}]
)
STEPS = st.tuples(st.sampled_from(["launch", "replace", "replace", "kill", "end", "restart"]), st.integers(0, 9), PARTS)


@given(st.lists(STEPS, min_size=20, max_size=60))
def test_no_device_is_overbooked_whatever_the_master_sends_and_none_stays_held(steps):
    machine, running, names = Machine(), {}, ["none"]

    def feed(event):
        for effect in machine.feed(event):
            if isinstance(effect, StartProcess):
                running[effect.launch.launch_id] = Counter(effect.launch.gpus)
        assert all(part <= 1000 for part in sum(running.values(), Counter()).values())

    def end(name):
        del running[name]
        feed(killed(name))

    for number, (step, pick, gpus) in enumerate(steps):
        earlier = names[-1 - pick % min(len(names), 4)]
        if step in ("launch", "replace"):
            names.append(f"n{number}")
            feed(on(names[-1], gpus, replaces=earlier if step == "replace" else ""))
        elif step == "kill":
            feed(KillLaunch(earlier, 1, TaskReason.KILLED_BY_FRAMEWORK))
        elif step == "restart":
            assert not any(isinstance(effect, StartProcess) for effect in machine.restart())
        elif running:
            end(sorted(running)[pick % len(running)])
    while running:
        end(min(running))
    assert told(machine.feed(on("all", {"5": 1000, "3": 1000}))) == ["start all"]
