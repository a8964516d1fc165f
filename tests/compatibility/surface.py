"""Finds what a line of `promised.txt` promises and the product no longer has."""

import dataclasses
import dis
import inspect
import pkgutil
import re
from pathlib import Path

from tests.compatibility import commands

PROMISED = Path(__file__).with_name("promised.txt").read_text().splitlines()


def promises(*kinds):
    return [line for line in PROMISED if line.partition(" ")[0] in kinds]


def losses(lines, members_of):
    """`members_of(subject)` gives the subject's present members, or None if it is gone."""
    found = []
    for line in lines:
        subject, _, promised = line.partition(" has ")
        if (members := members_of(subject)) is None:
            found.append(f"{subject} is gone")
        elif promised and (lost := [name for name in promised.split(", ") if name not in members]):
            found.append(f"{subject} has lost {', '.join(lost)}")
    return found


def command_members(subject):
    """The flags that its help lists, and the words there, among which are their choices."""
    help_text = commands.run(*subject.split()[1:], "--help")
    listed = " ".join(re.findall(r"(?m)^  (-.*?)(?:  |$)", help_text))
    return re.findall(r"-[\w-]+", listed) + re.findall(r"\w[\w-]*", help_text)


def python_members(subject):
    """A subject that is a call counts as gone once that call would be refused."""
    path, is_async, call = re.fullmatch(r"python ([\w.]+)( async)?(?:\((.*)\))?", subject).groups()
    try:
        value = pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None
    if call is not None and not (_is_async(value) == bool(is_async) and _takes(value, re.findall(r"\w+=?", call))):
        return None
    return _attributes(value)


def _is_async(function):
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


def _takes(function, arguments):
    signature = inspect.signature(function)
    names = list(signature.parameters)
    positional = ["self"] * (names[:1] == ["self"]) + [each for each in arguments if not each.endswith("=")]
    keywords = {each[:-1]: None for each in arguments if each.endswith("=")}
    try:
        signature.bind(*positional, **keywords)
    except TypeError:
        return False
    return names[: len(positional)] == positional


def _attributes(kind):
    """With those that only its instances have."""
    fields = [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    steps = dis.get_instructions(kind.__init__) if inspect.isfunction(kind.__init__) else ()
    return {
        *dir(kind),
        *getattr(kind, "__dict__", ()),
        *fields,
        *(step.argval for step in steps if step.opname == "STORE_ATTR"),
    }
