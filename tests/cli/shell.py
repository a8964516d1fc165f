"""Runs the real `evenhand` command as a user would, in a home folder of its own."""

import contextlib
import json
import os
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

from tests.waiting import wait_until

EVENHAND = str(Path(sys.executable).with_name("evenhand"))
_PATIENCE_SECONDS = 90


class Shell:
    def __init__(self, home):
        self.home = home
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("EVENHAND", "PYTHON"))}
        self.env = inherited | {"HOME": str(home), "TMPDIR": str(home), "CUDA_VISIBLE_DEVICES": ""}
        self.env["PATH"] = f"{Path(__file__).with_name('no_gpus')}:{os.environ['PATH']}"
        self._started = []

    def start(self, *arguments, program=(EVENHAND,), **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL} | options
        command = [*program, *map(str, arguments)]
        self._started.append(subprocess.Popen(command, env=self.env, cwd=self.home, encoding="utf-8", **options))
        return self._started[-1]

    def run(self, *arguments, **options):
        return finish(self.start(*arguments, **options))

    def output(self, *arguments):
        result = self.run(*arguments)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    def json(self, *arguments):
        return json.loads(self.output(*arguments, "--json"), parse_float=Decimal)

    def error(self, *arguments, status=2):
        """What the command says as it fails."""
        result = self.run(*arguments)
        assert (result.returncode, result.stdout) == (status, ""), result.stderr
        assert result.stderr.startswith("error: ") and len(result.stderr.splitlines()) <= 2, result.stderr
        assert "a bug" not in result.stderr
        return result.stderr

    def up(self, *arguments, **options):
        process = self.start("up", "--port", 0, *arguments, **options)
        wait_until(lambda: self.config_path.exists() or process.poll() is not None)
        assert process.poll() is None, process.stderr.read()
        return process

    @property
    def config_path(self):
        return Path(self.env.get("EVENHAND_CONFIG", self.home / ".evenhand" / "client.toml"))

    def close(self):
        for process in reversed(self._started):
            with process:
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(20)
                process.kill()


def finish(process):
    stdout, stderr = process.communicate(timeout=_PATIENCE_SECONDS)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)
