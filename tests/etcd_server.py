"""Real etcd on free loopback ports.

with EtcdServer() as etcd:
    store = open_store(etcd.url("my-test"))
"""

import contextlib
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.waiting import wait_until

_LAUNCH_ATTEMPTS = 3


def free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


class MemberExited(AssertionError):
    pass


class Member:
    def __init__(self, name, folder, client_port, peer_port, tls):
        self.name = name
        self.address = f"127.0.0.1:{client_port}"
        self.peer_url = f"http://127.0.0.1:{peer_port}"
        self.log = folder / f"{name}.log"
        self._data = folder / name
        self._port = client_port
        self._tls = tls
        self._process = None

    def launch(self, flags):
        if self._process is not None:
            return
        client_url = f"{'https' if self._tls else 'http'}://{self.address}"
        command = [
            "etcd",
            f"--name={self.name}",
            f"--data-dir={self._data}",
            f"--listen-client-urls={client_url}",
            f"--advertise-client-urls={client_url}",
            f"--listen-peer-urls={self.peer_url}",
            f"--initial-advertise-peer-urls={self.peer_url}",
            *flags,
        ]
        environment = {name: value for name, value in os.environ.items() if name in ("PATH", "ETCD_UNSUPPORTED_ARCH")}
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)

    def stop(self):
        """As by kill -9."""
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def call(self, path, request):
        """Makes a call through etcd's JSON gateway, such as `call("kv/range", {...})`."""
        if self._tls:
            connection = http.client.HTTPSConnection("127.0.0.1", self._port, timeout=2, context=self._tls)
        else:
            connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=2)
        with contextlib.closing(connection):
            connection.request("POST", f"/v3/{path}", json.dumps(request))
            response = connection.getresponse()
            body = response.read()
        if response.status != 200:
            raise OSError(f"etcd answered {response.status}: {body}")
        return json.loads(body)

    def is_serving(self):
        if self._process.poll() is not None:
            raise MemberExited(f"etcd exited:\n{self.log.read_text()[-2000:]}")
        try:
            return bool(self.call("kv/range", {"key": "AA=="}))
        except (OSError, http.client.HTTPException):
            return False

    def is_raft_leader(self):
        status = self.call("maintenance/status", {})
        return status["header"]["member_id"] == status.get("leader")


class EtcdServer:
    """A cluster in a temporary folder, which runs inside `with`. Skips the test if etcd is not installed.

    `flags` go to every member. With `tls`, a client's `ssl.SSLContext`, they must name the server's certificate.
    """

    def __init__(self, members=1, *, flags=(), tls=None):
        if shutil.which("etcd") is None:
            pytest.skip("etcd is not on PATH; Debian's package is etcd-server")
        self.members = []
        self._count = members
        self._flags = flags
        self._tls = tls

    def __enter__(self):
        for attempts_left in reversed(range(_LAUNCH_ATTEMPTS)):
            self._folder = Path(tempfile.mkdtemp(prefix="etcd-"))
            ports = free_ports(2 * self._count)
            self.members = [
                Member(f"member{number}", self._folder, ports.pop(), ports.pop(), self._tls)
                for number in range(self._count)
            ]
            try:
                self.start()
                break
            except BaseException as error:
                self.__exit__()
                # Another process may have taken a port since it was found free.
                if not (isinstance(error, MemberExited) and attempts_left):
                    raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def url(self, prefix="evenhand"):
        addresses = ",".join(member.address for member in self.members)
        return f"{'etcds' if self._tls else 'etcd'}://{addresses}/{prefix}"

    def start(self):
        """Starts the members that are stopped, on their old data and ports, and waits until all serve."""
        flags = [
            f"--initial-cluster={','.join(f'{member.name}={member.peer_url}' for member in self.members)}",
            f"--initial-cluster-token={self._folder.name}",
            # Half the default: it starts sooner, and grants leases of one second.
            "--heartbeat-interval=50",
            "--election-timeout=500",
            *self._flags,
        ]
        for member in self.members:
            member.launch(flags)
        wait_until(lambda: all([member.is_serving() for member in self.members]))  # noqa: C419 (any may have exited)

    def stop(self):
        for member in self.members:
            member.stop()

    def freeze(self):
        for member in self.members:
            member.freeze()

    def thaw(self):
        for member in self.members:
            member.thaw()

    def raft_leader(self):
        """The member that leads etcd itself. All must be running."""
        return wait_until(lambda: next((member for member in self.members if member.is_raft_leader()), None))
