"""Keeping instances up, on the real cores in virtual time."""

import itertools

import pytest

from evenhand.agent.core import Exited
from evenhand.frameworks.jobs import InstanceState, JobSpec, JobState
from evenhand.model import RoleChange
from tests.jobs.rig import Rig, cpus, service
from tests.master.driver import ADMIN


def most_in_a_second(processes):
    times = sorted(process.started_at for process in processes)
    return max(sum(start <= time < start + 1 for time in times) for start in set(times))


def test_an_instance_that_dies_returns_in_its_slot_although_a_rival_waits():
    rig = Rig(3)
    rig.roll_out(service(ports=1))
    rig.add_rival()
    ports, victim = rig.instances()[1].ports, rig.processes()[1]
    victim.machine.end(victim, Exited(exit_code=0))
    rig.run_until(lambda: rig.serving() == 3, 5)
    assert (rig.instances()[1].ports, rig.instances()[1].launches) == (ports, 2)


def test_a_service_whose_command_ends_well_is_told_of_batch_jobs():
    rig = Rig(3)
    rig.roll_out(service("exit 20 0", 1))
    rig.run_until(lambda: rig.instances()[0].launches == 3 and not rig.processes())
    assert 'kind = "batch"' in rig.status().notes[0]


def test_delays_grow_for_an_instance_that_flaps_and_end_once_it_has_been_steady():
    rig = Rig(3)
    rig.roll_out(service("good", 1))

    def gap_after_running_for(seconds):
        rig.advance(seconds)
        [process] = rig.processes()
        process.machine.end(process, Exited(exit_code=1))
        return round(rig.run_until(rig.processes))

    assert [gap_after_running_for(2) for _ in range(11)] == [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]
    assert [gap_after_running_for(seconds) for seconds in (300, 2)] == [0, 1]


def test_a_delay_is_shown_and_survives_a_restart_but_not_a_new_version():
    rig = Rig(3)
    rig.roll_out(service("exit 20 3", 1))
    rig.run_until(lambda: rig.instances()[0].launches == 8 and not rig.processes())
    rig.restart_jobs()
    assert rig.instances()[0].state is InstanceState.DELAYED
    assert rig.status().notes == ["Instance 0 runs again in 2m, after 8 failures: task web.0.8@1 exited with 3."]
    assert rig.master.used == {}
    rig.apply(service("good", 1))
    assert rig.commands() == ["good"]


def test_an_instance_that_falls_ill_is_restarted_unless_it_recovers_first():
    rig = Rig(3)
    rig.roll_out(service())
    first, second, _ = rig.processes()
    first.machine.judge(first, False)
    second.machine.judge(second, False)
    rig.settle()
    assert (rig.status().running, rig.status().available) == (3, 1)
    second.machine.judge(second, True)
    rig.settle()
    assert rig.status().notes[0].startswith("Instance 0 runs again in 1s")
    rig.advance(5)
    assert (rig.kills, rig.serving()) == ([first], 3)


def test_a_parked_instance_that_starts_is_still_watched():
    rig = Rig()
    assert rig.roll_out(service("sick", 1)).summary == "rolled forward, 1 pending"
    rig.add_machine(1)
    assert rig.run_until(lambda: rig.kills) == pytest.approx(61)


def test_the_most_per_agent_holds_and_lowering_it_moves_instances_without_a_gap():
    rig = Rig(8, 8)
    rig.roll_out(service(instances=5, max_per_agent=2))
    assert (rig.per_agent(), rig.status().pending) == ({"a0": 2, "a1": 2}, 1)
    rig.roll_out(service("good new", 4, max_per_agent=2))
    assert (rig.per_agent(), rig.commands()) == ({"a0": 2, "a1": 2}, ["good new"] * 4)
    rig.add_machine(8)
    rig.add_machine(8)
    rig.apply(service("good new", 4, max_per_agent=1))
    rig.run_until(lambda: len(rig.per_agent()) == len(rig.processes()) or rig.serving() < 4)
    assert (rig.serving(), set(rig.per_agent().values())) == (4, {1})


@pytest.mark.parametrize("deadline", [600, None])
def test_instances_leave_a_draining_agent_only_once_their_successors_serve(deadline):
    rig = Rig(3)
    rig.roll_out(service(update={"min_available": "100%"}))
    rig.master.operations.drain_agent("a0", deadline)
    rig.advance(100)
    assert (rig.kills, "is draining, and moves once it has room" in rig.status().notes[0]) == ([], True)
    rig.restart_jobs()
    rig.add_machine(3)
    rig.run_until(lambda: rig.per_agent() == {"a1": 3} or rig.serving() < 3, 10)
    assert rig.serving() == 3


def test_a_drain_that_is_called_off_while_the_framework_is_down_moves_nothing():
    rig = Rig(3)
    rig.roll_out(service())
    rig.master.operations.drain_agent("a0", 600)
    rig.settle()
    rig.apply(service(launch_rate=7))
    rig.node.crash()
    rig.master.operations.activate_agent("a0")
    rig.add_machine(3)
    rig.restart_jobs()
    rig.advance(60)
    assert rig.per_agent() == {"a0": 3}


def test_a_role_at_its_limit_leaves_a_draining_agent_within_the_minimum():
    rig, serving = Rig(4), []
    rig.roll_out(service(instances=4, role="eng"))
    rig.change_role(RoleChange("eng", limit={"cpus": 4000}))
    rig.add_machine(4)
    rig.master.operations.drain_agent("a0", 600)
    assert rig.run_until(lambda: serving.append(rig.serving()) or rig.per_agent() == {"a1": 4}) < 60
    assert min(serving) == 3


def test_instances_on_an_unreachable_agent_are_replaced_and_killed_when_it_returns():
    rig = Rig(3)
    rig.roll_out(service())
    rig.add_machine(3)
    rig.machines[0].disconnect()
    assert rig.run_until(lambda: rig.per_agent()["a1"] == 3) == pytest.approx(60, abs=1)
    rig.machines[0].connect()
    rig.advance(10)
    assert rig.per_agent() == {"a1": 3}


def test_a_restart_of_the_master_restarts_nothing():
    rig = Rig(3)
    rig.roll_out(service())
    rig.restart_master()
    rig.advance(600)
    assert (len(rig.started), rig.status().available) == (3, 3)


def test_a_task_that_an_operator_kills_is_replaced_without_delay():
    rig = Rig(3)
    rig.roll_out(service())
    rig.master.operations.kill_task(ADMIN, "web.0.1@1", None)
    assert rig.run_until(lambda: len(rig.started) == 4) == 0


def test_a_killed_service_ends_and_frees_everything_even_across_a_crash():
    rig = Rig(3)
    rig.apply(service("stubborn", 4))
    rig.node.scheduler.catalogue.find(ADMIN, "web").kill()
    rig.node.crash_at = "act"
    rig.settle()
    rig.restart_jobs()
    assert rig.status().state is JobState.KILLING
    rig.run_until(lambda: rig.status().state is JobState.KILLED, 10)
    assert (rig.master.used, rig.master.role("*").waiting_tasks) == ({}, 0)


def test_parked_instances_start_at_the_jobs_rate_when_room_appears():
    rig = Rig()
    rig.roll_out(service(instances=300, resources=cpus(0.1), health=None, launch_rate=100))
    assert (rig.status().update.parked, rig.master.role("*").waiting_tasks) == (300, 300)
    rig.add_machine(100)
    rig.advance(1)
    assert "at most 100 tasks a second" in rig.status().notes[0]
    assert rig.run_until(lambda: len(rig.started) == 300) < 3.3
    assert most_in_a_second(rig.started) <= 120


def test_all_jobs_together_keep_to_the_overall_rate_and_none_fails_for_it():
    rig, names = Rig(100, launch_rate=5), ["a", "b", "c"]
    for name in names:
        rig.apply(service(instances=20, name=name, update={"fail_pending": True, "start_deadline_seconds": 10}))
    assert [rig.finish(name).summary for name in names] == ["rolled forward"] * 3
    assert most_in_a_second(rig.started) <= 6
    assert all(later.started_at - earlier.started_at < 1 for earlier, later in itertools.pairwise(rig.started))


@pytest.mark.parametrize("rate", [2, 20])
def test_roles_take_turns_at_the_overall_rate_and_one_without_room_wastes_none_of_it(rate):
    rig = Rig(50, 50, launch_rate=rate)
    rig.apply(JobSpec("flood", "exit 0.1 0", instances=1000, role="a", resources=cpus(0.1)))
    rig.apply(JobSpec("huge", "good", role="d", resources=cpus(99)))
    rig.advance(1)
    start, before = rig.now, len(rig.started)
    rig.apply(service(instances=8, role="b"))
    rig.apply(JobSpec("work", "good", instances=8, role="c"))
    rig.run_until(lambda: len(rig.processes()) == len(rig.processes("work")) == 8, 40 / rate)
    rig.advance(10 / rate)
    assert len(rig.started) - before == pytest.approx(rate * (rig.now - start), abs=4)
