"""Who may use room that is held, and what keeps that from putting a hold off for ever."""

import itertools

import pytest

from evenhand.allocator.policy.holds import MOST_PUT_OFFS
from evenhand.model import HoldState
from tests.allocator.busy_cluster import DAY, HOUR, BusyCluster
from tests.allocator.rig import entry


def held_until(seconds, need="cpus:8"):
    """Four CPUs are free, and a task waits for the other four."""
    cluster = BusyCluster(a="cpus:8")
    cluster.submit("busy", "cpus:2", 2, limit=seconds)
    cluster.submit("large", need, seconds=10)
    cluster.advance(31)
    assert [hold.until for hold in cluster.holds()] == [seconds]
    return cluster


def start_of(cluster, role, within=30 * DAY):
    cluster.advance(within, until=lambda: cluster.running(role))
    return next(time for time, task in cluster.starts if task.role == role)


@pytest.mark.parametrize(("limit", "running"), [(900, 4), (1000, 0), (0, 0)])
def test_work_may_use_held_room_if_it_will_end_in_time(limit, running):
    cluster = held_until(1000)
    cluster.submit("busy", "cpus:1", 4, limit=limit)
    cluster.advance(1)
    assert (cluster.running("busy") - 2, start_of(cluster, "large")) == (running, 1000)


def test_room_that_the_held_task_will_not_need_is_spare_for_anyone():
    cluster = held_until(1000, "cpus:7")
    cluster.submit("busy", "cpus:1", 4, endless=True)
    cluster.advance(1)
    assert (cluster.running("busy") - 2, start_of(cluster, "large")) == (1, 1000)


def test_a_classic_offer_has_only_the_spare_room():
    cluster = held_until(1000, "cpus:7")
    cluster.join("classic")
    assert cluster.offers(31) == [("classic", "a", "cpus:1")]


def test_work_without_a_limit_gets_in_once_its_like_has_been_seen_to_be_short():
    cluster = BusyCluster(a="cpus:8")
    cluster.submit("busy", "cpus:1", 2, seconds=20)
    cluster.submit("busy", "cpus:2", 2, limit=1000)
    cluster.submit("large", "cpus:8")
    cluster.advance(31)
    short = cluster.submit("busy", "cpus:1", 1000, seconds=20)
    assert (start_of(cluster, "large"), short.started) == (1000, 4 * 48)


def test_demand_that_is_ahead_in_the_order_takes_the_room_of_a_hold_behind_it():
    cluster = BusyCluster(a="cpus:8")
    cluster.submit("rich", "cpus:1", 4, limit=1000)
    cluster.submit("rich", "cpus:8")
    cluster.advance(31)
    assert cluster.holds()
    cluster.submit("poor", "cpus:1", limit=5000)
    assert start_of(cluster, "poor") < 32


def test_a_task_may_not_outlast_the_word_on_which_it_got_the_room():
    cluster = held_until(1000)
    cluster.join("sly", entry("work", "cpus:1", 1, limit=100))
    cluster.review(32)
    [task] = cluster.launch(cluster.offer(32), 32)
    assert task.deadline == 132


def put_off_by(owners):
    """Short tasks before each long one keep the guess short."""
    cluster = BusyCluster(a="cpus:8")
    for owner in owners:
        cluster.submit("sly", "cpus:1", 2, seconds=1, owner=owner)
    cluster.submit("sly", "cpus:2", seconds=600)
    cluster.submit("large", "cpus:8", seconds=10)
    cluster.advance(31)
    for owner in itertools.islice(itertools.cycle(owners), 200):
        for _ in range(2):
            cluster.submit("sly", "cpus:1", seconds=1, owner=owner)
        cluster.advance(2)
        cluster.submit("sly", "cpus:1", seconds=600, owner=owner)
        if cluster.advance(298, until=lambda: cluster.running("large")) < 298:
            break
    return cluster


def test_wrong_guesses_put_a_hold_off_only_so_often():
    cluster = put_off_by("abc")
    assert 1200 < start_of(cluster, "large") <= 600 * (MOST_PUT_OFFS + 2)
    assert cluster.ended[-1].hold.state is HoldState.FIRM


def test_an_owner_whose_task_is_putting_a_hold_off_gets_no_other_in_on_a_guess():
    assert 600 < start_of(put_off_by("a"), "large") <= 1300


@pytest.mark.parametrize("limit", [3 * DAY, 0])
def test_a_short_task_does_not_get_its_owners_long_ones_into_held_room(limit):
    cluster = BusyCluster(a="cpus:8")
    cluster.role("large", weight=10)
    cluster.submit("sly", "cpus:1", seconds=3 * DAY, limit=limit)
    cluster.advance(3 * DAY)
    cluster.submit("sly", "cpus:1", seconds=2, limit=limit)
    cluster.submit("busy", "cpus:1", limit=2 * HOUR)
    cluster.submit("large", "cpus:8")
    cluster.advance(60)
    cluster.submit("sly", "cpus:1", seconds=3 * DAY, limit=limit)
    assert start_of(cluster, "large") == 3 * DAY + 2 * HOUR


def test_of_the_work_that_would_end_in_time_the_shortest_gets_the_room_first():
    cluster = held_until(1000)
    cluster.submit("busy", "cpus:4", limit=10)
    cluster.advance(1)
    cluster.submit("busy", "cpus:4", limit=900, framework="longer")
    cluster.submit("busy", "cpus:4", limit=50, framework="shorter")
    cluster.advance(1000)
    assert [task.framework_id for _, task in cluster.starts[3:]] == ["shorter", "longer", "large"]


def test_after_a_day_demand_is_overdue_and_those_ahead_of_it_no_longer_take_its_room():
    cluster = BusyCluster(a="cpus:8")
    cluster.role("light", weight=0.01)
    cluster.submit("light", "cpus:1", endless=True)
    for number in range(7):
        cluster.submit("heavy", "cpus:1", seconds=600 * (number + 1))
    cluster.submit("light", "cpus:7", seconds=10)
    cluster.want("heavy", "cpus:1", seconds=2 * HOUR)
    cluster.advance(3 * DAY, until=lambda: cluster.running("light") == 2)
    assert DAY < cluster.now <= DAY + 4 * HOUR and cluster.ended[-1].hold.overdue


def test_a_standing_backlog_does_not_become_first_come_first_served():
    cluster = BusyCluster(a="cpus:8")
    cluster.submit("backlog", "cpus:4", 1000, seconds=3 * HOUR)
    cluster.advance(5 * DAY + 1)
    cluster.submit("newcomer", "cpus:4", seconds=10)
    assert start_of(cluster, "newcomer") <= 5 * DAY + 6 * HOUR


def test_a_sweep_does_not_follow_its_own_long_task_into_held_room_because_its_last_were_short():
    cluster = BusyCluster(a="cpus:8")
    cluster.submit("sweep", "cpus:1", seconds=5 * HOUR)
    cluster.submit("sweep", "cpus:1", 7, seconds=HOUR)
    cluster.submit("large", "cpus:8", seconds=10)
    cluster.advance(31)
    backlog = cluster.submit("sweep", "cpus:1", 100, seconds=HOUR)
    cluster.advance(4.9 * HOUR)
    assert (backlog.started, start_of(cluster, "large")) == (0, 5 * HOUR)


def test_demand_with_a_hold_of_its_own_may_backfill_another():
    cluster = BusyCluster(**dict.fromkeys("abcdefgh", "cpus:8"))
    cluster.submit("busy", "cpus:1", limit=20 * DAY, where=["id=a"])
    cluster.submit("busy", "cpus:1", 7, limit=2 * HOUR, where=["id=a"])
    cluster.submit("busy", "cpus:1", 56, limit=10 * DAY)
    cluster.submit("large", "cpus:8", where=["id=a"])
    cluster.advance(60)
    cluster.submit("short", "cpus:2", limit=HOUR)
    cluster.advance(60)
    assert {hold.role for hold in cluster.holds()} == {"large", "short"}
    assert start_of(cluster, "short") == 2 * HOUR
    assert {hold.role for hold in cluster.holds()} == {"large"}


def test_backfill_reaches_the_end_of_a_long_queue():
    cluster = held_until(DAY)
    for number in range(20):
        cluster.join(f"long{number}", *(entry(f"job{job}", "cpus:4", 1, limit=7 * DAY) for job in range(100)))
    cluster.role("large", weight=1000)
    cluster.submit("busy", "cpus:1", limit=600)
    cluster.advance(60)
    assert cluster.running() == {"busy": 3}
