"""When waiting work is told that it will start."""

import pytest

from evenhand.model import StartBasis
from tests.allocator.busy_cluster import DAY, HOUR, BusyCluster


def expected(cluster, role):
    [waiting] = cluster.explain(role)
    return waiting.expected_start


@pytest.mark.parametrize("shape", ["cpus:2", "cpus:8"])
def test_with_true_limits_it_starts_when_it_is_told(shape):
    cluster = BusyCluster(a="cpus:8")
    for limit in (300, 700):
        cluster.submit("busy", "cpus:4", limit=limit)
    cluster.submit("next", shape)
    cluster.advance(31)
    start = expected(cluster, "next")
    cluster.advance(DAY, until=lambda: cluster.running("next"))
    assert (start.at, start.basis) == (cluster.now, StartBasis.TIME_LIMITS)


def test_the_work_ahead_of_it_is_counted():
    cluster = BusyCluster(a="cpus:4")
    cluster.submit("team", "cpus:4", 4, limit=100, name="first")
    cluster.submit("team", "cpus:4", name="second")
    start = cluster.explain("team")[1].expected_start
    assert (start.at, start.tasks_ahead) == (400, 3)


def test_without_limits_it_says_that_it_is_a_guess():
    cluster = BusyCluster(a="cpus:4")
    cluster.submit("busy", "cpus:4")
    cluster.submit("next", "cpus:4")
    start = expected(cluster, "next")
    assert (start.at, start.basis) == (HOUR, StartBasis.GUESSES)


def test_a_limit_is_waited_for_like_an_agent():
    cluster = BusyCluster(a="cpus:64")
    cluster.role("team", limit="cpus:4")
    cluster.submit("team", "cpus:4", 2, limit=100)
    assert expected(cluster, "team").at == 100


@pytest.mark.parametrize("shape", ["cpus:4", "cpus:5"])
def test_what_will_never_start_has_no_expected_start(shape):
    cluster = BusyCluster(a="cpus:4")
    cluster.submit("service", "cpus:1", endless=True)
    cluster.submit("next", shape)
    assert expected(cluster, "next") is None


def test_asking_changes_nothing():
    def starts(asks):
        cluster = BusyCluster(a="cpus:8", b="cpus:4")
        for number, role in enumerate("pqr"):
            cluster.submit(role, f"cpus:{1 + 3 * number}", 6, seconds=50 + 20 * number, limit=200)
        for _ in range(40):
            cluster.advance(25)
            for role in "pqr" * asks:
                cluster.explain(role)
        return [(time, task.role, task.agent_id) for time, task in cluster.starts]

    assert len(starts(True)) == 18 and starts(True) == starts(False)


def test_a_backlogs_next_task_is_expected_before_the_one_that_its_hold_is_for():
    cluster = BusyCluster(a="cpus:8")
    cluster.submit("busy", "cpus:4", limit=100)
    cluster.submit("busy", "cpus:1", 4, limit=9000)
    cluster.submit("large", "cpus:4", 2)
    cluster.advance(31)
    assert ([hold.until for hold in cluster.holds()], cluster.explain("large")[0].expected_start.at) == ([9000], 100)


def test_work_that_its_limit_would_never_allow_has_no_start_however_long_the_queue():
    cluster = BusyCluster(a="cpus:8")
    cluster.role("barred", limit="cpus:1")
    cluster.want("busy", "cpus:1", seconds=10)
    cluster.submit("barred", "cpus:2")
    assert cluster.explain("barred")[0].expected_start is None
