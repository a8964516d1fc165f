"""Chooses the port of the dashboard and the metrics."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Self

from evenhand.cli.options import DEFAULT_HTTP_PORT
from evenhand.cli.output.text import warn
from evenhand.model import EvenhandError
from evenhand.model.errors import invalid


@dataclass(frozen=True, slots=True)
class HttpPort:
    """`number` is None for no HTTP."""

    number: int | None
    may_give_way: bool = False

    @classmethod
    def from_flags(cls, port: int, http_port: int | None, no_http: bool) -> Self:
        if no_http and http_port is not None:
            raise invalid("--no-http", "turns off what --http-port is for: keep one")
        if no_http or http_port is not None:
            return cls(http_port)
        # Port 0 is how clusters run side by side.
        return cls(DEFAULT_HTTP_PORT, may_give_way=True) if port else cls(0)

    async def serve(self, serve_on: Callable[[int | None], Awaitable[None]]) -> None:
        """A port that nobody asked for is no reason to keep the cluster down."""
        try:
            return await serve_on(self.number)
        except EvenhandError as error:
            if not self.may_give_way or error.field != "http_port":
                raise
        warn(f"warning: port {self.number} is taken, so the dashboard gets a free one; choose it with --http-port")
        await serve_on(0)
