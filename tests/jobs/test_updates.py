"""Rolling updates, on the real cores in virtual time."""

import pytest

from evenhand.agent.core import Exited
from evenhand.frameworks.jobs import InstanceState, JobState, UpdateState
from evenhand.model import Constraint, ErrorCode, EvenhandError, RoleChange
from tests.jobs.rig import HEALTHY_AFTER, Rig, cpus, service


def running(*sizes, instances=3, **settings):
    """`lowest` is how few were left serving by any kill."""
    rig = Rig(*sizes)
    assert rig.roll_out(service("good old", instances, **settings)).state is UpdateState.ROLLED_FORWARD
    rig.lowest = instances

    def on_kill(process, _served):
        rig.kills.append(process)
        rig.lowest = min(rig.lowest, rig.serving())

    rig.on_kill = on_kill
    return rig


def rival_cpus(rig):
    return rig.master.role("rival").used.get("cpus", 0) / 1000


def test_instances_are_replaced_one_at_a_time_and_each_is_watched():
    rig = running(8)
    rig.apply(service("good new"))
    assert rig.run_until(lambda: rig.status().update.state.is_terminal) == pytest.approx(3 * (HEALTHY_AFTER + 10), 0.01)
    assert rig.commands() == ["good new"] * 3
    assert [process.index for process in rig.kills] == [0, 1, 2]
    assert (rig.lowest, rig.status().update.summary) == (2, "rolled forward")


@pytest.mark.parametrize(("batch_size", "minimum", "lowest"), [(3, 2, 3), (6, "50%", 3), (4, None, 5), (6, 0, 0)])
def test_a_batch_is_as_large_as_the_minimum_allows(batch_size, minimum, lowest):
    rig = running(8, instances=6)
    rig.roll_out(service("good new", 6, update={"batch_size": batch_size, "min_available": minimum}))
    assert (rig.commands(), rig.lowest) == (["good new"] * 6, lowest)


@pytest.mark.parametrize("size", [1, 2, 40])
def test_the_defaults_update_and_drain_a_service_of_any_size(size):
    rig = running(size, instances=size)
    assert rig.roll_out(service("good new", size)).state is UpdateState.ROLLED_FORWARD
    rig.add_machine(size)
    rig.master.operations.drain_agent("a0", 600)
    assert rig.run_until(lambda: rig.per_agent() == {"a1": size}) < 10
    assert rig.lowest == size - 1


def test_unchanged_instances_are_not_touched():
    rig = running(8)
    before = rig.processes()
    plan = rig.apply(service("good old", 5, update={"batch_size": 2}, launch_rate=9))
    assert (list(plan.keep), list(plan.add), list(plan.replace)) == ([0, 1, 2], [3, 4], [])
    rig.finish()
    assert list(rig.apply(service("good old", 2)).remove) == [2, 3, 4]
    rig.finish()
    assert rig.processes() == before[:2]


def test_applying_the_same_again_changes_nothing_even_during_the_update():
    rig = running(8)
    assert not rig.apply(service("good old")).changed
    assert rig.apply(service("good new")).changed
    assert not rig.apply(service("good new")).changed
    with pytest.raises(EvenhandError, match="update 2 of 'web' has not ended"):
        rig.apply(service("good newer"))
    assert rig.finish().id == 2


def test_a_dry_run_gives_the_plan_and_stores_nothing():
    rig = running(8, env={"KEY": "old secret"})
    records = dict(rig.node.records)
    plan = rig.apply(service("good new", 4, env={"KEY": "new secret"}, update={"surge": 1}), dry_run=True)
    assert plan.differences == [
        "command: 'good old' -> 'good new'",
        "env: KEY changed",
        "instances: 3 -> 4",
        "update.surge: 0 -> 1",
    ]
    assert (list(plan.replace), list(plan.add)) == ([0, 1, 2], [3])
    assert (rig.node.records, rig.commands()) == (records, ["good old"] * 3)


def test_surge_keeps_every_instance_serving_and_runs_no_more_than_it_says():
    rig, most = running(8), []
    rig.apply(service("good new", update={"surge": 1, "batch_size": 3, "min_available": "100%"}))
    rig.run_until(lambda: most.append(len(rig.processes())) or rig.status().update.state.is_terminal)
    assert (rig.commands(), rig.lowest, max(most)) == (["good new"] * 3, 3, 4)


def test_a_bad_version_that_surges_costs_no_old_task():
    rig = running(8)
    before = rig.processes()
    assert rig.roll_out(service("exit 5 1", update={"surge": 1})).state is UpdateState.ROLLED_BACK
    assert rig.processes() == before


def test_a_surge_without_room_replaces_in_place_if_the_minimum_allows():
    rig = running(3)
    assert rig.roll_out(service("good new", update={"surge": 1})).state is UpdateState.ROLLED_FORWARD
    assert rig.lowest == 2


@pytest.mark.parametrize(("then", "commands"), [("resume", ["good new"] * 3), ("rollback", ["good old"] * 3)])
def test_a_canary_goes_first_and_the_update_waits(then, commands):
    rig = running(8)
    rig.apply(service("good new", update={"canary": [1]}))
    rig.advance(86400)
    assert rig.commands() == ["good old", "good new", "good old"]
    assert (rig.status().update.state, rig.status().update.message) == (UpdateState.PAUSED, "the canary is through")
    rig.control(then)
    rig.finish()
    assert rig.commands() == commands
    assert not rig.apply(service(commands[0])).changed


def test_abort_leaves_the_mixture_and_each_instance_restarts_as_it_was():
    rig = running(8)
    rig.apply(service("good new"))
    rig.control("abort")
    for process in rig.processes():
        process.machine.end(process, Exited(exit_code=1))
    rig.advance(600)
    assert (rig.status().update.state, rig.commands()) == (UpdateState.ABORTED, ["good new", "good old", "good old"])
    assert list(rig.apply(service("good new")).replace) == [1, 2]


def test_applying_the_same_file_after_an_abort_finishes_the_update_even_across_a_restart():
    rig = running(8)
    rig.apply(service("good new"))
    rig.control("abort")
    rig.apply(service("good new"))
    rig.restart_jobs()
    assert (rig.finish().id, rig.commands()) == (3, ["good new"] * 3)


def test_an_update_that_has_ended_can_be_rolled_back_once():
    rig = running(8)
    rig.roll_out(service("good new", 4, role="other"))
    rig.restart_jobs()
    rig.control("rollback")
    assert (rig.finish().state, rig.commands()) == (UpdateState.ROLLED_BACK, ["good old"] * 3)
    assert (rig.status().version, rig.status().instances, rig.status().role) == (1, 3, "*")
    with pytest.raises(EvenhandError, match="rolled back already"):
        rig.control("rollback")


@pytest.mark.parametrize("action", ["pause", "resume", "abort"])
def test_without_an_update_there_is_nothing_to_control(action):
    with pytest.raises(EvenhandError, match=f"no update to {action}: its last one ended as rolled forward"):
        running(8).control(action)


def test_an_update_outlives_neither_its_deadline_nor_loses_time_to_a_pause():
    """The case "An update outlives its deadline"."""
    rig = running(8)
    rig.apply(service("sick", update={"start_deadline_seconds": 60}))
    rig.advance(30)
    rig.control("pause")
    rig.advance(3600)
    rig.restart_jobs(after_seconds=10)
    update = rig.status().update
    assert (update.state, update.failed, rig.commands()) == (UpdateState.PAUSED, 0, ["sick", "good old", "good old"])
    rig.control("resume")
    assert rig.run_until(lambda: rig.status().update.state is UpdateState.ROLLING_BACK) == pytest.approx(30)
    assert "did not become healthy within 60s: no answer" in rig.status().update.message
    assert (rig.finish().state, rig.commands()) == (UpdateState.ROLLED_BACK, ["good old"] * 3)
    assert (rig.status().update.failed, rig.status().update.summary) == (1, "rolled back")
    assert rig.roll_out(service("good new")).state is UpdateState.ROLLED_FORWARD


def test_a_death_during_a_pause_is_judged_on_resuming():
    rig = running(8)
    rig.apply(service("exit 5 1"))
    rig.control("pause")
    rig.advance(100)
    assert rig.status().update.state is UpdateState.PAUSED
    rig.control("resume")
    assert rig.finish().state is UpdateState.ROLLED_BACK


def test_deadlines_and_failures_are_not_reset_by_restarts():
    rig = running(8, instances=4)
    rig.apply(service("sick", 4, update={"max_failures": 1, "min_available": 0}))
    for _ in range(5):
        rig.advance(20)
        rig.restart_jobs()
    assert (rig.status().update.state, rig.status().update.failed) == (UpdateState.ROLLING_FORWARD, 1)
    assert rig.run_until(lambda: rig.status().update.state is UpdateState.ROLLING_BACK) == pytest.approx(20, abs=0.1)


def test_without_rollback_a_failed_update_stops_where_it_is():
    rig = running(8)
    update = rig.roll_out(service("sick", update={"rollback": False}))
    assert (update.state, rig.commands()) == (UpdateState.FAILED, ["sick", "good old", "good old"])


def test_a_first_version_that_fails_leaves_nothing_running_and_its_last_tasks_on_show():
    rig = Rig(8)
    rig.roll_out(service("exit 2 7", 1))
    assert (rig.status().state, rig.processes()) == (JobState.FAILED, [])
    assert rig.instances()[0].exit_code == 7
    assert rig.roll_out(service("good", 1)).state is UpdateState.ROLLED_FORWARD


def test_the_time_that_an_old_task_takes_to_stop_is_not_held_against_the_new():
    rig = Rig(3)
    rig.roll_out(service("stubborn", grace_seconds=200))
    assert rig.roll_out(service("good")).state is UpdateState.ROLLED_FORWARD


def test_growing_from_2_to_5_with_room_for_3_rolls_forward_with_2_pending():
    rig = running(3, instances=2)
    rig.apply(service("good old", 5))
    assert rig.run_until(lambda: rig.status().update.state.is_terminal) == pytest.approx(60, abs=1)
    status = rig.status()
    assert (status.update.summary, status.update.failed) == ("rolled forward, 2 pending", 0)
    assert (status.running, status.pending, status.waiting[0].demand.count) == (3, 2, 2)
    assert "the cluster is full" in status.waiting[0].summary.lower()
    rig.add_machine(2)
    rig.settle()
    assert (rig.status().running, rig.status().update.summary, rig.status().waiting) == (5, "rolled forward", [])


@pytest.mark.parametrize("minimum", [None, "80%", 2])
def test_instances_that_wait_for_room_hold_up_no_replacement(minimum):
    rig = running(3, instances=2)
    rig.apply(service("good new", 5, update={"min_available": minimum}))
    assert rig.run_until(lambda: rig.commands() == ["good new"] * 3) < 60
    assert rig.finish().summary == "rolled forward, 2 pending"
    assert rig.lowest >= (1 if minimum is None else 2)


def test_with_parked_instances_the_defaults_still_allow_the_next_update():
    rig = running(3, instances=5)
    assert rig.roll_out(service("good new", 5)).summary == "rolled forward, 2 pending"
    assert (rig.commands(), rig.lowest) == (["good new"] * 3, 2)


def test_a_service_that_is_at_its_stated_minimum_loses_nothing_and_the_update_ends():
    rig = running(3, instances=5)
    update = rig.roll_out(service("good new", 5, update={"min_available": 3}))
    assert (update.state, rig.kills) == (UpdateState.ROLLED_BACK, [])
    assert "no instance can be stopped: 3 are available, and min_available is 3" in update.message


def test_a_parked_instance_is_not_done_while_it_runs_the_old_version():
    rig = Rig(8)
    rig.apply(service("good old", 1))
    rig.control("abort")
    update = rig.roll_out(service("good new", 1, resources=cpus(9)))
    assert (update.summary, update.done, rig.commands()) == ("rolled forward, 1 pending", 0, ["good old"])


def test_the_strict_setting_fails_an_instance_that_finds_no_room():
    rig = running(3, instances=2)
    update = rig.roll_out(service("good old", 5, update={"fail_pending": True}))
    assert (update.state, len(rig.processes()), rig.status().pending) == (UpdateState.ROLLED_BACK, 2, 0)
    assert "no room was found" in update.message


def test_room_that_comes_just_before_the_deadline_leaves_time_to_become_healthy():
    rig = running(3)
    rig.apply(service("good old", 4))
    rig.advance(59.9)
    rig.add_machine(1)
    assert rig.finish().summary == "rolled forward"


@pytest.mark.parametrize("command", ["good new", "exit 0.5 1", "exit 5 1", "sick"])
def test_a_rival_gets_no_slot_during_an_update_or_its_rollback(command):
    rig = running(4)
    rig.add_rival()
    rig.roll_out(service(command))
    assert (rival_cpus(rig), rig.serving(), rig.lowest) == (1, 3, 2)


def test_a_role_at_its_limit_can_update_and_keeps_its_ports():
    rig = running(8, role="eng", ports=2)
    rig.master.operations.update_roles([RoleChange("eng", limit={"cpus": 3000})], force=False)
    ports = [instance.ports for instance in rig.instances()]
    assert rig.roll_out(service("good new", role="eng", ports=2)).state is UpdateState.ROLLED_FORWARD
    assert [instance.ports for instance in rig.instances()] == ports


@pytest.mark.parametrize("growth", [{"resources": cpus(2)}, {"ports": 1}])
def test_only_the_growth_must_be_free(growth):
    rig = running(6)
    assert rig.roll_out(service("good new", **growth)).state is UpdateState.ROLLED_FORWARD
    assert rig.commands() == ["good new"] * 3


@pytest.mark.parametrize("change", [{"resources": cpus(2)}, {"constraints": [Constraint.parse("rack=other")]}])
def test_an_instance_that_cannot_stay_moves_to_another_agent(change):
    rig = running(3)
    rig.add_machine(6)
    assert rig.roll_out(service("good new", **change)).state is UpdateState.ROLLED_FORWARD
    assert (rig.commands(), rig.lowest) == (["good new"] * 3, 2)
    assert rig.per_agent()["a1"] >= 2


def test_a_version_that_fits_nowhere_kills_nothing_and_says_why():
    rig = running(4)
    update = rig.roll_out(service("good new", resources=cpus(9)))
    assert (update.state, rig.kills, rig.commands()) == (UpdateState.ROLLED_BACK, [], ["good old"] * 3)
    assert "its old task was not stopped. Waiting for 9 cpus" in update.message


def test_a_rollback_that_finds_no_room_fails_and_the_instance_goes_on_waiting():
    rig = running(6, resources=cpus(2))
    rig.add_rival()
    update = rig.roll_out(service("exit 5 1"))
    assert update.state is UpdateState.FAILED
    assert "then the rollback failed too: instance 0 failed: no room" in update.message
    assert rig.instances()[0].state is InstanceState.PENDING
    rig.master.operations.teardown_framework(rig.master.core.tokens.principal("admin"), "rival")
    rig.rival = None
    rig.master.operations.drain_agent("a0", 600)
    rig.add_machine(6)
    rig.run_until(lambda: rig.commands() == ["good old"] * 3)


@pytest.mark.parametrize(
    ("size", "minimum", "arithmetic"),
    [
        (2, "80%", "min_available 80% of 2, rounded up, is 2, which leaves 0 of 2 instances to stop, and surge is 0"),
        (3, 3, "min_available is 3, which leaves 0 of 3 instances to stop, and surge is 0"),
    ],
)
def test_settings_that_rule_the_update_out_are_refused_only_if_something_must_be_replaced(size, minimum, arithmetic):
    rig = running(8, instances=size, update={"min_available": minimum})
    with pytest.raises(EvenhandError) as refusal:
        rig.apply(service("good new", size, update={"min_available": minimum}))
    assert (refusal.value.code, refusal.value.field) == (ErrorCode.INVALID, "update.min_available")
    assert arithmetic in refusal.value.message
    assert rig.roll_out(service("good old", 1, update={"min_available": minimum})).state is UpdateState.ROLLED_FORWARD


@pytest.mark.parametrize("moment", ["store", "act"])
@pytest.mark.parametrize("command", ["good new", "exit 5 1"])
def test_an_update_survives_a_crash_at_each_decision(moment, command):
    rig = running(4)
    rig.add_rival()
    rig.node.crash_at = moment
    rig.apply(service(command))
    crashes = 0
    while rig.node.scheduler is None:
        crashes += 1
        rig.restart_jobs(after_seconds=2)
        rig.advance(2)
        rig.node.crash_at = moment
        rig.run_until(lambda: rig.node.scheduler is None or rig.status().update.state.is_terminal)
    assert crashes >= 2
    assert rig.commands() == ["good new" if command == "good new" else "good old"] * 3
    assert (rival_cpus(rig), rig.lowest) == (1, 2)


def test_a_version_that_only_some_instances_had_is_kept_for_the_rollback():
    rig = running(8)
    rig.apply(service("good one"))
    rig.control("abort")
    rig.advance(5)
    rig.apply(service("good two", update={"min_available": 3, "surge": 1}))
    rig.control("abort")
    rig.advance(5)
    rig.roll_out(service("good one"))
    rig.control("rollback")
    assert (rig.finish().state, rig.commands()) == (UpdateState.ROLLED_BACK, ["good one", "good old", "good old"])


@pytest.mark.parametrize("command", ["sick", "exit 2 1"])
def test_a_failed_update_names_the_task_that_it_blames(command):
    rig = Rig(4)
    assert rig.roll_out(service()).failed_task == ""
    update = rig.roll_out(service(command))
    blamed = next(process for process in rig.started if process.command == command).launch.task.id
    assert update.failed_task == blamed and blamed in update.message
    rig.restart_jobs()
    assert rig.status().update.failed_task == blamed
    assert rig.roll_out(service("good again")).failed_task == ""
