"""Calls the `evenhand` command in the test's own process, which is far cheaper than starting one."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from unittest import mock

from evenhand.cli import main
from evenhand.cli.output import text
from evenhand.wire import trust

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGURG, signal.SIGWINCH)


def is_possible():
    """The command takes over the environment, the streams and the signals, and runs an event loop of its own."""
    with contextlib.suppress(RuntimeError):
        asyncio.get_running_loop()
        return False
    return threading.current_thread() is threading.main_thread()


def call(arguments, env, folder):
    """What a process would give. It starts with nothing from an earlier call, and leaves nothing for a later one."""
    argv = ["evenhand", *map(str, arguments)]
    with (
        open(os.devnull) as stdin,
        # Real files, since `run` and the servers' logs write to descriptors.
        tempfile.TemporaryFile("w+", encoding="utf-8") as stdout,
        tempfile.TemporaryFile("w+", encoding="utf-8", errors="backslashreplace") as stderr,
    ):
        with (
            contextlib.chdir(folder),
            mock.patch.dict(os.environ, env, clear=True),
            mock.patch.multiple(sys, argv=argv, stdin=stdin, stdout=stdout, stderr=stderr),
            mock.patch.object(tempfile, "tempdir", None),
            mock.patch.object(text, "_diversion", None),
            mock.patch.dict(trust._pinned, clear=True),
            _restoring_signals(),
            _restoring_tuning(),
            _default_warnings(),
            _default_logging(),
        ):
            try:
                main()
            except SystemExit as end:
                status = end.code
        return subprocess.CompletedProcess(argv, status, _written_to(stdout), _written_to(stderr))


def _written_to(file):
    file.seek(0)
    return file.read()


@contextlib.contextmanager
def _restoring_signals():
    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def _restoring_tuning():
    """`simulate` and the servers tune the collector and raise the limit on open files."""
    threshold, callbacks, open_files = (
        gc.get_threshold(),
        list(gc.callbacks),
        resource.getrlimit(resource.RLIMIT_NOFILE),
    )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, open_files)
        gc.callbacks[:] = callbacks
        gc.set_threshold(*threshold)
        gc.unfreeze()


@contextlib.contextmanager
def _default_warnings():
    """Those that a user would see go to standard error, and not to pytest."""
    with warnings.catch_warnings(record=True) as caught:
        for hidden in (DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning):
            warnings.simplefilter("ignore", hidden)
        yield
    for each in caught:
        sys.stderr.write(warnings.formatwarning(each.message, each.category, each.filename, each.lineno))


@contextlib.contextmanager
def _default_logging():
    """Without pytest's handlers, what is logged goes to standard error."""
    root, ours = logging.getLogger(), logging.getLogger("evenhand")
    level = ours.level
    ours.setLevel(logging.NOTSET)
    with (
        mock.patch.object(root, "handlers", []),
        mock.patch.object(logging.getLogger("asyncio"), "filters", [_is_about_this_loop]),
    ):
        try:
            yield
        finally:
            for handler in root.handlers:
                handler.flush()
                handler.close()
            logging.captureWarnings(False)
            ours.setLevel(level)


def _is_about_this_loop(record):
    """gRPC has one queue for a whole process, so a loop trips over the last events of the loops of earlier tests."""
    return "PollerCompletionQueue._handle_events" not in record.getMessage()
