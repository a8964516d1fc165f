"""Serves long listings a page at a time, and each page in short steps."""

import itertools
import secrets
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from google.protobuf.message import Message

from evenhand.master.engine import Engine
from evenhand.model.errors import invalid
from evenhand.workqueue import Lane

_Status = TypeVar("_Status")
_Message = TypeVar("_Message", bound=Message)

_PAGE_ITEMS = 1000
_PAGE_BYTES = 2**20
_ITEMS_PER_STEP = 50
_STEPS_PER_PAGE = 200
_OPEN_LISTINGS = 64


@dataclass(slots=True)
class _Listing:
    write: Callable[[Any], Message]
    members: Iterator[Any]


class Pager:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._open: OrderedDict[str, _Listing] = OrderedDict()

    async def page(
        self,
        size: int,
        token: str,
        start: Callable[[], Iterator[_Status | None]],
        write: Callable[[_Status], _Message],
    ) -> tuple[list[_Message], str]:
        """The page's items, and the token for the next page. A token is good once."""
        members = self._resume(token, write) if token else await self._engine.call(start)
        size = min(size or _PAGE_ITEMS, _PAGE_ITEMS)
        items: list[_Message] = []
        used_bytes = 0

        def step() -> bool:
            nonlocal used_bytes
            for count, status in enumerate(members, start=1):
                if status is not None:
                    items.append(write(status))
                    used_bytes += items[-1].ByteSize()
                if count == _ITEMS_PER_STEP or len(items) == size or used_bytes > _PAGE_BYTES:
                    return True
            return False

        for lane in itertools.chain([Lane.FAST], itertools.repeat(Lane.SLOW, _STEPS_PER_PAGE)):
            if not await self._engine.call(step, lane):
                return items, ""
            if len(items) == size or used_bytes > _PAGE_BYTES:
                break
        token = secrets.token_hex(8)
        self._open[token] = _Listing(write, members)
        if len(self._open) > _OPEN_LISTINGS:
            self._open.popitem(last=False)
        return items, token

    def _resume(self, token: str, write: Callable[[Any], Message]) -> Iterator[Any]:
        listing = self._open.get(token)
        if listing is None or listing.write is not write:
            raise invalid("page_token", "is not from this listing's last page, or has expired; start again")
        return self._open.pop(token).members
