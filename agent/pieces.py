"""Reads the files in which a supervisor has kept an output. `supervisor/output.py` says how they are named."""

import errno
import os
import re
import stat
from contextlib import ExitStack
from typing import NamedTuple

from evenhand.agent.work_dir import TaskFolder
from evenhand.model.tasks import LogStream


class Piece(NamedTuple):
    """It holds the bytes from `start` to `end`. From there to `gap_end` they were lost."""

    name: str
    descriptor: int
    start: int
    end: int
    gap_end: int


def open_pieces(folder: TaskFolder, stream: LogStream, cleanup: ExitStack) -> list[Piece]:
    """In order, and none if the folder is gone."""
    try:
        directory = os.open(folder.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except FileNotFoundError:
        return []
    cleanup.callback(os.close, directory)
    pattern = re.compile(rf"{stream.value}(?:\.([0-9]{{1,18}})(?:-([0-9]{{1,18}}))?)?")
    while True:
        found = [match for name in os.listdir(directory) if (match := pattern.fullmatch(name))]
        with ExitStack() as attempt:
            try:
                pieces = [_open_piece(directory, match, attempt) for match in found]
            except FileNotFoundError:
                continue  # The supervisor has renamed or deleted one since the listing.
            cleanup.push(attempt.pop_all())
        return sorted(pieces, key=lambda piece: piece.start)


def size_of(pieces: list[Piece]) -> int:
    """Of the whole output, with what is lost."""
    return max((max(piece.end, piece.gap_end) for piece in pieces), default=0)


def _open_piece(directory: int, name: re.Match[str], cleanup: ExitStack) -> Piece:
    """A task that runs as the agent's user may have put a link or a FIFO in its place."""
    log = os.open(name[0], os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=directory)
    cleanup.callback(os.close, log)
    details, start = os.fstat(log), int(name[1] or 0)
    if not stat.S_ISREG(details.st_mode) or details.st_nlink > 1:
        raise OSError(errno.EINVAL, "it is no longer a plain file with one name")
    return Piece(name[0], log, start, start + details.st_size, int(name[2] or 0))
