"""What commands that run until they are stopped have in common."""

import asyncio
import logging
import signal

from evenhand.cli.text import printable


def stop_on_signals() -> asyncio.Event:
    """An event that Ctrl-C, SIGTERM and a closing terminal set, so that the command can clean up."""
    stop = asyncio.Event()
    numbers = [signal.SIGINT, signal.SIGTERM]
    # Under nohup, a closing terminal is meant to change nothing.
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    for number in numbers:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


def log_to_stderr(level: int) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_PrintableFormatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("evenhand").setLevel(level)


class _PrintableFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))
