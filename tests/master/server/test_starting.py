"""A master's folder, its first tokens, and its turn as the leader."""

import asyncio
import dataclasses
import threading

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from evenhand.client import Operator
from evenhand.master import Master
from evenhand.master.core.stored import encode
from evenhand.model import ErrorCode, EvenhandError, Principal, RolePolicy, TokenKind
from evenhand.store import open_store, watchdog
from evenhand.v1 import operator_pb2, operator_pb2_grpc
from evenhand.wire.dialing import LEADER_SERVICE
from tests.etcd_server import EtcdServer
from tests.master.raw_clients import open_channel
from tests.waiting import PATIENCE_SECONDS


async def ask(config, method, *arguments, **options):
    async with Operator(config) as operator:
        return await getattr(operator, method)(*arguments, **options)


async def rewrite(location, change):
    store = open_store(location)
    await store.lead("")
    await store.write(change)
    await store.close()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def etcd():
    with EtcdServer() as server:
        yield server


async def test_two_masters_cannot_share_a_folder(master, tmp_path):
    with pytest.raises(EvenhandError, match="another master is running in"):
        await Master(tmp_path / "master", port=0).start()
    assert await ask(master.config, "cluster")


@pytest.mark.parametrize(
    ("change", "words"), [({"cluster": b'{"version": 4}'}, "upgrade"), ({"role/a": b"{}"}, "damaged")]
)
async def test_newer_or_damaged_state_is_refused_and_left_untouched(tmp_path, change, words):
    async with Master(tmp_path, port=0):
        pass
    await rewrite(tmp_path, change)
    before = contents(tmp_path)
    with pytest.raises(EvenhandError, match=words):
        await Master(tmp_path, port=0).start()
    assert contents(tmp_path) == before


async def test_a_lost_store_is_not_quietly_taken_for_a_new_cluster(tmp_path):
    async with Master(tmp_path, port=0):
        pass
    (tmp_path / "state.db").unlink()
    with pytest.raises(EvenhandError, match="the store is empty, but this folder has had a cluster"):
        await Master(tmp_path, port=0).start()
    (tmp_path / "cluster.id").unlink()
    async with Master(tmp_path, port=0) as master:
        assert (await ask(master.agent_config, "authenticate")).name == "agent"


async def test_a_lost_admin_token_is_renewed_only_on_request(tmp_path):
    async with Master(tmp_path, port=0) as master:
        old, agents = master.config.token, master.agent_config.token
    (tmp_path / "admin.token").unlink()
    async with Master(tmp_path, port=0) as master:
        assert master.config.token == ""
    async with Master(tmp_path, port=0, renew_tokens=True) as master:
        assert ((await ask(master.config, "authenticate")).name, master.agent_config.token) == ("admin", agents)
        with pytest.raises(EvenhandError, match="revoked"):
            await ask(dataclasses.replace(master.config, token=old), "cluster")


async def test_a_renewed_admin_token_keeps_its_unix_user(tmp_path):
    admin = Principal("admin", TokenKind.ADMIN, user="ops")
    async with Master(tmp_path, port=0) as master:
        await ask(master.config, "create_token", admin, replace=True)
    async with Master(tmp_path, port=0, renew_tokens=True) as master:
        assert await ask(master.config, "authenticate") == admin


async def test_a_master_says_that_the_admin_token_in_its_folder_is_revoked(tmp_path, caplog):
    async with Master(tmp_path, port=0) as master, Operator(master.config) as operator:
        await operator.create_token(Principal("admin", TokenKind.ADMIN), replace=True)
    assert "--renew-tokens" not in caplog.text
    async with Master(tmp_path, port=0):
        assert "is revoked" in caplog.text and "--renew-tokens" in caplog.text


async def test_a_crash_before_a_stored_token_got_its_file_loses_nothing(tmp_path):
    async with Master(tmp_path, port=0) as master:
        token = master.config.token
    (tmp_path / "admin.token").rename(tmp_path / ".admin.token.draft")
    async with Master(tmp_path, port=0) as master:
        assert master.config.token == token


async def test_masters_that_start_together_set_up_one_cluster_and_hand_it_over(tmp_path, etcd):
    masters = [Master(tmp_path / name, store=etcd.url("lab"), port=0, tls=True) for name in "abc"]
    try:
        await asyncio.gather(*(master.start() for master in masters))
        [first] = [master for master in masters if master.config.token]
        assert len({master.config.ca_fingerprint for master in masters}) == 1
        assert [master for master in masters if master.is_leader] == [first]
        config = dataclasses.replace(first.config, master=",".join(master.address for master in masters))
        await ask(config, "set_role", "eng", weight=3)
        await first.stop()
        assert [role.policy.weight for role in await ask(config, "list_roles")] == [3]
        assert sum(master.is_leader for master in masters) == 1
    finally:
        for master in masters:
            await master.stop()


async def test_a_standby_names_the_leader_and_its_health_says_when_it_leads(tmp_path, etcd):
    async with (
        Master(tmp_path / "a", store=etcd.url("lab"), port=0) as leader,
        Master(tmp_path / "b", store=etcd.url("lab"), port=0) as standby,
        open_channel(standby, leader.config.token) as channel,
    ):
        stub = operator_pb2_grpc.OperatorServiceStub(channel)
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(service=LEADER_SERVICE))
        assert (await watch.read()).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert await stub.GetVersion(operator_pb2.GetVersionRequest())
        with pytest.raises(EvenhandError, match=f"on standby, and the leader is {leader.address}") as refusal:
            await ask(dataclasses.replace(leader.config, master=standby.address), "set_role", "eng", weight=2)
        assert refusal.value.code is ErrorCode.NOT_LEADER
        await leader.stop()
        assert (await watch.read()).status == health_pb2.HealthCheckResponse.SERVING
        assert not (await stub.ListRoles(operator_pb2.ListRolesRequest())).roles
        watch.cancel()


async def test_a_standby_does_not_found_a_new_cluster_on_an_emptied_store(tmp_path, etcd):
    async with (
        Master(tmp_path / "a", store=etcd.url("lab"), port=0),
        Master(tmp_path / "b", store=etcd.url("lab"), port=0),
    ):
        pass
    with pytest.raises(EvenhandError, match="the store is empty"):
        await Master(tmp_path / "b", store=etcd.url("mistyped"), port=0).start()


async def test_a_leader_whose_loop_is_stuck_gives_way_and_then_stands_by(tmp_path, etcd, monkeypatch):
    def take_over_and_hand_back():
        asyncio.run(rewrite(etcd.url("lab"), {"role/eng": encode(RolePolicy(3))}))

    monkeypatch.setattr(watchdog, "STUCK_SECONDS", 1)
    async with Master(tmp_path, store=etcd.url("lab"), port=0) as master:
        rival = threading.Thread(target=take_over_and_hand_back)
        rival.start()
        rival.join(PATIENCE_SECONDS)
        assert not rival.is_alive() and not master.is_leader
        monkeypatch.undo()
        await master.wait_leading()
        assert [role.policy.weight for role in await ask(master.config, "list_roles")] == [3]
