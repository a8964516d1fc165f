"""Follows the processes of a task."""

import psutil

from tests.waiting import wait_until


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
