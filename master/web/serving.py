"""How the dashboard's server and the Mesos gateway both take a request through its checks to an answer."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from evenhand.master.engine import log
from evenhand.master.web.connections import Connection, protocol_log
from evenhand.model.errors import ErrorCode, EvenhandError, internal_error, quoted

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
    "Server": "evenhand",
}
_STOP_SECONDS = 0.5


class OpenRequests:
    """Keeps newcomers from pushing a known caller's connection out, and one token from taking all connections."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._counts: Counter[str] = Counter()

    @contextlib.contextmanager
    def serving(self, request: web.Request, name: str, most: int) -> Iterator[None]:
        if self._counts[name] >= most:
            message = f"{quoted(name)} has {most} {self._kind} requests open already, the maximum"
            raise EvenhandError(ErrorCode.OVERLOADED, message)
        self._counts[name] += 1
        try:
            with Connection.of(request).busy():
                yield
        finally:
            self._counts -= Counter([name])


def new_runner(guard: Middleware, routes: Iterable[web.RouteDef], most_body_bytes: int, **more: Any) -> web.AppRunner:
    app = web.Application(middlewares=[guard], client_max_size=most_body_bytes)
    app.on_response_prepare.append(_add_headers)
    app.add_routes(routes)
    return web.AppRunner(
        app,
        access_log=None,
        logger=protocol_log,
        handler_cancellation=True,
        auto_decompress=False,
        shutdown_timeout=_STOP_SECONDS,
        **more,
    )


def new_guard(
    server_name: str,
    check: Callable[[web.Request], None],
    refuse: Callable[[web.Request, EvenhandError], Awaitable[web.Response]],
) -> Middleware:
    """A middleware that runs `check` first. `refuse` answers for an error that it or the handler raised."""

    @web.middleware
    async def serve(request: web.Request, handler: Handler) -> web.StreamResponse:
        # Pipelined requests would otherwise be served in one turn of the loop.
        await asyncio.sleep(0)
        try:
            connection = Connection.of(request)
            connection.note_progress()
            check(request)
            response = await handler(request)
        except EvenhandError as error:
            response = await refuse(request, error)
        except web.HTTPException:
            raise
        except ConnectionError:
            return web.Response(status=400)
        except Exception:
            log.exception("a fault in %s; it carries on", server_name)
            response = await refuse(request, internal_error())
        if connection.is_worn:
            response.force_close()
        return response

    return serve


async def _add_headers(_request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
