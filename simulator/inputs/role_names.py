"""Turns the values of the role columns into role names, one to one."""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from evenhand.model.checks import MAX_NAME_LENGTH
from evenhand.model.errors import invalid, quoted
from evenhand.model.roles import DEFAULT_ROLE, MAX_ROLE_DEPTH
from evenhand.simulator.inputs.source import Source
from evenhand.simulator.inputs.table import Table, column_name

MAX_COLUMNS = 4
_RENAMES_SHOWN = 5
_SUFFIX_ROOM = 8


def role_columns(source: Source, choice: str, present: Sequence[str]) -> list[str]:
    """The columns that roles come from. `choice` is a column, or `a/b` to nest them."""
    names = [column_name(part) for part in ([choice] if column_name(choice) in present else choice.split("/"))]
    if len(names) > MAX_COLUMNS:
        raise invalid("", f"{quoted(choice)} nests {len(names)} role columns; the maximum is {MAX_COLUMNS}")
    for name in names:
        if name not in present:
            hint = f"give --role-column one of {Table.listed(present)}"
            raise source.error(f"there is no column {quoted(name)} to take roles from: {hint}")
    return names


def name_roles(rows: Collection[tuple[str, ...]]) -> tuple[dict[tuple[str, ...], str], list[str]]:
    """The role of each combination of values, and notes on those that had to change."""
    columns = [set(values) for values in zip(*rows, strict=True)]
    names = [_names(values, level, len(columns)) for level, values in enumerate(columns)]
    roles = {row: "/".join(level[value] for level, value in zip(names, row, strict=True)) for row in rows}
    return roles, _renaming_notes(names) + _case_notes(set(roles.values()))


def _names(values: Collection[str], level: int, levels: int) -> dict[str, str]:
    """A distinct name for each value. Only the first column may hold a path, or `a/b` + `c` would be `a` + `b/c`."""
    depth = MAX_ROLE_DEPTH - levels + 1 if level == 0 else 1
    length = (MAX_NAME_LENGTH + 1) // levels - 1
    wanted = {
        value: value if value == DEFAULT_ROLE and levels == 1 else _sanitized(value, depth, length)
        for value in sorted(values)
    }
    names = {value: name for value, name in wanted.items() if name == value}
    taken, tries = set(names), Counter[str]()
    for value, name in wanted.items():
        stem = name
        if value not in names:
            while name in taken:
                tries[stem] += 1
                name = f"{stem[: length - _SUFFIX_ROOM].rstrip('/')}-{tries[stem] + 1}"
            names[value] = name
            taken.add(name)
    return names


def _sanitized(value: str, depth: int, length: int) -> str:
    text = "".join(char if char.isprintable() and char != " " else "-" for char in value[:length])
    parts = [part.lstrip("-") for part in text.split("/")]
    parts = [part for part in parts if part not in ("", ".", "..", "*")] or ["none"]
    return "/".join(parts) if len(parts) <= depth else "-".join(parts)


def _renaming_notes(names: Sequence[Mapping[str, str]]) -> list[str]:
    changes = [(value, name) for level in names for value, name in level.items() if name != value]
    if not changes:
        return []
    shown = [f"{quoted(value) if value else 'an empty cell'} is {name}" for value, name in changes[:_RENAMES_SHOWN]]
    more = f", and {len(changes) - len(shown):,} more" if len(changes) > len(shown) else ""
    return [f"Values that cannot name a role were renamed: {', '.join(shown)}{more}."]


def _case_notes(roles: Collection[str]) -> list[str]:
    ordered = sorted(roles, key=lambda role: (role.casefold(), role))
    pairs = [pair for pair in itertools.pairwise(ordered) if pair[0].casefold() == pair[1].casefold()]
    return [f"Roles that differ only in letter case are kept apart, such as {a} and {b}." for a, b in pairs[:1]]
