"""Every route of the Mesos API. Each is also served under `/master`, and with a closing slash."""

from collections.abc import Iterator

from aiohttp import web
from aiohttp.typedefs import Handler

from evenhand.master.mesos.access import Access
from evenhand.master.mesos.bodies import json_response
from evenhand.master.mesos.operator_api import operator_routes
from evenhand.master.mesos.scheduler_api import SchedulerApi
from evenhand.master.mesos.state import state_routes
from evenhand.master.mesos.state_stream import Streamer
from evenhand.master.operator_service import version

# The release whose API this follows. Clients parse it, and turn features on by it.
MESOS_VERSION = "1.11.0"

# Method, path and handler.
Route = tuple[str, str, Handler]


def routes(access: Access, url: str) -> Iterator[web.RouteDef]:
    for method, path, handler in (*_open_routes(), *_scheduler_routes(access, url), *_operator_routes(access)):
        for spelling in (path, f"{path}/", f"/master{path}", f"/master{path}/"):
            yield web.route(method, spelling, handler)
    # libmesos posts each message to a path that is named after it.
    yield web.post(r"/master/{message:mesos\..*}", _refuse_v0)


def _open_routes() -> Iterator[Route]:
    yield "GET", "/version", _version
    yield "GET", "/health", _health
    yield "POST", "/api/v1/executor", _refuse_executor


def _scheduler_routes(access: Access, url: str) -> Iterator[Route]:
    yield "POST", "/api/v1/scheduler", SchedulerApi(access, url, MESOS_VERSION).handle


def _operator_routes(access: Access) -> Iterator[Route]:
    streamer = Streamer()
    yield from state_routes(access, streamer)
    yield from operator_routes(access, streamer, {"version": MESOS_VERSION})


async def _version(_request: web.Request) -> web.Response:
    build = {"build_date": "", "build_time": 0.0, "build_user": ""}
    return json_response({"version": MESOS_VERSION, **build, "evenhand_version": version()})


async def _health(_request: web.Request) -> web.Response:
    return web.Response()


async def _refuse_executor(_request: web.Request) -> web.Response:
    return web.Response(status=501, text="Evenhand does not support custom executors\n")


async def _refuse_v0(_request: web.Request) -> web.Response:
    return web.Response(status=501, text="Evenhand does not support libmesos' v0 protocol: use /api/v1/scheduler\n")
