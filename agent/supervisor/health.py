"""Checks the task's health in a forked process, the checker, so that no probe can hold the supervisor up.

The checker is a subreaper too, which tells a probe's processes from the task's. It writes a line to a pipe at each
change of its verdict, and ends when the supervisor closes the pipe or dies.
"""

import os
import time

from evenhand.agent.supervisor.child import Check, Instructions
from evenhand.agent.supervisor.events import Events, catch_signals, fork_deaf, read_ready, signal
from evenhand.agent.supervisor.libc import become_subreaper
from evenhand.agent.supervisor.probes import CommandProbe, probe_port

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_FIRST_PAUSE_SECONDS = 0.25
_PAUSE_GROWTH = 1.15
_SHOWN_PATH = 100
_PIPE = 1


class Tally:
    """Until the first pass, probes come more often, but only one in each interval counts as a failure."""

    def __init__(self, interval_seconds: float, failures: int, now: float) -> None:
        self.healthy: bool | None = None
        self._pause_seconds = min(_FIRST_PAUSE_SECONDS, interval_seconds)
        self._interval_seconds = interval_seconds
        self._most_failures = failures
        self._failures = 0
        self._counts_from = now + interval_seconds

    def next_probe(self, now: float) -> float:
        return min(now + self._pause_seconds, self._counts_from)

    def add(self, passed: bool, began: float, ended: float) -> None:
        if passed:
            self.healthy, self._failures, self._pause_seconds = True, 0, self._interval_seconds
        else:
            self._pause_seconds = min(self._pause_seconds * _PAUSE_GROWTH, self._interval_seconds)
            if began < self._counts_from:
                return
            self._failures += 1
            if self._failures >= self._most_failures:
                self.healthy = False
        self._counts_from = ended + self._interval_seconds


class Health:
    """The supervisor's end. `on_verdict` gets `healthy`, or `unhealthy` and the cause."""

    def __init__(self, events: Events, on_verdict: "Callable[[bytes], None]") -> None:
        self.checker_pid = 0
        self._events = events
        self._on_verdict = on_verdict
        self._reader: int | None = None
        self._unread = b""

    def start(self, instructions: Instructions, check: Check) -> None:
        try:
            self._reader, writer = os.pipe()
            try:
                self._events.watch(self._reader, self._read)
                self.checker_pid = _fork_checker(instructions, check, writer)
            finally:
                os.close(writer)
        except OSError as error:
            self._give_up(f"the health checker cannot be started: {error.strerror}")

    def stop(self) -> None:
        if self._reader is not None:
            self._events.close(self._reader)
            self._reader = None

    def _read(self) -> None:
        if self._reader is None or (data := read_ready(self._reader)) is None:
            return
        if not data:
            self._give_up("the health checker has died")
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            self._on_verdict(line)

    def _give_up(self, cause: str) -> None:
        self.stop()
        self.checker_pid = 0
        self._on_verdict(f"unhealthy {cause}".encode())


class _Checker:
    def __init__(self, instructions: Instructions, check: Check) -> None:
        self._check = check
        self._events = Events()
        self._abandoned = False
        self._command = CommandProbe(self._events, instructions, lambda: self._abandoned)
        signals = catch_signals()
        self._events.watch(signals, lambda: _discard(signals))
        # The writing end of a pipe has an event only when the other has been closed.
        self._events.watch(_PIPE, self._abandon)
        os.set_blocking(_PIPE, True)
        if not check["command"]:
            # With no children to end, it need not sit out a probe when the task is killed.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def run(self) -> None:
        tally = Tally(self._check["interval_seconds"], self._check["failures"], time.monotonic())
        while self._pause_until(tally.next_probe(time.monotonic())):
            began, verdict = time.monotonic(), tally.healthy
            cause = self._probe()
            tally.add(not cause, began, time.monotonic())
            if tally.healthy != verdict and not self._abandoned:
                os.write(_PIPE, b"healthy\n" if tally.healthy else f"unhealthy {cause}\n".encode())

    def _probe(self) -> str:
        check = self._check
        if check["command"]:
            cause = self._command.run(check["command"], check["timeout_seconds"])
            return cause and f"the health command {cause}"
        what = f"GET {check['path'][:_SHOWN_PATH]} on" if check["path"] else "connecting to"
        cause = probe_port(check["port"], check["path"], check["timeout_seconds"])
        return cause and f"{what} port {check['port']}: {cause}"

    def _pause_until(self, when: float) -> bool:
        self._events.handle(0)
        while not self._abandoned and (seconds := when - time.monotonic()) > 0:
            self._events.handle(seconds)
        return not self._abandoned

    def _abandon(self) -> None:
        self._abandoned = True
        self._events.close(_PIPE)


def _discard(descriptor: int) -> None:
    read_ready(descriptor)


def _fork_checker(instructions: Instructions, check: Check, pipe: int) -> int:
    if pid := fork_deaf():
        return pid
    try:
        # Standard output was the socket, which only the supervisor may hold.
        os.dup2(pipe, _PIPE)
        os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
        become_subreaper()
        _Checker(instructions, check).run()
    except BrokenPipeError:
        pass
    except Exception as error:
        os.write(2, f"the health checker failed: {error!r}\n".encode())
    finally:
        os._exit(0)
