"""Notices that a task has run out of memory."""

import os
import time

from evenhand.agent.supervisor.events import NEVER, Events, read_ready
from evenhand.agent.supervisor.groups import write_control
from evenhand.agent.supervisor.tree import descendants, read_proc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_POLL_SECONDS = 0.5
_SOON_SECONDS = 0.05
# The kernel raises the alarm before it kills, and for a parent group's shortage too.
_ALARM_SECONDS = 2.0
# When the whole machine runs short, the kernel kills without an alarm.
_SELDOM_SECONDS = 10.0


class MemoryWatch:
    """Never objects. `look` is due at `next_look`."""

    exceeded = False
    next_look = NEVER

    def look(self) -> None:
        pass

    def catch_up(self) -> None:
        """Makes `exceeded` count the kills that the kernel has made so far."""


class KernelWatch(MemoryWatch):
    """The kernel enforces the limit, and counts its kills in the file `counter`."""

    def __init__(self, events: Events, counter: str) -> None:
        self._counter = os.open(counter, os.O_RDONLY)
        self._interval = _SELDOM_SECONDS
        self._alarmed_until = 0.0
        folder, name = os.path.split(counter)
        # Version 2 kills the whole group by itself, and version 1 only one process.
        if name == "memory.oom_control":
            try:
                self._alarm = os.eventfd(0)
                write_control(f"{folder}/cgroup.event_control", f"{self._alarm} {self._counter}")
                events.watch(self._alarm, self._take_alarm)
            except OSError:
                self._interval = _POLL_SECONDS
        self.look()

    def look(self) -> None:
        self.catch_up()
        now = time.monotonic()
        self.next_look = now + (_SOON_SECONDS if now < self._alarmed_until else self._interval)

    def catch_up(self) -> None:
        try:
            self.exceeded = self.exceeded or _total(os.pread(self._counter, 4096, 0), b"oom_kill") > 0
        except OSError:
            return  # Somebody has removed the group.

    def _take_alarm(self) -> None:
        read_ready(self._alarm)
        self._alarmed_until = time.monotonic() + _ALARM_SECONDS
        self.look()


class PollingWatch(MemoryWatch):
    """Counts what the kernel could not take back, so no file's pages. One process, `exempt`, is not the task's."""

    def __init__(self, limit_mib: int, exempt: "Callable[[], int]") -> None:
        self._exempt = exempt
        self._limit_kib = limit_mib * 1024
        self._was_over = False
        self.next_look = time.monotonic() + _SOON_SECONDS

    def look(self) -> None:
        pids = descendants() - {self._exempt()}
        over = sum(map(_resident_kib, pids)) > self._limit_kib and sum(map(_share_kib, pids)) > self._limit_kib
        # It takes two looks, since between vfork and exec a process counts double.
        self.exceeded = self.exceeded or (over and self._was_over)
        self._was_over = over
        self.next_look = time.monotonic() + (_SOON_SECONDS if over else _POLL_SECONDS)


def _resident_kib(pid: int) -> int:
    """Quick, but counts a shared page in every process that has it."""
    return _total(read_proc(f"{pid}/status"), b"RssAnon:", b"RssShmem:", b"VmSwap:")


def _share_kib(pid: int) -> int:
    rollup = read_proc(f"{pid}/smaps_rollup")
    return _total(rollup, b"Pss_Anon:", b"Pss_Shmem:", b"SwapPss:") if b"Pss_Anon:" in rollup else _resident_kib(pid)


def _total(table: bytes, *names: bytes) -> int:
    return sum(int(row[1]) for row in map(bytes.split, table.split(b"\n")) if row and row[0] in names)
