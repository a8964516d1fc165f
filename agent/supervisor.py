"""Runs one task's process tree, and outlives the agent if need be.

The agent starts this file by path with `python -I -S`, in a session of its own, with the task's folder as argument.
Every import delays every task, so it uses few, and none from Evenhand.

Standard input holds the marshalled `(argv, environment, grace_seconds, open_files)`. Standard output is a socket to
the agent, which carries lines:

    from the agent   kill SECONDS   TERM now and KILL after that long, or sooner if an earlier line said so
                     watch          say `output` once, as soon as there is some that has not been announced
    to the agent     started, output, ended STATUS

STATUS is one line of JSON, which also goes to the file `status`.
"""

import ctypes
import errno
import marshal
import os
import resource
import select
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    import _signal as signal  # The public module imports enum, which takes as long as all the rest.

STATUS_VERSION = 1

_AGENT = 1
_PR_SET_CHILD_SUBREAPER = 36
# A pipe holds no more than this, so one read empties it.
_READ_BYTES = 2**20
_KILL_AGAIN_SECONDS = 0.2
_LONGEST_POLL_SECONDS = 3600.0
_NEVER = float("inf")
_END_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


class Supervisor:
    def __init__(self, grace_seconds: float) -> None:
        self._grace_seconds = grace_seconds
        self._poller = select.poll()
        self._log_of_pipe: dict[int, int] = {}
        self._unread_orders = b""
        self._watched = False
        self._unannounced = False
        self._main_pid = 0
        self._wait_status: int | None = None
        self._killed = False
        self._interruption = 0
        self._terminated = False
        self._deadline = _NEVER
        self._signals = _catch_signals()
        self._poller.register(self._signals, select.POLLIN)
        self._poller.register(_AGENT, select.POLLIN)

    def run(self, argv: list[bytes], environment: dict[bytes, bytes]) -> dict[str, int]:
        """Returns the status once the whole tree is gone. It is empty if a kill came before the start."""
        self._handle_events(0)
        if self._killed:
            return {}
        try:
            _become_subreaper()
            os.mkdir("sandbox")
            outputs = (self._capture("stdout"), self._capture("stderr"))
            self._main_pid, start_errno = _start(argv, environment, outputs)
        except OSError as error:
            return {"setup_errno": error.errno or errno.EIO}
        if start_errno:
            os.waitpid(self._main_pid, 0)
            return {"start_errno": start_errno}
        _tell_agent("started")
        while self._reap():
            self._handle_events(self._enforce_deadline())
        for pipe in list(self._log_of_pipe):
            self._copy_output(pipe)
        assert self._wait_status is not None
        return {"wait_status": self._wait_status, "killed": int(self._killed), "interruption": self._interruption}

    def _capture(self, name: str) -> int:
        """A pipe rather than the file itself, which `echo > /dev/stdout` would truncate."""
        log = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        self._log_of_pipe[reader] = log
        self._poller.register(reader, select.POLLIN)
        return writer

    def _reap(self) -> bool:
        """Whether any process is left. Orphans become a subreaper's children, so no child means no tree."""
        while True:
            try:
                pid, wait_status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            if pid == self._main_pid and self._wait_status is None:
                # A signal sent to the whole tree at once may have ended the task before it was read here.
                self._read_signals()
                self._wait_status = wait_status
                if self._deadline == _NEVER:
                    self._end_within(self._grace_seconds)

    def _end_within(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def _enforce_deadline(self) -> float:
        """Signals the tree as is due, and returns how long nothing more will be."""
        if self._deadline != _NEVER and not self._terminated:
            self._terminated = True
            # A stopped process handles TERM only once it is continued.
            _signal_tree(signal.SIGTERM, signal.SIGCONT)
        left = self._deadline - time.monotonic()
        if left > 0:
            return min(left, _LONGEST_POLL_SECONDS)
        _signal_tree(signal.SIGKILL)
        return _KILL_AGAIN_SECONDS

    def _handle_events(self, wait_seconds: float) -> None:
        for descriptor, _ in self._poller.poll(wait_seconds * 1000):
            if descriptor == _AGENT:
                self._read_orders()
            elif descriptor != self._signals:
                self._copy_output(descriptor)
            else:
                self._read_signals()
        if self._watched and self._unannounced:
            self._watched = self._unannounced = False
            _tell_agent("output")

    def _read_signals(self) -> None:
        try:
            numbers = os.read(self._signals, 4096)
        except BlockingIOError:
            return
        for number in numbers:
            if number in _END_SIGNALS:
                self._end_within(self._grace_seconds)
                if self._wait_status is None:
                    self._interruption = self._interruption or number

    def _read_orders(self) -> None:
        try:
            data = os.read(_AGENT, 4096)
        except OSError:
            data = b""
        if not data:
            self._poller.unregister(_AGENT)
        *lines, self._unread_orders = (self._unread_orders + data).split(b"\n")
        for line in lines:
            order, _, argument = line.partition(b" ")
            if order == b"watch":
                self._watched = True
            elif order == b"kill":
                # A main process that has already ended keeps its own status.
                self._reap()
                self._killed = self._killed or self._wait_status is None
                self._end_within(float(argument))

    def _copy_output(self, pipe: int) -> None:
        try:
            data = os.read(pipe, _READ_BYTES)
        except BlockingIOError:
            return
        if not data:
            self._poller.unregister(pipe)
            del self._log_of_pipe[pipe]
            return
        self._unannounced = True
        try:
            while data:
                data = data[os.write(self._log_of_pipe[pipe], data) :]
        except OSError:
            return  # A full disk costs the output, not the task.


def _catch_signals() -> int:
    """A pipe that receives the number of each signal."""
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGUSR1, signal.SIGUSR2, *_END_SIGNALS):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    return reader


def _become_subreaper() -> None:
    arguments = map(ctypes.c_ulong, (1, 0, 0, 0))
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, *arguments):
        raise OSError(ctypes.get_errno(), "prctl")


def _start(argv: list[bytes], environment: dict[bytes, bytes], outputs: tuple[int, int]) -> tuple[int, int]:
    """The main process's id, and the errno of its exec or 0."""
    failure_reader, failure_writer = os.pipe()
    pid = os.fork()
    if not pid:
        try:
            _prepare_process(outputs)
            os.execvpe(argv[0], argv, environment)
        except (OSError, ValueError) as error:
            os.write(failure_writer, b"%d" % getattr(error, "errno", errno.EINVAL))
        finally:
            os._exit(127)
    for descriptor in (failure_writer, *outputs):
        os.close(descriptor)
    failure = os.read(failure_reader, 16)
    os.close(failure_reader)
    return pid, int(failure or 0)


def _prepare_process(outputs: tuple[int, int]) -> None:
    """Runs between fork and exec."""
    # In a group of its own, the task's `kill 0` spares the supervisor.
    os.setpgid(0, 0)
    os.chdir("sandbox")
    for target, source in enumerate((os.open(os.devnull, os.O_RDONLY), *outputs)):
        os.dup2(source, target)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)


def _signal_tree(*numbers: int) -> None:
    """Signals whole groups, which no fork can slip out of. In the tree's sessions, groups hold no strangers."""
    pids = _descendants()
    signalled: set[int] = set()
    # A further round catches a process that changed its group meanwhile.
    while targets := {target for pid in pids if (target := _kill_target(pid))} - signalled:
        signalled |= targets
        for target in targets:
            try:
                for number in numbers:
                    os.kill(target, number)
            except (ProcessLookupError, PermissionError):
                continue


def _kill_target(pid: int) -> int | None:
    try:
        group = os.getpgid(pid)
    except ProcessLookupError:
        return None
    return pid if group == os.getpgrp() else -group


def _descendants() -> set[int]:
    me = os.getpid()
    children_of = _listed_children if os.path.exists(f"/proc/{me}/task/{me}/children") else _scanned_children
    found: set[int] = set()
    # The second walk finds processes that were orphaned, and so moved here, during the first.
    for _ in range(2):
        generation = {me}
        while generation := children_of(generation) - found:
            found |= generation
    return found


def _listed_children(parents: set[int]) -> set[int]:
    children: set[int] = set()
    for parent in parents:
        try:
            threads = os.listdir(f"/proc/{parent}/task")
        except OSError:
            continue
        for thread in threads:
            children.update(map(int, _read_proc(f"{parent}/task/{thread}/children").split()))
    return children


def _scanned_children(parents: set[int]) -> set[int]:
    """For kernels built without the lists of children."""
    children = set()
    for name in filter(str.isdigit, os.listdir("/proc")):
        fields = _read_proc(f"{name}/stat").rpartition(b")")[2].split()
        if fields and int(fields[1]) in parents:
            children.add(int(name))
    return children


def _read_proc(path: str) -> bytes:
    try:
        with open(f"/proc/{path}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def _tell_agent(line: str) -> None:
    try:
        os.write(_AGENT, f"{line}\n".encode())
    except OSError:
        return  # The task does not depend on the agent.


def _publish(status: dict[str, int]) -> None:
    text = "{" + ", ".join(f'"{key}": {value}' for key, value in {"version": STATUS_VERSION, **status}.items()) + "}"
    try:
        with open("status.new", "x") as file:
            file.write(f"{text}\n")
        os.replace("status.new", "status")
    finally:
        _tell_agent(f"ended {text}")


def main() -> None:
    os.chdir(sys.argv[1])
    argv, environment, grace_seconds, open_files = marshal.loads(sys.stdin.buffer.read())
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(open_files, soft), hard))
    _publish(Supervisor(grace_seconds).run(argv, environment))
    os._exit(0)  # The agent waits for this exit, and the interpreter has nothing to tidy.


if __name__ == "__main__":
    main()
