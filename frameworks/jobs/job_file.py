"""The TOML file that `job apply` reads. docs/job-file.md lists its keys."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from evenhand.client.toml_file import read_toml
from evenhand.client.toml_keys import check_version, key_path, spelling_suggestion
from evenhand.frameworks.jobs.spec import (
    DEFAULT_RESOURCES,
    MAX_SERVICE_INSTANCES,
    JobKind,
    JobSpec,
    UpdatePolicy,
    check_job_name,
    check_nothing_is_zero,
    check_variables,
)
from evenhand.model import Constraint, EvenhandError, HealthCheck, Resources
from evenhand.model.checks import check_count
from evenhand.model.durations import parse_duration
from evenhand.model.errors import invalid, quoted
from evenhand.model.resource_text import read_items

VERSION = 1

_CHECKS = ("command", "tcp", "http")
# By table and key, mistakes that are not of spelling.
_MEANT = {("", "count"): "instances", ("health", "port"): "port_index, where 0 is $PORT0"}


class _Key(NamedTuple):
    """`field` is the setting that it fills, if that has another name."""

    read: Callable[[Any], object]
    field: str = ""


def read_job_file(path: str | os.PathLike[str]) -> JobSpec:
    """A refusal names the file, and the key as the file spells it."""
    document = read_toml(path)
    try:
        return _job(document)
    except EvenhandError as error:
        raise _in_file(path, error) from None


@contextlib.contextmanager
def naming_keys(path: str | os.PathLike[str]) -> Iterator[None]:
    """A refusal of one of a job's settings is that of a key in this file."""
    try:
        yield
    except EvenhandError as error:
        field = error.field.removeprefix("job.")
        if re.split(r"[.\[]", field)[0] not in {*_JOB, *_KEY_OF_FIELD}:
            raise
        raise _in_file(path, _by_key(error.restated(error.message, field))) from None


def _in_file(path: str | os.PathLike[str], error: EvenhandError) -> EvenhandError:
    return error.restated(f"{os.fspath(path)}: {error}")


def _by_key(error: EvenhandError, table: str = "") -> EvenhandError:
    field = error.field.partition("[")[0]
    key = _KEY_OF_FIELD.get(f"{table}.{field}" if table else field)
    return error if key is None else error.restated(error.message, key.removeprefix(f"{table}."))


def _built(kind: Callable[..., Any], settings: Mapping[str, object], table: str = "") -> Any:
    try:
        return kind(**settings)
    except EvenhandError as error:
        raise _by_key(error, table) from None


def _job(document: dict[str, Any]) -> JobSpec:
    check_version(document, VERSION)
    _check_nothing_fell_into_env(document)
    settings = _settings(document, "")
    settings.pop("version", None)
    for key, example in (("name", '"web"'), ("command", '"python -m http.server $PORT0"')):
        if key not in settings:
            place = " above the first table" if document.keys() & {"env", *_TABLES} else ""
            raise invalid(key, f"is missing: add a line such as {key} = {example}{place}")
    check_job_name(settings["name"])
    spec: JobSpec = _built(JobSpec, {"kind": JobKind.SERVICE} | settings)
    check_variables(spec)
    return spec


def _check_nothing_fell_into_env(document: Mapping[str, Any]) -> None:
    """Any name can be a variable's, so a key that was added at the end of the file would go unnoticed."""
    env = document.get("env")
    for key in env if isinstance(env, dict) else ():
        if key in _JOB and key not in (*document, "version", "env", *_TABLES):
            cure = f"move it above the first table, or to have a variable of this name, set {key} there as well"
            raise invalid(f"env.{key}", f"looks like a key of the job itself: {cure}")


def _settings(values: object, table: str) -> dict[str, Any]:
    if not isinstance(values, dict):
        raise _wrong(values, f"a table, written [{table}]")
    keys, settings = _TABLES.get(table, _JOB), {}
    for name, value in values.items():
        if name not in keys:
            raise invalid(key_path(name), f"is not a known key{' here' if table else ''}: {_cure(name, value, table)}")
        try:
            settings[keys[name].field or name] = keys[name].read(value)
        except EvenhandError as error:
            raise error.within(name) from None
    return settings


def _cure(name: str, value: object, table: str) -> str:
    known = _TABLES.get(table, _JOB)
    if meant := _MEANT.get((table, name)):
        return f"did you mean {meant}?"
    if table and name in _JOB:
        return f"write it as [{name}]" if isinstance(value, dict) else "move it above the first table"
    if home := next((other for other, keys in _TABLES.items() if name in keys), None):
        return f"move it under [{home}]"
    if not table and name in ("cpus", "cpu", "mem", "memory", "gpus", "gpu", "disk"):
        return 'give amounts as in resources = "cpus:2;mem:4Gi"'
    return spelling_suggestion(name, known) or f"use {', '.join(known)}"


def _wrong(value: object, expected: str) -> EvenhandError:
    shown = str(value).lower() if isinstance(value, bool) else quoted(value)
    return invalid("", f"must be {expected}, not {shown}")


def _of_type(expected: str, *types: type) -> Callable[[Any], Any]:
    def read(value: object) -> object:
        # Not isinstance, to which true is a number.
        if type(value) not in types:
            raise _wrong(value, expected)
        return value

    return read


_text = _of_type("text in quotes", str)
_whole = _of_type("a whole number without quotes", int)
_number = _of_type("a number without quotes", int, float)
_switch = _of_type("true or false, without quotes", bool)


def _one_of(choices: Mapping[str, object]) -> Callable[[Any], object]:
    def read(value: object) -> object:
        if not isinstance(value, str) or value not in choices:
            raise _wrong(value, " or ".join(f'"{choice}"' for choice in choices))
        return choices[value]

    return read


def _seconds(value: Any) -> object:
    if isinstance(value, str):
        return parse_duration("", value)
    return _of_type('a time such as "45s", or a number of seconds', int, float)(value)


def _texts(value: object, expected: str) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise _wrong(value, expected)
    return value


def _shell_text(value: object) -> str:
    if not (text := str(_text(value))).strip():
        raise invalid("", "must not be empty")
    return text


def _command(value: object) -> object:
    return _shell_text(value) if isinstance(value, str) else _texts(value, "text, or a list with each item in quotes")


def _resources(value: object) -> Resources:
    text = _of_type('text such as "cpus:2;mem:4Gi"', str)(value)
    size = Resources.parse(text)
    check_nothing_is_zero({item.name for item in read_items(text)} - size.flattened().scalars.keys())
    return size if "cpus" in size.scalars else size + DEFAULT_RESOURCES


def _where(value: object) -> list[Constraint]:
    texts = [value] if isinstance(value, str) else _texts(value, 'text such as "rack=a", or a list of such')
    try:
        return [Constraint.parse(text) for text in texts]
    except EvenhandError as error:
        raise invalid("", error.message) from None


def _env(value: object) -> dict[str, str]:
    if not isinstance(value, dict):
        raise _wrong(value, 'a table, such as {MODE = "fast"}')
    for name, setting in value.items():
        # 1.10 and true have no one spelling as text.
        if type(setting) not in (str, int):
            raise _wrong(setting, "text in quotes").within(key_path(name))
    return {name: str(setting) for name, setting in value.items()}


def _health(value: object) -> object:
    settings = _settings(value, "health")
    given = [key for key in _CHECKS if settings.get(_HEALTH[key].field or key, False) is not False]
    if len(given) != 1:
        found = f"has {' and '.join(given)}" if given else "names no check"
        raise invalid("", f'{found}: give one of command = "...", tcp = true and http = "/path"')
    if given == ["command"] and "port_index" in settings:
        raise invalid("port_index", "is for tcp and http: a command finds the ports in $PORT0, $PORT1 and so on")
    if settings.get("path") == "":
        raise invalid("http", 'must be a path, such as "/"')
    settings.pop("tcp", None)
    return _built(HealthCheck, settings if given == ["command"] else {"port_index": 0} | settings, "health")


def _update(value: object) -> object:
    return _built(UpdatePolicy, _settings(value, "update"), "update")


def _canary(value: object) -> list[int]:
    if type(value) is int:
        check_count("", value, MAX_SERVICE_INSTANCES)
        return list(range(value))
    if not isinstance(value, list) or any(type(index) is not int for index in value):
        raise _wrong(value, "a count, or a list of indexes such as [0, 3]")
    return value


_JOB = {
    "version": _Key(_whole),
    "name": _Key(_text),
    "kind": _Key(_one_of({kind.value: kind for kind in JobKind})),
    "role": _Key(_text),
    "instances": _Key(_whole),
    "command": _Key(_command),
    "resources": _Key(_resources),
    "ports": _Key(_whole),
    "env": _Key(_env),
    "cwd": _Key(_text),
    "where": _Key(_where, "constraints"),
    "grace": _Key(_seconds, "grace_seconds"),
    "launch_rate": _Key(_number),
    "max_per_agent": _Key(_whole),
    "retries": _Key(_whole),
    "time_limit": _Key(_seconds, "time_limit_seconds"),
    "priority": _Key(_whole),
    "preemptible": _Key(_switch),
    "health": _Key(_health),
    "update": _Key(_update),
}
_HEALTH = {
    "command": _Key(_shell_text),
    "tcp": _Key(_of_type("true or false (true checks $PORT0, and port_index = 1 beside it $PORT1)", bool)),
    "http": _Key(_text, "path"),
    "port_index": _Key(_whole),
    "interval": _Key(_seconds, "interval_seconds"),
    "timeout": _Key(_seconds, "timeout_seconds"),
    "failures": _Key(_whole),
}
_UPDATE = {
    "batch_size": _Key(_whole),
    "watch": _Key(_seconds, "watch_seconds"),
    "start_deadline": _Key(_seconds, "start_deadline_seconds"),
    "min_available": _Key(_of_type('a count, or a part such as "80%"', int, str)),
    "surge": _Key(_whole),
    "max_failures": _Key(_whole),
    "rollback": _Key(_switch),
    "pending": _Key(_one_of({"park": False, "fail": True}), "fail_pending"),
    "canary": _Key(_canary),
}
_TABLES = {"health": _HEALTH, "update": _UPDATE}
_KEY_OF_FIELD = {"shell": "command", "argv": "command", "entries": "where"} | {
    prefix + key.field: prefix + name
    for prefix, keys in (("", _JOB), ("health.", _HEALTH), ("update.", _UPDATE))
    for name, key in keys.items()
    if key.field
}
