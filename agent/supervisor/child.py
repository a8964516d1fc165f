"""Starts the task's main process, and its health commands."""

import errno
import os

from evenhand.agent.supervisor.events import fork_deaf, signal
from evenhand.agent.supervisor.groups import GroupPlan, join_groups, write_control

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypedDict
else:
    TypedDict = dict


class Check(TypedDict):
    # Empty for a check of the port, which is a number here and not an index.
    command: bytes
    port: int
    path: str
    interval_seconds: float
    timeout_seconds: float
    failures: int


class Instructions(TypedDict):
    argv: list[bytes]
    # Only ever an argument to exec, so it cannot affect the supervisor.
    environment: dict[bytes, bytes]
    # Empty for the sandbox.
    cwd: bytes
    check: Check | None
    grace_seconds: float
    open_files: int
    max_log_bytes: int
    # The user, the group and the further groups, unless the supervisor's own will do.
    credentials: tuple[int, int, list[int]] | None
    groups: GroupPlan
    # 0 for no limit. It is enforced by polling unless there is an `oom_counter`, the kernel's file of kills.
    memory_mib: int
    oom_counter: str
    # The first to go when the machine runs out of memory.
    expendable: bool


def start(instructions: Instructions, outputs: tuple[int, int]) -> tuple[int, int]:
    """Makes the sandbox, forks the main process, and closes `outputs`."""
    os.mkdir("sandbox", 0o700)
    if credentials := instructions["credentials"]:
        os.chown("sandbox", credentials[0], credentials[1])
    started = fork_as_task(instructions, instructions["argv"], outputs)
    for descriptor in outputs:
        os.close(descriptor)
    return started


def fork_as_task(instructions: Instructions, argv: list[bytes], outputs: tuple[int, int]) -> tuple[int, int]:
    """The process's id, and a pipe that closes at the exec or else names the step that failed, as in `cwd_errno N`."""
    if credentials := instructions["credentials"]:
        # Or it could not open /dev/stdout.
        for pipe in outputs:
            os.chown(pipe, credentials[0], credentials[1])
    failure_reader, failure_writer = os.pipe()
    try:
        pid = fork_deaf()
        if not pid:
            _become(instructions, argv, outputs, failure_writer)
    except OSError:
        os.close(failure_reader)
        raise
    finally:
        os.close(failure_writer)
    return pid, failure_reader


def _become(instructions: Instructions, argv: list[bytes], outputs: tuple[int, int], failure_writer: int) -> None:
    step, environment = b"setup_errno", instructions["environment"]
    try:
        _prepare(instructions, outputs)
        if cwd := instructions["cwd"]:
            step = b"cwd_errno"
            os.chdir(cwd)
            # PWD may not hold `..`, and after a link only the kernel knows where that leads.
            if b".." in cwd.split(b"/"):
                environment[b"PWD"] = os.getcwdb()
        step = b"start_errno"
        _execute(argv, environment)
    except Exception as error:
        os.write(failure_writer, b"%s %d" % (step, getattr(error, "errno", None) or errno.EINVAL))
    finally:
        os._exit(127)


def _prepare(instructions: Instructions, outputs: tuple[int, int]) -> None:
    # In a group of its own, the task's `kill 0` spares the supervisor.
    os.setpgid(0, 0)
    # Before privileges are dropped, as the user may have no right to the folders above.
    os.chdir("sandbox")
    for target, source in enumerate((os.open(os.devnull, os.O_RDONLY), *outputs)):
        os.dup2(source, target)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    if instructions["expendable"] and os.access("/proc/self/oom_score_adj", os.W_OK):
        write_control("/proc/self/oom_score_adj", "1000")
    join_groups(instructions["groups"])
    if credentials := instructions["credentials"]:
        user, group, further_groups = credentials
        os.setgroups(further_groups)
        os.setresgid(group, group, group)
        os.setresuid(user, user, user)


def _execute(argv: list[bytes], environment: dict[bytes, bytes]) -> None:
    """Not `os.execvpe`, which imports a module, and takes a closed folder on the path for a forbidden program."""
    if b"/" in argv[0]:
        os.execve(argv[0], argv, environment)
    failure = OSError(errno.ENOENT, "not on the path")
    for folder in environment[b"PATH"].split(b":"):
        program = os.path.join(folder, argv[0])
        try:
            os.execve(program, argv, environment)
        except OSError as error:
            if failure.errno == errno.ENOENT and os.path.exists(program):
                failure = error
    raise failure
