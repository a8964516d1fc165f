"""Who is calling. As with gRPC, a request gets past only on the leader, with a token that allows it, in the rate."""

import base64
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from aiohttp import web
from aiohttp.typedefs import Handler

from evenhand.master.core.rights import require
from evenhand.master.core.tokens import HEAVY_CALL, Holder
from evenhand.master.leadership import Leadership, LeaderTerm
from evenhand.master.mesos.bodies import check_accepts_json, read_body
from evenhand.master.mesos.reading import Fields
from evenhand.master.operator_service import ALLOWED_KINDS
from evenhand.master.web.guard import check_host
from evenhand.master.web.serving import OpenRequests
from evenhand.model.access import Principal
from evenhand.model.errors import ErrorCode, EvenhandError, quoted
from evenhand.wire.clock import now

MOST_OPEN_REQUESTS = 256


@dataclass(frozen=True, slots=True)
class Call:
    """A request that has been let in."""

    request: web.Request
    term: LeaderTerm
    holder: Holder

    @property
    def caller(self) -> Principal:
        return self.holder.principal

    def require(self, rpc: str) -> None:
        """Refuses whoever may not make that call of the Operator service."""
        require(self.caller, ALLOWED_KINDS[rpc], "this call")

    async def body(self) -> Fields:
        check_accepts_json(self.request)
        body = await read_body(self.request)
        # The client chooses how long that takes.
        self.holder.check_not_revoked()
        return body


class Access:
    """Identifies callers. `host_names` is None under TLS, where the certificate already defeats DNS rebinding."""

    def __init__(self, leadership: Leadership, anonymous: str, host_names: Sequence[str] | None) -> None:
        self.leadership = leadership
        self._anonymous, self._host_names = anonymous, host_names
        self._open_requests = OpenRequests("Mesos")

    def like(self, rpc: str, serve: Callable[[Call], Awaitable[web.StreamResponse]]) -> Handler:
        """A handler for whoever may make that call of the Operator service."""

        async def handle(request: web.Request) -> web.StreamResponse:
            term = self.leadership.current_term()
            call = Call(request, term, self.identify(request, term))
            call.holder.admit(now(), HEAVY_CALL)
            call.require(rpc)
            with self.serving(request, call.holder):
                return await serve(call)

        return handle

    def identify(self, request: web.Request, term: LeaderTerm, secret: str = "") -> Holder:
        """The caller's token. `secret` is from the body. A wrong token is refused, and never taken for none."""
        tokens = term.engine.core.tokens
        if token := token_in(request) or secret:
            return tokens.authenticate(token)
        if not self._anonymous:
            message = "this call needs a token, as the password of HTTP Basic: `evenhand token create` makes one"
            raise EvenhandError(ErrorCode.UNAUTHENTICATED, message)
        if self._host_names is not None:
            check_host(request.headers.get("Host", ""), self._host_names)
        if holder := tokens.named(self._anonymous):
            return holder
        message = f"callers without a token act as {quoted(self._anonymous)}, but there is no token of that name"
        raise EvenhandError(ErrorCode.UNAUTHENTICATED, message)

    def serving(self, request: web.Request, holder: Holder) -> contextlib.AbstractContextManager[None]:
        return self._open_requests.serving(request, holder.principal.name, MOST_OPEN_REQUESTS)


def token_in(request: web.Request) -> str:
    """The request's token, or empty. The user name of HTTP Basic is not looked at."""
    scheme, _, value = request.headers.get("Authorization", "").strip().partition(" ")
    if not scheme or scheme.lower() == "bearer":
        return value.strip()
    with contextlib.suppress(ValueError):
        if scheme.lower() == "basic":
            return base64.b64decode(value).decode().rpartition(":")[2].strip()
    raise EvenhandError(ErrorCode.UNAUTHENTICATED, "Authorization must be Basic, with a token as password, or Bearer")
