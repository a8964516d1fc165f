"""The standard health service. The server as a whole is always SERVING, and its three services only on the leader."""

from collections.abc import AsyncIterator, Collection
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from evenhand.master.leadership import Leadership

SERVICE_NAME = "grpc.health.v1.Health"


class HealthService:
    """The library's own holds a lock while it writes to a watcher, so one that does not read would stall a takeover."""

    def __init__(self, leadership: Leadership, services: Collection[str]) -> None:
        self._leadership = leadership
        self._services = services

    def handlers(self) -> "dict[str, grpc.RpcMethodHandler[Any, Any]]":
        coding = (HealthCheckRequest.FromString, HealthCheckResponse.SerializeToString)
        return {
            "Check": grpc.unary_unary_rpc_method_handler(self._check, *coding),
            "Watch": grpc.unary_stream_rpc_method_handler(self._watch, *coding),
        }

    async def _check(self, request: HealthCheckRequest, context: grpc.aio.ServicerContext[Any, Any]) -> Any:
        answer = self._answer(request.service)
        if answer.status == HealthCheckResponse.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "there is no such service")
        return answer

    async def _watch(self, request: HealthCheckRequest, _: object) -> AsyncIterator[HealthCheckResponse]:
        def has_changed() -> bool:
            return self._answer(request.service) != answer

        while True:
            yield (answer := self._answer(request.service))
            await self._leadership.until(has_changed)

    def _answer(self, service: str) -> HealthCheckResponse:
        if service and service not in self._services:
            return HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)
        serving = not service or self._leadership.is_leading
        return HealthCheckResponse(status=HealthCheckResponse.SERVING if serving else HealthCheckResponse.NOT_SERVING)
