"""Values as people read them."""

import contextlib
import sys
from collections.abc import Mapping

from evenhand.model.amounts import display_order, format_amount

ABSENT = "-"

_SIZES = (("Ti", 2**20), ("Gi", 2**10))
_DURATIONS = (("d", 86400), ("h", 3600), ("m", 60))


def printable(text: str) -> str:
    """The text on one line, with anything that a terminal might obey spelled out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def say(line: str = "") -> None:
    print(printable(line), flush=True)


def warn(line: str) -> None:
    with contextlib.suppress(OSError):
        print(printable(line), file=sys.stderr, flush=True)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def short_amount(name: str, thousandths: int) -> str:
    """Sizes are rounded to a tenth of their unit; other amounts are exact."""
    if name not in ("mem", "disk") or not thousandths:
        return format_amount(thousandths)
    for unit, mebibytes in _SIZES:
        if thousandths >= mebibytes * 1000:
            return f"{thousandths / mebibytes / 1000:.1f}".removesuffix(".0") + unit
    return f"{format_amount(round(thousandths, -2) or thousandths)}Mi"


def short_amounts(amounts: Mapping[str, int]) -> str:
    names = sorted(amounts, key=display_order)
    return " ".join(f"{name}:{short_amount(name, amounts[name])}" for name in names) or ABSENT


def percent(fraction: float) -> str:
    return "<1%" if 0 < fraction < 0.005 else f"{fraction:.0%}"


def duration(seconds: float) -> str:
    for unit, length in _DURATIONS:
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(0.0, seconds):.0f}s"
