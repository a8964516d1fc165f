"""The master's default memory, and what else a task is launched with, on the real cores in virtual time."""

import dataclasses

import pytest

from evenhand.agent.core import Exited
from evenhand.frameworks.jobs import JobSpec, JobState, UpdateState
from evenhand.frameworks.jobs.messages import codec
from evenhand.model import Resources, RoleChange
from evenhand.model.tasks import OutputMode
from evenhand.v1 import jobs_pb2
from tests.jobs.rig import Rig, cpus, service
from tests.model.refusals import refusal


def rig_with(size, mem):
    rig = Rig()
    rig.add_machine(size, mem)
    return rig


def web(size, instances=2, command="good", **settings):
    return service(command, instances, resources=Resources.of(cpus=size), **settings)


def memory_of(rig, name="web"):
    return [process.launch.resources.amount("mem") for process in rig.processes(name)]


def test_a_job_without_mem_gets_its_cpus_share_and_shows_it_queued_or_launched():
    rig = rig_with(2, 8000)
    rig.apply(JobSpec("work", "good", instances=3))
    rig.advance(2)
    assert (memory_of(rig, "work"), rig.status("work").resources) == ([4000, 4000], Resources.of(cpus=1, mem=4000))
    rig.add_machine(0.5, 500)
    rig.advance(2)
    assert [each.resources.amount("mem") for each in rig.instances("work")] == [4000, 4000, 1000]
    rig.control("kill", "work")
    rig.ended()
    rig.restart_jobs()
    assert rig.status("work").resources == Resources.of(cpus=1, mem=4000)


@pytest.mark.parametrize("falls", [True, False])
def test_when_the_default_moves_a_service_is_unchanged_and_restarts_in_its_room(falls):
    rig = rig_with(4, 4000)
    rig.change_role(RoleChange("eng", limit={"mem": 2_000_000, "cpus": 4000}))
    rig.roll_out(web(1, 4, role="eng"))
    assert memory_of(rig) == [500] * 4
    rig.master.operations.update_roles([], replace_all=True)
    if falls:
        rig.add_machine(0.5, 100)
    rig.restart_jobs()
    offers = rig.node.done["Accept"]
    assert not rig.apply(web(1, 4, role="eng")).changed
    victim = rig.processes()[0]
    victim.machine.end(victim, Exited(exit_code=1))
    rig.run_until(lambda: rig.serving() == 4, 5)
    assert rig.roll_out(web(1, 4, "good new", role="eng")).state is UpdateState.ROLLED_FORWARD
    assert (memory_of(rig), rig.node.done["Accept"]) == ([500] * 4, offers)


@pytest.mark.parametrize("spare_agent", [False, True])
@pytest.mark.parametrize(
    ("old", "new", "mem"),
    [
        (Resources.of(cpus=1), Resources.of(cpus=2), 2000),
        (Resources.of(cpus=2), Resources.of(cpus=1), 1000),
        (cpus(2), Resources.of(cpus=2), 2000),
        (Resources.of(cpus=2), Resources.of(cpus=2, mem=1999), 1999),
        (Resources.of(cpus=1), Resources.of(cpus=1, mem=2000), 2000),
    ],
)
def test_a_new_size_is_reached_in_place_with_only_its_growth_free(old, new, mem, spare_agent):
    rig = rig_with(4, 4000)
    rig.roll_out(service(instances=2, resources=old))
    if spare_agent:
        rig.add_machine(8, 8000)
    assert rig.roll_out(service(instances=2, resources=new)).state is UpdateState.ROLLED_FORWARD
    assert (memory_of(rig), rig.per_agent()) == ([mem] * 2, {"a0": 2})


def test_growth_in_cpus_alone_is_given_no_memory():
    rig = rig_with(4, 256)
    rig.roll_out(service(instances=2))
    assert rig.roll_out(service(instances=2, resources=cpus(2))).state is UpdateState.ROLLED_FORWARD


def test_a_service_keeps_its_newest_output_and_a_batch_job_all_of_it():
    rig = Rig(2)
    rig.apply(service(instances=1))
    rig.apply(JobSpec("work", "good"))
    assert [each.launch.task.output for each in rig.started] == [OutputMode.NEWEST, OutputMode.WHOLE]


@pytest.mark.parametrize("name", ["EVENHAND_TASK_COUNT", "EVENHAND_ROLE", "CUDA_VISIBLE_DEVICES"])
def test_a_variable_that_evenhand_sets_is_refused_by_name(name):
    error = refusal(lambda: Rig().apply(JobSpec("work", "good", env={name: "mine"})))
    assert (error.field, name in error.message) == ("env", True)


def test_a_stored_job_with_such_a_variable_and_no_memory_still_runs():
    rig, spec = Rig(), JobSpec("work", "exit 1 0", ports=1, role="*")
    rig.apply(spec)
    message = codec.write(
        jobs_pb2.JobSpec, dataclasses.replace(spec, env={"CUDA_VISIBLE_DEVICES": "3", "PORT": "8080"})
    )
    message.resources.scalars["mem"] = 0
    rig.node.records["spec/1/1"] = message.SerializeToString()
    rig.restart_jobs()
    rig.add_machine(1, 512)
    assert rig.ended().state is JobState.FINISHED
    [launch] = [process.launch for process in rig.started]
    assert (launch.task.env["PORT"], "CUDA_VISIBLE_DEVICES" in launch.task.env) == ("8080", False)
    assert launch.resources.amount("mem") == 512
