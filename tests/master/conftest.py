import pytest

from evenhand.master import Master
from evenhand.v1 import operator_pb2_grpc
from tests.master.driver import Driver
from tests.master.raw_clients import open_channel


@pytest.fixture
def driver():
    return Driver()


@pytest.fixture
async def master(tmp_path):
    async with Master(tmp_path / "master", port=0) as master:
        yield master


@pytest.fixture
async def channel(master):
    async with open_channel(master) as channel:
        yield channel


@pytest.fixture
def operator(channel):
    return operator_pb2_grpc.OperatorServiceStub(channel)
