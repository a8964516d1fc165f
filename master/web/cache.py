"""Shares an answer between viewers: for a second, or for longer if it was slow to make."""

import asyncio
import functools
from collections import Counter
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, TypeVar, cast

from evenhand.wire.clock import now

_Answer = TypeVar("_Answer")

_MOST_ANSWERS = 256
_SHORTEST_SECONDS = 1.0
_LONGEST_SECONDS = 15.0
# So one answer takes about a twentieth of the master's time, however many watch it.
_KEPT_PER_SECOND_OF_WORK = 20


class BriefCache:
    def __init__(self) -> None:
        self._answers: dict[Hashable, asyncio.Task[Any]] = {}
        self._viewers: Counter[asyncio.Task[Any]] = Counter()

    async def get(self, key: Hashable, make: Callable[[], Coroutine[Any, Any, _Answer]]) -> _Answer:
        if (answer := self._answers.get(key)) is None:
            answer = self._answers[key] = asyncio.create_task(make())
            answer.add_done_callback(functools.partial(self._keep_a_while, key, now()))
            if len(self._answers) > _MOST_ANSWERS:
                del self._answers[next(iter(self._answers))]
        self._viewers[answer] += 1
        try:
            # One viewer's leaving must not cancel it for the others.
            return cast(_Answer, await asyncio.shield(answer))
        finally:
            self._viewers[answer] -= 1
            if not self._viewers[answer]:
                del self._viewers[answer]
                # Or asking and hanging up would queue work without bound.
                if answer.cancel():
                    self._drop(key, answer)

    def clear(self) -> None:
        self._answers.clear()

    def _keep_a_while(self, key: Hashable, began_at: float, answer: "asyncio.Task[Any]") -> None:
        if answer.cancelled() or answer.exception() is not None:
            self._drop(key, answer)
        else:
            seconds = min(max(_KEPT_PER_SECOND_OF_WORK * (now() - began_at), _SHORTEST_SECONDS), _LONGEST_SECONDS)
            answer.get_loop().call_later(seconds, self._drop, key, answer)

    def _drop(self, key: Hashable, answer: "asyncio.Task[Any]") -> None:
        if self._answers.get(key) is answer:
            del self._answers[key]
