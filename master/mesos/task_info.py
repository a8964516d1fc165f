"""Reads a Mesos task. Only a plain command is let through, so that no container's command runs on the host."""

from collections.abc import Sequence

from evenhand.master.mesos.framework_info import check_user
from evenhand.master.mesos.reading import Fields
from evenhand.master.mesos.resources import read_resources
from evenhand.model.access import Principal
from evenhand.model.checks import YEAR_SECONDS
from evenhand.model.errors import invalid
from evenhand.model.tasks import TaskSpec

# Mesos' own default.
_GRACE_SECONDS = 3.0
_UNSUPPORTED = {
    "health_check": "Mesos' health checks",
    "check": "checks",
    "max_completion_time": "a time limit on a task",
    "limits": "limits apart from a task's resources",
}
_NOT_FOR_THE_HOST = {
    "container": "containers",
    "docker": "containers",
    "image": "containers",
    "executor": "custom executors",
}


def read_task(task: Fields, caller: Principal) -> TaskSpec:
    _check_meant_for_host(task)
    for field, what in _UNSUPPORTED.items():
        if task.is_filled(field):
            raise invalid(task.path_of(field), f"Evenhand does not support {what}")
    command = task.child("command", required=True)
    _check_meant_for_host(command)
    if command.is_filled("uris"):
        raise invalid(command.path_of("uris"), "Evenhand does not support fetching URIs")
    check_user(command, caller)
    task_id, words, resources, grace = task.id("task_id"), _words(command), read_resources(task), read_grace(task)
    if not resources.scalars:
        raise invalid(task.path_of("resources"), "must hold an amount of something, such as cpus")
    # The agent fills in the sandbox.
    env = {"MESOS_SANDBOX": "", **dict(map(_variable, command.child("environment").children("variables")))}
    with task.blamed():
        return TaskSpec(task_id, words, resources, env=env, grace_seconds=_GRACE_SECONDS if grace is None else grace)


def read_grace(parent: Fields) -> float | None:
    policy = parent.child("kill_policy")
    if "grace_period" not in policy:
        return None
    if (nanoseconds := policy.child("grace_period").number("nanoseconds")) < 0:
        raise invalid(policy.path_of("grace_period"), "must not be negative")
    return min(nanoseconds / 1e9, YEAR_SECONDS)


def _check_meant_for_host(parent: Fields) -> None:
    """Refuses a container, even by an empty field or one that Mesos would pass over, such as `containerInfo`."""
    for field in parent:
        if what := _NOT_FOR_THE_HOST.get(field.lower().removesuffix("info").rstrip("_")):
            raise invalid(parent.path_of(field), f"Evenhand does not support {what}, only plain commands")


def _words(command: Fields) -> str | Sequence[str]:
    """The command's words. Mesos' `arguments` begin with the program's name for itself."""
    value = command.text("value")
    return value if command.flag("shell", True) else [value, *command.texts("arguments")[1:]]


def _variable(variable: Fields) -> tuple[str, str]:
    if variable.text("type", "") == "SECRET" or variable.is_filled("secret"):
        raise invalid(variable.path, "Evenhand does not support secrets")
    return variable.text("name"), variable.text("value")
