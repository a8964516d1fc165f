"""The master: its folder, its store, and its services on one gRPC server, and its web server."""

import asyncio
import contextlib
import os
import socket
import ssl
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Self

import grpc

from evenhand.master.access_service import AccessService
from evenhand.master.authority import Authority, read_authority
from evenhand.master.core.settings import MasterSettings
from evenhand.master.core.stored import CLUSTER, StoredCluster, decode_state
from evenhand.master.folder import MasterFolder
from evenhand.master.gate import Gate
from evenhand.master.leadership import Leadership
from evenhand.model.checks import check_count, check_name
from evenhand.model.errors import ErrorCode, EvenhandError, invalid
from evenhand.store import Store, open_store
from evenhand.wire.channels import (
    DEFAULT_HOST,
    DEFAULT_PORT,
    advertised_address,
    is_loopback,
    join_address,
    server_options,
    split_address,
)
from evenhand.wire.config import ClientConfig
from evenhand.wire.tokens import digest_of

if TYPE_CHECKING:
    from evenhand.master.web.server import WebServer

DEFAULT_LEASE_SECONDS = 3

_STOP_SECONDS = 1.0
_SET_UP_POLL_SECONDS = 0.2


class Master:
    """Serves on the running event loop between `start` and `stop`, or within `async with`. Port 0 picks a free one.

    State is kept in `dir`, or with `store`, an etcd URL, shared with other masters, of which one leads. A new cluster's
    first two tokens go to `admin.token` and `agent.token` in `dir`; with `renew_tokens`, so do new ones if those are
    missing or void. `advertise` is the host, or HOST:PORT, by which others reach this master.

    With `http_port` it also serves the dashboard and the metrics, on the same host. gRPC has TLS, and so has HTTP
    unless `host` is loopback, where a browser would warn of the certificate; `tls` turns it on or off for both. `ca`
    names the files of a CA's certificate and key, to use for both in place of the cluster's own.

    With `mesos_port` it serves Mesos' HTTP API there. Its callers without a token act as `mesos_anonymous`, the name of
    a token, if that is given.
    """

    def __init__(
        self,
        dir: str | os.PathLike[str],
        *,
        store: str = "",
        host: str = DEFAULT_HOST,
        port: int = DEFAULT_PORT,
        http_port: int | None = None,
        mesos_port: int | None = None,
        mesos_anonymous: str = "",
        advertise: str = "",
        tls: bool | None = None,
        ca: tuple[Path, Path] | None = None,
        lease_seconds: int = DEFAULT_LEASE_SECONDS,
        renew_tokens: bool = False,
        settings: MasterSettings | None = None,
    ) -> None:
        check_count("port", port, 65535)
        if http_port is not None:
            check_count("http_port", http_port, 65535)
        if http_port and http_port == port:
            raise invalid("http_port", f"must differ from the gRPC port, {port}")
        _check_mesos(mesos_port, mesos_anonymous, taken=(port, http_port))
        if ca is not None and tls is False:
            raise invalid("ca", "has no use without TLS")
        self._folder = MasterFolder(Path(dir).expanduser().absolute())
        self._store_url, self._lease_seconds = store, lease_seconds
        self._host, self._port, self._advertise = host, port, advertise
        self._http_port = http_port
        self._mesos_port, self._mesos_anonymous = mesos_port, mesos_anonymous
        self._web: WebServer | None = None
        self._tls = tls is not False
        self._https = (ca is not None or not is_loopback(host)) if tls is None else tls
        self._authority = None if ca is None else read_authority(*ca)
        self._renew_tokens = renew_tokens
        self._settings = settings or MasterSettings()
        self._running: tuple[Leadership, asyncio.Task[None]] | None = None
        self._parts = contextlib.AsyncExitStack()

    @property
    def address(self) -> str:
        """`HOST:PORT` by which it is reached, with the real port once started."""
        return advertised_address(self._host, self._port, self._advertise)

    @property
    def http_url(self) -> str:
        """The dashboard's URL, without a closing slash, and with the real port once started. Empty if it has none."""
        return self._url(self._http_port)

    @property
    def mesos_url(self) -> str:
        """The URL of the Mesos API, like `http_url`. Empty without `mesos_port`."""
        return self._url(self._mesos_port)

    def sign_in_url(self) -> str:
        """A link that signs in to the running dashboard as the admin of `dir`. Empty if either is missing."""
        token = self._folder.token("admin")
        return token and self._sign_in_url(digest_of(token))

    @property
    def config(self) -> ClientConfig:
        """How an admin reaches it. The token is empty if `dir` has none, as on a master that joined others."""
        return self._config_of("admin")

    @property
    def agent_config(self) -> ClientConfig:
        """How agents reach it; see `config`."""
        return self._config_of("agent")

    @property
    def is_leader(self) -> bool:
        return self._running is not None and self._running[0].is_leading

    async def start(self) -> None:
        """Returns once it listens: as the leader, or with a shared store perhaps on standby."""
        if self._running is not None:
            raise EvenhandError(ErrorCode.CONFLICT, "this master is running already")
        async with contextlib.AsyncExitStack() as parts:
            parts.callback(setattr, self, "_running", None)
            store = open_store(self._store_url or self._folder.path, lease_seconds=self._lease_seconds)
            parts.callback(self._folder.release)
            self._folder.claim()
            parts.push_async_callback(store.close)
            leadership = Leadership(store, self._folder, self._settings, renew_tokens=self._renew_tokens)
            server, gate = grpc.aio.server(options=server_options(self._settings.ping_seconds)), Gate(leadership)
            with self._reserve_port(self._port) as reservation:
                self._port = reservation.getsockname()[1]
                # Before the dashboard's, which may give way.
                mesos_socket, self._mesos_port = self._take_port(self._mesos_port, "mesos_port", parts)
                http_socket, self._http_port = self._take_port(self._http_port, "http_port", parts)
                # What cannot be read is refused before the store is touched.
                cluster = await _stored_cluster(store)
                campaign = asyncio.create_task(
                    leadership.run(self.address, shared=bool(self._store_url), mesos_url=self.mesos_url)
                )
                parts.push_async_callback(_shut_down, campaign, server, gate)
                self._running = leadership, campaign
                cluster = await self._await_set_up(store, cluster)
            self._folder.mark_used(cluster.term.cluster)
            self._listen(server, cluster)
            gate.add_services(server, AccessService(self._fingerprint, self._sign_in_url))
            await server.start()
            if http_socket is not None:
                await self._serve_http(http_socket, leadership, parts)
            if mesos_socket is not None:
                await self._serve_mesos(mesos_socket, leadership, parts)
                # While it leads, a closed connection would count against the framework's failover timeout.
                parts.push_async_callback(_step_down, campaign)
            self._parts = parts.pop_all()

    async def wait_leading(self) -> None:
        """Raises what keeps it from ever leading, such as a damaged store."""
        leadership, campaign = self._while_running()
        leading = asyncio.create_task(leadership.until(lambda: leadership.is_leading))
        try:
            await asyncio.wait([leading, campaign], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leading.cancel()
        if campaign.done():
            await self.wait_stopped()
            raise EvenhandError(ErrorCode.UNAVAILABLE, "the master was stopped")

    async def wait_stopped(self) -> None:
        """Returns after `stop`. Raises if the master cannot go on, as when it finds its store damaged at a takeover."""
        if self._running is not None:
            await asyncio.wait([campaign := self._running[1]])
            if not campaign.cancelled():
                campaign.result()

    async def stop(self) -> None:
        """Ends every stream. Tasks keep running, and agents and frameworks try to reconnect."""
        await self._parts.aclose()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self.stop()

    def _while_running(self) -> tuple[Leadership, "asyncio.Task[None]"]:
        if self._running is None:
            raise EvenhandError(ErrorCode.UNAVAILABLE, "the master is not running")
        return self._running

    @property
    def _fingerprint(self) -> str:
        return self._authority.fingerprint if self._authority else ""

    def _config_of(self, name: str) -> ClientConfig:
        return ClientConfig(self.address, self._folder.token(name), self._fingerprint, insecure=not self._tls)

    def _sign_in_url(self, token_digest: str) -> str:
        return f"{self.http_url}/#code={self._web.issue_code(token_digest)}" if self._web else ""

    async def _await_set_up(self, store: Store, cluster: StoredCluster | None) -> StoredCluster:
        """A new cluster is set up by whichever master leads first."""
        while True:
            if cluster is None or not self._store_url or store.is_leading:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_SET_UP_POLL_SECONDS if self._store_url else None):
                        await self.wait_leading()
            cluster = cluster or await _stored_cluster(store)
            if cluster is not None and (self.is_leader or not store.is_leading):
                return cluster

    def _reserve_port(self, port: int, field: str = "") -> socket.socket:
        """Binds the port, and names the cause of a failure, which gRPC would only log, at length."""
        host, listen_on = self._host.strip("[]"), join_address(self._host, port)
        with contextlib.ExitStack() as on_failure:
            try:
                family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
                reservation = on_failure.enter_context(socket.socket(family, kind))
                reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                reservation.bind(address)
            except (OSError, UnicodeError) as error:
                cause = getattr(error, "strerror", None) or error
                message = f"cannot listen on {listen_on}: {cause}; choose another address or port"
                raise EvenhandError(ErrorCode.CONFLICT, message, field) from None
            on_failure.pop_all()
        return reservation

    def _take_port(
        self, port: int | None, field: str, parts: contextlib.AsyncExitStack
    ) -> tuple[socket.socket | None, int | None]:
        if port is None:
            return None, None
        listener = parts.enter_context(self._reserve_port(port, field))
        try:
            listener.listen()
        except OSError as error:
            message = f"cannot listen on port {port}: {error.strerror}; choose another port"
            raise EvenhandError(ErrorCode.CONFLICT, message, field) from None
        return listener, listener.getsockname()[1]

    async def _serve_http(
        self, listener: socket.socket, leadership: Leadership, parts: contextlib.AsyncExitStack
    ) -> None:
        # aiohttp is slow to import, and a master without HTTP has no use for it.
        from evenhand.master.web.server import WebServer

        server = WebServer(listener, leadership, self._host_names(), self._https_context())
        self._web = await parts.enter_async_context(server)
        parts.callback(setattr, self, "_web", None)

    async def _serve_mesos(
        self, listener: socket.socket, leadership: Leadership, parts: contextlib.AsyncExitStack
    ) -> None:
        from evenhand.master.mesos.server import MesosServer

        names, tls = self._host_names(), self._https_context()
        server = MesosServer(listener, leadership, names, tls, url=self.mesos_url, anonymous=self._mesos_anonymous)
        await parts.enter_async_context(server)

    def _https_context(self) -> ssl.SSLContext | None:
        return self._authority.tls_context(self._host_names()) if self._authority and self._https else None

    def _url(self, port: int | None) -> str:
        if port is None:
            return ""
        return f"{'https' if self._https else 'http'}://{join_address(split_address(self.address)[0], port)}"

    def _host_names(self) -> list[str]:
        return [split_address(self.address)[0], socket.gethostname(), "localhost", "127.0.0.1"]

    def _listen(self, server: grpc.aio.Server, cluster: StoredCluster) -> None:
        listen_on = join_address(self._host, self._port)
        try:
            if not self._tls:
                server.add_insecure_port(listen_on)
                return
            self._authority = self._authority or Authority(cluster.authority.encode(), cluster.authority.encode())
            server.add_secure_port(listen_on, self._authority.credentials(self._host_names()))
        except RuntimeError:
            raise EvenhandError(ErrorCode.CONFLICT, f"cannot listen on {listen_on}") from None


def _check_mesos(port: int | None, anonymous: str, taken: tuple[int | None, ...]) -> None:
    if port is not None:
        check_count("mesos_port", port, 65535)
    if port and port in taken:
        raise invalid("mesos_port", f"must differ from the master's other ports, and {port} is one")
    if anonymous:
        check_name("mesos_anonymous", anonymous)
        if port is None:
            raise invalid("mesos_anonymous", "has no use without a Mesos port")


async def _stored_cluster(store: Store) -> StoredCluster | None:
    records = await store.read(CLUSTER)
    return decode_state(records).cluster if records else None


async def _step_down(campaign: "asyncio.Task[None]") -> None:
    campaign.cancel()
    await asyncio.gather(campaign, return_exceptions=True)


async def _shut_down(campaign: "asyncio.Task[None]", server: grpc.aio.Server, gate: Gate) -> None:
    await _step_down(campaign)
    await server.stop(_STOP_SECONDS)
    # gRPC's tasks for a call outlive the server a little, and log a traceback if the loop closes on them.
    for _ in range(10):
        await (asyncio.wait(gate.open_streams, timeout=_STOP_SECONDS) if gate.open_streams else asyncio.sleep(0))
