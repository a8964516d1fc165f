"""Checks on the plain values that users supply."""

from evenhand.model.errors import invalid, quoted

MAX_NAME_LENGTH = 255
YEAR_SECONDS = 365 * 24 * 3600.0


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
        raise invalid(field, f"must be between 0 and {YEAR_SECONDS:.0f} seconds (a year), not {seconds}")


def check_count(field: str, count: int, maximum: int) -> None:
    if not isinstance(count, int) or not 0 <= count <= maximum:
        raise invalid(field, f"must be a whole number from 0 to the maximum of {maximum}, not {quoted(count)}")
