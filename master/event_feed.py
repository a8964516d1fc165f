"""Streams the history to readers. Each pulls at its own pace in the slow lane, so the master keeps nothing for it."""

import asyncio
import functools
import itertools
from collections import Counter
from collections.abc import AsyncIterator, Iterator

from evenhand.master.core.events.reader import HistoryReader
from evenhand.master.engine import Engine
from evenhand.model.access import Principal
from evenhand.model.errors import ErrorCode, EvenhandError, quoted
from evenhand.model.history import ClusterEvent
from evenhand.v1 import operator_pb2 as pb
from evenhand.wire.codec import check_length
from evenhand.wire.values import codec
from evenhand.workqueue import Lane

_READERS_PER_TOKEN = 64
_MAX_KINDS = 100
_EVENTS_PER_STEP = 100
_EVENTS_PER_MESSAGE = 200
# Events gather for this long, since a message costs far more than an event.
_FOLLOW_SECONDS = 0.1


class EventFeed:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._readers: Counter[str] = Counter()

    async def read(self, caller: Principal, request: pb.ReadEventsRequest) -> AsyncIterator[pb.ReadEventsResponse]:
        if self._readers[caller.name] >= _READERS_PER_TOKEN:
            message = f"{quoted(caller.name)} reads events {_READERS_PER_TOKEN} times over already, the maximum"
            raise EvenhandError(ErrorCode.OVERLOADED, message)
        check_length("kinds", request.kinds, _MAX_KINDS)
        kinds, cluster = list(request.kinds), self._engine.core.cluster
        latest = request.latest if request.HasField("latest") else None
        self._readers[caller.name] += 1
        try:
            reader = await self._engine.call(
                lambda: HistoryReader(cluster, caller, request.about, kinds, request.cursor, latest)
            )
            while True:
                events, has_more = reader.catch_up(), True
                while has_more:
                    response = pb.ReadEventsResponse()
                    fill = functools.partial(_fill_a_little, response, events)
                    has_more = await self._engine.repeat(fill, functools.partial(_is_ready, response), Lane.SLOW)
                    response.cursor = reader.cursor
                    yield response
                if not request.follow:
                    return
                await asyncio.sleep(_FOLLOW_SECONDS)
                while not reader.is_behind and self._engine.is_running:
                    await asyncio.sleep(_FOLLOW_SECONDS)
        finally:
            self._readers[caller.name] -= 1


def _fill_a_little(response: pb.ReadEventsResponse, events: Iterator[ClusterEvent | None]) -> bool:
    """Whether there may be more."""
    step = list(itertools.islice(events, _EVENTS_PER_STEP))
    response.events.extend(codec.write(pb.ClusterEvent, event) for event in step if event is not None)
    return len(step) == _EVENTS_PER_STEP


def _is_ready(response: pb.ReadEventsResponse, has_more: bool) -> bool:
    return not has_more or len(response.events) >= _EVENTS_PER_MESSAGE
