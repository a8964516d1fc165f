import asyncio
import contextlib
import socket
import ssl
import subprocess
import sys

import aiohttp
import pytest

from evenhand.master import Master
from evenhand.master.authority import Authority, new_authority
from evenhand.master.web import access, connections, feeds
from evenhand.model import EvenhandError
from evenhand.wire.channels import split_address
from tests.waiting import eventually
from tests.web.sites import next_row, open_site


@contextlib.asynccontextmanager
async def raw_connection(site, data):
    reader, writer = await asyncio.open_connection(*split_address(site.url.removeprefix("http://")))
    with contextlib.closing(writer):
        writer.write(data)
        yield reader


async def until_closed(reader):
    with contextlib.suppress(ConnectionResetError):
        return await reader.read()
    return b""


async def test_without_a_port_there_is_no_http(tmp_path):
    async with Master(tmp_path, port=0) as master:
        assert (master.http_url, master.sign_in_url()) == ("", "")


def test_importing_the_master_does_not_import_aiohttp():
    subprocess.run(
        [sys.executable, "-c", "import sys, evenhand.master; sys.exit('aiohttp' in sys.modules)"], check=True
    )


async def test_a_taken_port_is_refused_before_a_cluster_is_made(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(EvenhandError, match="in use") as refusal:
        await Master(tmp_path, port=0, http_port=taken.getsockname()[1]).start()
    assert refusal.value.field == "http_port"
    assert not (tmp_path / "admin.token").exists()


async def test_https_passes_strict_checks_against_the_ca(tmp_path):
    (ca := tmp_path / "ca.pem").write_text(pem := new_authority("test"))
    context = ssl.create_default_context(cadata=Authority(pem.encode(), pem.encode()).root_pem)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    async with open_site(tmp_path, ca=(ca, ca)) as site:
        assert site.url.startswith("https://")
        async with site.request("GET", "/api/events", ssl=context) as response:
            assert (await next_row(response))["events"][0]["kind"] == "master.leading"


async def test_bad_input_is_refused_and_not_logged(site, caplog):
    as_json = {"Content-Type": "application/json"}
    for body in (b"", b"[]", b"[" * 8000, b"\xff", b'{"token": 1}', b'{"other": ""}'):
        assert (await site.ask("POST", "/api/session", data=body, headers=as_json))[0] == 400, body
    assert (await site.ask("POST", "/api/session", data=b'{"token": ""}'))[0] == 400
    assert (await site.ask("POST", "/api/session", json={"token": "x" * 10_000}))[0] == 413
    assert (await site.ask("PATCH", "/api/roles", json={"name": "\ud800"}))[0] == 400
    for path in (
        "agents?page=x",
        "agents?order=x",
        "why?name=%00",
        f"log?offset={'9' * 30}",
        f"tasks?search={'x' * 300}",
    ):
        assert (await site.ask("GET", f"/api/{path}"))[0] == 400, path
    async with raw_connection(site, b"nonsense\r\n\r\n") as reader:
        assert b" 400 " in await until_closed(reader)
    assert [record for record in caplog.records if record.levelname != "INFO"] == []


async def test_a_request_that_never_finishes_is_cut_off(site, monkeypatch):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.05)
    head = (
        b"POST /api/session HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: 9\r\n\r\n"
    )
    for part in (b"", head[:20], head + b"{"):
        async with raw_connection(site, part) as reader:
            assert await until_closed(reader) == b""


async def test_idle_connections_make_way_but_streams_stay(site, monkeypatch):
    monkeypatch.setattr(connections, "MOST_CONNECTIONS", 2)
    monkeypatch.setattr(connections, "STALL_SECONDS", 3600)
    async with site.request("GET", "/api/events?kind=role") as stream, raw_connection(site, b"") as idle:
        assert await site.get("/health") == "ok\n"
        assert await until_closed(idle) == b""
        await site.operator.set_role("lab", weight=2)
        while not (await next_row(stream))["events"]:
            pass


async def test_a_long_lived_client_is_never_cut_off_in_a_request(site):
    for _ in range(150):
        assert (await site.ask("POST", "/api/session", json={"token": "x" * 8000}))[0] == 401


async def test_a_reader_that_has_stopped_reading_loses_its_place(site, monkeypatch):
    await site.start_agent("a")
    await site.run("f", "lab", 1, fit=1, command="while :; do head -c 1000000 /dev/zero; sleep 0.02; done")
    monkeypatch.setattr(access, "MOST_OPEN_REQUESTS", 1)
    monkeypatch.setattr(feeds, "_PAUSE_SECONDS", 0)

    async def has_room():
        # The short patience holds for this request too.
        with contextlib.suppress(aiohttp.ClientConnectionError):
            return (await site.ask("GET", "/api/session"))[0] == 200

    async with site.request("GET", "/api/log?task=f-0") as response:
        await response.content.readany()
        assert not await has_room()
        monkeypatch.setattr(connections, "STALL_SECONDS", 0.3)
        await eventually(has_room)
