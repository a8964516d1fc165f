"""Compares the lines in `promised.txt` with those of the product as it is."""

import ast
import re
from pathlib import Path

from tests.compatibility import names, outputs

RECORD = Path(__file__).with_name("promised.txt")

_SIGNATURE = re.compile(r"(python [\w.]+(?: async)?)(\(.*\))")
_MEMBERS = re.compile(r"(.* has) (.*)")
_REQUIREMENT = re.compile(r"(command .*): requires .*")


def describe():
    return sorted({*names.python_lines(), *outputs.lines()})


def recorded():
    return [line for line in RECORD.read_text().splitlines() if not line.startswith("command ")]


def breaks(promised, present):
    """A line may go only if one has come that promises as much. A new one breaks only if it demands something."""
    before, after = set(promised), set(present)
    found = []
    for old in sorted(before - after):
        successors = [new for new in sorted(after - before) if _subject(new) == _subject(old)]
        if not _REQUIREMENT.fullmatch(old) and not any(_covers(new, old) for new in successors):
            found.append("\n now: ".join([f"gone: {old}", *successors]))
    demands = filter(None, map(_REQUIREMENT.fullmatch, sorted(after - before)))
    return found + [f"new: {demand[0]}" for demand in demands if demand[1] in before]


def _subject(line):
    match = _SIGNATURE.fullmatch(line) or _MEMBERS.fullmatch(line)
    return match[1] if match else line


def _covers(new, old):
    if _MEMBERS.fullmatch(old) and not _SIGNATURE.fullmatch(old):
        return _members(old) <= _members(new)
    return _takes_every_call(_arguments(new), _arguments(old))


def _members(line):
    return set(_MEMBERS.fullmatch(line)[2].split(", "))


def _arguments(line):
    return ast.parse(f"def function{_SIGNATURE.fullmatch(line)[2]}: pass").body[0].args


def _takes_every_call(new, old):
    new_defaults, old_defaults = _defaults(new), _defaults(old)
    return (
        _positional(new)[: len(_positional(old))] == _positional(old)
        and len(new.posonlyargs) <= len(old.posonlyargs)
        and all(getattr(new, rest) or not getattr(old, rest) for rest in ("vararg", "kwarg"))
        and old_defaults.keys() <= new_defaults.keys()
        and all(default in (None, new_defaults[name]) for name, default in old_defaults.items())
        and all(default or name in old_defaults for name, default in new_defaults.items())
    )


def _positional(arguments):
    return [each.arg for each in (*arguments.posonlyargs, *arguments.args)]


def _defaults(arguments):
    """By parameter, its default as source text, or None if it is required."""
    positional = _positional(arguments)
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
    parameters = positional + [each.arg for each in arguments.kwonlyargs]
    return {name: default and ast.unparse(default) for name, default in zip(parameters, defaults, strict=True)}
