"""What readers of TOML files say about a key."""

import difflib
import json
import re
from collections.abc import Iterable, Mapping

from evenhand.model.errors import invalid, quoted

_BARE_KEY = re.compile(r"[A-Za-z0-9_-]+")


def key_path(*keys: str) -> str:
    # For printable text, JSON's quoting is also TOML's.
    return ".".join(key if _BARE_KEY.fullmatch(key) else json.dumps(key, ensure_ascii=False) for key in keys)


def spelling_suggestion(key: str, known: Iterable[str]) -> str:
    """Empty if no known key is close."""
    close = difflib.get_close_matches(key.lower(), list(known), n=1)
    return f"did you mean {close[0]}?" if close else ""


def check_version(document: Mapping[str, object], known: int) -> None:
    """To be checked first, since a newer file's other keys would only mislead."""
    version = document.get("version", known)
    if type(version) is not int or version < 1:
        raise invalid("version", f"must be the number {known}, not {quoted(version)}")
    if version > known:
        raise invalid("version", f"is {quoted(version)}, newer than this Evenhand reads ({known}): upgrade Evenhand")
