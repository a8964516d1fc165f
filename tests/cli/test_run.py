import os
import signal
import sys

import pytest

from evenhand.client import Operator
from tests.cli.shell import EVENHAND, finish
from tests.disks import small_disk
from tests.local.processes import alive, lingering_command, processes_in
from tests.waiting import wait_until

PRINT_SIZE = ("printenv", "EVENHAND_RESOURCES")


def test_hello_loads_nothing_that_it_does_not_need(user):
    result = user.run("run", "--", "echo", "hello", program=(sys.executable, "-X", "importtime", "-m", "evenhand.cli"))
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert (result.returncode, result.stdout) == (0, "hello\n")
    assert "evenhand.client" in loaded
    assert not loaded & {"rich", "psutil", "evenhand.master", "evenhand.agent", "evenhand.allocator"}


def test_output_and_status_are_the_commands(user):
    result = user.run("run", "sh", "-c", 'echo "[b]$1"; echo oops >&2; exit 7', "--cpus", "--help")
    assert (result.returncode, result.stdout, result.stderr) == (7, "[b]--help\n", "oops\n")


@pytest.mark.parametrize(
    ("flags", "size"),
    [
        ([], "cpus:1;mem:1024"),
        (["--cpus", "500m", "--gpus", "1"], "cpus:0.5;mem:512;gpus:1"),
        (["--gpus", "0.25"], "cpus:1;mem:1024;gpus:0.25"),
        (["--resources", "cpu:2", "--resources", "disk:10", "--mem", "1Gi"], "cpus:2;mem:1024;disk:10"),
    ],
)
def test_size_flags_combine(user, flags, size):
    assert user.output("run", *flags, *PRINT_SIZE) == size + "\n"


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--mem", "1", "--resources", "memory:2"], "--mem: --resources also gives mem"),
        (["--resources", "cpus(ads):1"], "--resources: cannot name a reservation"),
        (["--cpus", "0", "--mem", "0"], "--cpus"),
        (["--gpus", "1.5"], "--gpus: must be whole, or a part of one"),
        (["--resources", "gpus:1.5"], "--resources: gpus: must be whole, or a part of one"),
        (["--where", "gpu_memory>=lots"], "--where"),
        (["--role", "a//b"], "--role"),
        (["--env", "NOT_SET_ANYWHERE"], "--env"),
        (["--gang", "--count", "1025"], "--count: a gang has at most 1,024 copies"),
        (["--per-agent", "2"], "--per-agent: is only for a gang"),
        (["--same", "rack"], "--same: is only for a gang"),
        (["--gang", "--per-agent", "0"], "--per-agent"),
        (["--gang", "--same", "rack=a"], "--same"),
        (["--gang", "--same", ""], "--same"),
        (["--gang", "--ports", "65535"], "--ports"),
        (["--gang", "--env", "EVENHAND_GANG_RANK=1"], "--env"),
    ],
)
def test_bad_flags_are_refused_by_name(shell, flags, named):
    assert named in shell.error("run", *flags, "true")


def test_placement_role_ports_and_environment(user):
    user.env["MINE"] = "passed"
    flags = ["--where", "rack=01", "--where", "id!=agent-1", "--role", "eng/web", "--ports", 2]
    flags += ["--env", "A=b=c", "--env", "MINE"]
    output = user.output("run", *flags, "printenv", "EVENHAND_AGENT_ID", "EVENHAND_ROLE", "PORTS", "A", "MINE")
    assert output.split() == ["agent-2", "eng/web", "31005,31006", "b=c", "passed"]


def test_a_program_in_your_folder_runs_with_cwd(user):
    (user.home / "where").write_text("#!/bin/sh\npwd\n")
    (user.home / "where").chmod(0o755)
    assert user.output("run", "--cwd", ".", "./where") == f"{user.home}\n"


def test_agents_on_one_machine_hand_out_different_gpus(user):
    flags = ["run", "--gpus", 1, "--where"]
    devices = [user.output(*flags, f"id=agent-{number}", "printenv", "CUDA_VISIBLE_DEVICES") for number in (1, 2)]
    assert devices == ["0\n", "1\n"]


def test_more_copies_than_fit_at_once(user):
    output = user.output("run", "--cpus", 4, "--count", 5, "printenv", "EVENHAND_TASK_INDEX")
    assert sorted(output.split()) == ["0", "1", "2", "3", "4"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_kills_the_task(user, number):
    run = user.start("run", "sh", "-c", lingering_command(user.home / "pids"))
    processes = processes_in(user.home / "pids")
    run.send_signal(number)
    assert finish(run).returncode == 130
    assert not alive(processes)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--mem", "0"], "--mem: no task runs without memory"),
        (["--cpus", "0"], "--cpus: no task runs without CPU time"),
        (["--resources", "mem:0"], "--resources: no task runs without memory"),
        (["--env", "CUDA_VISIBLE_DEVICES=1"], "--env: CUDA_VISIBLE_DEVICES is set by Evenhand"),
    ],
)
def test_what_would_escape_the_accounting_is_refused_by_name(user, flags, words):
    result = user.run("run", *flags, "true")
    assert result.returncode == 2 and words in result.stderr


def test_a_field_that_the_template_refuses_is_named_by_its_flag(user):
    for command in (["run"], ["job", "submit"]):
        assert user.error(*command, "--cwd", "/" + "x" * 5000, "true").startswith("error: --cwd: ")


def pipeline(user, script):
    return user.run("-c", script.replace("evenhand", EVENHAND), program=("bash", "-o", "pipefail"))


def test_a_large_output_is_delivered_whole(user):
    result = pipeline(user, "evenhand run -- head -c 300M /dev/zero | wc -c")
    assert (result.returncode, result.stdout) == (0, f"{300 * 2**20}\n")


@pytest.mark.parametrize(
    ("script", "printed"),
    [
        ("seq 5 | evenhand run -- wc -l", "5\n"),
        ("seq 5 > file; evenhand run --count 2 -- wc -l < file", "5\n5\n"),
        ("seq 5 > file; { read -r _; evenhand run --count 2 -- wc -l; wc -l; } < file", "4\n4\n0\n"),
        ("seq 5 | { evenhand run --no-stdin -- wc -l; wc -l; }", "0\n5\n"),
        ("evenhand run -- head -1 < <(yes)", "y\n"),
        ("evenhand run -- wc -l <&-", "0\n"),
        ("evenhand run --ports 1 --env PORT=8080 -- sh -c 'echo $PORT ${PORT0:+assigned}'", "8080 assigned\n"),
    ],
)
def test_input_and_variables_reach_the_task(user, script, printed):
    result = pipeline(user, script)
    assert (result.returncode, result.stdout, result.stderr) == (0, printed, "")


def test_output_that_has_nowhere_to_go_fails_the_run(user):
    result = pipeline(user, "evenhand run -- echo hi >&-")
    assert result.returncode == 1 and "cannot write the output" in result.stderr


def test_input_never_fills_the_temporary_folder_and_a_file_needs_none(user):
    with small_disk(user.home / "spool", "size=32m"):
        script = "truncate -s 64M big; {} TMPDIR=spool evenhand run --preemptible -- wc -c {}"
        assert pipeline(user, script.format("", "< big")).stdout == f"{64 * 2**20}\n"
        result = pipeline(user, script.format("cat big |", ""))
    assert (result.returncode, result.stdout) == (1, "") and "spool (the disk is nearly full)" in result.stderr


def test_killing_run_frees_its_resources_although_it_has_hours_to_return(user):
    run = user.start("run", "--failover-timeout", "5h", "sh", "-c", "echo up; exec sleep 600", start_new_session=True)
    assert run.stdout.readline() == "up\n"
    assert [each["failover_seconds"] for each in user.json("framework", "list")] == [5 * 3600]
    os.killpg(run.pid, signal.SIGKILL)
    wait_until(lambda: not user.ask(Operator.list_tasks))
