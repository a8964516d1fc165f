"""Parses `etcd://HOST:PORT,HOST:PORT/PREFIX`. Errors quote no part of a URL that could be a password."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from evenhand.model.errors import EvenhandError, invalid

DEFAULT_PORT = 2379
DEFAULT_PREFIX = "evenhand"

_ENDPOINT = re.compile(r"(?P<host>\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_.-]+)(?::(?P<port>.*))?", re.DOTALL)
_PORT = re.compile(r"[0-9]{1,5}")
_PREFIX = re.compile(r"[A-Za-z0-9_.-]+(/[A-Za-z0-9_.-]+)*")
_MAX_PREFIX_LENGTH = 200


@dataclass(frozen=True)
class EtcdUrl:
    endpoints: tuple[str, ...]
    prefix: str
    tls: bool = False
    ca: Path | None = None
    cert: Path | None = None
    key: Path | None = None

    def __str__(self) -> str:
        return f"{'etcds' if self.tls else 'etcd'}://{','.join(self.endpoints)}/{self.prefix}"


def parse_url(text: str) -> EtcdUrl:
    scheme, separator, rest = text.strip().partition("://")
    if not separator or scheme not in ("etcd", "etcds"):
        raise _bad("must start with etcd:// or etcds://, as in etcd://host1:2379,host2:2379/evenhand")
    if "@" in rest:
        raise _bad("cannot carry a user or password; use etcds:// with cert=FILE&key=FILE (and %40 for @ in a name)")
    rest, _, query = rest.partition("?")
    hosts, _, prefix = rest.partition("/")
    if not hosts:
        raise _bad("names no host")
    endpoints = [_endpoint(number, endpoint) for number, endpoint in enumerate(hosts.split(","), 1)]
    prefix = prefix.strip("/") or DEFAULT_PREFIX
    if len(prefix) > _MAX_PREFIX_LENGTH or not _PREFIX.fullmatch(prefix):
        raise _bad(f"has a bad prefix; use up to {_MAX_PREFIX_LENGTH} letters, digits, '.', '_', '-' and '/'")
    files = _files(query)
    if files and scheme == "etcd":
        raise _bad("names TLS files, so it must start with etcds://")
    return EtcdUrl(tuple(dict.fromkeys(endpoints)), prefix, scheme == "etcds", **files)


def _endpoint(number: int, text: str) -> str:
    match = _ENDPOINT.fullmatch(text)
    if match is None:
        raise _bad(f"has a bad host in endpoint {number}; write HOST:PORT, with an IPv6 address in brackets")
    port = str(DEFAULT_PORT) if match["port"] is None else match["port"]
    if not _PORT.fullmatch(port) or not 0 < int(port) <= 65535:
        raise _bad(f"has a bad port in endpoint {number}; write HOST:PORT, with a port from 1 to 65535")
    return f"{match['host']}:{int(port)}"


def _files(query: str) -> dict[str, Path]:
    files = {}
    for option in filter(None, query.split("&")):
        name, _, value = option.partition("=")
        if name not in ("ca", "cert", "key"):
            raise _bad("has an unknown option; the options are ca, cert and key")
        if name in files:
            raise _bad(f"gives {name} twice")
        if not value or "\0" in unquote(value):
            raise _bad(f"names no file for {name}")
        files[name] = Path(unquote(value))
    if ("cert" in files) != ("key" in files):
        raise _bad("must give both cert and key, or neither")
    return files


def _bad(problem: str) -> EvenhandError:
    return invalid("store", f"the URL {problem}")
