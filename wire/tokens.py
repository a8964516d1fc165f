"""Tokens as text, and in a call's metadata."""

import re
import secrets
from collections.abc import Iterable

from evenhand.model.errors import invalid

_HEADER = "authorization"
_SCHEME = "Bearer "
_TOKEN = re.compile(r"[A-Za-z0-9_-]{1,256}")


def new_token() -> str:
    """256 random bits. The prefix lets people and secret scanners recognise it."""
    return f"eh1_{secrets.token_hex(32)}"


def checked_token(token: object) -> str:
    """The error does not repeat it, since it may be nearly right."""
    if not isinstance(token, str) or not _TOKEN.fullmatch(token.strip()):
        raise invalid("token", "is not a token, which is one word that starts with eh1_")
    return token.strip()


def write_token(token: str) -> tuple[tuple[str, str], ...]:
    return ((_HEADER, _SCHEME + token),) if token else ()


def read_token(metadata: Iterable[tuple[str, str | bytes]] | None) -> str:
    """Empty if there is none."""
    for name, value in metadata or ():
        if name == _HEADER and isinstance(value, str) and value[: len(_SCHEME)].lower() == _SCHEME.lower():
            return value[len(_SCHEME) :].strip()
    return ""
