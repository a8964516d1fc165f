import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand.agent.core import (
    AgentCore,
    Connected,
    Exited,
    KillProcess,
    NeverStarted,
    ProcessEnded,
    ProcessStarted,
    StartProcess,
    Stop,
)
from evenhand.model import AgentSpec, ErrorCode, EvenhandError, Gpu, Resources, TaskReason, TaskState, TaskUpdate
from evenhand.model.agent_messages import Forget, KillLaunch, Leave, Register, Registered, Stopping
from evenhand.model.events import Closed
from tests.agent.stand_in import launch_of

SPEC = AgentSpec(
    "agent", Resources.parse("cpus:4;gpus:2;gpus(ml):1;ports:[10-19];ports(ml):[20-29]"), gpus=[*map(Gpu, "538")]
)
BROKEN = Closed(EvenhandError(ErrorCode.UNAVAILABLE, "the stream broke"))


def new_core():
    return AgentCore(SPEC, durable=False)


@pytest.fixture
def core():
    core = new_core()
    feed(core, Connected(), Registered())
    return core


def feed(core, *events, now=0.0):
    return [effect for event in events for effect in core.handle(event, now)]


def kill(launch_id, grace_seconds, reason=TaskReason.KILLED_BY_FRAMEWORK):
    return KillLaunch(launch_id, grace_seconds, reason)


def ended(launch_id):
    return ProcessEnded(launch_id, Exited(exit_code=0))


def test_gpus_are_exclusive_until_the_tree_is_gone(core):
    launches = launch_of("a", resources="gpus:1;gpus(ml):1", gpus="53"), launch_of("b", resources="gpus:1", gpus="8")
    assert feed(core, *launches) == [*map(StartProcess, launches)]
    *_, refusal = feed(core, kill("a", 1), launch_of("c", resources="gpus:1", gpus="3"))
    assert (refusal.state, refusal.reason) == (TaskState.DROPPED, TaskReason.DOES_NOT_FIT)
    *_, start = feed(core, ended("b"), ended("a"), launch_of("d", resources="gpus:3", gpus="538"))
    assert list(start.launch.gpus) == ["5", "3", "8"]


@pytest.mark.parametrize(("ports", "named"), [("[19-21]", "[20-21]"), ("[80]", "[80-80]")])
def test_ports_that_are_held_or_not_the_agents_are_refused(core, ports, named):
    _, refusal = feed(core, launch_of("a", resources="ports(ml):[20-22]"), launch_of("b", resources=f"ports:{ports}"))
    assert refusal.state is TaskState.DROPPED and named in refusal.message


@pytest.mark.parametrize("launch_id", ["", "..", "a/b", "a\n", "é", "a" * 256])
def test_a_bad_launch_id_starts_nothing(core, launch_id):
    launch = launch_of("a")
    launch.launch_id = launch_id
    assert [effect.state for effect in feed(core, launch)] == [TaskState.ERROR]


def test_the_cause_that_the_master_gives_for_a_kill_is_in_both_updates(core):
    feed(core, launch_of("a"), ProcessStarted("a"))
    killing, _ = feed(core, KillLaunch("a", 10, TaskReason.EVICTED, "evicted for eng"))
    *_, killed = feed(core, kill("a", 1), ProcessEnded("a", Exited(exit_code=0, killed=True)))
    assert (killing.message, killed.message) == ("evicted for eng", "evicted for eng; exited with 0")
    assert (killed.state, killed.reason) == (TaskState.KILLED, TaskReason.EVICTED)


def test_a_repeated_kill_only_brings_the_deadline_forward(core):
    feed(core, launch_of("a"), ProcessStarted("a"), kill("a", 10))
    assert feed(core, kill("a", 8), now=3) == []
    assert feed(core, kill("a", 2, TaskReason.KILLED_BY_OPERATOR), now=3) == [KillProcess("a", 2)]
    [ending] = feed(core, ProcessEnded("a", Exited(signal=9, killed=True)))
    assert (ending.sequence, ending.state, ending.reason) == (3, TaskState.KILLED, TaskReason.KILLED_BY_FRAMEWORK)


@pytest.mark.parametrize("grace_seconds", [-1, math.nan, math.inf])
def test_a_senseless_grace_period_gives_way_to_the_tasks_own(core, grace_seconds):
    assert feed(core, launch_of("a", grace_seconds=7), kill("a", grace_seconds))[-1] == KillProcess("a", 7)


def test_a_start_that_crosses_a_kill_is_not_reported(core):
    feed(core, launch_of("a"), kill("a", 1))
    assert feed(core, ProcessStarted("a")) == []


def test_orders_for_unknown_or_ended_tasks_are_ignored(core):
    feed(core, launch_of("a"), ended("a"))
    assert feed(core, kill("a", 0), kill("b", 0), Forget("b")) == []


def test_only_an_ended_task_is_forgotten(core):
    feed(core, launch_of("a"), launch_of("b"), ended("a"), Forget("a"), Forget("b"), BROKEN)
    [register] = feed(core, Connected())
    assert [task.launch.launch_id for task in register.tasks] == ["b"]


def test_register_is_a_snapshot(core):
    assert feed(core, launch_of("a"), BROKEN, ProcessStarted("a")) == [StartProcess(launch_of("a"))]
    register, ending = feed(core, Connected(), ended("a"))
    assert [update.sequence for update in [*register.tasks[0].updates, ending]] == [1, 2]


def test_it_rejoins_only_once_it_was_registered():
    registers = feed(new_core(), Connected(), BROKEN, Connected(), Registered(), BROKEN, Connected())
    assert [register.rejoining for register in registers] == [False, False, True]


def test_stop_caps_grace_drops_launches_and_leaves_last(core):
    feed(core, launch_of("a", grace_seconds=1), launch_of("b", grace_seconds=60), launch_of("c"), kill("c", 60))
    kills = [effect for effect in feed(core, Stop()) if isinstance(effect, KillProcess)]
    assert kills == [KillProcess("a", 1), KillProcess("b", 5), KillProcess("c", 5)]
    *updates, last = feed(core, launch_of("d"), *(ProcessEnded(name, NeverStarted()) for name in "abc"), Stop())
    assert [(update.state, update.reason) for update in updates] == [
        (TaskState.DROPPED, TaskReason.AGENT_STOPPED),
        (TaskState.KILLED, TaskReason.AGENT_STOPPED),
        (TaskState.KILLED, TaskReason.AGENT_STOPPED),
        (TaskState.KILLED, TaskReason.KILLED_BY_FRAMEWORK),
    ]
    assert last == Leave() and core.finished


STEPS = st.tuples(st.sampled_from(["launch", "start", "end", "kill", "forget", "toggle"]), st.integers(0, 5))


@given(st.lists(STEPS, min_size=30, max_size=120))
def test_under_any_order_of_events_nothing_is_shared_repeated_or_skipped(steps):
    core, connected = new_core(), False
    started, live, heard = set(), {}, {}
    for step, number in steps:
        name = f"n{number}"
        if step in ("start", "end") and name not in live:
            continue
        event = {
            "launch": launch_of(
                name,
                resources=f"gpus:{number % 3};ports:[{10 + number % 4}]",
                gpus="538538"[number // 2 :][: number % 3],
            ),
            "start": ProcessStarted(name),
            "end": ended(name),
            "kill": kill(name, 1),
            "forget": Forget(name),
            "toggle": BROKEN if connected else Connected(),
        }[step]
        connected ^= step == "toggle"
        if step == "end":
            del live[name]
        for effect in feed(core, event, Registered()):
            if isinstance(effect, StartProcess):
                assert name not in started
                started.add(name)
                live[name] = [*effect.launch.gpus, *effect.launch.resources.ports]
            elif isinstance(effect, Register):
                heard = {task.launch.launch_id: list(task.updates) for task in effect.tasks}
                assert live.keys() <= heard.keys()
            elif isinstance(effect, TaskUpdate):
                earlier = heard.setdefault(name, [])
                assert connected and effect.sequence == len(earlier) + 1
                assert not earlier or earlier[-1].state.may_become(effect.state)
                earlier.append(effect)
        held = [item for items in live.values() for item in items]
        assert len(held) == len(set(held))


def test_the_master_hears_of_a_stop_once_and_before_any_room_is_freed(core):
    feed(core, launch_of("a"), ProcessStarted("a"))
    first, update, _ = feed(core, Stop())
    assert (first, update.state) == (Stopping(), TaskState.KILLING)
    assert feed(core, Stop()) == []


def test_each_new_stream_of_a_stopping_agent_says_so(core):
    assert Stopping() not in feed(core, launch_of("a"), BROKEN, Stop())
    for _ in range(2):
        register, stopping = feed(core, Connected(), BROKEN)
        assert isinstance(register, Register) and stopping == Stopping()
