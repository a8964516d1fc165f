"""The server of the Mesos API, on the master's own event loop."""

import asyncio
import socket
import ssl
from collections.abc import Sequence
from typing import Self

from evenhand.master.leadership import Leadership
from evenhand.master.mesos.access import Access
from evenhand.master.mesos.bodies import MOST_BODY_BYTES
from evenhand.master.mesos.guard import guard
from evenhand.master.mesos.routes import routes
from evenhand.master.web.connections import accept_forever
from evenhand.master.web.serving import new_runner
from evenhand.model.checks import YEAR_SECONDS

MOST_CONNECTIONS = 1024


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
        served = routes(Access(leadership, anonymous, None if tls else host_names), url)
        # Connection ends those that are idle.
        self._runner = new_runner(guard(leadership, url), served, MOST_BODY_BYTES, keepalive_timeout=YEAR_SECONDS)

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
