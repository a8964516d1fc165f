"""The TOML file that `shard apply` reads."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from evenhand.client.toml_file import read_toml
from evenhand.client.toml_keys import check_version, key_path, spelling_suggestion
from evenhand.model import EvenhandError, ShardMode, ShardSpec
from evenhand.model.errors import invalid, quoted
from evenhand.model.shards import check_shards

VERSION = 1

_KEYS = [each.name for each in dataclasses.fields(ShardSpec)]
_MODES = [mode.value for mode in ShardMode]


def read_shard_file(path: Path) -> list[ShardSpec]:
    document = read_toml(path)
    try:
        specs = [_shard(number, table) for number, table in enumerate(_tables(document), 1)]
        _check_together(specs)
    except EvenhandError as error:
        raise invalid("", f"{path}: {error}") from None
    return specs


def _tables(document: Mapping[str, Any]) -> list[dict[str, Any]]:
    check_version(document, VERSION)
    for key in document:
        if key not in ("version", "shard"):
            cure = "move it below a line [[shard]]" if key in _KEYS else "start each shard with a line [[shard]]"
            raise invalid(key_path(key), f"is not a known key here: {cure}")
    if "shard" not in document:
        raise invalid("", "names no shard: start each with a line [[shard]], or remove all with shard = [] and --prune")
    tables = document["shard"]
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise invalid("shard", "must be a list of tables: start each with a line [[shard]], with two brackets")
    return tables


def _shard(number: int, table: Mapping[str, Any]) -> ShardSpec:
    name = table.get("name")
    try:
        return _spec(table)
    except EvenhandError as error:
        label = quoted(name) if name and isinstance(name, str) else f"number {number}"
        raise invalid("", f"shard {label}: {error}") from None


def _spec(table: Mapping[str, Any]) -> ShardSpec:
    for key, value in table.items():
        if key not in _KEYS:
            cure = spelling_suggestion(key, _KEYS) or f"use {', '.join(_KEYS)}"
            raise invalid(key_path(key), f"is not a known key: {cure}")
        if isinstance(value, str) and key in ("prefer_warm", "min_agents", "max_agents"):
            expected = "true or false" if key == "prefer_warm" else "a whole number"
            raise invalid(key, f"must be {expected} without quotes, not {quoted(value)}")
    if "name" not in table:
        raise invalid("name", 'is missing: add a line such as name = "interactive"')
    if (mode := table.get("mode", ShardMode.HARD.value)) not in _MODES:
        raise invalid("mode", f'must be "hard" or "soft", not {quoted(mode)}')
    settings: dict[str, Any] = {**table, "mode": ShardMode(mode)}
    return ShardSpec(**settings)


def _check_together(specs: Sequence[ShardSpec]) -> None:
    try:
        check_shards(specs)
    except EvenhandError as error:
        # The message names the shards, which says more than an index.
        raise invalid(error.field.rpartition(".")[2], error.message) from None
