"""Saved replies and requests of Mesos' quota and weights endpoints."""

from collections.abc import Callable
from typing import Any

from evenhand.cli.files.role_imports.imported import RoleFile
from evenhand.model import RoleChange
from evenhand.model.errors import invalid, quoted
from evenhand.wire.mesos_roles import RoleReader, below, check_listed_once, entries, read_force, read_role

_QUOTA = "Mesos quota (mem and disk in MiB)"
_OLD_QUOTA = "the older form of quota is both a guarantee and a limit, as it was in Mesos"
_CALLS = ("get_quota", "update_quota", "set_quota", "remove_quota", "get_weights", "update_weights")


def read_mesos(document: object) -> RoleFile:
    reader = RoleReader()
    if isinstance(document, list):
        return _weights(reader, "", document)
    assert isinstance(document, dict)
    place, body = _unwrapped(reader, document)
    if place.endswith("weights") or "weight_infos" in body:
        infos = reader.fields(place, body, "weight_infos").get("weight_infos")
        return _weights(reader, below(place, "weight_infos"), infos)
    if not place and "weight" in body:
        return _weights(reader, "", body)
    changes = _quota(reader, place, body)
    return RoleFile(changes, _QUOTA, False, reader.dropped, reader.notes)


def _unwrapped(reader: RoleReader, document: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The body of a v1 call or reply and its key, or else the document itself."""
    kind = document.get("type") or next((call for call in _CALLS if call in document), None)
    if kind is None:
        return "", document
    key = str(kind).lower()
    if key not in _CALLS:
        raise invalid("type", f"{quoted(kind)} holds no quota or weights: save the reply to GET_QUOTA or GET_WEIGHTS")
    body = reader.fields("", document, "type", key).get(key)
    if body is None and key.startswith("get_"):
        raise invalid(key, "is missing, so this is the request: save the master's reply to it")
    if not isinstance(body, dict):
        raise invalid(key, "is missing" if body is None else f"must be an object, not {quoted(body)}")
    return key, body


def _quota(reader: RoleReader, place: str, body: dict[str, Any]) -> list[RoleChange]:
    if place == "get_quota":
        return _status(reader, "get_quota.status", reader.fields(place, body, "status").get("status", {}))
    if place == "remove_quota":
        return [RoleChange(read_role(place, reader.fields(place, body, "role")), guarantee={}, limit={})]
    if place == "set_quota":
        request = reader.fields(place, body, "quota_request").get("quota_request")
        return _old_request(reader, "set_quota.quota_request", request)
    if place == "update_quota" or "quota_configs" in body:
        _note_force(reader, place, body)
        configs = reader.fields(place, body, "quota_configs", "force").get("quota_configs")
        return _each(reader.config, below(place, "quota_configs"), configs)
    if "infos" in body or "configs" in body:
        return _status(reader, "", body)
    if "guarantee" in body:
        return _old_request(reader, "", body)
    if "limits" in body or "guarantees" in body:
        return _each(reader.config, "", body)
    raise invalid("", "names no role: JSON must be a Mesos reply or request about quota or weights")


def _status(reader: RoleReader, place: str, value: object) -> list[RoleChange]:
    status = reader.fields(place, value, "infos", "configs")
    changes = _each(reader.config, below(place, "configs"), status.get("configs"))
    # Since 1.9 `infos` only repeats the guarantees of `configs`, and then implies no limit.
    known = {change.name for change in changes}
    infos = _each(reader.old_quota, below(place, "infos"), status.get("infos"))
    if older := [change for change in infos if change.name not in known]:
        reader.notes.append(_OLD_QUOTA)
    return changes + older


def _old_request(reader: RoleReader, place: str, request: object) -> list[RoleChange]:
    _note_force(reader, place, request)
    reader.notes.append(_OLD_QUOTA)
    return [reader.old_quota(place, request)]


def _weights(reader: RoleReader, place: str, infos: object) -> RoleFile:
    return RoleFile(_each(reader.weight, place, infos), "Mesos weights", True, reader.dropped, reader.notes)


def _each(read: Callable[[str, object], RoleChange], place: str, value: object) -> list[RoleChange]:
    changes = [read(*entry) for entry in entries(place, value)]
    check_listed_once(place, changes)
    return changes


def _note_force(reader: RoleReader, place: str, request: object) -> None:
    if read_force(place, request):
        reader.dropped.append(f"{below(place, 'force')}: only the flag --force forces a change")
