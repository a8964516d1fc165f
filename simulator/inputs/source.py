"""One input file: its text, and the account of its rows that could not be used."""

import gzip
import re
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from evenhand.model.errors import EvenhandError, invalid
from evenhand.model.text import decode_text
from evenhand.simulator.workload import Skipped

MAX_BYTES = 256 * 2**20
_LINES_SHOWN = 5
_GZIP_START = b"\x1f\x8b"
_PARTICULARS = re.compile(r"""'[^']*'|"[^"]*"|[\d.]+""")


class FileError(EvenhandError):
    """A fault that puts the whole file in doubt. Any other error costs only its row."""


@dataclass(slots=True)
class _Fault:
    cause: str
    lines: list[int] = field(default_factory=list)
    varies: bool = False


class Source:
    def __init__(self, name: str, text: str) -> None:
        self.name = name
        self.text = text
        self._faults: dict[str, _Fault] = {}

    def error(self, cause: str, line: int = 0) -> FileError:
        return _file_error(f"{self.name}, line {line}" if line else self.name, cause)

    def skip(self, line: int, cause: str | EvenhandError) -> None:
        """Causes that differ only in the value at fault are counted together."""
        if isinstance(cause, FileError):
            raise self.error(str(cause), line) from None
        cause = str(cause)
        fault = self._faults.setdefault(_PARTICULARS.sub("", cause), _Fault(cause))
        fault.lines.append(line)
        fault.varies |= cause != fault.cause

    def skipped(self) -> list[Skipped]:
        return [
            Skipped(
                self.name,
                fault.cause + (" (and the like)" if fault.varies else ""),
                len(fault.lines),
                tuple(sorted(fault.lines)[:_LINES_SHOWN]),
            )
            for fault in sorted(self._faults.values(), key=lambda fault: min(fault.lines))
        ]

    def nothing_usable(self, things: str) -> FileError:
        if not self._faults:
            return self.error(f"it holds no {things}")
        commonest = max(self._faults.values(), key=lambda fault: len(fault.lines))
        return self.error(f"{commonest.cause}; no row of the file can be used", commonest.lines[0])


def open_source(path: Path) -> Source:
    return Source(str(path), decode_text(_read_bytes(path), path))


def refusal(cause: str) -> FileError:
    """For code that reads one row. `Source.skip` adds the file and the line."""
    return FileError(*invalid("", cause).args)


def _file_error(place: str, cause: str) -> FileError:
    return refusal(f"{place}: {cause}")


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = (gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_START) else file).read(MAX_BYTES + 1)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise _file_error(str(path), f"this gzip file is cut short or damaged: {error}") from None
    except OSError as error:
        raise _file_error(str(path), f"cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise _file_error(str(path), f"it holds over {MAX_BYTES // 2**20} MiB of text: replay a part of it")
    return data
