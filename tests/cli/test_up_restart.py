"""What becomes of `up`'s work after kill -9, a closed terminal and a shutdown."""

import contextlib
import os
import signal

import psutil

from evenhand.model import Principal, TokenKind
from tests.cli.shell import EVENHAND, finish
from tests.local.processes import HeldCommand, alive
from tests.waiting import wait_until


def crash(process):
    process.kill()
    process.wait()


def cpus_by_agent(shell):
    agents = shell.ask(lambda operator: operator.list_agents())
    return {agent.spec.id: agent.spec.resources.amount("cpus") for agent in agents}


def test_tasks_outlast_a_crash_and_a_failed_start_and_their_run_finishes(shell, held):
    up = shell.up("--agents", 3, "--resources", "cpus:1")
    shell.ask(lambda operator: operator.set_role("eng", limit="cpus:4"))
    shell.ask(lambda operator: operator.create_token(Principal("viewer", TokenKind.READ_ONLY)))
    run = shell.start("run", "--role", "eng", "--where", "id=agent-1", *held.argv)
    processes, config = held.wait_started(), shell.config_path.read_text()
    crash(up)

    identity = shell.config_path.with_name("agent-2") / "agent.json"
    identity.write_text("damaged")
    assert "agent.json" in shell.error("up", "--port", 0, "--agents", 2, "--resources", "cpus:1")
    assert alive(processes) == processes

    up = shell.up("--agents", 1, "--resources", "cpus:2")
    assert "Adopted 1 task from its last run." in up.greeting
    assert shell.config_path.read_text() == config
    assert cpus_by_agent(shell) == {"agent-1": 2}
    (role,) = shell.ask(lambda operator: operator.list_roles())
    assert (role.policy.limit["cpus"], role.used["cpus"]) == (4000, 1000)
    assert "viewer" in [token.principal.name for token in shell.ask(lambda operator: operator.list_tokens())]
    held.close()
    result = finish(run)
    assert (result.returncode, result.stdout, held.starts) == (7, "done\n", 1)
    up.terminate()
    assert "agent-3 is no longer asked for" in finish(up).stderr


def test_agents_and_resources_that_tasks_need_are_kept_until_a_stop(shell, held):
    up = shell.up("--agents", 2, "--resources", "cpus:2")
    shell.start("run", "--cpus", 2, "--where", "id=agent-2", *held.argv)
    processes = held.wait_started()
    for flags in (["--agents", 1, "--resources", "cpus:2"], ["--agents", 2, "--resources", "cpus:1"]):
        crash(up)
        up = shell.up(*flags)
        assert cpus_by_agent(shell) == {"agent-1": 2, "agent-2": 2}
    assert alive(processes) == processes
    up.send_signal(signal.SIGINT)
    assert "the last run's agents and resources are kept" in finish(up).stderr
    wait_until(lambda: not alive(processes))
    shell.up("--agents", 1, "--resources", "cpus:1")
    assert cpus_by_agent(shell) == {"agent-1": 1}


def job(shell, name):
    return shell.json("job", "status", name)


def test_closing_the_terminal_leaves_tasks_for_the_next_up_and_runs_no_job_twice(shell, held):
    (shell.home / "brief").mkdir()
    near, far = os.openpty()
    with open(near, "rb") as screen, contextlib.closing(HeldCommand(shell.home / "brief")) as brief:
        # As a terminal emulator starts it: in a session of its own, which this terminal controls.
        program, streams = ("env", "--default-signal=HUP", "setsid", "--ctty", EVENHAND), ("stdin", "stdout", "stderr")
        up = shell.start("up", "--port", 0, "--resources", "cpus:2", program=program, **dict.fromkeys(streams, far))
        os.close(far)
        assert any(line.startswith(b"Ctrl-C") for line in screen)
        for name, command in (("long", held), ("brief", brief)):
            shell.output(
                "job",
                "submit",
                "--json",
                "--name",
                name,
                "--retries",
                3,
                "--",
                *command.argv[:2],
                f"({command.argv[2]}); true",
            )
        long_lived, short_lived = held.wait_started(), brief.wait_started()

        screen.close()
        assert up.wait(60) == 0 and alive(long_lived + short_lived) == long_lived + short_lived
    wait_until(lambda: not alive(short_lived))

    assert any(line.startswith("Adopted") for line in shell.up(jobs=True).greeting)
    assert alive(long_lived)
    held.close()
    wait_until(lambda: [job(shell, name)["finished"] for name in ("long", "brief")] == [1, 1])
    assert (held.starts, brief.starts) == (1, 1)
    assert shell.output("job", "logs", "brief") == "done\n"


def test_batch_work_runs_again_after_an_orderly_reboot(shell, held):
    up = shell.up("--resources", "cpus:1", jobs=True)
    shell.output("job", "submit", "--json", "--name", "work", "--", *held.argv[:2], f"({held.argv[2]}); true")
    processes = held.wait_started()
    for process in (psutil.Process(up.pid), *psutil.Process(up.pid).children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGTERM)
    assert finish(up).returncode == 0 and not alive(processes)

    shell.up(jobs=True)
    wait_until(lambda: held.starts == 2)
    held.close()
    wait_until(lambda: job(shell, "work")["finished"] == 1)
    assert job(shell, "work")["failed"] == 0
