"""Giving a running task's allocation another size."""

import pytest

from evenhand.model import ErrorCode, EvenhandError, Resources
from tests.allocator.busy_cluster import GRACE_SECONDS, BusyCluster
from tests.allocator.rig import Rig, entry


@pytest.fixture
def rig():
    rig = Rig(a="cpus:4;mem:64;ports:[1-4]")
    rig.role("eng", limit="cpus:3")
    rig.join("eng", entry("none", "cpus:1", 0))
    return rig


@pytest.mark.parametrize("preemptible", [False, True])
@pytest.mark.parametrize("size", ["cpus:1", "cpus:4;ports:[1-3]", "cpus:1;mem:32;ports:[2-4]"])
def test_the_ledger_is_as_if_the_task_had_been_booked_with_that_size(rig, size, preemptible):
    def seen():
        return list(rig.roles()), rig.agent_usage("a"), rig.framework_usage("eng")

    empty = seen()
    fresh = rig.adopt("eng", "eng", "a", Resources.parse(size), preemptible=preemptible)
    expected = seen()
    rig.release(fresh)
    task = rig.adopt("eng", "eng", "a", Resources.parse("cpus:2;ports:[1-2]"), preemptible=preemptible)
    rig.resize(task, Resources.parse(size))
    assert (seen(), task.resources) == (expected, Resources.parse(size))
    rig.release(task)
    assert seen() == empty


def test_it_keeps_its_start_and_its_deadline(rig):
    rig.set_time(50)
    task = rig.adopt("eng", "eng", "a", Resources.of(cpus=2), 5.0, time_limit_seconds=100)
    rig.resize(task, Resources.of(cpus=1))
    assert (task.started_at, task.deadline) == (5, 105)


def test_a_task_that_shrinks_on_lent_room_is_still_recalled():
    cluster = BusyCluster(a="cpus:8")
    cluster.submit("slow", "cpus:1", 2, limit=100)
    cluster.want("large", "cpus:8", 1)
    cluster.advance(31)
    cluster.want("filler", "cpus:6", 1, preemptible=True)
    cluster.advance(1)
    [borrower] = (task for task in cluster.tasks if task.preemptible)
    cluster.resize(borrower, Resources.of(cpus=1))
    assert cluster.advance(1000, until=lambda: cluster.running("large")) <= 68.25 + GRACE_SECONDS
    assert [each.allocation for each in cluster.evictions] == [borrower]


def test_what_it_gives_up_is_offered_again_under_its_limit(rig):
    task = rig.run("eng", "a", "cpus:3")
    rig.ask("eng", entry("more", "cpus:1", 5))
    assert rig.offers() == []
    rig.resize(task, Resources.of(cpus=1))
    assert rig.offer().entries == {"more": 2}


@pytest.mark.parametrize("size", ["cpus:4", "cpus:1;gpus:1", "cpus:1;ports:[4-5]", ""])
def test_a_size_that_is_not_free_changes_nothing(rig, size):
    task, _ = rig.run("eng", "a", "cpus:2"), rig.run("eng", "a", "cpus:1")
    with pytest.raises(EvenhandError) as refusal:
        rig.resize(task, Resources.parse(size))
    assert (refusal.value.code, task.resources) == (ErrorCode.DOES_NOT_FIT, Resources.of(cpus=2))
    assert rig.agent_usage("a").used == {"cpus": 3000}


def test_a_task_that_has_ended_is_refused(rig):
    task = rig.run("eng", "a", "cpus:2")
    rig.release(task)
    with pytest.raises(EvenhandError):
        rig.resize(task, Resources.of(cpus=1))
    assert rig.agent_usage("a").used == {}
