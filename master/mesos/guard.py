"""What holds for every request, whoever makes it: where it may come from, and how it is refused or sent on."""

import asyncio
import contextlib

from aiohttp import web
from aiohttp.typedefs import Middleware

from evenhand.master.leadership import Leadership
from evenhand.master.web.guard import STATUSES, check_same_origin
from evenhand.master.web.serving import new_guard
from evenhand.model.errors import ErrorCode, EvenhandError

# Some clients try again at once, for as long as they are refused.
PAUSE_SECONDS = 1.0


def guard(leadership: Leadership, own_url: str) -> Middleware:
    async def send_on(request: web.Request, error: EvenhandError) -> web.Response:
        if not leadership.leaders_mesos_url:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(leadership.until(lambda: leadership.is_leading), PAUSE_SECONDS)
        url = own_url if leadership.is_leading else leadership.leaders_mesos_url
        # After a restart, the store may still name this master's last run.
        if not url or (url == own_url and not leadership.is_leading):
            await asyncio.sleep(PAUSE_SECONDS if url else 0)
            return refusal(error)
        # Without a scheme, as from Mesos: clients put their own in front.
        return web.Response(status=307, headers={"Location": url.partition(":")[2] + request.rel_url.raw_path_qs})

    async def refuse(request: web.Request, error: EvenhandError) -> web.Response:
        return await send_on(request, error) if error.code is ErrorCode.NOT_LEADER else refusal(error)

    # A browser adds a password that it remembers to any page's request, and anonymous callers need none.
    return new_guard("the Mesos gateway", check_same_origin, refuse)


def refusal(error: EvenhandError) -> web.Response:
    headers = {"WWW-Authenticate": 'Basic realm="evenhand"'} if error.code is ErrorCode.UNAUTHENTICATED else None
    body = f"{error}\n".encode(errors="replace")
    status = STATUSES.get(error.code, 409)
    return web.Response(body=body, content_type="text/plain", charset="utf-8", status=status, headers=headers)
