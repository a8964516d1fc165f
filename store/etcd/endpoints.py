"""Blocking calls to etcd, which move on from a member that fails."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from evenhand.model.backoff import Backoff
from evenhand.model.errors import ErrorCode, EvenhandError
from evenhand.store.etcd.messages import WATCH, Message, Method
from evenhand.store.etcd.tls import load_credentials
from evenhand.store.etcd.url import EtcdUrl

_TIMEOUTS = Backoff(0.75, 6.0)
RETRY_PAUSE_SECONDS = 0.05

_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 300),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # Pings replace a connection whose other end vanished. etcd hangs up on more than one in 5 s.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 5_000),
    ("grpc.http2.ping_timeout_ms", 5_000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
]
# A member that is cut off from the others then fails the call, instead of holding it.
_NEEDS_QUORUM = (("hasleader", "true"),)
_REFUSALS = {grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNAUTHENTICATED}


class NoAnswer(EvenhandError):
    """The call may have taken effect, or may yet."""


class Full(EvenhandError):
    """etcd is over its quota. The call that takes it there can fail in this way and still take effect."""


class Gone(EvenhandError):
    """The lease has run out, or the revision has been compacted. Starting again may work."""


class Refused(EvenhandError):
    """The call had no effect, and would be refused again."""


class Endpoint:
    def __init__(self, url: EtcdUrl, address: str, credentials: grpc.ChannelCredentials | None) -> None:
        self._url = url
        self.failed_at = 0.0
        if credentials is None:
            self.channel = grpc.insecure_channel(f"dns:///{address}", _CHANNEL_OPTIONS)
        else:
            self.channel = grpc.secure_channel(f"dns:///{address}", credentials, _CHANNEL_OPTIONS)

    def call(self, method: Method, request: Message, timeout_seconds: float) -> Message:
        payload = request.SerializeToString()
        try:
            answer: bytes | None = self.channel.unary_unary(method.path)(payload, timeout_seconds, _NEEDS_QUORUM)
        except grpc.RpcError as error:
            raise self._translate(error.code(), error.details() or "") from None
        except ValueError:
            raise self._no_answer("the store was closed") from None
        if answer is None:
            raise self._no_answer("its answer was empty")
        self.failed_at = 0.0
        return method.response.FromString(answer)

    def watch(self, request: Message, timeout_seconds: float) -> Any:
        """An iterator of responses, which has `cancel`."""
        start: Any = self.channel.unary_stream(WATCH.path, response_deserializer=WATCH.response.FromString)
        return start(request.SerializeToString(), timeout_seconds, _NEEDS_QUORUM)

    def _translate(self, code: grpc.StatusCode, details: str) -> EvenhandError:
        if "database space exceeded" in details:
            return Full(ErrorCode.NOT_STORED, f"{self._url} is full; compact and defragment etcd, and disarm its alarm")
        if "revision has been compacted" in details or "lease not found" in details:
            return Gone(ErrorCode.UNAVAILABLE, f"{self._url} answered too slowly ({details}); try again")
        if code in _REFUSALS or "larger than max" in details:
            return Refused(ErrorCode.UNAVAILABLE, f"{self._url} refuses ({details}); check etcd's roles and limits")
        return self._no_answer(" ".join(details.rpartition("last error: ")[2].split()))

    def _no_answer(self, cause: str) -> NoAnswer:
        self.failed_at = time.monotonic()
        return NoAnswer(ErrorCode.UNAVAILABLE, f"cannot reach {self._url} ({cause}); check the URL, and that etcd runs")


class Endpoints:
    def __init__(self, url: EtcdUrl, retry_seconds: float) -> None:
        self._url = url
        self._retry_seconds = retry_seconds
        self._connecting = threading.Lock()
        self._endpoints: list[Endpoint] = []

    def all(self) -> list[Endpoint]:
        with self._connecting:
            if not self._endpoints:
                credentials = load_credentials(self._url) if self._url.tls else None
                self._endpoints = [Endpoint(self._url, address, credentials) for address in self._url.endpoints]
            return self._endpoints

    def attempts(self) -> Iterator[tuple[Endpoint, float]]:
        """Where to try next and with what timeout, without end. Timeouts grow, so that a slow etcd is still usable."""
        endpoints = self.all()
        slow_rounds = 0
        while True:
            began, timeout_seconds = time.monotonic(), _TIMEOUTS.after(slow_rounds + 1)
            for _ in endpoints:
                yield min(endpoints, key=lambda endpoint: endpoint.failed_at), timeout_seconds
            if time.monotonic() - began >= timeout_seconds:
                slow_rounds += 1
            time.sleep(RETRY_PAUSE_SECONDS)

    def call(self, method: Method, request: Message, is_wanted: Callable[[], bool] = lambda: True) -> Message:
        """Makes a call that is safe to repeat. Gives up after `retry_seconds` and two tries per member."""
        deadline = time.monotonic() + self._retry_seconds
        attempts = self.attempts()
        for count in itertools.count(1):
            endpoint, timeout_seconds = next(attempts)
            try:
                return endpoint.call(method, request, timeout_seconds)
            except NoAnswer:
                if not is_wanted() or (count >= 2 * len(self._url.endpoints) and time.monotonic() > deadline):
                    raise

    def close(self) -> None:
        with self._connecting:
            endpoints, self._endpoints = self._endpoints, []
        for endpoint in endpoints:
            endpoint.channel.close()
