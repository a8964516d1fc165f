"""A pseudo-terminal to run a command on."""

import contextlib
import os
import re
import termios

from tests.waiting import wait_until

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Terminal:
    def __init__(self, shell, rows=24, columns=80):
        self._shell = shell
        self._near, self._far = os.openpty()
        self._received = b""
        os.set_blocking(self._near, False)
        termios.tcsetwinsize(self._far, (rows, columns))
        shell.env = {name: value for name, value in shell.env.items() if name not in ("LINES", "COLUMNS")}
        shell.env |= {"TERM": "xterm", "LC_ALL": "C.UTF-8"}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self._near)
        os.close(self._far)

    def start(self, *arguments):
        return self._shell.start(*arguments, stdin=self._far, stdout=self._far)

    def type(self, keys):
        os.write(self._near, keys.encode())

    @property
    def mode(self):
        return termios.tcgetattr(self._far)

    @property
    def output(self):
        with contextlib.suppress(BlockingIOError):
            while True:
                self._received += os.read(self._near, 2**16)
        return self._received.decode(errors="replace")

    def screen_with(self, text):
        """The lines of the latest whole screen, once it shows the text. Each is drawn from the top left corner."""

        def latest():
            screen = _ESCAPE.sub("", ["", *self.output.split("\x1b[H")][-2])
            return text in screen and screen.splitlines()

        return wait_until(latest)
