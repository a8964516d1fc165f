"""Reads what a request carries, and refuses what is malformed."""

import json
import re
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from evenhand.model.checks import check_name
from evenhand.model.errors import invalid, quoted

MOST_BODY_BYTES = 8192

_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,18}")


def text_in(request: web.Request, name: str) -> str:
    if text := request.query.get(name, "").strip():
        check_name(name, text)
    return text


def number_in(request: web.Request, name: str) -> int:
    text = request.query.get(name) or "0"
    if not _WHOLE_NUMBER.fullmatch(text):
        raise invalid(name, f"must be a whole number, not {quoted(text)}")
    return int(text)


def choice_in(request: web.Request, name: str, *choices: str) -> str:
    """The first choice is the default."""
    choice = request.query.get(name) or choices[0]
    if choice not in choices:
        raise invalid(name, f"must be {' or '.join(choices)}, not {quoted(choice)}")
    return choice


async def fields_in(request: web.Request, **types: type) -> dict[str, Any]:
    """A JSON object with some of these fields. No form on another site can send that content type."""
    if request.headers.get("Content-Type", "").partition(";")[0].strip().lower() != "application/json":
        raise invalid("", "the body must be of the type application/json")
    try:
        fields = json.loads(await request.read())
    except (ValueError, RecursionError, HttpProcessingError, web.RequestPayloadError):
        fields = None
    if not isinstance(fields, dict):
        raise invalid("", "the body must be a JSON object")
    for name, value in fields.items():
        if name not in types:
            raise invalid("", f"{quoted(name)} is no field; there are {', '.join(types)}")
        if not isinstance(value, types[name]):
            raise invalid(name, f"must be {'true or false' if types[name] is bool else 'text'}")
    return fields
