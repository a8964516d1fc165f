"""Single keys from the terminal."""

import asyncio
import contextlib
import os
import sys
import termios
import tty
from collections.abc import Callable, Iterator

_CONTROL_CHARACTERS = 6


@contextlib.contextmanager
def on_quit_key(handle: Callable[[], None]) -> Iterator[None]:
    """Within the block, keys are not echoed, and q calls `handle`, as does a terminal that has gone."""
    if sys.stdin is None or not sys.stdin.isatty():
        yield
        return
    descriptor, loop = sys.stdin.fileno(), asyncio.get_running_loop()

    def read_keys() -> None:
        try:
            keys = os.read(descriptor, 1024)
        except OSError:
            keys = b""
        if not keys or b"q" in keys.lower():
            handle()

    saved = termios.tcgetattr(descriptor)
    try:
        tty.setcbreak(descriptor, termios.TCSANOW)
        mode = termios.tcgetattr(descriptor)
        # Ctrl-Z and Ctrl-\ would hand the shell a terminal that is not restored.
        mode[_CONTROL_CHARACTERS][termios.VSUSP] = mode[_CONTROL_CHARACTERS][termios.VQUIT] = b"\0"
        termios.tcsetattr(descriptor, termios.TCSANOW, mode)
        loop.add_reader(descriptor, read_keys)
        yield
    finally:
        loop.remove_reader(descriptor)
        with contextlib.suppress(termios.error):
            termios.tcsetattr(descriptor, termios.TCSANOW, saved)
