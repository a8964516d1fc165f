"""Who is calling. As with gRPC, a request gets past only on the leader, with a token that allows it, within the rate.

The credential travels in a header and never in a cookie, which the browser would also send to every other port of the
host, where tasks listen.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.typedefs import Handler

from evenhand.master.core.rights import READERS, require
from evenhand.master.core.tokens import HEAVY_CALL, Holder
from evenhand.master.leadership import Leadership, Reign
from evenhand.master.operator_service import ALLOWED_KINDS, version
from evenhand.master.web.inputs import fields_in
from evenhand.master.web.serving import OpenRequests
from evenhand.master.web.sign_in import SESSION_PREFIX, LinkCodes, Session, Sessions, session_ended
from evenhand.model.access import Principal
from evenhand.wire.clock import now
from evenhand.wire.tokens import read_token

MOST_OPEN_REQUESTS = 64


@dataclass(frozen=True, slots=True)
class Call:
    """A request that has been let in."""

    request: web.Request
    reign: Reign
    holder: Holder
    session: Session | None
    sessions: Sessions
    token: str = field(repr=False)

    @property
    def caller(self) -> Principal:
        return self.holder.principal

    def check_still_allowed(self) -> None:
        """For after a wait whose length the client chooses."""
        self.holder.check_not_revoked()
        if self.session is not None and not self.sessions.is_live(self.session, now()):
            raise session_ended()


class Access:
    def __init__(self, leadership: Leadership) -> None:
        self._leadership = leadership
        self.codes = LinkCodes()
        self._sessions = Sessions()
        self._open_requests = OpenRequests("HTTP")

    def like(self, rpc: str, serve: Callable[[Call], Awaitable[web.StreamResponse]]) -> Handler:
        """A handler for whoever may make that call of the Operator service."""
        kinds = ALLOWED_KINDS[rpc]

        async def handle(request: web.Request) -> web.StreamResponse:
            call = self._identify(request)
            require(call.caller, kinds, "this call")
            with self._open_requests.serving(request, call.caller.name, MOST_OPEN_REQUESTS):
                return await serve(call)

        return handle

    async def sign_in(self, request: web.Request) -> web.Response:
        fields = await fields_in(request, code=str, token=str)
        reign = self._leadership.reign()
        token = self.codes.token_for(fields["code"], now()) if "code" in fields else fields.get("token", "").strip()
        require(_admit(reign, token).principal, READERS, "the dashboard")
        return web.json_response({"session": self._sessions.begin(reign.engine.core.cluster.secret, token, now())})

    async def describe(self, call: Call) -> web.Response:
        name, kind = call.caller.name, call.caller.kind
        may_edit = kind in ALLOWED_KINDS["UpdateRoles"]
        return web.json_response({"name": name, "kind": kind.value, "may_edit": may_edit, "version": version()})

    async def sign_out(self, call: Call) -> web.Response:
        if call.session is not None:
            self._sessions.end(call.session, now())
        return web.json_response({})

    def _identify(self, request: web.Request) -> Call:
        reign, session = self._leadership.reign(), None
        token = read_token([("authorization", request.headers.get("Authorization", ""))])
        if token.startswith(SESSION_PREFIX):
            session = self._sessions.open(reign.engine.core.cluster.secret, token, now())
            token = session.token
        return Call(request, reign, _admit(reign, token), session, self._sessions, token)


def _admit(reign: Reign, token: str) -> Holder:
    holder = reign.engine.core.tokens.authenticate(token)
    holder.admit(now(), HEAVY_CALL)
    return holder
