"""Runs the real `evenhand` command as a user would, in a home folder of its own."""

import asyncio
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
from decimal import Decimal
from pathlib import Path

from evenhand.client import Operator, read_config
from tests.cli import in_process

EVENHAND = str(Path(sys.executable).with_name("evenhand"))
_TIMEOUT_SECONDS = 90
# An agent may move its process to a cgroup, which cannot be put back.
_SERVING = {"up", "serve", "demo"}


class Shell:
    def __init__(self, home):
        self.home = home
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("EVENHAND", "PYTHON"))}
        self.env = inherited | {"HOME": str(home), "TMPDIR": str(home), "CUDA_VISIBLE_DEVICES": ""}
        self.env["PYTHONPATH"] = str(Path(__file__).with_name("no_gpus"))
        self._started = []

    def start(self, *arguments, program=(EVENHAND,), **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL} | options
        command = [*program, *map(str, arguments)]
        self._started.append(subprocess.Popen(command, env=self.env, cwd=self.home, encoding="utf-8", **options))
        return self._started[-1]

    def run(self, *arguments, own_process=None, **options):
        """The command's result. It is called in this process unless it serves or has `options` for `start`.

        `own_process` overrules that. Only a process can run beside a test's event loop or main thread.
        """
        if own_process is None:
            own_process = options or _SERVING.intersection(arguments[:1]) or not in_process.is_possible()
        if own_process:
            return finish(self.start(*arguments, **options))
        return in_process.call(arguments, self.env, self.home)

    def output(self, *arguments, **options):
        result = self.run(*arguments, **options)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    def json(self, *arguments):
        return json.loads(self.output(*arguments, "--json"), parse_float=Decimal)

    def error(self, *arguments, status=2, **options):
        """What the command says as it fails."""
        result = self.run(*arguments, **options)
        assert (result.returncode, result.stdout) == (status, ""), result.stderr
        assert result.stderr.startswith("error: ") and len(result.stderr.splitlines()) <= 2, result.stderr
        assert "a bug" not in result.stderr
        return result.stderr

    def up(self, *arguments, jobs=False, **options):
        flags = () if jobs else ("--no-jobs",)
        return self._start_until("Ctrl-C stops", "up", "--port", 0, *flags, *arguments, **options)

    def jobs(self, *arguments, **options):
        return self._start_until("Ctrl-C and SIGTERM", "serve", "jobs", *arguments, **options)

    def master(self, *arguments, **options):
        return self._start_until("evenhand serve agent", "serve", "master", "--port", 0, *arguments, **options)

    def agent(self, *arguments, **options):
        return self._start_until("It has joined", "serve", "agent", *arguments, **options)

    def _start_until(self, ready, *arguments, **options):
        """The process, with the lines that it has printed so far as its `greeting`."""
        process = self.start(*arguments, **options)
        process.greeting = []
        watchdog = threading.Timer(_TIMEOUT_SECONDS, process.kill)
        watchdog.start()
        try:
            for line in process.stdout:
                process.greeting.append(line.strip())
                if ready in line:
                    return process
        finally:
            watchdog.cancel()
        raise AssertionError(process.stderr.read())

    def ask(self, call):
        """Calls the master through the SDK."""

        async def connected():
            async with Operator(read_config(self.config_path)) as operator:
                return await call(operator)

        return asyncio.run(connected())

    @property
    def config_path(self):
        return Path(self.env.get("EVENHAND_CONFIG", self.home / ".evenhand" / "client.toml"))

    def close(self):
        while self._started:
            with self._started.pop() as process:
                # SIGTERM would have an agent leave its tasks behind.
                process.send_signal(signal.SIGINT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(20)
                process.kill()


def finish(process):
    stdout, stderr = process.communicate(timeout=_TIMEOUT_SECONDS)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, without_cgroup_warning(stderr))


def without_cgroup_warning(stderr):
    """Whether an agent may use cgroups depends on the machine and on who runs the tests."""
    return stderr and re.sub(r"(?m)^.*(cannot use cgroups, so |tasks' CPU is not limited: ).*\n", "", stderr)
