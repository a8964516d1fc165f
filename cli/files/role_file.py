"""The files that `role apply` reads, told apart by content, and the TOML that `role export` prints."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic

from evenhand.cli.files.role_imports.imported import RoleFile
from evenhand.cli.files.role_imports.mesos import read_mesos
from evenhand.client.toml_file import parse_toml, read_text
from evenhand.client.toml_keys import check_version, key_path, spelling_suggestion
from evenhand.model import EvenhandError, RoleChange, RolePolicy, format_amounts
from evenhand.model.amounts import canonical_name, parse_amount
from evenhand.model.errors import invalid, quoted
from evenhand.model.resource_text import parse_amount_changes

VERSION = 1

# No TOML file starts in either of these ways.
_JSON_START = re.compile(r"(?:\s|(?:#|//).*+)*+(?:\{|\[\s*[{\]])")
_YAML_START = re.compile(r"""---|%YAML|- |["']?[\w./-]+["']?[ \t]*:""")
_YUNIKORN_KEYS = {"partitions", "kind", "yunikornDefaults"}

_EXPECTED = {
    "roles": "a table for each role, such as [roles.eng]",
    "weight": "a number without quotes",
}


class _Role(pydantic.BaseModel, extra="forbid", strict=True):
    weight: float = 1.0
    guarantee: object = {}
    limit: object = {}


class _RoleFile(pydantic.BaseModel, extra="forbid", strict=True):
    version: int = VERSION
    roles: dict[str, _Role]


def read_role_file(path: Path) -> RoleFile:
    text = read_text(path)
    first_line = next((line for line in map(str.strip, text.split("\n")) if line and line[0] != "#"), "")
    is_json, is_yaml = _JSON_START.match(text), _YAML_START.match(first_line)
    document = {} if is_json or is_yaml else parse_toml(path, text)
    try:
        if is_json or is_yaml:
            return _read_json(text) if is_json else _read_yaml(text)
        return RoleFile([_role_change(name, role) for name, role in _validated(document).roles.items()])
    except EvenhandError as error:
        raise invalid("", f"{path}: {error}") from None


def write_role_file(policies: Mapping[str, RolePolicy]) -> str:
    lines = [f"version = {VERSION}"]
    if not policies:
        lines.append("roles = {}")
    for name, policy in policies.items():
        lines += ["", f"[{key_path('roles', name)}]", f"weight = {format_weight(policy.weight)}"]
        if policy.guarantee:
            lines.append(f'guarantee = "{format_amounts(policy.guarantee)}"')
        if policy.limit:
            lines.append(f'limit = "{format_amounts(policy.limit)}"')
    return "\n".join(lines) + "\n"


def check_not_empty(setting: str) -> None:
    """Only `none` clears a limit or a guarantee: empty text is more often a variable that was not set."""
    if not setting.replace(";", "").strip():
        raise invalid("", "is empty: give amounts such as cpus:8, or none to clear it")


def format_weight(weight: float) -> str:
    return repr(weight).removesuffix(".0")


def _read_json(text: str) -> RoleFile:
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        cure = "; apply one reply at a time" if error.msg == "Extra data" else ""
        if text.startswith(("#", "//"), error.pos):
            cure = "; remove the comment"
        raise invalid(f"line {error.lineno}, column {error.colno}", f"this is not JSON: {error.msg}{cure}") from None
    except (RecursionError, ValueError):
        raise invalid("", "its values are nested too deeply, or a number has thousands of digits") from None
    if isinstance(document, dict) and _YUNIKORN_KEYS & document.keys():
        # JSON is YAML, except for tabs, which it can have only between values.
        return _read_yaml(text.replace("\t", " "))
    return read_mesos(document)


def _without_repeats(pairs: Sequence[tuple[str, object]]) -> dict[str, object]:
    fields: dict[str, object] = {}
    for key, value in pairs:
        if key in fields:
            raise invalid("", f"the key {quoted(key)} is given twice in one object")
        fields[key] = value
    return fields


def _read_yaml(text: str) -> RoleFile:
    # Only this dialect pays for importing a YAML parser.
    from evenhand.cli.files.role_imports.yunikorn import read_yunikorn

    return read_yunikorn(text)


def _validated(document: Mapping[str, Any]) -> _RoleFile:
    check_version(document, VERSION)
    try:
        return _RoleFile.model_validate(document)
    except pydantic.ValidationError as failure:
        # A misspelt key is also reported as a missing one, which says less.
        fault = min(failure.errors(), key=lambda fault: fault["type"] == "missing")
    keys = [str(key) for key in fault["loc"]]
    if fault["type"] == "missing":
        raise invalid("", "names no role: add one as [roles.NAME]. To drop every role, apply roles = {} with --prune")
    if fault["type"] == "extra_forbidden":
        raise invalid(key_path(*keys), f"is not a known key: {_cure_for_unknown_key(keys, fault['input'])}")
    expected = "a table of weight, guarantee and limit" if len(keys) == 2 else _EXPECTED[keys[-1]]
    raise invalid(key_path(*keys), f"must be {expected}, not {quoted(fault['input'])}")


def _cure_for_unknown_key(keys: Sequence[str], value: object) -> str:
    known = list((_RoleFile if len(keys) == 1 else _Role).model_fields)
    if suggestion := spelling_suggestion(keys[-1], known):
        return suggestion
    if isinstance(value, dict):
        return f"if it is a role, write [{key_path('roles', '/'.join(keys[1:] or keys))}]"
    return f"use {', '.join(known)}"


def _role_change(name: str, role: _Role) -> RoleChange:
    try:
        return RoleChange(name, role.weight, _amounts("guarantee", role.guarantee), _amounts("limit", role.limit))
    except EvenhandError as error:
        key = key_path("roles", name)
        raise (invalid(key, error.message) if error.field == "name" else error.within(key)) from None


def _amounts(key: str, value: object) -> dict[str, int]:
    try:
        if isinstance(value, str):
            check_not_empty(value)
            return {name: amount for name, amount in parse_amount_changes(value)[1].items() if amount is not None}
        if isinstance(value, dict):
            return {name: _amount(canonical_name(name), amount) for name, amount in value.items()}
    except EvenhandError as error:
        raise error.within(key) from None
    raise invalid(key, f'must be text such as "cpus:8;mem:16Gi" or a table such as {{cpus = 8}}, not {quoted(value)}')


def _amount(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        cure = " (put a name that holds a dot in quotes)" if isinstance(value, dict) else ""
        raise invalid(name, f"must be a number or text, not {quoted(value)}{cure}")
    return parse_amount(name, value)
