"""Starts supervisors. `supervisor/__init__.py` describes what they are given."""

import enum
import importlib.util
import marshal
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from importlib.abc import InspectLoader
from itertools import islice
from types import CodeType
from typing import Any

from evenhand.agent.core import StartProcess
from evenhand.agent.gpus import MachineGpus
from evenhand.agent.isolation.limits import Isolation
from evenhand.agent.isolation.open_files import ORDINARY_LIMIT
from evenhand.agent.isolation.users import Users
from evenhand.agent.runtime.environment import task_environment
from evenhand.agent.runtime.status import create_status
from evenhand.agent.storage.disk import output_bounds
from evenhand.agent.storage.task_folder import TaskFolder
from evenhand.agent.supervisor.child import Instructions
from evenhand.agent.supervisor.options import Options
from evenhand.model import AgentSpec
from evenhand.model.agent_messages import Launch
from evenhand.model.fields import fields_of, is_value
from evenhand.model.tasks import MAX_IMPOSED_GRACE_SECONDS, OutputMode, TaskOptions

# With `utf8`, text in a task's options reaches the kernel as UTF-8, whatever the locale.
_PYTHON = (sys.executable, "-I", "-S", "-X", "utf8")

# Each after those that it imports.
_MODULES = (
    "loop",
    "link",
    "output",
    "input",
    "tree",
    "cgroups",
    "devices",
    "memory",
    "diagnosis",
    "options",
    "child",
    "health",
    "main",
)
_LOADER = """
modules, function, arguments = marshal.loads(sys.stdin.buffer.read())
for name, code in modules:
    module = sys.modules[name] = type(sys)(name)
    exec(code, vars(module))
getattr(module, function)(*arguments)
"""
# This is what `ps` shows, so it is short.
_COMMAND = "import marshal,sys;exec(marshal.load(sys.stdin.buffer))"


def _code_of(name: str) -> tuple[str, CodeType | None]:
    spec = importlib.util.find_spec(name)
    assert spec is not None and isinstance(spec.loader, InspectLoader)
    return name, spec.loader.get_code(name)


# Read now, before an upgrade can replace the files.
_CODE = {name: _code_of(f"evenhand.agent.supervisor.{name}") for name in _MODULES}


class Spawner:
    """Turns a launch into a task folder and a supervisor. `max_log_bytes` caps every output, if it is given."""

    def __init__(
        self,
        spec: AgentSpec,
        isolation: Isolation,
        users: Users,
        max_log_bytes: int | None,
        gpus: Callable[[], MachineGpus],
    ) -> None:
        self._gpus = gpus
        self._spec = spec
        self._isolation = isolation
        self._users = users
        newest_bytes, self._reserve_bytes = output_bounds(users.tasks)
        self._max_log_bytes, self._is_capped = max_log_bytes or newest_bytes, max_log_bytes is not None

    def spawn(self, start: StartProcess, folder: TaskFolder) -> tuple["subprocess.Popen[bytes]", socket.socket]:
        """A new supervisor, and a connection to it. It blocks, and raises EvenhandError if the user is refused."""
        instructions = self._instruct(start, folder)
        # An existing folder fails here, which stops even a launch that is too old to be remembered.
        folder.path.mkdir(0o700)
        create_status(folder, list(instructions["cgroups"]))
        with ExitStack() as files, ExitStack() as on_failure:
            # The socket exists before the supervisor, so there is no moment at which an agent would miss it.
            listener = files.enter_context(socket.socket(socket.AF_UNIX))
            folder.listen_on(listener)
            connection = on_failure.enter_context(folder.connect())
            stdin = files.enter_context(tempfile.TemporaryFile(dir=folder.path))
            stdin.write(program(_MODULES, "main", dict(instructions)))
            stdin.seek(0)
            log = os.open(folder.supervisor_log, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            files.callback(os.close, log)
            if instructions["credentials"]:
                folder.path.chmod(0o711)
            supervisor = subprocess.Popen(
                [*python_command("evenhand-supervisor"), folder.path],
                stdin=stdin,
                stdout=listener.fileno(),
                stderr=log,
                cwd=folder.path,
                env=python_environment(),
                start_new_session=True,
            )
            on_failure.pop_all()
        return supervisor, connection

    def _instruct(self, start: StartProcess, folder: TaskFolder) -> Instructions:
        account, credentials = self._users.admit(start.launch.user)
        limits = self._isolation.limits_for(start.launch)
        environment = task_environment(
            start, self._spec, folder.sandbox, account, self._gpus(), confined=limits.is_confined
        )
        mode = start.launch.task.output
        return Instructions(
            argv=[argument.encode(errors="surrogateescape") for argument in start.launch.task.argv],
            options=options_of(start.launch.task, environment),
            health_port=_health_port(start.launch),
            time_limit_seconds=start.time_left_seconds,
            time_limit_grace_seconds=min(start.launch.task.grace_seconds, MAX_IMPOSED_GRACE_SECONDS),
            open_files=ORDINARY_LIMIT,
            takes_input=start.launch.task.takes_input,
            output_mode=(OutputMode.NEWEST if self._is_capped and mode is OutputMode.WHOLE else mode).value,
            max_log_bytes=self._max_log_bytes,
            reserve_bytes=self._reserve_bytes,
            credentials=credentials,
            cgroups=limits.cgroups,
            denial=limits.denial,
            memory_mib=limits.memory_mib,
            oom_counter=limits.oom_counter,
        )


def python_command(label: str) -> list[str]:
    """The command of a small Python that runs the `program` on its standard input. `ps` shows the label."""
    return [*_PYTHON, "-c", _COMMAND, label]


def python_environment() -> dict[str, str]:
    """The variables that some builds of Python need to find their own library."""
    return {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}


def program(modules: Sequence[str], function: str, *arguments: Any) -> bytes:
    """A program that loads these modules of the supervisor's, and calls a function of the last."""
    return marshal.dumps(_LOADER) + marshal.dumps(([_CODE[name] for name in modules], function, arguments))


def options_of(task: TaskOptions, environment: dict[str, str]) -> Options:
    """All of the task's options as a supervisor gets them, with `environment` in place of the task's own `env`."""
    return {name: environment if name == "env" else _built_in(value) for name, value in task.options().items()}


def _built_in(value: Any) -> object:
    """The value in built-in types, which are all that a supervisor knows."""
    if isinstance(value, enum.Enum):
        return value.value
    if is_value(value):
        return {field.name: _built_in(getattr(value, field.name)) for field in fields_of(value.__class__)}
    if isinstance(value, Mapping):
        return {key: _built_in(each) for key, each in value.items()}
    return list(map(_built_in, value)) if isinstance(value, list | tuple) else value


def _health_port(launch: Launch) -> int:
    if (health := launch.task.health) is None or health.port_index is None:
        return 0
    return next(islice(launch.resources.flattened().ports, health.port_index, None))
