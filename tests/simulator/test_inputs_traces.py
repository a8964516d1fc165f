"""The public trace formats. The rows here are made up."""

from pathlib import Path

import pytest

from evenhand.model import AgentSpec, Constraint, ConstraintTest, EvenhandError, Resources
from evenhand.simulator.inputs import read_workload
from evenhand.simulator.workload import Gang, Task

TRACES = Path(__file__).parents[3] / "shared/traces"

PODS = """\
name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,qos,pod_phase,creation_time,deletion_time,scheduled_time
a,1500,1024,1,250,T4|A10|T4,LS,Running,110,200,150
b,1000,0,0,0,nan,BE,Pending,100,130,
c,1000,1,2,1000,,BE,Failed,100,130,140
"""
NODES = "sn,cpu_milli,memory_mib,gpu,model\nx,8000,4096,0,\ny,8000,4096,2,T4\n"


def job(submit=0, run=10, processors=1, asked=-1, memory=-1, status=1, user=7, group=1, limit=-1):
    return f"1 {submit} -1 {run} {processors} -1 -1 {asked} {limit} {memory} {status} {user} {group} -1 -1 -1 -1 -1\n"


@pytest.fixture
def file(tmp_path):
    def file(text, name="trace"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return file


def test_alibaba(file):
    workload = read_workload(file(PODS), file(NODES, "nodes"))
    models = Constraint("model", ConstraintTest.ONE_OF, ("A10", "T4"))
    assert workload.tasks == [
        Task("BE", 0, 30, Resources.of(cpus=1)),
        Task("LS", 10, 50, Resources.of(cpus=1.5, mem=1024, gpus=0.25), constraints=(models,)),
    ]
    assert workload.machines == [
        AgentSpec("x", Resources.of(cpus=8, mem=4096)),
        AgentSpec("y", Resources.of(cpus=8, mem=4096, gpus=2), attributes={"model": "T4"}),
    ]
    assert [(each.cause, each.lines) for each in workload.skipped] == [
        ("deletion_time: is before the pod's start", (4,))
    ]


@pytest.mark.parametrize("gpus", ["1,1001", "1,0", "2,500"])
def test_a_pod_has_whole_gpus_or_a_part_of_one(file, gpus):
    workload = read_workload(file(f"{PODS}d,1000,1,{gpus},,BE,Failed,100,130,\n"), file(NODES, "nodes"))
    assert [each.lines for each in workload.skipped if each.cause.startswith("gpu_milli: ")] == [(5,)]


def test_a_point_in_a_format_of_whole_numbers_is_not_taken_for_a_fraction(file):
    with pytest.raises(EvenhandError, match=r"line 2: cpu_milli: '8\.000' could be thousands"):
        read_workload(file(PODS), file(NODES.replace("8000", "8.000"), "nodes"))


def test_swf_jobs_start_whole_on_the_computer_in_the_header(file):
    jobs = job(50, processors=-1, asked=16, memory=2 * 2**20) + job(20, group=-1)
    unusable = job(run=-1) + job(status=2) + job(processors=-1) + job()[:20]
    workload = read_workload(file(f"; MaxNodes: 4\n; MaxProcs: 16\n{jobs}{unusable}"), None, role_column="Group/user")
    assert workload.tasks == [
        Task("group-unknown/user-7", 0, 10, Resources.of(cpus=1), owner="user-7"),
        Task("group-1/user-7", 30, 10, Resources.of(cpus=16, mem="32Gi"), owner="user-7"),
    ]
    assert [machine.resources for machine in workload.machines] == [workload.tasks[1].shape]
    assert [each.lines for each in workload.skipped] == [(5,), (6,), (7,), (8,)]
    assert "no memory for 1 task" in " ".join(workload.notes)


def test_an_swf_jobs_time_limit_is_its_requested_time_or_what_it_ran(file):
    jobs = job(limit=60) + job(run=90, limit=60, user=-1) + job() + job(limit=0) + job(limit=10**9) + job(limit="x")
    workload = read_workload(file(f"; MaxProcs: 4\n{jobs}"), None)
    assert [task.time_limit for task in workload.tasks] == [60, 90, 0, 0, 0]
    assert [task.owner for task in workload.tasks[:2]] == ["user-7", ""]
    assert [(each.cause.partition(":")[0], each.lines) for each in workload.skipped] == [("requested time", (7,))]
    for words in ("1 task that overran", "no requested time for 2 tasks", "1 task would be over a year"):
        assert words in " ".join(workload.notes)


def test_an_swf_job_larger_than_any_machine_is_a_gang_of_the_fewest_members_that_fit(file):
    machines = [AgentSpec(f"m{number}", Resources.of(cpus=cpus, mem=64)) for number, cpus in enumerate([8, 8, 4, 4])]
    jobs = job(processors=8) + job(processors=13) + job(processors=24, memory=1024)
    workload = read_workload(file(jobs), machines)
    assert [(task.copies, task.gang, str(task.shape)) for task in workload.tasks] == [
        (1, None, "cpus:8"),
        (1, Gang(2), "cpus:6.5"),
        (1, Gang(6), "cpus:4;mem:4"),
    ]
    assert "2 had more processors than any machine, and ran as gangs of 8 members" in " ".join(workload.notes)


def test_an_swf_job_too_wide_for_a_gang_is_split_into_independent_tasks(file):
    machines = [AgentSpec(f"m{number}", Resources.of(cpus=1)) for number in range(1100)]
    workload = read_workload(file(job(processors=1024) + job(processors=1025)), machines)
    assert [(task.copies, task.gang) for task in workload.tasks] == [(1, Gang(1024)), (1025, None)]


def test_an_swf_job_larger_than_all_machines_is_split_into_parts_that_fit(file):
    machines = [AgentSpec("a", Resources.of(cpus=6, mem=4)), AgentSpec("b", Resources.of(cpus=2, mem=100))]
    workload = read_workload(file(job(processors=6) + job(processors=16) + job(processors=16, memory=1024)), machines)
    assert [(task.copies, str(task.shape)) for task in workload.tasks] == [
        (1, "cpus:6"),
        (3, "cpus:5.334"),
        (4, "cpus:4;mem:4"),
    ]
    assert "2 jobs needed more than all machines, or a gang of over 1,024, and became 7" in " ".join(workload.notes)


@pytest.mark.parametrize(
    ("text", "column", "message"),
    [
        (job(), None, "no MaxProcs or MaxNodes"),
        ("; MaxProcs: many\n" + job(), None, "gives 'many' as the number of processors"),
        ("; MaxProcs: 4\n", None, "holds no jobs"),
        (job(), "qos", "no column 'qos'.*'user', 'group'"),
    ],
)
def test_swf_refusals(file, text, column, message):
    with pytest.raises(EvenhandError, match=message):
        read_workload(file(text), None, role_column=column)


@pytest.mark.skipif(not TRACES.is_dir(), reason="the public traces are not at hand")
def test_the_public_traces_give_their_known_totals():
    pods = read_workload(TRACES / "openb_pod_list_gpuspec33.csv", TRACES / "openb_node_list_all_node.csv")
    assert sum((task.shape for task in pods.tasks), Resources()) == Resources.of(
        cpus=85436.012, mem=303546211, gpus=6086.8
    )
    assert sum((each.resources for each in pods.machines), Resources()) == Resources.of(
        cpus=125514, mem=612028416, gpus=6212
    )
    assert sum(bool(task.constraints) for task in pods.tasks) == 2388
    assert sum(0 < task.shape.amount("gpus") < 1 for task in pods.tasks) == 3078
    jobs = read_workload(TRACES / "NASA-iPSC-1993-3.1-cln.swf.gz", None)
    assert (len(jobs.tasks), sum(task.role == "group-2" for task in jobs.tasks)) == (18239, 3287)
    assert not pods.skipped and not jobs.skipped
