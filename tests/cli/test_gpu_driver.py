"""What the commands say when an agent's GPU driver fails from its first start."""

import contextlib

from tests.agent.gpus.drivers import MISMATCH, cards, drivers, nvml_folder
from tests.cli.shell import Shell
from tests.waiting import wait_until

__all__ = ["drivers", "nvml_folder"]

MISMATCHED = "NVML: Driver/library version mismatch"


def test_a_driver_that_has_never_answered_is_not_taken_for_a_lack_of_gpus(drivers, tmp_path):
    drivers.install(init=MISMATCH)
    with contextlib.closing(Shell(tmp_path)) as shell:
        del shell.env["CUDA_VISIBLE_DEVICES"], shell.env["PYTHONPATH"]
        shell.up("--resources", "cpus:8;gpus:2")
        assert shell.output("agent", "list").endswith(f" GPU driver fails: {MISMATCHED}\n")
        assert MISMATCHED in shell.run("agent", "gpus").stderr
        assert shell.run("run", "true").returncode == 0
        run = shell.start("run", "--gpus", 1, "true")
        told = f"the GPU driver of agent agent-1 fails: {MISMATCHED}"
        wait_until(lambda: told in " ".join(shell.output("why").split()))
        assert f"Its GPU driver fails: {MISMATCHED}." in " ".join(shell.output("why", "agent-1").split())
        drivers.install(*cards(2))
        assert run.wait(90) == 0
        [agent] = shell.json("agent", "list")
        assert (agent["gpu_failure"], len(agent["gpus"])) == (None, 2)
        events = shell.output("events")
        assert "agent.gpu_driver_failed" in events and "agent.gpu_driver_recovered" in events
