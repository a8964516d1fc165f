"""Parses a TOML file as any ordinary editor may have saved it, within limits on the memory that takes."""

import itertools
import os
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from evenhand.model.errors import ErrorCode, EvenhandError, invalid
from evenhand.model.text import decode_text

_MAX_BYTES = 16 * 2**20
_MAX_DEPTH = 16
_MAX_WORD = 1000
_MAX_KEYS_AND_TABLES = 300_000
# A string that is not closed runs as far as it can, so that no text is scanned twice.
_STRING_OR_COMMENT = re.compile(
    r"""\#[^\n]*+
    | "{3} (?: [^"\\]++ | \\. | "(?!"") )*+ "{0,5}
    | '{3} (?: [^']++ | '(?!'') )*+ '{0,5}
    | " (?: [^"\\\n]++ | \\. )*+ "?
    | ' [^'\n]*+ '?""",
    re.VERBOSE | re.DOTALL,
)
_TOO_LONG = {
    re.compile(rf"(?:\.[^.=,\n]*+){{{_MAX_DEPTH}}}"): f"a key may have a maximum of {_MAX_DEPTH} dotted parts",
    re.compile(rf"\b\w{{{_MAX_WORD + 1}}}"): f"a number or a bare key may have a maximum of {_MAX_WORD} characters",
}
_TOKEN = re.compile(r"eh1_\w{8,}")
_POSITION = re.compile(r"(?P<cause>.*) \(at (?:line (?P<line>\d+), column \d+|end of document)\)", re.DOTALL)


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    return parse_toml(Path(path), read_text(Path(path)))


def read_text(file: Path) -> str:
    """A missing file is NOT_FOUND, and any other fault INVALID."""
    return decode_text(_contents(file), file)


def parse_toml(file: Path, text: str) -> dict[str, Any]:
    _check_limits(file, text)
    try:
        return tomllib.loads(text)
    except ValueError as error:
        match = _POSITION.fullmatch(str(error))
        if match is None:
            raise without_tokens(invalid("", f"{file}: {error}")) from None
        lines = text.rstrip().split("\n")
        number = min(int(match["line"] or len(lines)), len(lines))
        cause = match["cause"] + pasting_hint(lines[number - 1])
        raise without_tokens(invalid("", f"{file}, line {number}: {cause}")) from None


def without_tokens(error: EvenhandError) -> EvenhandError:
    """Blanks the tokens in a message, which quotes a wrong value and so one that was pasted in the wrong place."""
    return error.restated(_TOKEN.sub("eh1_...", error.message), error.field)


def pasting_hint(line: str) -> str:
    """Names what pasting from a web page or a word processor leaves behind, which is hard to see."""
    if line.lstrip().startswith("```"):
        return "; remove the Markdown fence"
    for character in line:
        if not character.isascii() and unicodedata.category(character) in ("Zs", "Cf", "Pi", "Pf"):
            return f"; the line holds a {unicodedata.name(character).lower()} (U+{ord(character):04X}): retype it"
    return ""


def _check_limits(file: Path, text: str) -> None:
    """tomllib needs memory in the square of a key's parts, and hundreds of bytes for each table or digit."""
    bare = _STRING_OR_COMMENT.sub(lambda match: " " + "\n" * match[0].count("\n"), text)

    def refusal(match: re.Match[str], cause: str) -> EvenhandError:
        line = bare.count("\n", 0, match.start()) + 1
        return invalid("", f"{file}, line {line}: {cause}")

    for pattern, cause in _TOO_LONG.items():
        if found := pattern.search(bare):
            raise refusal(found, cause)
    depth = 0
    for bracket in itertools.islice(re.finditer(r"[][{}]", bare), 2 * _MAX_KEYS_AND_TABLES):
        depth += 1 if bracket[0] in "[{" else -1
        if depth > _MAX_DEPTH:
            raise refusal(bracket, f"its values are nested too deeply: the maximum is {_MAX_DEPTH} levels")
    if sum(map(bare.count, ".=[{")) > _MAX_KEYS_AND_TABLES:
        raise invalid("", f"{file}: has more than the maximum of {_MAX_KEYS_AND_TABLES} keys, tables and lists")


def _contents(file: Path) -> bytes:
    try:
        with file.open("rb") as stream:
            data = stream.read(_MAX_BYTES + 1)
    except FileNotFoundError:
        raise EvenhandError(ErrorCode.NOT_FOUND, f"{file}: there is no such file") from None
    except OSError as error:
        raise invalid("", f"{file}: cannot be read: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise invalid("", f"{file}: is larger than the maximum of {_MAX_BYTES // 2**20} MiB")
    return data
