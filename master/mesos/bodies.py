"""The bodies of requests and answers, which are JSON and nothing else."""

import json

from aiohttp import web
from aiohttp.http import HttpProcessingError

from evenhand.master.mesos.reading import Fields
from evenhand.model.errors import invalid

JSON = "application/json"
MOST_BODY_BYTES = 2**20
_NO_PROTOBUF = "Evenhand does not support protobuf bodies"


async def read_body(request: web.Request, most_bytes: int = MOST_BODY_BYTES) -> Fields:
    """The request's JSON. It needs a content type that no form on a web page can send."""
    if "Content-Type" not in request.headers:
        raise invalid("", f"the header Content-Type is required, and must be {JSON}")
    if _media_type(request.headers["Content-Type"]) != JSON:
        raise web.HTTPUnsupportedMediaType(text=f"Content-Type must be {JSON}; {_NO_PROTOBUF}\n")
    body = bytearray()
    try:
        while len(body) <= most_bytes and (chunk := await request.content.readany()):
            body += chunk
    except (HttpProcessingError, web.RequestPayloadError):
        raise invalid("", "the body cannot be read") from None
    if len(body) > most_bytes:
        raise web.HTTPRequestEntityTooLarge(most_bytes, len(body), text=f"the body may have {most_bytes} bytes\n")
    return Fields.parse(bytes(body))


def check_accepts_json(request: web.Request) -> None:
    accepted = map(_media_type, (request.headers.get("Accept") or JSON).split(","))
    if {JSON, "application/*", "*/*"}.isdisjoint(accepted):
        raise web.HTTPNotAcceptable(text=f"Accept must allow {JSON}; {_NO_PROTOBUF}\n")


def encoded(value: object) -> bytes:
    """One line of ASCII, since some clients can read nothing else."""
    return json.dumps(value, separators=(",", ":")).encode()


def json_response(value: object) -> web.Response:
    """A JSON response without a charset, since some clients compare the whole content type."""
    return web.Response(body=encoded(value), content_type=JSON)


def _media_type(header: str) -> str:
    return header.partition(";")[0].strip().lower()
