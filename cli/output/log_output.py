"""Prints a task's output, for `task logs` and `job logs`."""

import codecs
import contextlib
import json
import sys
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Annotated

import typer

from evenhand.cli.output.text import warn
from evenhand.client import Operator
from evenhand.client.logs import output_lost
from evenhand.model import ErrorCode, EvenhandError, LogStream

StderrFlag = Annotated[bool, typer.Option("--stderr", help="Its standard error instead.")]


class Gaps:
    """Says where output is missing as it is passed over, and fails once the rest has been printed."""

    def __init__(self) -> None:
        self._missing_bytes = 0
        self._failure: EvenhandError | None = None

    def skip(self, byte_count: int) -> None:
        self._missing_bytes += byte_count
        self._failure = output_lost(self._missing_bytes)
        warn(f"--- {byte_count:,} bytes are missing here ---")

    def cut_short(self, what: str, cause: EvenhandError) -> None:
        self._failure = EvenhandError(ErrorCode.DATA_LOSS, f"{what} could not be read to its end: {cause}")
        warn(f"--- {self._failure} ---")

    def check_none(self) -> None:
        if self._failure is not None:
            raise self._failure


async def read_whole(operator: Operator, task: str, stream: LogStream, *, follow: bool) -> AsyncGenerator[bytes, None]:
    gaps = Gaps()
    async with contextlib.aclosing(operator.read_log(task, stream=stream, follow=follow, on_gap=gaps.skip)) as chunks:
        async for chunk in chunks:
            yield chunk
    gaps.check_none()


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
            await _print_as_one_object(_decoded(chunks))


async def _print_as_one_object(texts: AsyncIterator[str]) -> None:
    """Piece by piece, since it may be larger than the memory. What was read is valid JSON even if the rest fails."""
    first = await anext(texts, "")
    try:
        sys.stdout.write('{"text": ' + json.dumps(first)[:-1])
        async for text in texts:
            sys.stdout.write(json.dumps(text)[1:-1])
    finally:
        print('"}')


async def _decoded(chunks: AsyncIterator[bytes]) -> AsyncIterator[str]:
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    async for chunk in chunks:
        yield decoder.decode(chunk)
    if rest := decoder.decode(b"", final=True):
        yield rest
