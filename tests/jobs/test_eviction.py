"""Preemptible batch jobs, on the real cores in virtual time."""

from evenhand.frameworks.attempts import MAX_LOSSES
from evenhand.frameworks.jobs import InstanceState, JobSpec, JobState
from evenhand.model import RoleChange
from tests.jobs.rig import Rig, service
from tests.model.refusals import refusal


def lending_rig(size):
    rig = Rig(size)
    rig.change_role(RoleChange("owner", guarantee={"cpus": 1000 * size}))
    return rig


def test_an_evicted_task_runs_again_any_number_of_times_without_a_retry():
    rig = lending_rig(1)
    rig.apply(JobSpec("work", "exit 100 0", role="guest", preemptible=True))
    for turn in range(MAX_LOSSES + 1):
        rig.run_until(lambda: rig.processes("work"))
        if turn == 1:
            rig.restart_jobs()
            rig.restart_master()
        rig.apply(JobSpec("claim", "exit 5 0", role="owner"))
        assert rig.run_until(lambda: rig.processes("claim")) < 10
        [instance] = rig.instances("work")
        assert instance.state is InstanceState.PENDING
        assert " was evicted" in instance.message and "owner" in instance.message
        rig.run_until(lambda: rig.status("claim").state is JobState.FINISHED)
    rig.run_until(lambda: rig.status("work").state.is_terminal)
    assert (rig.status("work").state, rig.instances("work")[0].launches) == (JobState.FINISHED, MAX_LOSSES + 2)


def test_a_job_that_is_otherwise_alike_does_not_borrow():
    rig = lending_rig(2)
    rig.apply(JobSpec("firm", "good", role="guest"))
    rig.apply(JobSpec("loose", "good", role="guest", preemptible=True))
    rig.advance(5)
    assert [(process.job, process.launch.preemptible) for process in rig.started] == [("loose", True)]


def test_a_job_that_is_killed_during_an_eviction_does_not_run_again():
    rig = lending_rig(1)
    rig.apply(JobSpec("work", "stubborn", role="guest", preemptible=True))
    rig.apply(JobSpec("claim", "exit 1 0", role="owner"))
    rig.run_until(lambda: rig.kills)
    rig.control("kill", "work")
    rig.advance(60)
    assert rig.status("work").state is JobState.KILLED
    assert [process.job for process in rig.started] == ["work", "claim"]


def test_a_service_cannot_be_preemptible():
    error = refusal(lambda: service(preemptible=True))
    assert error.field == "preemptible" and "min_available" in error.message
