"""Tokens as text and in a call's metadata, and what is derived from them."""

import hashlib
import hmac
import re
import secrets
from collections.abc import Iterable

from evenhand.model.errors import invalid

_HANDLE_LENGTH = 24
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


def digest_of(secret: str) -> str:
    """Tokens and agents' keys are long and random, so a quick hash without salt is enough."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def handle_of(digest: str) -> str:
    """Names a token, and gives nothing away."""
    return digest[:_HANDLE_LENGTH]


def proof_of(digest: str, place: str, nonce: str) -> str:
    """By which a master shows that it knows a token. `place` is its CA or its port, which a relay does not share."""
    return hmac.digest(digest.encode(), f"proof of {place} for {nonce}".encode(errors="replace"), "sha256").hex()


def write_token(token: str) -> tuple[tuple[str, str], ...]:
    return ((_HEADER, _SCHEME + token),) if token else ()


def read_token(metadata: Iterable[tuple[str, str | bytes]] | None) -> str:
    """Empty if there is none."""
    for name, value in metadata or ():
        if name == _HEADER and isinstance(value, str) and value[: len(_SCHEME)].lower() == _SCHEME.lower():
            return value[len(_SCHEME) :].strip()
    return ""
