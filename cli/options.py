"""Flags that several commands share, and errors that name the flag at fault."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal

import typer

from evenhand.client.config import default_dir
from evenhand.model import EvenhandError, Resources
from evenhand.model.agents import parse_attributes
from evenhand.model.amounts import parse_amount
from evenhand.model.errors import invalid

DEFAULT_HTTP_PORT = 5051
INSECURE_WARNING = (
    "warning: without TLS, whoever can watch the network or take the master's port can take a token, and run commands "
    "on every agent"
)

# An error's field that says no more than the flag does.
_PLAIN_FIELDS = ("key", "values", "master", "token", "ca_fingerprint")


def _checked_store(url: str) -> str:
    """Empty text is more often a variable that was not set than a wish for SQLite."""
    if not url.strip():
        raise invalid("--store", "is empty: give a URL such as etcd://HOST:2379, or leave the flag out")
    return url


MasterFlag = Annotated[
    str | None,
    typer.Option("--master", metavar="HOST:PORT", help="Instead of the config file's; list several with commas."),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
AttributesFlag = Annotated[
    list[str] | None,
    typer.Option("--attributes", metavar="TEXT", help="Labels for constraints, such as 'rack:a;model:A100'."),
]
PortFlag = Annotated[
    int, typer.Option("--port", metavar="PORT", min=0, max=65535, help="The master's port; 0 picks a free one.")
]
HttpPortFlag = Annotated[
    int | None,
    typer.Option(
        "--http-port",
        metavar="PORT",
        min=0,
        max=65535,
        help=f"For the dashboard and metrics.  [default: {DEFAULT_HTTP_PORT} if free]",
    ),
]
MesosPortFlag = Annotated[
    int | None,
    typer.Option("--mesos-port", metavar="PORT", min=0, max=65535, help="Serve Mesos' HTTP API; 0 picks a free port."),
]
MesosAnonymousFlag = Annotated[
    str, typer.Option("--mesos-anonymous", metavar="NAME", help="Mesos callers without a token act as this token.")
]
NoHttpFlag = Annotated[bool, typer.Option("--no-http", help="Serve no dashboard, metrics or health routes.")]
TlsFlag = Annotated[bool, typer.Option("--tls", help="TLS for the HTTP ports even on loopback. gRPC has it anyway.")]
InsecureFlag = Annotated[bool, typer.Option("--insecure", help="No TLS on any port. Clients must say so too.")]
ShareAccountFlag = Annotated[
    bool | None,
    typer.Option(
        "--share-account/--no-share-account",
        help="Let user tokens' tasks run as this Unix user, if it is not root. They can then read its tokens.",
        show_default=False,
    ),
]
LogFormat = Literal["text", "json"]
LogFormatFlag = Annotated[LogFormat, typer.Option("--log-format", help="Of the log on standard error.")]
StoreFlag = Annotated[
    str | None,
    typer.Option("--store", metavar="URL", parser=_checked_store, help="State in etcd, such as etcd://A:2379,B:2379."),
]


@contextlib.contextmanager
def blaming(flag: str) -> Iterator[None]:
    """Any error in the block is this flag's."""
    try:
        yield
    except EvenhandError as error:
        is_redundant = error.field in (flag.removeprefix("--"), *_PLAIN_FIELDS)
        raise error.restated(error.message if is_redundant else str(error), flag) from None


@contextlib.contextmanager
def naming_flags(**flag_of_field: str) -> Iterator[None]:
    """An error in one of these fields is its flag's."""
    try:
        yield
    except EvenhandError as error:
        field, _, inner = error.field.partition(".")
        field = field.partition("[")[0]
        if field not in flag_of_field:
            raise
        message = f"{inner}: {error.message}" if inner else error.message
        raise error.restated(message, flag_of_field[field]) from None


def default_folder() -> Path:
    """Where state goes without --dir."""
    try:
        return default_dir()
    except (RuntimeError, EvenhandError):
        raise invalid("--dir", "is needed, because this user has no home folder") from None


def clients_config_path() -> Path | None:
    """The file that commands read, whether or not it exists."""
    try:
        return Path(os.environ.get("EVENHAND_CONFIG") or default_dir() / "client.toml").expanduser().absolute()
    except (RuntimeError, EvenhandError):
        return None


def read_bytes(flag: str, size: str) -> int:
    try:
        return parse_amount("disk", size) * 2**20 // 1000
    except EvenhandError as error:
        raise invalid(flag, error.message) from None


def joined(texts: Sequence[str] | None) -> str:
    """A repeated flag adds to the earlier ones, where dropping them would go unnoticed."""
    return ";".join(texts or ())


def given_text(texts: Sequence[str] | None) -> str | None:
    return None if texts is None else joined(texts)


def read_tls(tls: bool, insecure: bool) -> bool | None:
    """None if neither flag is given."""
    if tls and insecure:
        raise invalid("--insecure", "turns TLS off, which --tls turns on: keep one")
    return tls if tls or insecure else None


def checked_resources_text(text: str) -> str:
    """Stays text, because an agent detects what is left out but not what is given as 0."""
    with blaming("--resources"):
        Resources.parse(text)
    return text


def read_attributes(text: str) -> dict[str, str]:
    with blaming("--attributes"):
        return parse_attributes(text)
