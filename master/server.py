"""The master: its services on one gRPC server."""

import asyncio
import socket
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self, cast

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from evenhand.master.agent_service import AgentStream
from evenhand.master.core.settings import MasterSettings
from evenhand.master.engine import Engine
from evenhand.master.operator_service import OperatorService
from evenhand.master.scheduler_service import SchedulerStream
from evenhand.master.streams import Stream
from evenhand.model.checks import check_count
from evenhand.model.errors import ErrorCode, EvenhandError
from evenhand.wire.channels import DEFAULT_HOST, DEFAULT_PORT, join_address, server_options

_STOP_SECONDS = 1.0

_Context = grpc.aio.ServicerContext[bytes, bytes]


class Master:
    """Serves on the running event loop between `start` and `stop`, or within `async with`. Port 0 picks a free one."""

    def __init__(
        self, *, host: str = DEFAULT_HOST, port: int = DEFAULT_PORT, settings: MasterSettings | None = None
    ) -> None:
        check_count("port", port, 65535)
        self._host = host
        self._port = port
        self._settings = settings or MasterSettings()
        self._running: tuple[grpc.aio.Server, Engine] | None = None
        self._streams: dict[asyncio.Task[Any], Stream[Any]] = {}

    @property
    def address(self) -> str:
        """`HOST:PORT`, with the real port once started."""
        return join_address(self._host, self._port)

    async def start(self) -> None:
        if self._running is not None:
            raise EvenhandError(ErrorCode.CONFLICT, "this master is running already")
        self._check_address()
        engine, server = Engine(self._settings), grpc.aio.server(options=server_options(20))
        await self._add_services(server, engine)
        try:
            self._port = server.add_insecure_port(self.address)
        except RuntimeError:
            raise EvenhandError(ErrorCode.CONFLICT, f"cannot listen on {self.address}") from None
        self._running = server, engine
        await server.start()

    async def stop(self) -> None:
        """Ends every stream. Tasks keep running, and agents and frameworks try to reconnect."""
        if self._running is not None:
            (server, engine), self._running = self._running, None
            engine.stop()
            for stream in self._streams.values():
                stream.hang_up()
            await server.stop(_STOP_SECONDS)
            await self._calls_ended()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self.stop()

    async def _calls_ended(self) -> None:
        """gRPC's tasks for a call outlive the server a little, and log a traceback if the loop closes on them."""
        for _ in range(10):
            await (asyncio.wait(self._streams, timeout=_STOP_SECONDS) if self._streams else asyncio.sleep(0))

    def _check_address(self) -> None:
        """gRPC would only log the cause, at length."""
        try:
            family, _, _, _, address = socket.getaddrinfo(self._host.strip("[]"), self._port, type=socket.SOCK_STREAM)[
                0
            ]
            socket.create_server(address, family=family).close()
        except (OSError, UnicodeError) as error:
            cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
            raise EvenhandError(
                ErrorCode.CONFLICT, f"cannot listen on {self.address}: {cause}; choose another address or port"
            ) from None

    async def _add_services(self, server: grpc.aio.Server, engine: Engine) -> None:
        services = {
            "evenhand.v1.SchedulerService": {"Schedule": self._stream_handler(engine, SchedulerStream)},
            "evenhand.v1.AgentService": {"Attach": self._stream_handler(engine, AgentStream)},
            "evenhand.v1.OperatorService": OperatorService(engine).handlers(),
        }
        # gRPC accepts one call at a time, and keeps a queue for each registered method but one for all others.
        # Unregistered, an operator's call would wait behind every agent that is dialling in.
        for name, handlers in services.items():
            server.add_registered_method_handlers(name, handlers)
        checker = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(checker, server)
        for name in services:
            await checker.set(name, health_pb2.HealthCheckResponse.SERVING)
        reflection.enable_server_reflection([*services, health.SERVICE_NAME, reflection.SERVICE_NAME], server)

    def _stream_handler(
        self, engine: Engine, kind: Callable[[Engine, _Context], Stream[Any]]
    ) -> "grpc.RpcMethodHandler[bytes, bytes]":
        """The streams encode and decode for themselves, to refuse bad bytes and to keep messages small."""

        async def serve(_requests: object, context: _Context) -> None:
            handler = cast("asyncio.Task[None]", asyncio.current_task())
            stream = self._streams[handler] = kind(engine, context)
            handler.add_done_callback(self._streams.pop)
            if self._running is not None:
                await stream.serve()

        return grpc.stream_stream_rpc_method_handler(serve)
