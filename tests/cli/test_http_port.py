import contextlib
import re
import signal
import socket
import sys

import pytest

from evenhand.cli.serve.ports import PortFlags
from tests.cli.shell import finish

_WITH_DEFAULT_PORT = (
    "import runpy, evenhand.cli.serve.ports as ports; ports.DEFAULT_HTTP_PORT = {};"
    "runpy.run_module('evenhand.cli', run_name='__main__')"
)


@pytest.fixture
def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        yield taken.getsockname()[1]


@contextlib.contextmanager
def reserved_port():
    """A master can listen on it, but nobody is given it by chance."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        yield reservation.getsockname()[1]


@pytest.mark.parametrize(
    ("flags", "number"),
    [((5050, None, False), 5051), ((0, None, False), 0), ((0, 80, False), 80), ((0, None, True), None)],
)
def test_the_port_follows_the_flags(flags, number):
    assert PortFlags(*flags).first_http_port() == number


def test_up_gives_way_when_the_default_is_taken_and_says_where(shell, taken_port):
    with reserved_port() as port:
        up = shell.up("--port", port, program=(sys.executable, "-c", _WITH_DEFAULT_PORT.format(taken_port)))
    (http_port,) = re.findall(r"http://127\.0\.0\.1:(\d+)", str(up.greeting))
    socket.create_connection(("127.0.0.1", int(http_port))).close()
    up.send_signal(signal.SIGINT)
    assert int(http_port) != taken_port and f"warning: port {taken_port} is taken" in finish(up).stderr


def test_a_port_that_was_asked_for_does_not_give_way(shell, taken_port):
    message = shell.error("serve", "master", "--port", 0, "--http-port", taken_port, status=1, own_process=False)
    assert "--http-port: " in message and str(taken_port) in message
