"""A leader in a process of its own: child.py SCENE LOCATION ARGUMENT..."""

import asyncio
import itertools
import os
import resource
import signal
import sys
from pathlib import Path

from evenhand.model.errors import EvenhandError
from evenhand.store import open_store


def say(*words):
    print(*words, flush=True)


async def outcome(write):
    try:
        await write
    except EvenhandError as error:
        return error.code.name
    return "STORED"


async def count(store, width):
    """Change N sets `width` shared keys to N, and adds a key of its own."""

    async def keep_writing():
        for number in numbers:
            shared = {f"shared/{index}": b"%d" % number for index in range(int(width))}
            await store.write({**shared, f"own/{number}": b""})
            say(number)

    numbers = itertools.count()
    await asyncio.gather(*(keep_writing() for _ in range(4)))


async def obey(store):
    """Each line is KEY SIZE, to write, or `limit` SIZE, to cap the size of files."""
    while line := sys.stdin.readline():  # Blocks the loop, as a busy master does.
        key, size = line.split()
        if key == "limit":
            resource.setrlimit(resource.RLIMIT_FSIZE, (int(size), resource.RLIM_INFINITY))
            say("LIMITED")
        else:
            was_leading = store.is_leading
            say(await outcome(store.write({key: b"x" * int(size)})), was_leading)


def die_at_rename():
    Path.rename = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


async def main(scene, location, *arguments):
    if scene == "die_at_rename":
        die_at_rename()
    store = open_store(location if "://" in location else Path(location), lease_seconds=1)
    await store.lead("child:1")
    say("leading")
    await {"count": count, "obey": obey}[scene](store, *arguments)


asyncio.run(main(*sys.argv[1:]))
