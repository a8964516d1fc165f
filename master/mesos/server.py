"""The server of the Mesos API, on the master's own event loop."""

import asyncio
import socket
import ssl
from collections.abc import Sequence
from typing import Self

from aiohttp import web

from evenhand.master.leadership import Leadership
from evenhand.master.mesos.access import Access
from evenhand.master.mesos.bodies import MOST_BODY_BYTES
from evenhand.master.mesos.guard import guard
from evenhand.master.mesos.routes import routes
from evenhand.master.web.connections import accept_forever, protocol_log
from evenhand.master.web.guard import add_headers
from evenhand.model.checks import YEAR_SECONDS

MOST_CONNECTIONS = 1024
_STOP_SECONDS = 0.5


class MesosServer:
    """Serves on `listener` within `async with`. `anonymous` names the token of callers without one, or is empty."""

    def __init__(
        self,
        listener: socket.socket,
        leadership: Leadership,
        host_names: Sequence[str],
        tls: ssl.SSLContext | None,
        *,
        url: str,
        anonymous: str,
    ) -> None:
        self._listener, self._tls = listener, tls
        app = web.Application(middlewares=[guard(leadership, url)], client_max_size=MOST_BODY_BYTES)
        app.on_response_prepare.append(add_headers)
        app.add_routes(routes(Access(leadership, anonymous, None if tls else host_names), url))
        self._runner = web.AppRunner(
            app,
            access_log=None,
            logger=protocol_log,
            handler_cancellation=True,
            auto_decompress=False,
            shutdown_timeout=_STOP_SECONDS,
            # Connection ends those that are idle.
            keepalive_timeout=YEAR_SECONDS,
        )

    async def __aenter__(self) -> Self:
        await self._runner.setup()
        assert self._runner.server is not None
        limits = {"most_connections": MOST_CONNECTIONS, "most_bytes": 4 * MOST_BODY_BYTES}
        self._accepting = asyncio.create_task(accept_forever(self._listener, self._runner.server, self._tls, **limits))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._accepting.cancel()
        await asyncio.gather(self._accepting, return_exceptions=True)
        await self._runner.cleanup()
