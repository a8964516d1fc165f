"""Numbers as a spreadsheet writes them in any country. One that could mean two things stops the reading."""

import functools
import re
from collections.abc import Sequence

from evenhand.model.errors import invalid, quoted
from evenhand.simulator.inputs.source import refusal
from evenhand.simulator.inputs.table import Table

MAX_NUMBER = 1e15
# Patterns are slow to refuse a very long cell.
_LONGEST = 64

_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_TWO_WAYS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}", re.ASCII)
_FRACTION = re.compile(r"\d+([.,])\d+", re.ASCII)
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+([eE][+-]?\d+)?", re.ASCII)
_GROUPED = re.compile(
    r"(?P<whole>[1-9]\d{0,2}(?P<mark>[.,'\u2019 \xa0\u202f])\d{3}(?:(?P=mark)\d{3})*)"
    r"(?:(?!(?P=mark))[.,](?P<fraction>\d+))?",
    re.ASCII,
)
_WITH_UNIT = re.compile(r"(?P<number>[\d.,]+) ?(?P<unit>[A-Za-z]+)", re.ASCII)


def parse_number(column: str, text: str) -> float:
    if len(text) > _LONGEST or not _PLAIN.fullmatch(text):
        raise invalid(column, f"{quoted(text)} is not a number" if text else "is empty")
    number = float(text)
    if number < 0:
        raise invalid(column, f"{quoted(text)} is negative")
    if number > MAX_NUMBER:
        raise invalid(column, f"{quoted(text)} is too large")
    return number


class Numbers:
    """Reads the numbers in `columns`. With `whole`, the format has no fractions, so that 1.234 is suspect anywhere."""

    def __init__(self, table: Table, columns: Sequence[str], *, whole: bool = False) -> None:
        self._table = table
        self._columns = columns
        self._trusts_points = not whole and table.header.separator == ","

    def number(self, column: str, text: str) -> float:
        return parse_number(column, self.plain(column, text))

    def integer(self, column: str, text: str) -> int:
        number = self.number(column, text)
        if not number.is_integer():
            raise invalid(column, f"{quoted(text)} is not a whole number")
        return int(number)

    def plain(self, column: str, text: str) -> str:
        """The cell with a decimal point and no thousands separators. What is no number stays as it is."""
        if text.isdigit() or len(text) > _LONGEST:
            return text
        if match := _TWO_WAYS.fullmatch(text):
            return self._decided(column, text, match[1])
        if match := _GROUPED.fullmatch(text):
            whole = match["whole"].replace(match["mark"], "")
            return f"{whole}.{match['fraction']}" if match["fraction"] else whole
        if _DECIMAL_COMMA.fullmatch(text):
            return text.replace(",", ".")
        if match := _WITH_UNIT.fullmatch(text):
            return self.plain(column, match["number"]) + match["unit"]
        return text

    def _decided(self, column: str, text: str, mark: str) -> str:
        if self._decimal_marks == {mark} or (mark == "." and self._trusts_points and "," not in self._decimal_marks):
            return text.replace(",", ".")
        if len(self._decimal_marks) == 1:
            return text.replace(mark, "")
        raise refusal(
            f"{column}: {quoted(text)} could be thousands or a fraction: "
            "save numbers without thousands separators, and give such a fraction a fourth decimal"
        )

    @functools.cached_property
    def _decimal_marks(self) -> set[str]:
        """The decimal marks of those numbers in the file that can be read in only one way."""
        cells = self._table.cells(*self._columns)
        texts = {text for _, row in self._table.rows for text in cells(row) if not text.isdigit()}
        bare = (match["number"] if (match := _WITH_UNIT.fullmatch(text)) else text for text in texts)
        return {mark for text in bare if not _TWO_WAYS.fullmatch(text) and (mark := _decimal_mark(text))}


def _decimal_mark(text: str) -> str | None:
    if grouped := _GROUPED.fullmatch(text):
        return {".": ",", ",": "."}.get(grouped["mark"])
    return fraction[1] if (fraction := _FRACTION.fullmatch(text)) else None
