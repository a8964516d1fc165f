"""The standard health service. The server as a whole is always SERVING, and its three services only on the leader."""

import contextlib
from collections.abc import AsyncIterator, Collection
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from evenhand.master.leadership import Leadership

SERVICE_NAME = "grpc.health.v1.Health"

_MAX_REQUEST_BYTES = 1024

_Context = grpc.aio.ServicerContext[Any, Any]


class HealthService:
    """The library's own holds a lock while it writes to a watcher, so one that does not read would stall a takeover."""

    def __init__(self, leadership: Leadership, services: Collection[str]) -> None:
        self._leadership = leadership
        self._services = services

    def handlers(self) -> "dict[str, grpc.RpcMethodHandler[Any, Any]]":
        coding = (None, HealthCheckResponse.SerializeToString)
        return {
            "Check": grpc.unary_unary_rpc_method_handler(self._check, *coding),
            "Watch": grpc.unary_stream_rpc_method_handler(self._watch, *coding),
        }

    async def _check(self, data: bytes, context: _Context) -> Any:
        answer = self._answer(await _service_in(data, context))
        if answer.status == HealthCheckResponse.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "there is no such service")
        return answer

    async def _watch(self, data: bytes, context: _Context) -> AsyncIterator[HealthCheckResponse]:
        service = await _service_in(data, context)

        def has_changed() -> bool:
            return self._answer(service) != answer

        while True:
            yield (answer := self._answer(service))
            await self._leadership.until(has_changed)

    def _answer(self, service: str) -> HealthCheckResponse:
        if service and service not in self._services:
            return HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)
        serving = not service or self._leadership.is_leading
        return HealthCheckResponse(status=HealthCheckResponse.SERVING if serving else HealthCheckResponse.NOT_SERVING)


async def _service_in(data: bytes, context: _Context) -> str:
    """A watch needs no token, and holds its request for as long as it lasts."""
    if len(data) <= _MAX_REQUEST_BYTES:
        with contextlib.suppress(DecodeError):
            return HealthCheckRequest.FromString(data).service
    await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"not a health request of up to {_MAX_REQUEST_BYTES} bytes")
