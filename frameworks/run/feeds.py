"""Carries a run's standard input to each of its copies."""

import asyncio
from collections.abc import Callable

from evenhand.client import Operator
from evenhand.frameworks.run.sink import Sink
from evenhand.frameworks.run.source import Source
from evenhand.model import EvenhandError

# Where the input must be kept for it, this is how far a running copy may lag before the others wait.
MOST_LAG_BYTES = 2**26
_QUIET_SECONDS = 30.0


class Feeds:
    """`may_start_more` says whether a copy may yet need the input from its start."""

    def __init__(self, operator: Operator, source: Source, err: Sink, may_start_more: Callable[[], bool]) -> None:
        self._operator = operator
        self._source = source
        self._err = err
        self._may_start_more = may_start_more
        self._moved = asyncio.Event()
        self._has_told = False
        self._feeds: dict[str, asyncio.Task[None]] = {}
        self._offsets: dict[str, int] = {}

    def start(self, launch_id: str) -> None:
        if launch_id not in self._feeds:
            self._offsets[launch_id] = 0
            self._feeds[launch_id] = asyncio.create_task(self._feed(launch_id))

    def stop(self, launch_id: str) -> None:
        if feed := self._feeds.pop(launch_id, None):
            feed.cancel()
            self._offsets.pop(launch_id, None)
            self._moved.set()

    async def close(self) -> None:
        for feed in self._feeds.values():
            feed.cancel()
        await asyncio.gather(*self._feeds.values(), return_exceptions=True)

    async def _feed(self, launch_id: str) -> None:
        offset, takes_more = 0, True
        try:
            while takes_more:
                await self._wait_for_laggards(offset)
                data = await self._source.read(offset)
                takes_more = await self._operator.write_input(
                    launch_id, data, offset=offset, end=not data, wait_while=lambda: True
                )
                self._offsets[launch_id] = offset = offset + len(data)
                self._moved.set()
                if not self._may_start_more():
                    self._source.drop_before(min(self._offsets.values()))
        except (EvenhandError, OSError) as error:
            self._source.fail(error)
        del self._offsets[launch_id]
        self._moved.set()

    async def _wait_for_laggards(self, offset: int) -> None:
        """Not for a copy that has yet to start, which may need this one's room."""
        while self._source.is_spooled and offset - min(self._offsets.values()) > MOST_LAG_BYTES:
            self._moved.clear()
            try:
                await asyncio.wait_for(self._moved.wait(), _QUIET_SECONDS)
            except TimeoutError:
                if not self._has_told:
                    self._has_told = True
                    self._err.note(
                        "the input waits for a copy that does not read it: have that one close it, or redirect a file"
                    )
