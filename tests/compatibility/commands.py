"""The `evenhand` command, run as a user would: inside this process if it ends by itself, and as a server if not."""

import asyncio
import contextlib
import io
import os
import signal
import sys
from pathlib import Path
from unittest import mock

from evenhand import cli

EVENHAND = str(Path(sys.executable).with_name("evenhand"))


def environment(**variables):
    """Without the settings of whoever runs the tests."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("EVENHAND")}
    return inherited | {"CUDA_VISIBLE_DEVICES": ""} | {name: str(value) for name, value in variables.items()}


def run(*words, config=os.devnull):
    """What it prints. This costs a hundredth of a new process."""
    printed = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    with (
        mock.patch.dict(os.environ, environment(EVENHAND_CONFIG=config), clear=True),
        mock.patch.object(sys, "argv", ["evenhand", *map(str, words)]),
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(complaints := io.StringIO()),
    ):
        try:
            cli.main()
        except SystemExit as end:
            assert not end.code, f"`{' '.join(sys.argv)}` failed: {complaints.getvalue()}"
    return printed.buffer.getvalue().decode()


async def call(*words, **options):
    """As `run`, for a caller whose event loop holds the cluster."""
    return await asyncio.to_thread(run, *words, **options)


@contextlib.asynccontextmanager
async def serving(*words, home, stop=signal.SIGINT, **variables):
    """Enters once the server says how to stop it, which it does when it is ready."""
    process = await asyncio.create_subprocess_exec(
        EVENHAND,
        *map(str, words),
        env=environment(HOME=home, **variables),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    try:
        greeting = b""
        while b"Ctrl-C" not in greeting:
            line = await process.stdout.readline()
            assert line, greeting.decode()
            greeting += line
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.send_signal(stop)
        await process.communicate()
