"""Prints a task's output, for `task logs` and `job logs`."""

import codecs
import contextlib
import json
import sys
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Annotated

import typer

StderrFlag = Annotated[bool, typer.Option("--stderr", help="Its standard error instead.")]


async def print_log(chunks: AsyncGenerator[bytes, None], as_json: bool, *, follow: bool) -> None:
    async with contextlib.aclosing(chunks):
        if not as_json:
            async for chunk in chunks:
                sys.stdout.buffer.write(chunk)
                sys.stdout.buffer.flush()
        elif follow:
            async for text in _decoded(chunks):
                print(json.dumps({"text": text}), flush=True)
        else:
            print(json.dumps({"text": "".join([text async for text in _decoded(chunks)])}))


async def _decoded(chunks: AsyncIterator[bytes]) -> AsyncIterator[str]:
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    async for chunk in chunks:
        yield decoder.decode(chunk)
    if rest := decoder.decode(b"", final=True):
        yield rest
