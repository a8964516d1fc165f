"""What becomes of `up`'s work when its terminal closes, and when its machine shuts down."""

import contextlib
import os
import signal

import psutil

from tests.cli.shell import EVENHAND, finish
from tests.local.processes import HeldCommand, alive
from tests.waiting import wait_until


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
