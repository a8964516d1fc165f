"""Long JSON answers, made in short steps in the slow lane and only as fast as the client reads."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from aiohttp import web

from evenhand.master.mesos.access import Call
from evenhand.master.mesos.bodies import JSON, encoded
from evenhand.master.web.connections import Connection
from evenhand.master.web.steps import Work

# Pieces of JSON text, each cheap to make. An empty one only marks a place at which to pause.
Text = Iterator[bytes]

_CHUNK_BYTES = 2**17
_CHUNK_PIECES = 5000
# An open listing keeps its members alive.
_OPEN_PER_CALLER = 4


def json_object(plain: Mapping[str, object], **long: Text) -> Text:
    yield encoded(plain)[:-1]
    for index, (key, text) in enumerate(long.items()):
        yield (b"," if index or plain else b"") + encoded(key) + b":"
        yield from text
    yield b"}"


def json_array(members: Iterable[Mapping[str, object] | Text | None]) -> Text:
    """The pieces of a JSON array. None stands for a member that is left out."""
    yield b"["
    comma = b""
    for member in members:
        if member is None:
            yield b""
            continue
        if isinstance(member, Mapping):
            yield comma + encoded(member)
        else:
            yield comma
            yield from member
        comma = b","
    yield b"]"


class Streamer:
    def __init__(self) -> None:
        self._turns: defaultdict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_OPEN_PER_CALLER))

    async def send(self, call: Call, text: Text) -> web.StreamResponse:
        connection = Connection.of(call.request)

        async def next_chunk() -> tuple[bytes, bool]:
            call.holder.check_not_revoked()
            connection.note_progress()
            return await call.term.engine.in_steps(_chunk(text))

        async with self._turns[call.caller.name]:
            chunk, ended = await next_chunk()
            while not (chunk or ended):
                chunk, ended = await next_chunk()
            if ended:
                return web.Response(body=chunk, content_type=JSON)
            response = web.StreamResponse(headers={"Content-Type": JSON})
            await response.prepare(call.request)
            try:
                while not ended:
                    await response.write(chunk)
                    chunk, ended = await next_chunk()
                await response.write_eof(chunk)
            except BaseException:
                # The status has been sent, so only a broken connection can say that the answer is not whole.
                connection.abort()
                raise
            return response


def _chunk(text: Text) -> Work[tuple[bytes, bool]]:
    """The next chunk of the text, and whether it is the last."""
    chunk = bytearray()
    for count, piece in enumerate(text):
        chunk += piece
        if len(chunk) >= _CHUNK_BYTES or count == _CHUNK_PIECES:
            return bytes(chunk), False
        yield
    return bytes(chunk), True
