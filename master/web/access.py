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
from evenhand.master.leadership import Leadership, LeaderTerm
from evenhand.master.operator_service import ALLOWED_KINDS, version
from evenhand.master.web.inputs import fields_in
from evenhand.master.web.serving import OpenRequests
from evenhand.master.web.sign_in import SESSION_PREFIX, Passes
from evenhand.model.access import Principal
from evenhand.model.errors import ErrorCode, EvenhandError
from evenhand.wire.clock import now
from evenhand.wire.tokens import read_token

MOST_OPEN_REQUESTS = 64

_LINK_ENDED = "this link has expired, or the master has restarted since it was made: `evenhand dashboard` makes another"
_SESSION_ENDED = "the session has ended: sign in again"


@dataclass(frozen=True, slots=True)
class Call:
    """A request that has been let in. `session` is empty if it came with a token."""

    request: web.Request
    term: LeaderTerm
    holder: Holder
    sessions: Passes
    session: str = field(repr=False)

    @property
    def caller(self) -> Principal:
        return self.holder.principal

    def check_still_allowed(self) -> None:
        """Checks the caller again, after a wait whose length the client chooses."""
        self.holder.check_not_revoked()
        if self.session:
            _holder_of(self.term, self.sessions, self.session, _SESSION_ENDED)


class Access:
    def __init__(self, leadership: Leadership, port: int) -> None:
        self._leadership = leadership
        self._port = port
        self.codes = Passes()
        self._sessions = Passes(SESSION_PREFIX)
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

    async def prove(self, request: web.Request) -> web.Response:
        """Answers as gRPC's ProveMaster does, for a page without TLS that is about to send a token."""
        fields = await fields_in(request, handle=str, nonce=str)
        tokens = self._leadership.current_term().engine.core.tokens
        proof = tokens.prove(fields.get("handle", ""), f"port {self._port}", fields.get("nonce", ""))
        return web.json_response({"proof": proof})

    async def sign_in(self, request: web.Request) -> web.Response:
        fields = await fields_in(request, code=str, token=str)
        term = self._leadership.current_term()
        if "code" in fields:
            holder = _holder_of(term, self.codes, fields["code"], _LINK_ENDED)
        else:
            holder = term.engine.core.tokens.authenticate(fields.get("token", "").strip())
        holder.admit(now(), HEAVY_CALL)
        require(holder.principal, READERS, "the dashboard")
        return web.json_response({"session": self._sessions.issue(holder.digest, now())})

    async def describe(self, call: Call) -> web.Response:
        name, kind = call.caller.name, call.caller.kind
        may_edit = kind in ALLOWED_KINDS["UpdateRoles"]
        return web.json_response({"name": name, "kind": kind.value, "may_edit": may_edit, "version": version()})

    async def sign_out(self, call: Call) -> web.Response:
        self._sessions.end(call.session)
        return web.json_response({})

    def _identify(self, request: web.Request) -> Call:
        term = self._leadership.current_term()
        credential = read_token([("authorization", request.headers.get("Authorization", ""))])
        if credential.startswith(SESSION_PREFIX):
            holder, session = _holder_of(term, self._sessions, credential, _SESSION_ENDED), credential
        else:
            holder, session = term.engine.core.tokens.authenticate(credential), ""
        holder.admit(now(), HEAVY_CALL)
        return Call(request, term, holder, self._sessions, session)


def _holder_of(term: LeaderTerm, passes: Passes, text: str, if_ended: str) -> Holder:
    digest = passes.token_digest(text, now())
    if holder := term.engine.core.tokens.find_by_digest(digest):
        return holder
    raise EvenhandError(ErrorCode.UNAUTHENTICATED, "the token was revoked" if digest else if_ended)
