"""The gRPC services that frameworks publish. Each has at most one connected publisher, and one owner."""

import contextlib
from collections.abc import Iterator

from evenhand.master.core.state import FrameworkRecord
from evenhand.model.checks import check_name
from evenhand.model.endpoints import Endpoint
from evenhand.model.errors import ErrorCause, ErrorCode, EvenhandError, quoted


class Services:
    def __init__(self) -> None:
        self._publishers: dict[FrameworkRecord, Endpoint] = {}
        # By service, the framework whose request to publish it is being stored.
        self._claims: dict[str, FrameworkRecord] = {}

    def note(self, framework: FrameworkRecord) -> None:
        """Takes in a change of the framework's description, or its removal."""
        if framework.removed or framework.spec.endpoint is None:
            self._publishers.pop(framework, None)
        else:
            self._publishers[framework] = framework.spec.endpoint

    def find(self, service: str) -> tuple[Endpoint, str]:
        """The service's endpoint, and the principal that publishes it."""
        check_name("service", service)
        publishers = self._publishers_of(service)
        if not publishers:
            raise EvenhandError(ErrorCode.NOT_FOUND, f"no framework publishes the service {quoted(service)}")
        if connected := _connected(publishers):
            return self._publishers[connected], connected.owner
        message = f"{publishers[-1]}, which publishes {quoted(service)}, is away"
        raise EvenhandError(ErrorCode.UNAVAILABLE, message, cause=ErrorCause.SERVICE_AWAY)

    @contextlib.contextmanager
    def claimed(self, framework: FrameworkRecord, endpoint: Endpoint | None) -> Iterator[None]:
        """Claims the service for the time of a write, in which another framework could pass the same check."""
        if endpoint is None:
            yield
            return
        service = endpoint.service
        rival = self._claims.get(service) or _connected(self._publishers_of(service))
        if rival not in (None, framework):
            message = f"{rival} publishes {quoted(service)} already, and only one may: stop that one first"
            raise EvenhandError(ErrorCode.CONFLICT, message, "framework.endpoint")
        # Its callers would bring their commands and secrets to whoever stepped in while it is away.
        for other in self._publishers_of(service) if framework not in self._publishers_of(service) else ():
            if other.owner != framework.owner:
                message = f"{quoted(service)} belongs to {quoted(other.owner)} until {other} is torn down"
                raise EvenhandError(ErrorCode.FORBIDDEN, message, "framework.endpoint")
        self._claims[service] = framework
        try:
            yield
        finally:
            del self._claims[service]

    def _publishers_of(self, service: str) -> list[FrameworkRecord]:
        return [framework for framework, endpoint in self._publishers.items() if endpoint.service == service]


def _connected(frameworks: list[FrameworkRecord]) -> FrameworkRecord | None:
    return next((framework for framework in frameworks if framework.link is not None), None)
