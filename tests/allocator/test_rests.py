"""An agent on which a hold has run out."""

import pytest

from tests.allocator.busy_cluster import BusyCluster
from tests.allocator.test_holds import small_stream, wait_for

HOLD_FOR = 100


def beside_a_service(rivals):
    """One CPU is taken for good, so a hold for all eight runs out."""
    cluster = BusyCluster({"hold_for_seconds": HOLD_FOR}, a="cpus:8")
    cluster.want("service", "cpus:1", 1)
    for number in range(rivals):
        cluster.want(f"large{number}", "cpus:8", 1)
    return cluster


def tries(cluster):
    return [(round(each.hold.since), each.hold.role) for each in cluster.began]


@pytest.mark.parametrize("rivals", [1, 3, 40])
def test_holds_that_run_out_idle_an_agent_no_longer_for_many_roles_than_for_one(rivals):
    cluster = beside_a_service(rivals)
    cluster.advance(5500)
    assert [since for since, _ in tries(cluster)] == [30, 230, 530, 1030, 1930, 3630, 5330]


def test_equal_roles_take_turns_after_each_rest():
    cluster = beside_a_service(3)
    cluster.advance(5500)
    assert [role[-1] for _, role in tries(cluster)] == list("0120120")


def test_a_change_of_the_task_that_was_in_the_way_does_not_end_a_rest():
    cluster = BusyCluster({"hold_for_seconds": HOLD_FOR}, a="cpus:8")
    cluster.want("slow", "cpus:1", 1, seconds=160)
    small_stream(cluster, cpus=7)
    for number in range(3):
        cluster.want(f"large{number}", "cpus:8", 1)
    cluster.advance(125)
    cluster.want("latecomer", "cpus:8", 1)
    cluster.advance(110)
    assert [since for since, _ in tries(cluster)] == [40, 240]


def test_a_resting_agent_is_held_for_a_task_that_the_last_hold_would_have_served():
    cluster = BusyCluster({"hold_for_seconds": HOLD_FOR}, a="cpus:8;gpus:2")
    cluster.want("service", "cpus:1", 1)
    cluster.want("large", "cpus:8", 1)
    for slot in range(2):
        cluster.want("small", "gpus:1", 1, seconds=10, name=f"slot{slot}")
        cluster.advance(5)
    cluster.want("small", "gpus:1", seconds=10)
    cluster.advance(50)
    cluster.want("medium", "gpus:2", 1)
    cluster.advance(81)
    assert (cluster.outcomes(), cluster.running("medium")) == (["EXPIRED", "SERVED"], 1)


def test_new_demand_is_not_kept_waiting_by_tasks_that_are_gone():
    cluster = beside_a_service(1)
    cluster.advance(2100)
    cluster.want("large0", "cpus:8", 0)
    cluster.want("service", "cpus:1", 0)
    cluster.end(next(iter(cluster.tasks)))
    small_stream(cluster).want("newcomer", "cpus:8", 1)
    assert wait_for(cluster, "newcomer") <= 40.25


def test_new_demand_waits_out_a_rest_while_those_tasks_are_there():
    cluster = beside_a_service(1)
    cluster.advance(140)
    cluster.want("newcomer", "cpus:8", 1)
    cluster.advance(100)
    assert [since for since, _ in tries(cluster)] == [30, 230]


def test_a_smaller_hold_that_runs_out_does_not_make_the_rest_longer():
    cluster = beside_a_service(1)
    cluster.advance(640)
    cluster.want("database", "cpus:2", 1)
    cluster.want("medium", "cpus:7", 1)
    cluster.advance(400)
    assert [since for since, _ in tries(cluster)] == [30, 230, 530, 670, 1030]


def test_rests_are_short_again_after_a_long_time_without_one():
    cluster = beside_a_service(1)
    cluster.advance(700)
    cluster.want("large0", "cpus:8", 0)
    cluster.advance(2300)
    cluster.want("newcomer", "cpus:8", 1)
    cluster.advance(300)
    assert [since for since, _ in tries(cluster)][3:] == [3030, 3230]


def test_a_hold_that_kept_nothing_idle_brings_no_rest():
    cluster = BusyCluster({"hold_for_seconds": HOLD_FOR}, a="cpus:8")
    cluster.want("service", "cpus:8", 1)
    for role in ("first", "second"):
        cluster.want(role, "cpus:8", 1)
    cluster.advance(140)
    assert tries(cluster) == [(30, "first"), (130, "second")]


def test_a_hold_goes_to_another_agent_than_one_that_rests():
    cluster = BusyCluster({"hold_for_seconds": HOLD_FOR}, a="cpus:8", b="cpus:8")
    cluster.want("service", "cpus:1", 1, where=["id=a"])
    cluster.want("service", "cpus:5", 1, where=["id=b"], name="other")
    for role in ("first", "second"):
        cluster.want(role, "cpus:8", 1)
    cluster.advance(140)
    assert [each.hold.agent_id for each in cluster.began] == ["a", "b"]


@pytest.mark.parametrize(
    ("agent", "service", "large"),
    [
        ("cpus:8;cpus(other):2", "cpus:1", "cpus:8"),
        ("cpus:8;ports:[80-90]", "cpus:1;ports:[80-80]", "cpus:7;ports:[80-80]"),
    ],
)
def test_room_that_a_task_cannot_use_does_not_get_it_past_a_rest(agent, service, large):
    cluster = BusyCluster({"hold_for_seconds": HOLD_FOR}, a=agent)
    cluster.want("service", service, 1)
    for number in range(3):
        cluster.want(f"large{number}", large, 1)
    cluster.advance(600)
    assert [since for since, _ in tries(cluster)] == [30, 230, 530]


def test_new_demand_gets_its_hold_as_soon_as_the_task_in_its_way_ends():
    cluster = small_stream(beside_a_service(1), cpus=7)
    cluster.advance(630)
    cluster.want("large0", "cpus:8", 0)
    cluster.want("newcomer", "cpus:8", 1)
    cluster.advance(35)
    cluster.want("service", "cpus:1", 0)
    cluster.end(next(task for task in cluster.tasks if task.role == "service"))
    assert wait_for(cluster, "newcomer") <= 10.5
