"""`POST /api/v1/scheduler`."""

import asyncio
import contextlib
import ipaddress
from urllib.parse import urlsplit

from aiohttp import web

from evenhand.master.core.rights import SCHEDULERS, forbidden, require
from evenhand.master.core.tokens import Holder
from evenhand.master.mesos.access import Access, token_in
from evenhand.master.mesos.bodies import MOST_BODY_BYTES, check_accepts_json, read_body
from evenhand.master.mesos.calls import Unsupported, read_call
from evenhand.master.mesos.framework_info import FrameworkInfo, read_framework
from evenhand.master.mesos.guard import PAUSE_SECONDS
from evenhand.master.mesos.reading import Fields
from evenhand.master.mesos.resources import Json
from evenhand.master.mesos.stream import STREAM_ID, MesosStream, not_subscribed
from evenhand.master.web.connections import Connection
from evenhand.model.errors import ErrorCode, EvenhandError, invalid
from evenhand.wire.clock import now

# Half of a token's open requests, so that its frameworks can still make calls.
MOST_SUBSCRIPTIONS = 128
# A stranger's body must be read, since the credentials may be in it.
_MOST_STRANGERS_BYTES = 2**16
# A large call counts as many.
_BYTES_PER_CALL = 512
_RATE_WAIT_SECONDS = 10.0
_RATE_RETRY_SECONDS = 0.1


class SchedulerApi:
    def __init__(self, access: Access, url: str, version: str) -> None:
        self._access = access
        self._master_info = _master_info(url) | {"version": version}
        # By stream id, each stream and whether it showed its token in a header, as its calls then must.
        self._streams: dict[str, tuple[MesosStream, bool]] = {}

    async def handle(self, request: web.Request) -> web.StreamResponse:
        term = self._access.leadership.current_term()
        holder = self._access.identify(request, term) if token_in(request) else None
        if known := self._streams.get(request.headers.get(STREAM_ID, "")):
            stream, needs_header = known
            if holder is None and needs_header:
                raise EvenhandError(ErrorCode.UNAUTHENTICATED, "this call needs the token that SUBSCRIBE had")
            if holder not in (None, stream.link.holder):
                raise forbidden("the framework subscribed with another token")
            with self._access.serving(request, stream.link.holder):
                return await self._call(request, stream)
        if holder is not None:
            require(holder.principal, SCHEDULERS, "running a framework")
            holder.admit(now(), _calls_in(request))
        body = await read_body(request, MOST_BODY_BYTES if holder else _MOST_STRANGERS_BYTES)
        if body.text("type") == "SUBSCRIBE":
            return await self._subscribe(request, body)
        if STREAM_ID not in request.headers:
            self._access.identify(request, term)
            raise invalid("", f"every call but SUBSCRIBE needs the header {STREAM_ID}")
        if any(each.session.framework_id == body.id("framework_id") for each in self._streams_of(holder)):
            raise invalid("", f"{STREAM_ID} is not that of the framework's current subscription")
        raise not_subscribed()

    async def _subscribe(self, request: web.Request, body: Fields) -> web.StreamResponse:
        term, call = self._access.leadership.current_term(), body.child("subscribe", required=True)
        secret = next((each.text("secret", "") for each in call.children("credentials")), "")
        holder = self._access.identify(request, term, secret.strip())
        require(holder.principal, SCHEDULERS, "running a framework")
        check_accepts_json(request)
        _check_no_stream_id(request)
        if request.version < (1, 1):
            raise invalid("", "the events come in chunks, which needs HTTP/1.1")
        info = read_framework(call, holder.principal)
        if body.id("framework_id", info.id) != info.id:
            raise invalid("framework_id", "differs from subscribe.framework_info.id")
        if len(self._streams_of(holder)) >= MOST_SUBSCRIPTIONS:
            raise EvenhandError(ErrorCode.OVERLOADED, f"the token has {MOST_SUBSCRIPTIONS} subscriptions, the maximum")
        master_info = {"id": term.engine.core.cluster.epoch, **self._master_info}
        with self._access.serving(request, holder):
            stream = MesosStream(term.engine, request, holder, info, master_info)
            self._streams[stream.id] = stream, bool(token_in(request))
            try:
                return await stream.respond()
            except EvenhandError as error:
                await asyncio.sleep(PAUSE_SECONDS if error.code is ErrorCode.UNAVAILABLE else 0)
                raise
            finally:
                del self._streams[stream.id]

    async def _call(self, request: web.Request, stream: MesosStream) -> web.Response:
        holder = stream.link.holder
        await _wait_for_rate(holder, _calls_in(request))
        body = await read_body(request)
        holder.check_not_revoked()
        if body.text("type") == "SUBSCRIBE":
            _check_no_stream_id(request)
        if (framework := stream.link.framework) is None:
            raise not_subscribed()
        if body.id("framework_id") != framework.id:
            raise invalid("framework_id", f"is not the framework that {STREAM_ID} was given to")
        call = await read_call(body, holder.principal, framework.spec)
        stream.keep(Connection.of(request))
        await stream.submit(call, request.content.total_bytes)
        if isinstance(call, Unsupported):
            raise invalid("", call.message)
        return web.Response(status=200 if isinstance(call, FrameworkInfo) else 202)

    def _streams_of(self, holder: Holder | None) -> list[MesosStream]:
        return [stream for stream, _ in self._streams.values() if stream.link.holder is holder]


def _check_no_stream_id(request: web.Request) -> None:
    if STREAM_ID in request.headers:
        raise invalid("", f"SUBSCRIBE must not have the header {STREAM_ID}")


async def _wait_for_rate(holder: Holder, calls: int) -> None:
    """Waits until the rate allows the call. On a 429, some clients lose it and others tear their framework down."""
    deadline = now() + _RATE_WAIT_SECONDS
    while now() < deadline:
        with contextlib.suppress(EvenhandError):
            return holder.admit(now(), calls)
        await asyncio.sleep(_RATE_RETRY_SECONDS)
    return holder.admit(now(), calls)


def _calls_in(request: web.Request) -> int:
    return 1 + min(request.content_length or 0, MOST_BODY_BYTES) // _BYTES_PER_CALL


def _master_info(url: str) -> Json:
    parts = urlsplit(url)
    address: Json = {"hostname": parts.hostname, "port": parts.port}
    try:
        packed = ipaddress.IPv4Address(parts.hostname).packed
        address["ip"] = parts.hostname
    except ValueError:
        packed = bytes(4)
    return {"ip": int.from_bytes(packed, "little"), "hostname": parts.hostname, "port": parts.port, "address": address}
