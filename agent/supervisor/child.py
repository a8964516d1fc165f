"""Starts the task's main process."""

import errno
import os

from evenhand.agent.supervisor.events import signal
from evenhand.agent.supervisor.groups import GroupPlan, join_groups, write_control

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypedDict
else:
    TypedDict = dict


class Instructions(TypedDict):
    argv: list[bytes]
    # Only ever an argument to exec, so it cannot affect the supervisor.
    environment: dict[bytes, bytes]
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
    """The process's id, and a pipe that closes at the exec or else says `setup_errno N` or `start_errno N`."""
    os.mkdir("sandbox", 0o700)
    if credentials := instructions["credentials"]:
        # The pipes too, or the task could not open /dev/stdout.
        for target in ("sandbox", *outputs):
            os.chown(target, credentials[0], credentials[1])
    failure_reader, failure_writer = os.pipe()
    pid = os.fork()
    if not pid:
        step = b"setup_errno"
        try:
            _prepare(instructions, outputs)
            step = b"start_errno"
            _execute(instructions["argv"], instructions["environment"])
        except Exception as error:
            os.write(failure_writer, b"%s %d" % (step, getattr(error, "errno", None) or errno.EINVAL))
        finally:
            os._exit(127)
    for descriptor in (failure_writer, *outputs):
        os.close(descriptor)
    return pid, failure_reader


def _prepare(instructions: Instructions, outputs: tuple[int, int]) -> None:
    # In a group of its own, the task's `kill 0` spares the supervisor.
    os.setpgid(0, 0)
    # Before privileges are dropped, as the user may have no right to the folders above.
    os.chdir("sandbox")
    for target, source in enumerate((os.open(os.devnull, os.O_RDONLY), *outputs)):
        os.dup2(source, target)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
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
