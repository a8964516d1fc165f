import asyncio
import contextlib
import sys
import uuid
from pathlib import Path

import pytest

from evenhand.store import open_store
from tests.etcd_server import EtcdServer


@pytest.fixture(scope="package")
def shared_etcd():
    with EtcdServer() as server:
        yield server


@pytest.fixture
def url(shared_etcd):
    return shared_etcd.url(uuid.uuid4().hex)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "state?#% folder"


@pytest.fixture(params=["folder", "url"], ids=["sqlite", "etcd"])
def location(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
async def opened():
    """Opens stores, and closes them after the test."""
    async with contextlib.AsyncExitStack() as stack:

        def open_(location, **options):
            store = open_store(location, **options)
            stack.push_async_callback(store.close)
            return store

        yield open_


@pytest.fixture
def leading(opened):
    async def lead(location, address="first:1", **options):
        store = opened(location, **options)
        await store.lead(address)
        return store

    return lead


@pytest.fixture
async def spawn():
    """Runs a scene of `child.py` in a process that leads the store."""
    children = []

    async def start(scene, location, *arguments, env=None):
        command = [sys.executable, Path(__file__).with_name("child.py"), scene, location, *map(str, arguments)]
        pipe = asyncio.subprocess.PIPE
        children.append(await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, env=env))
        assert await children[-1].stdout.readline() == b"leading\n"
        return children[-1]

    yield start
    for child in children:
        if child.returncode is None:
            child.kill()
        await child.communicate()
