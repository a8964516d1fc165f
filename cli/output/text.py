"""Text for a terminal."""

import contextlib
import sys
from collections.abc import Callable, Mapping

from evenhand.model.amounts import display_order
from evenhand.model.phrases import short_amount

ABSENT = "-"

_diversion: Callable[[str], None] | None = None


def printable(text: str) -> str:
    """The text on one line, with anything that a terminal might obey spelled out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def say(line: str = "") -> None:
    print(printable(line), flush=True)


def divert_warnings(handle: Callable[[str], None]) -> None:
    global _diversion
    _diversion = handle


def warn(line: str) -> None:
    if _diversion is not None:
        _diversion(line)
        return
    with contextlib.suppress(OSError):
        print(printable(line), file=sys.stderr, flush=True)


def short_amounts(amounts: Mapping[str, int]) -> str:
    names = sorted(amounts, key=display_order)
    return " ".join(f"{name}:{short_amount(name, amounts[name])}" for name in names) or ABSENT
