"""Follows the processes of a task."""

import psutil

from tests.waiting import wait_until


class HeldCommand:
    """Runs until it is let go, then prints `done` and exits with 7. Letting go ends it even without an agent."""

    def __init__(self, folder):
        self._hold, self._starts = folder / "hold", folder / "starts"
        self._hold.touch()
        self._starts.touch()
        waiting = f"while test -e {self._hold}; do sleep 0.05; done"
        self.argv = ("sh", "-c", f"echo $$ >> {self._starts}; {waiting}; echo done; exit 7")

    def wait_started(self):
        return [psutil.Process(int(pid)) for pid in wait_until(lambda: self._starts.read_text().split())]

    @property
    def starts(self):
        return len(self._starts.read_text().split())

    def close(self):
        self._hold.unlink(missing_ok=True)


def lingering_command(pid_file):
    """A shell command that leaves a child in a session of its own, and writes down both ids."""
    return f"setsid sleep 300 & echo $$ $! > {pid_file}.new; mv {pid_file}.new {pid_file}; echo started; wait"


def processes_in(pid_file):
    wait_until(pid_file.exists)
    return [psutil.Process(int(pid)) for pid in pid_file.read_text().split()]


def alive(processes):
    return [process for process in processes if _is_alive(process)]


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
