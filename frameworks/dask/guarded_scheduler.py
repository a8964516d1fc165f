"""A Dask scheduler that keeps its web pages, which show logs and the names of calls, from other users."""

import hmac
from typing import Any

from distributed import Scheduler
from tornado import httputil, web


class GuardedScheduler(Scheduler):
    """Answers HTTP only under `http_prefix`, which ends with a secret.

    The secret is in the path, since a browser would send a cookie to every port of the host, where tasks listen too.
    """

    def __init__(self, *, secret: str, http_prefix: str | None = None, **options: Any) -> None:
        self._secret_path = "/" + f"{(http_prefix or '').strip('/')}/{secret}".lstrip("/")
        super().__init__(http_prefix=self._secret_path, **options)

    def start_http_server(self, *arguments: Any, **options: Any) -> None:
        """Dask leaves some routes outside the prefix, and two of them give it away."""
        super().start_http_server(*arguments, **options)
        application, path = self.http_application, self._secret_path.encode()
        find_handler = application.find_handler

        def find_if_allowed(request: httputil.HTTPServerRequest, **more: Any) -> Any:
            if hmac.compare_digest(request.path.encode()[: len(path)], path):
                return find_handler(request, **more)
            return application.get_handler_delegate(request, _Refusal)

        application.find_handler = find_if_allowed  # type: ignore[method-assign]


class _Refusal(web.RequestHandler):
    def prepare(self) -> None:
        self.set_status(403)
        self.finish("These pages are private. Their owner finds the address in cluster.dashboard_link.\n")
