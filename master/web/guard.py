"""What holds for every request, whoever makes it: where it may come from, and how it is answered."""

import ipaddress
import re
from collections.abc import Sequence

from aiohttp import web
from aiohttp.typedefs import Middleware

from evenhand.master.core.rights import forbidden
from evenhand.master.web.serving import new_guard
from evenhand.model.errors import ErrorCode, EvenhandError, quoted

STATUSES = {
    ErrorCode.INVALID: 400,
    ErrorCode.UNAUTHENTICATED: 401,
    ErrorCode.FORBIDDEN: 403,
    ErrorCode.NOT_FOUND: 404,
    ErrorCode.OVERLOADED: 429,
    ErrorCode.INTERNAL: 500,
    ErrorCode.UNAVAILABLE: 503,
    ErrorCode.NOT_LEADER: 503,
    ErrorCode.NOT_STORED: 507,
}
# Probes and scrapers come under whatever name their network gives the master.
_UNDER_ANY_NAME = ("/health", "/ready", "/metrics")
_PORT = re.compile(r":[0-9]*$")


def guard(host_names: Sequence[str] | None) -> Middleware:
    """The dashboard's middleware. `host_names` is None under TLS, whose certificate defeats DNS rebinding."""

    def check(request: web.Request) -> None:
        if host_names is not None and request.path not in _UNDER_ANY_NAME:
            check_host(request.headers.get("Host", ""), host_names)
        if request.path.startswith("/api/") or request.path == "/metrics":
            check_same_origin(request)

    async def refuse(_request: web.Request, error: EvenhandError) -> web.Response:
        return refusal(error)

    return new_guard("the web server", check, refuse)


def refusal(error: EvenhandError, **more: object) -> web.Response:
    headers = {"WWW-Authenticate": "Bearer"} if error.code is ErrorCode.UNAUTHENTICATED else None
    return web.json_response(error_json(error, **more), status=STATUSES.get(error.code, 409), headers=headers)


def error_json(error: EvenhandError, **more: object) -> dict[str, object]:
    return {"error": {"code": error.code.value, "message": error.message, "field": error.field, **more}}


def check_host(header: str, host_names: Sequence[str]) -> None:
    """A page that has rebound its own name to this address still sends that name."""
    host = _PORT.sub("", header).strip("[]").lower()
    try:
        ipaddress.ip_address(host)
    except ValueError:
        if host not in map(str.lower, host_names):
            hint = "use its IP address, or give it that name with --advertise"
            raise forbidden(f"this master does not go by the name {quoted(host)}: {hint}") from None


def check_same_origin(request: web.Request) -> None:
    """Refuses a foreign origin. Another port of the same host is one, since tasks serve pages there."""
    site, origin = request.headers.get("Sec-Fetch-Site"), request.headers.get("Origin")
    if site is not None:
        is_own = site in ("same-origin", "none")
    else:
        is_own = origin is None or origin.partition("://")[2] == request.headers.get("Host")
    if not is_own:
        raise forbidden("requests from other sites are refused")
