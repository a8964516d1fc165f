"""Time limits of batch jobs and services, on the real cores in virtual time."""

import math

import pytest

from evenhand.agent.core import Exited
from evenhand.frameworks.jobs import JobSpec, JobState, UpdateState
from evenhand.frameworks.jobs.core.effects import Accept
from evenhand.model import ReasonKind, RoleChange
from tests.jobs.rig import Rig, cpus, service


def starts(rig):
    return [round(process.started_at - rig.started[0].started_at) for process in rig.started]


def test_the_limit_counts_from_each_start_and_holds_while_the_framework_is_down():
    rig = Rig()
    rig.apply(JobSpec("work", "good", time_limit_seconds=100, retries=1))
    rig.advance(500)
    rig.add_machine(1)
    rig.advance(60)
    rig.node.crash()
    assert rig.run_until(lambda: not rig.processes("work")) == pytest.approx(40)
    rig.restart_jobs()
    assert (rig.ended().state, len(rig.started)) == (JobState.FAILED, 2)
    assert rig.instances("work")[0].message == "task work.0.2@1 passed its time limit of 1m40s"


def test_the_roles_default_fails_a_batch_job_and_leaves_a_service_alone():
    rig = Rig(2)
    rig.change_role(RoleChange("eng", default_time_limit_seconds=60))
    rig.apply(service(instances=1, role="eng"))
    rig.apply(JobSpec("work", "good", role="eng", retries=1))
    assert rig.ended().notes == ["Instance 0 failed: task work.0.3@2 passed its time limit of 1m."]
    assert rig.agents_of_starts("web") == ["a0"]


def test_a_changed_limit_is_for_the_tasks_that_start_from_then_on():
    rig = Rig(1)
    rig.apply(JobSpec("work", "good", instances=3, time_limit_seconds=100))
    plan = rig.apply(JobSpec("work", "good", instances=3, time_limit_seconds=10))
    rig.ended()
    assert (starts(rig), plan.differences) == ([0, 100, 110], ["time_limit: 100s -> 10s"])


def test_a_job_above_the_maximum_waits_at_no_cost_even_if_its_launch_was_on_its_way():
    rig = Rig(1)
    perform = rig.node._perform

    def overtake(action):
        if isinstance(action, Accept):
            rig.node._perform = perform
            rig.change_role(RoleChange("eng", max_time_limit_seconds=60))
        perform(action)

    rig.node._perform = overtake
    rig.apply(JobSpec("work", "exit 1 0", role="eng", time_limit_seconds=100))
    rig.advance(3600)
    status = rig.status("work")
    assert (status.state, status.waiting[0].reasons[0].kind) == (JobState.PENDING, ReasonKind.TIME_LIMIT)
    assert (rig.node.done["Accept"], rig.node.wake_at) == (1, math.inf)
    rig.apply(JobSpec("work", "exit 1 0", role="eng", time_limit_seconds=60))
    assert (rig.ended().state, rig.instances("work")[0].launches) == (JobState.FINISHED, 1)


def test_a_service_starts_again_at_once_however_often_it_reaches_its_limit():
    rig = Rig(1)
    rig.apply(service(instances=1, time_limit_seconds=30))
    rig.advance(155)
    assert (starts(rig), rig.status().notes) == ([0, 30, 60, 90, 120, 150], [])
    assert rig.instances()[0].message == "earlier, task web.0.5@1 passed its time limit of 30s"


def test_a_service_at_its_limit_gives_its_room_to_whoever_is_next():
    rig = Rig(1)
    rig.apply(service(instances=1, role="eng", time_limit_seconds=100), rig.user("ann"))
    rig.apply(JobSpec("work", "exit 50 0", role="eng"), rig.user("bob"))
    rig.advance(160)
    assert list(zip([each.job for each in rig.started], starts(rig), strict=True)) == [
        ("web", 0),
        ("work", 100),
        ("web", 150),
    ]


def test_a_restart_in_place_gets_only_what_is_left():
    rig = Rig(1)
    rig.roll_out(service(instances=1, time_limit_seconds=100))
    rig.advance(29)
    rig.machines[0].end(rig.started[0], Exited(exit_code=1))
    rig.advance(170)
    assert starts(rig) == [0, 41, 100, 200]


def test_a_restart_that_is_due_after_the_limit_goes_through_the_queue():
    rig = Rig(1)
    rig.apply(service("exit 99.5 1", 1, time_limit_seconds=100))
    rig.advance(110)
    assert (len(rig.started), rig.started[1].launch.task.time_limit_seconds, rig.serving()) == (2, 100, 1)


@pytest.mark.parametrize("limit", [4, 25, 33, 50])
@pytest.mark.parametrize("surge", [0, 1])
def test_an_update_outlasts_limits_that_are_shorter_than_its_watch_or_end_in_it(limit, surge):
    rig, update = Rig(4), {"watch_seconds": 45, "surge": surge}
    assert rig.roll_out(service("good old", time_limit_seconds=limit, update=update)).summary == "rolled forward"
    began = rig.now
    assert rig.roll_out(service("good new", time_limit_seconds=limit, update=update)).summary == "rolled forward"
    assert rig.now - began >= 45 and rig.commands() == ["good new"] * 3


def test_a_short_limit_does_not_hide_a_version_that_never_becomes_healthy():
    rig = Rig(3)
    rig.roll_out(service("good old", time_limit_seconds=20))
    assert rig.roll_out(service("sick", time_limit_seconds=20)).state is UpdateState.ROLLED_BACK


def test_an_instance_that_loses_its_room_at_its_limit_is_parked_and_fails_no_update():
    rig = Rig(2)
    rig.roll_out(service("good old", 2, time_limit_seconds=30))
    rig.add_rival()
    update = rig.roll_out(service("good new", 2, time_limit_seconds=30, update={"watch_seconds": 45}))
    assert (update.state, update.failed, update.parked > 0) == (UpdateState.ROLLED_FORWARD, 0, True)


@pytest.mark.parametrize("size", [1, 2])
def test_an_update_to_a_limit_above_the_maximum_stops_no_task_and_says_why(size):
    rig = Rig(8)
    rig.change_role(RoleChange("eng", max_time_limit_seconds=3600))
    rig.roll_out(service(role="eng"))
    update = rig.roll_out(service(role="eng", time_limit_seconds=7200, resources=cpus(size)))
    assert (update.state, rig.kills, "role eng allows" in update.message) == (UpdateState.ROLLED_BACK, [], True)


def test_a_service_above_a_lowered_maximum_ends_up_waiting_at_no_cost():
    rig = Rig(1)
    rig.roll_out(service(instances=1, role="eng", time_limit_seconds=7200))
    rig.change_role(RoleChange("eng", max_time_limit_seconds=3600))
    rig.machines[0].end(rig.started[0], Exited(exit_code=1))
    rig.advance(8000)
    assert (rig.status().waiting[0].reasons[0].kind, rig.node.wake_at) == (ReasonKind.TIME_LIMIT, math.inf)
    assert rig.node.done["Replace"] < 10
