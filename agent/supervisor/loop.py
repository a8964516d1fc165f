"""The supervisor's event loop, which waits for descriptors and signals."""

import ctypes
import os
import select

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal as signal
    from collections.abc import Callable
else:
    import _signal as signal  # The public module imports enum, which takes as long as all the rest.

NEVER = float("inf")
END_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
# For system calls that Python offers only at the price of a slow import, or not at all.
libc = ctypes.CDLL(None, use_errno=True)

_LONGEST_WAIT_SECONDS = 3600.0


class Loop:
    """A set of descriptors, each with the handler to call when it is ready."""

    def __init__(self) -> None:
        self._poller = select.poll()
        self._handlers: dict[int, Callable[[], None]] = {}
        self._masks: dict[int, int] = {}

    def watch(self, descriptor: int, on_ready: "Callable[[], None]", mask: int = select.POLLIN) -> None:
        os.set_blocking(descriptor, False)
        self._handlers[descriptor], self._masks[descriptor] = on_ready, mask
        self._poller.register(descriptor, mask)

    def pause(self, descriptor: int, is_paused: bool) -> None:
        # Merely clearing its mask would still report that the other end has closed, over and over.
        self._poller.register(descriptor, self._masks[descriptor])
        if is_paused:
            self._poller.unregister(descriptor)

    def close(self, descriptor: int) -> None:
        self.pause(descriptor, True)
        del self._handlers[descriptor], self._masks[descriptor]
        os.close(descriptor)

    def handle(self, wait_seconds: float) -> None:
        for descriptor, _ in self._poller.poll(min(max(wait_seconds, 0), _LONGEST_WAIT_SECONDS) * 1000):
            if handler := self._handlers.get(descriptor):
                handler()


def read_ready(descriptor: int, most_bytes: int = 4096) -> bytes | None:
    """Reads without waiting: None if nothing is there yet, and empty at the end."""
    try:
        return os.read(descriptor, most_bytes)
    except BlockingIOError:
        return None
    except ConnectionError:
        return b""


def catch_signals() -> int:
    """A pipe that receives the number of each signal."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGUSR1, signal.SIGUSR2, *END_SIGNALS):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    return reader


def fork_with_signals_blocked() -> int:
    """Forks. Were signals not blocked, one sent to the child early would pass for one to its parent."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    pid = -1
    try:
        pid = os.fork()
    finally:
        if pid:
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
    return pid


def accept(listener: int) -> int | None:
    connection: int = libc.accept4(listener, None, None, os.O_CLOEXEC)
    return connection if connection >= 0 else None
