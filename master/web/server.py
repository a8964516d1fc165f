"""The web server, on the master's own event loop."""

import asyncio
import socket
import ssl
from collections.abc import Sequence
from typing import Self

from aiohttp import web

from evenhand.master.clock import now
from evenhand.master.leadership import Leadership
from evenhand.master.web.connections import accept_forever
from evenhand.master.web.sign_in import LinkCodes


class WebServer:
    def __init__(
        self, listener: socket.socket, leadership: Leadership, host_names: Sequence[str], tls: ssl.SSLContext | None
    ) -> None:
        self._listener, self._tls = listener, tls
        self._codes = LinkCodes()
        self._runner = web.AppRunner(web.Application())

    def issue_code(self, token: str) -> str:
        return self._codes.issue(token, now())

    async def __aenter__(self) -> Self:
        await self._runner.setup()
        assert self._runner.server is not None
        self._accepting = asyncio.create_task(accept_forever(self._listener, self._runner.server, self._tls))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._accepting.cancel()
        await asyncio.gather(self._accepting, return_exceptions=True)
        await self._runner.cleanup()
