"""Tells standard error how far a long run has come: in place on a terminal, and a line now and then in a log."""

import contextlib
import shutil
import sys
import time
from collections.abc import Callable, Iterator

from evenhand.cli.output.text import printable, warn
from evenhand.simulator.simulation.run import Progress

_QUIET_SECONDS = 1.0
_TERMINAL_SECONDS = 0.2
_LOG_SECONDS = 10.0
_CLEAR_LINE = "\r\x1b[K"


@contextlib.contextmanager
def showing_progress(name: str, clock: Callable[[], float] = time.monotonic) -> Iterator[Progress]:
    on_terminal = sys.stderr.isatty()
    due_at = clock() + (_QUIET_SECONDS if on_terminal else _LOG_SECONDS)

    def show(started: int, tasks: int) -> None:
        nonlocal due_at
        if clock() < due_at:
            return
        due_at = clock() + (_TERMINAL_SECONDS if on_terminal else _LOG_SECONDS)
        line = printable(f"{started * 100 // max(1, tasks)}%: {started:,} of {tasks:,} tasks have started in {name}")
        if on_terminal:
            print(_CLEAR_LINE + line[: shutil.get_terminal_size().columns - 1], end="", file=sys.stderr, flush=True)
        else:
            warn(line)

    try:
        yield show
    finally:
        if on_terminal:
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
