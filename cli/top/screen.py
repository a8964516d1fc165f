"""Keeps the picture of `evenhand top` up to date on a terminal."""

import asyncio
import signal

from rich.console import Console, Group
from rich.live import Live

from evenhand.cli.foreground import stop_on_signals, until_stopped
from evenhand.cli.jobs.names import JobNames
from evenhand.cli.output.text import say
from evenhand.cli.top.keyboard import on_quit_key
from evenhand.cli.top.picture import Picture, take_picture
from evenhand.cli.top.view import LINES_PER_ENTRY, TopView
from evenhand.client import Operator
from evenhand.model import EvenhandError
from evenhand.model.errors import OUTAGES

_MOST_ENTRIES = 50


async def show_top(operator: Operator, names: JobNames, interval_seconds: float, *, once: bool) -> None:
    """It also prints just once if there is no terminal to draw on."""
    console = Console()
    is_live = not once and console.file.isatty() and not console.is_dumb_terminal
    picture = await take_picture(operator, names, _entries_fitting(console) if is_live else 0)
    if is_live:
        await _Screen(operator, names, console, picture).run(interval_seconds)
        return
    for line in TopView(console.width, None, console.options.ascii_only).lines(picture):
        if console.file.isatty():
            console.print(line)
        else:
            say(line.plain)


class _Screen:
    def __init__(self, operator: Operator, names: JobNames, console: Console, picture: Picture) -> None:
        self._operator = operator
        self._names = names
        self._console = console
        self._picture = picture
        self._trouble = ""
        self._live = Live(console=console, screen=True, auto_refresh=False)

    async def run(self, interval_seconds: float) -> None:
        stop, loop = stop_on_signals(), asyncio.get_running_loop()
        with on_quit_key(stop.set), self._live:
            loop.add_signal_handler(signal.SIGWINCH, self._draw)
            try:
                await until_stopped(stop, self._refresh(interval_seconds))
            finally:
                loop.remove_signal_handler(signal.SIGWINCH)

    async def _refresh(self, interval_seconds: float) -> None:
        while True:
            self._draw()
            await asyncio.sleep(interval_seconds)
            try:
                self._picture = await take_picture(self._operator, self._names, _entries_fitting(self._console))
                self._trouble = ""
            except EvenhandError as error:
                if error.code not in OUTAGES:
                    raise
                self._trouble = f"Not up to date, still trying: {error.message}"

    def _draw(self) -> None:
        (width, height), ascii_only = self._console.size, self._console.options.ascii_only
        lines = TopView(width, height, ascii_only).lines(self._picture, self._trouble)
        for line in lines:
            line.truncate(width, overflow="crop" if ascii_only else "ellipsis")
        self._live.update(Group(*lines), refresh=True)


def _entries_fitting(console: Console) -> int:
    return min(console.height // LINES_PER_ENTRY, _MOST_ENTRIES)
