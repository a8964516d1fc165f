"""`evenhand serve` as a process to be killed, frozen and started again."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil

from benchmarks.servers import dying_with_parent
from tests.waiting import PATIENCE_SECONDS, wait_until


class Served:
    """`log` holds the output of all its lives."""

    def __init__(self, kind, folder, log_file, flags, environment=()):
        self.name = log_file.stem
        self.folder = folder
        self._log_file = log_file
        self._command = [sys.executable, "-m", "evenhand.cli", "serve", kind, f"--dir={folder}", *flags]
        self._environment = {"PATH": os.environ["PATH"], "HOME": str(log_file.parent), **dict(environment)}
        self._process = None

    @property
    def log(self):
        return self._log_file.read_text() if self._log_file.exists() else ""

    @property
    def pid(self):
        return self._process.pid

    def start(self):
        assert self._process is None
        with self._log_file.open("ab") as log:
            self._process = subprocess.Popen(
                dying_with_parent(self._command),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._environment,
            )

    def kill(self):
        self.check()
        self.end()

    def stop(self):
        self._process.terminate()
        assert self._process.wait(PATIENCE_SECONDS) == 0
        self._process = None

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def check(self):
        assert self._process is None or self._process.poll() is None, f"{self.name} exited by itself:\n{self.log}"

    def end(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None

    def has_socket(self, condition):
        self.check()
        return any(map(condition, psutil.Process(self._process.pid).net_connections("tcp")))


def end_tasks_under(folder):
    """Supervisors outlive their agents, and have no parent to be found by. They work in their agent's folder."""

    def none_left():
        supervisors = [process for process in psutil.process_iter(["cmdline"]) if _is_supervisor_in(process, folder)]
        for supervisor in supervisors:
            # With its task gone it removes the cgroups and exits, which it could not do if it were killed itself.
            with contextlib.suppress(psutil.NoSuchProcess):
                for task in supervisor.children(recursive=True):
                    task.kill()
        return not supervisors

    wait_until(none_left)


def _is_supervisor_in(process, folder):
    """One that has yet to exec still has its agent's command line."""
    words = " ".join(process.info["cmdline"] or ())
    return f"evenhand-supervisor {folder}/" in words or f"serve agent --dir={folder}/" in words
