"""What past use does to weights, and how run times are guessed."""

import math
from collections import Counter
from random import Random

import pytest

from evenhand.allocator.fairness.run_times import RunTimes
from tests.allocator.busy_cluster import DAY, HOUR, BusyCluster


def after_using_all(seconds, settings=()):
    """`old` has had the whole cluster to itself, and now `new` wants it too."""
    cluster = BusyCluster(settings, a="cpus:100")
    cluster.submit("old", "cpus:100", seconds=seconds)
    cluster.advance(seconds - 1)
    for role in ("old", "new"):
        cluster.want(role, "cpus:1")
    cluster.advance(1)
    return cluster


def status(cluster, name):
    return next(role for role in cluster.roles() if role.name == name)


@pytest.mark.parametrize(("seconds", "share"), [(600, 50), (DAY, 47), (7 * DAY, 33), (100 * DAY, 19)])
def test_minutes_of_use_move_no_share_and_no_use_shuts_a_role_out(seconds, share):
    """At worst it has a quarter of the other's weight, less one task."""
    assert after_using_all(seconds).running() == {"old": share, "new": 100 - share}


def test_with_no_half_life_nothing_is_remembered():
    cluster = after_using_all(100 * DAY, {"usage_half_life_seconds": 0})
    assert (cluster.running("old"), status(cluster, "old").usage) == (50, 0)


def test_usage_halves_in_a_half_life():
    cluster = BusyCluster({"usage_half_life_seconds": DAY}, a="cpus:8;gpus:2")
    cluster.submit("team", "cpus:1;gpus:1", seconds=DAY)
    cluster.advance(DAY)
    assert status(cluster, "team").usage == pytest.approx(0.25, rel=0.01)
    cluster.advance(DAY)
    cluster.set_time(cluster.now)
    assert status(cluster, "team").usage == pytest.approx(0.125, rel=0.01)


def test_use_in_proportion_to_the_weights_scales_no_weight():
    cluster = BusyCluster()
    cluster.role("heavy", weight=3)
    for role in ("heavy", "light"):
        cluster.want(role, "cpus:1", seconds=DAY)
    cluster.agent("a", "cpus:8")
    cluster.advance(20 * DAY)
    assert [status(cluster, role).scaled_weight for role in ("heavy", "light")] == [3, 1]


def test_an_owners_past_use_counts_against_the_other_members_only():
    cluster = BusyCluster(a="cpus:100")
    cluster.submit("team", "cpus:50", seconds=100 * DAY, owner="ann")
    cluster.submit("other", "cpus:50", seconds=100 * DAY)
    cluster.advance(100 * DAY - 1)
    for role, owner in [("team", "ann"), ("team", "bob"), ("other", "")]:
        cluster.want(role, "cpus:1", owner=owner, name=owner or "work")
    cluster.advance(1)
    assert [sum(task.owner == owner for task in cluster.tasks) for owner in ("ann", "bob", "")] == [9, 41, 50]


def test_why_says_when_past_use_is_the_reason():
    cluster = BusyCluster(a="cpus:8")
    cluster.submit("old", "cpus:8", seconds=7 * DAY)
    cluster.submit("third", "cpus:8", seconds=HOUR)
    cluster.advance(7 * DAY)
    for role in ("old", "new"):
        cluster.submit(role, "cpus:8")
    [waiting] = cluster.explain("old")
    [reason] = (each for each in waiting.reasons if each.kind.name == "PAST_USE")
    assert (reason.role, reason.share, reason.rival_share) == ("new", pytest.approx(0.5, rel=0.01), 0)


def test_another_allocator_goes_on_from_what_was_remembered():
    records = after_using_all(7 * DAY).past_use()
    cluster = BusyCluster()
    cluster.now = 7 * DAY
    cluster.set_time(cluster.now)
    cluster.restore_past_use(records)
    for role in ("old", "new"):
        cluster.want(role, "cpus:1")
    cluster.agent("a", "cpus:100")
    cluster.settle()
    assert cluster.running() == {"old": 33, "new": 67}


@pytest.mark.parametrize(
    ("history", "size", "limit", "guess"),
    [
        ([], 1, math.inf, HOUR),
        ([], 1, 500, 500),
        ([(1, math.inf, 9), (1, math.inf, 100), (1, math.inf, 400), (2, math.inf, 5)], 1, math.inf, 100),
        ([(1, math.inf, 400), (2, math.inf, 100)], 3, math.inf, 100),
        ([(1, 1000, 100)], 2, 5000, 500),
        ([(1, 1000, 1030)], 1, 1000, 1000),
    ],
)
def test_a_guess_comes_from_the_last_two_runs_of_the_most_alike_work(history, size, limit, guess):
    run_times = RunTimes()
    for *kind, seconds in history:
        run_times.record(*kind, 0, seconds)
    assert run_times.guess(size, limit) == pytest.approx(guess)


def test_a_role_whose_entitlement_is_a_machine_and_a_half_has_the_second_half_of_the_time():
    cluster = BusyCluster(a="cpus:8", b="cpus:8")
    cluster.role("large", weight=3)
    cluster.want("large", "cpus:8", seconds=4 * HOUR)
    cluster.want("sweep", "cpus:1", seconds=5 * HOUR)
    cluster.advance(20 * DAY)
    started = Counter(task.role for time, task in cluster.starts if time > 5 * DAY)
    large, sweep = started["large"] * 8 * 4, started["sweep"] * 5
    assert large / (large + sweep) == pytest.approx(0.75, abs=0.05)


def test_a_backlog_has_no_claim_to_the_room_that_draining_for_its_rival_leaves_idle():
    cluster, rng = BusyCluster(a="cpus:8"), Random(1)
    timer = cluster.after
    cluster.after = lambda seconds, *rest: timer(seconds * rng.uniform(0.3, 1), *rest)
    cluster.want("large", "cpus:8", seconds=2 * HOUR)
    cluster.want("sweep", "cpus:1", seconds=48 * HOUR)
    cluster.advance(90 * DAY)
    started = Counter(task.role for time, task in cluster.starts if time > 10 * DAY)
    large, sweep = started["large"] * 8 * 2, started["sweep"] * 48
    assert large / (large + sweep) > 0.42
