"""The text of a file that a user saved."""

import webencodings

from evenhand.model.errors import EvenhandError, invalid


def decode_text(data: bytes, file: object) -> str:
    """Takes UTF-8, or UTF-16 with a byte order mark. Every kind of line ending becomes a newline."""
    try:
        text, _ = webencodings.decode(data, "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        raise _not_text(file, error.object.count(b"\n", 0, error.start)) from None
    if "\0" in text:
        raise _not_text(file, text.count("\n", 0, text.index("\0")))
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _not_text(file: object, lines_before: int) -> EvenhandError:
    return invalid("", f"{file}, line {lines_before + 1}: this is not UTF-8 text; save the file as UTF-8")
