"""The public Python names and the command line, as lines of text."""

import dataclasses
import dis
import enum
import importlib
import inspect
import pkgutil
import sys
import tomllib
import types
from pathlib import Path

# Their `__all__` is for Evenhand's other folders.
INTERNAL = ("agent.core", "cli", "local.demo", "store", "wire")

# The master uses far more of these than a program may.
_HOLDING = "agent_id framework_id preemptible resources role"
PARTLY_PUBLIC = {
    "evenhand.allocator.Allocation": _HOLDING,
    "evenhand.allocator.Grant": f"{_HOLDING} entries serial",
    "evenhand.allocator.Allocator": """
        __init__ accept add_agent add_framework adopt agent_usage allocate clear_filters decline explain framework_usage
        has_work holds next_filter_end next_review policies policy release remove_agent remove_framework replace request
        review revive role roles set_agent_active set_policies set_shard_of_agent set_shards set_usage_known suppress
        take_notices total unsuppress update_framework usage
    """,
}

_PROTOCOLS = "aenter aexit aiter anext enter exit iter len contains getitem add sub and or le bool await"
_DUNDERS = {f"__{name}__" for name in _PROTOCOLS.split()}


def python_lines():
    for package in _packages():
        for name in getattr(package, "__all__", ()):
            yield from object_lines(f"{package.__name__}.{name}", getattr(package, name))


def object_lines(path, value):
    if isinstance(value, enum.EnumType):
        yield from (f"python {path}.{member.name} = {member.value!r}" for member in value)
        yield from _member_lines(path, value)
    elif inspect.isclass(value):
        if "__init__" in PARTLY_PUBLIC.get(path, "__init__"):
            yield f"python {path}{_parameters(value)}"
        yield from _member_lines(path, value)
        if issubclass(value, tuple):
            yield f"python {path} unpacks into {len(value._fields)} items"
    elif inspect.isfunction(value):
        yield _function_line(path, value)
    elif isinstance(value, types.UnionType):
        yield from (f"python {path} includes {member.__name__}" for member in value.__args__)
    else:
        yield f"python {path}"


def _packages():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    pending = list(project["tool"]["setuptools"]["package-dir"])
    while pending:
        if (name := pending.pop()).removeprefix("evenhand.") not in INTERNAL:
            yield (package := importlib.import_module(name))
            pending += [each.name for each in pkgutil.iter_modules(package.__path__, f"{name}.") if each.ispkg]


def _member_lines(path, kind):
    """Only what Evenhand defines: a base class of Python's or Dask's differs from one version of those to the next."""
    ours = [base for base in kind.__mro__ if base.__module__.partition(".")[0] == kind.__module__.partition(".")[0]]
    fields = [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else ()
    members = {name: member for base in reversed(ours) for name, member in vars(base).items()}
    members = dict.fromkeys(_assigned_in(members.get("__init__"))) | members | dict.fromkeys(fields)
    if path in PARTLY_PUBLIC:
        members = {name: member for name, member in members.items() if name in PARTLY_PUBLIC[path].split()}
    attributes = []
    for name, member in members.items():
        if name.startswith("_") and name not in _DUNDERS:
            continue
        if name in _DUNDERS:
            attributes.append(name)
        elif isinstance(member, staticmethod | classmethod):
            yield _function_line(f"{path}.{name}", getattr(kind, name))
        elif inspect.isfunction(member):
            yield _function_line(f"{path}.{name}", types.MethodType(member, kind))
        elif not isinstance(member, kind):
            attributes.append(name)
    if attributes:
        yield f"python {path} has {', '.join(sorted(attributes))}"


def _assigned_in(method):
    steps = dis.get_instructions(method) if inspect.isfunction(method) else ()
    return [step.argval for step in steps if step.opname == "STORE_ATTR"]


def _function_line(path, function):
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    return f"python {path}{' async' if is_async else ''}{_parameters(function)}"


def _parameters(function):
    plain = [
        each.replace(annotation=each.empty, default=_default(each.default))
        for each in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(plain))


class _Source(str):
    __repr__ = str.__str__


def _default(value):
    if isinstance(value, str) and value == sys.executable:
        return _Source("sys.executable")
    if value is inspect.Parameter.empty or value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, enum.Enum):
        return _Source(f"{type(value).__name__}.{value.name}")
    return value if isinstance(value, tuple) and all(isinstance(item, str) for item in value) else _Source("...")
