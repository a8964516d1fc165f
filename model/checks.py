"""Checks on the plain values that users supply."""

from collections.abc import Sequence

from evenhand.model.errors import invalid, quoted

MAX_NAME_LENGTH = 255
# In one list of one call: of values, such as tasks, and of ids.
MAX_ITEMS = 10_000
MAX_IDS = 100_000
YEAR_SECONDS = 365 * 24 * 3600.0
# Linux refuses to start a program with one argument of 128 KiB.
MAX_COMMAND_BYTES = 120 * 1024


def check_name(field: str, name: str) -> None:
    """Names and ids end up in tables and logs, so they are short and printable."""
    if not isinstance(name, str):
        raise invalid(field, f"must be text, not {quoted(name)}")
    if not name:
        raise invalid(field, "must not be empty")
    if len(name) > MAX_NAME_LENGTH:
        raise invalid(field, f"has {len(name)} characters; the maximum is {MAX_NAME_LENGTH}")
    if not name.isprintable():
        raise invalid(field, f"{quoted(name)} holds a character that cannot be printed")


def check_seconds(field: str, seconds: float) -> None:
    if not isinstance(seconds, (int, float)):
        raise invalid(field, f"must be a number of seconds, not {quoted(seconds)}")
    if not 0 <= seconds <= YEAR_SECONDS:
        raise invalid(field, f"must be between 0 and {YEAR_SECONDS:.0f} seconds (a year), not {seconds:.12g}")


def check_seconds_between(field: str, seconds: float, least: float, most: float) -> None:
    if not isinstance(seconds, (int, float)) or not least <= seconds <= most:
        raise invalid(field, f"must be between {least:g} and {most:g} seconds, not {quoted(seconds)}")


def check_count(field: str, count: int, maximum: int) -> None:
    if not isinstance(count, int) or not 0 <= count <= maximum:
        raise invalid(field, f"must be a whole number from 0 to the maximum of {maximum}, not {quoted(count)}")


def check_process_text(field: str, texts: Sequence[str]) -> None:
    try:
        joined = " ".join(texts).encode()
    except TypeError:
        raise invalid(field, "must hold only text") from None
    except UnicodeEncodeError:
        raise invalid(field, "holds bytes that are not UTF-8") from None
    if b"\0" in joined:
        raise invalid(field, "holds a NUL character")
    if len(joined) > MAX_COMMAND_BYTES:
        raise invalid(field, f"is {len(joined)} bytes long; the maximum is {MAX_COMMAND_BYTES}")
