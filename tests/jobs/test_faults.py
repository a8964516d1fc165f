"""Faults that are not the task's, on the real cores in virtual time: a machine's, a token's and the clock's."""

from functools import partial

import pytest

from evenhand.agent.core import Exited
from evenhand.agent.core.events import MachineRestarted, SetupFailed, Shortage, StartFailed, SupervisorLost
from evenhand.frameworks.attempts import MAX_LOSSES
from evenhand.frameworks.attempts.launch_queue import ELSEWHERE_SECONDS
from evenhand.frameworks.attempts.refusing_agents import AGENT_MEMORY_SECONDS
from evenhand.frameworks.jobs import JobSpec, JobState, UpdateState
from evenhand.model import ClusterEvent, Constraint, ErrorCode, EvenhandError, TaskReason, TaskUpdate
from evenhand.model.agent_messages import Condition
from tests.jobs.rig import Rig, cpus, refusal, service

FAULTS = [
    SetupFailed("no more processes"),
    SupervisorLost("it was killed"),
    MachineRestarted(),
    Exited(signal=15, interruption=15),
    Exited(signal=9, out_of_memory_mib=128, shortage=Shortage.MACHINE),
]


def revoke(rig, name):
    rig.master.perform(rig.master.core.tokens.revoke(name))


def restore(rig, name, *roles, **options):
    """As the Operator service makes a token."""
    rig.user(name, *roles, **options)
    rig.master.core.cluster.record("token.created", f"made a token for {name!r}")
    rig.settle()


@pytest.mark.parametrize("fault", FAULTS)
def test_a_machine_that_fails_every_task_fails_no_instance(fault):
    rig = Rig(4, 4)
    rig.machines[0].fault = fault
    rig.apply(JobSpec("work", "exit 20 0", instances=40))
    assert (rig.ended().state, rig.agents_of_starts().count("a1")) == (JobState.FINISHED, 40)
    assert max(instance.launches for instance in rig.instances("work")) == 2


@pytest.mark.parametrize("fault", FAULTS)
def test_losses_are_bounded_where_there_is_no_other_machine(fault):
    rig = Rig(1)
    rig.machines[0].fault = fault
    rig.apply(JobSpec("work", "good"))
    assert (rig.ended().state, len(rig.started)) == (JobState.FAILED, MAX_LOSSES)
    assert f"it was lost {MAX_LOSSES} times" in rig.instances("work")[0].message


def test_a_minute_of_trouble_with_starting_tasks_is_outlasted():
    rig = Rig(1)
    rig.machines[0].fault = FAULTS[0]
    rig.apply(JobSpec("work", "exit 1 0"))
    rig.advance(60)
    rig.machines[0].fault = None
    assert rig.ended().state is JobState.FINISHED


def test_launches_that_a_sick_agent_drops_count_for_nothing():
    rig = Rig(1)
    [machine] = rig.machines
    machine.fault, rig.on_start = FAULTS[0], lambda _: rig.after(0, machine.handle, Condition("its disk is full"))
    rig.apply(JobSpec("work", "exit 1 0"))
    for _ in range(2 * MAX_LOSSES):
        machine.handle(Condition(""))
        rig.advance(1)
    [instance] = rig.instances("work")
    assert (len(rig.started) > MAX_LOSSES, instance.launches, "cannot set up" in instance.message) == (True, 0, True)
    machine.fault, rig.on_start = None, lambda _: None
    machine.handle(Condition(""))
    assert rig.ended().state is JobState.FINISHED


NO_USER = StartFailed("cannot run as 'ann': no such user", 126, TaskReason.USER_REFUSED)


@pytest.mark.parametrize("spec", [JobSpec("work", "good", instances=4), service(instances=4, name="work")])
def test_work_waits_with_the_reason_while_every_agent_refuses_its_user_and_then_tries_again(spec):
    rig = Rig(4, 4)
    for machine in rig.machines:
        machine.fault = NO_USER
    rig.apply(spec)
    rig.advance(AGENT_MEMORY_SECONDS - 10)
    status = rig.status("work")
    assert (status.state, status.pending, len(rig.started) <= 8) == (JobState.PENDING, 4, True)
    assert "It avoids 2 agents" in status.notes[0] and "no such user" in status.notes[0]
    rig.machines[1].fault = None
    rig.advance(20)
    assert [(each.agent_id, each.launches) for each in rig.instances("work")] == [("a1", 1)] * 4
    assert rig.status("work").running == 4


@pytest.mark.parametrize("make", [lambda **more: JobSpec("work", "good", **more), partial(service, name="work")])
def test_a_job_with_the_most_constraints_still_avoids_an_agent_that_refuses_its_user(make):
    rules = [Constraint.parse(f"rack!=r{number}") for number in range(17)]
    assert refusal(lambda: make(constraints=rules)).field == "constraints"
    rig = Rig(4)
    rig.machines[0].fault = NO_USER
    rig.apply(make(instances=1, constraints=rules[:16]))
    rig.advance(10)
    assert len(rig.started) <= 2 and "It avoids 1 agent" in rig.status("work").notes[0]
    rig.add_machine(1)
    rig.run_until(lambda: rig.per_agent("work") == {"a1": 1}, 5)


def test_an_agent_that_refused_a_user_is_tried_again_when_it_registers():
    rig = Rig(1)
    rig.machines[0].fault = NO_USER
    rig.apply(JobSpec("work", "good"))
    rig.advance(5)
    rig.machines[0].fault = None
    rig.master.core.cluster.record("agent.registered", "it is back", rig.master.core.cluster.agents["a0"])
    rig.advance(1)
    assert rig.status("work").running == 1


def test_retries_wait_for_the_busy_good_machine_with_one_demand_entry_even_across_a_restart():
    rig, entries = Rig(2, 2), []
    rig.machines[0].fault = Exited(exit_code=1)
    rig.apply(JobSpec("work", "exit 60 0", instances=30, retries=1))
    rig.advance(100)
    rig.restart_jobs()
    rig.run_until(lambda: entries.append(len(rig.node.scheduler.shared.queues.by_id)) or rig.status("work").ended_at)
    assert (rig.status("work").state, max(entries)) == (JobState.FINISHED, 1)


def test_each_retry_goes_to_an_agent_that_its_instance_has_not_failed_on():
    rig = Rig(4, 4, 4)
    rig.apply(JobSpec("work", "exit 1 3", instances=4, retries=2))
    rig.ended()
    for index in range(4):
        assert sorted(each.machine.spec.id for each in rig.started if each.index == index) == ["a0", "a1", "a2"]


@pytest.mark.parametrize("limit", [{"constraints": [Constraint.parse("rack=first")]}, {"resources": cpus(2)}])
def test_a_retry_returns_at_once_if_no_other_agent_could_take_it(limit):
    rig = Rig(2, 1)
    rig.apply(JobSpec("work", "exit 1 3", retries=1, **limit))
    assert rig.run_until(lambda: len(rig.started) == 2) == pytest.approx(2, abs=0.1)


def test_a_retry_returns_after_a_while_if_the_other_agents_stay_full():
    rig = Rig(1, 1)
    rig.apply(JobSpec("other", "good", constraints=[Constraint.parse("rack=other")]))
    rig.apply(JobSpec("work", "exit 1 3", retries=1))
    assert rig.run_until(lambda: rig.agents_of_starts() == ["a0", "a0"]) == pytest.approx(
        2 + ELSEWHERE_SECONDS, abs=0.1
    )


@pytest.mark.parametrize("fault", FAULTS)
def test_a_machines_fault_fails_no_update_and_the_instances_move(fault):
    rig = Rig(3)
    rig.roll_out(service("good old"))
    rig.add_machine(3)
    rig.machines[0].fault = fault
    update = rig.roll_out(service("good new"))
    assert (update.state, update.failed, rig.per_agent()) == (UpdateState.ROLLED_FORWARD, 0, {"a1": 3})


def test_an_update_moves_the_instances_of_a_sick_agent():
    rig = Rig(3)
    rig.roll_out(service("good old"))
    rig.add_machine(3)
    rig.machines[0].handle(Condition("its disk is full"))
    assert (rig.roll_out(service("good new")).state, rig.per_agent()) == (UpdateState.ROLLED_FORWARD, {"a1": 3})


def test_a_service_that_a_machine_loses_keeps_its_room_if_there_is_no_other():
    rig = Rig(1, 1)
    rig.roll_out(service(instances=2))
    rig.add_rival()
    victim = rig.processes()[0]
    victim.machine.end(victim, FAULTS[-1])
    rig.run_until(lambda: rig.serving() == 2, 5)


def test_a_version_that_takes_every_machine_down_is_rolled_back():
    rig = Rig(3, 3)
    rig.roll_out(service("good old"))
    rig.on_start = lambda each: each.command == "good new" and rig.after(5, each.machine.end, each, FAULTS[-1])
    update = rig.roll_out(service("good new"))
    assert (update.state, f"lost {MAX_LOSSES} times" in update.message) == (UpdateState.ROLLED_BACK, True)


@pytest.mark.parametrize(
    ("take_right", "words"),
    [
        (lambda rig: revoke(rig, "ann"), "'ann' has no user or admin token"),
        (lambda rig: rig.user("ann", "sales", replace=True), "may not use the role 'eng'"),
    ],
)
def test_work_waits_for_its_owners_token_at_no_cost_and_then_goes_on(take_right, words):
    rig = Rig(2)
    ann, bob = rig.user("ann"), rig.user("bob")
    rig.apply(JobSpec("work", "exit 5 0", role="eng", instances=6), ann)
    rig.apply(JobSpec("doomed", "good", role="eng", resources=cpus(9)), ann)
    take_right(rig)
    rig.advance(10)
    rig.restart_jobs()
    rig.restart_master()
    rig.advance(10)
    status, done = rig.status("work"), rig.node.done.total()
    assert (status.finished, status.pending, words in status.blocked, words in status.notes[0]) == (2, 4, True, True)
    assert (rig.master.role("eng").waiting_tasks, rig.node.wake_at) == (0, float("inf"))
    rig.advance(86400)
    assert rig.node.done.total() == done

    rig.apply(JobSpec("bobs", "exit 1 0", role="eng", resources=cpus(2)), bob)
    rig.control("kill", "ann/doomed")
    assert (rig.ended("bobs").state, rig.status("doomed").state) == (JobState.FINISHED, JobState.KILLED)

    restore(rig, "ann", replace=True)
    assert (rig.ended().state, {each.launches for each in rig.instances("work")}) == (JobState.FINISHED, {1})
    assert {(each.launch.owner, each.launch.user) for each in rig.started if each.job == "work"} == {("ann", "ann")}


def test_a_refusal_that_is_older_than_the_new_token_does_not_stick(monkeypatch):
    rig = Rig()
    rig.apply(JobSpec("work", "exit 1 0", role="eng"), rig.user("ann"))
    revoke(rig, "ann")
    scheduler, receive = rig.node.scheduler, rig.node.scheduler.receive

    def overtake(event):
        if isinstance(event, TaskUpdate) and event.reason is TaskReason.FORBIDDEN:
            rig.user("ann")
            scheduler.hear(ClusterEvent("token.created", "", rig.now))
        receive(event)

    monkeypatch.setattr(scheduler, "receive", overtake)
    rig.add_machine(1)
    assert rig.ended().state is JobState.FINISHED


def test_a_service_and_its_update_wait_for_the_token_however_long():
    rig = Rig(3)
    ann = rig.user("ann")
    rig.apply(service("good old", role="eng"), ann)
    rig.finish()
    rig.apply(service("good new", role="eng"), ann)
    revoke(rig, "ann")
    rig.advance(30)
    victim = rig.processes()[2]
    victim.machine.end(victim, Exited(exit_code=1))
    rig.advance(3600)
    rig.restart_jobs()
    rig.advance(3600)
    status = rig.status()
    assert (status.update.state, status.update.failed) == (UpdateState.ROLLING_FORWARD, 0)
    assert (rig.commands(), "has no user or admin token" in status.blocked) == (["good new", "good old"], True)
    assert (rig.master.used["cpus"], rig.node.wake_at) == (2000, float("inf"))
    restore(rig, "ann")
    assert (rig.finish().summary, rig.commands(), rig.status().blocked) == ("rolled forward", ["good new"] * 3, "")


def test_a_delegate_that_is_confined_refuses_at_once_what_it_could_never_launch():
    rig = Rig()
    rig.apply(JobSpec("earlier", "good", role="sales"))
    rig.master.token("jobs", "delegate", roles=["eng"], replace=True)
    rig.restart_jobs()
    for role, words in (("eng", "made with --user"), ("sales", "does not cover 'sales'")):
        with pytest.raises(EvenhandError, match=words) as refused:
            rig.apply(JobSpec("work", "good", role=role))
        assert refused.value.code is ErrorCode.FORBIDDEN
    rig.apply(JobSpec("work", "exit 1 0", role="eng"), rig.master.token("boss", "admin", user="boss"))
    rig.add_machine(1)
    assert (rig.ended().state, "does not cover" in rig.status("earlier").blocked) == (JobState.FINISHED, True)


def step_clock(rig, seconds, when):
    if when == "down":
        rig.node.crash()
    rig.node.clocks.step = seconds
    rig.settle()
    if when == "before a reboot":
        rig.node.crash()
        rig.node.clocks.reboot()
    if when != "up":
        rig.restart_jobs()


@pytest.mark.parametrize("when", ["up", "down", "before a reboot"])
@pytest.mark.parametrize("seconds", [3600, -3600])
def test_a_step_of_the_wall_clock_moves_no_limit_delay_watch_or_deadline(seconds, when):
    rig = Rig(4)
    start = rig.now
    rig.apply(JobSpec("limited", "good", time_limit_seconds=30))
    rig.apply(JobSpec("retried", "exit 0 1", retries=4))
    rig.apply(service("good", 1, update={"watch_seconds": 20}))
    rig.apply(service("sick", 1, name="ill", update={"start_deadline_seconds": 40}))
    rig.advance(10)
    step_clock(rig, seconds, when)
    for condition, after in [
        (lambda: len(rig.agents_of_starts("retried")) == 5, 15),
        (lambda: rig.status().update.state.is_terminal, 21),
        (lambda: not rig.processes("limited"), 30),
        (lambda: rig.status("ill").update.failed, 40),
    ]:
        rig.run_until(condition)
        assert rig.now - start == pytest.approx(after, abs=0.1)
    limited = rig.status("limited")
    shown = [
        limited.submitted_at,
        limited.ended_at,
        rig.instances("retried")[0].started_at,
        rig.status().update.ended_at,
    ]
    assert [time - start for time in shown] == pytest.approx([0, 30 + seconds, 15 + seconds, 21 + seconds], abs=0.1)
