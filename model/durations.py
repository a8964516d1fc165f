"""Lengths of time as people write them."""

import re
from decimal import Decimal

from evenhand.model.errors import invalid, quoted

_NUMBER = r"[0-9]{1,12}(?:\.[0-9]+)?"
_UNIT_MILLISECONDS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
_DURATION = re.compile("".join(rf"(?:({_NUMBER}) ?{unit} ?)?" for unit in _UNIT_MILLISECONDS))


def parse_duration(field: str, text: str) -> float:
    """In seconds. Units go from large to small, and a bare number is seconds."""
    if re.fullmatch(_NUMBER, text.strip()):
        return float(text)
    match = _DURATION.fullmatch(text.strip())
    if match is None or not match[0]:
        raise invalid(field, f"{quoted(text)} is not a time such as 500ms, 90s, 30m, 1h30m or 7d")
    parts = zip(match.groups("0"), _UNIT_MILLISECONDS.values(), strict=True)
    return sum(float(number) * length for number, length in parts) / 1000


def format_duration(seconds: float) -> str:
    """Such as 1h30m. It is never rounded: `parse_duration` gives the same number back."""
    rest, text = round(seconds * 1000), ""
    if rest / 1000 != seconds:
        return f"{Decimal(repr(seconds)):f}"
    for unit, length in _UNIT_MILLISECONDS.items():
        count, rest = divmod(rest, length)
        text += f"{count}{unit}" if count else ""
    return text or "0s"
