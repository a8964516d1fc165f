import asyncio
import logging
import signal
import time

import pytest

from evenhand.model.errors import ErrorCode
from evenhand.store.etcd import lease, messages
from evenhand.store.etcd.endpoints import Endpoint
from tests.etcd_server import EtcdServer
from tests.store.checks import ask, codes, many, refused
from tests.store.raw_etcd import RawEtcd
from tests.waiting import eventually, wait_until


@pytest.fixture
def own_etcd():
    with EtcdServer() as server:
        yield server


@pytest.fixture
def three_members():
    with EtcdServer(3) as server:
        yield server


async def stand_by(store, address, behind):
    campaign = asyncio.create_task(store.lead(address))
    await eventually(lambda: store.leader == behind)
    assert not campaign.done()
    return campaign


async def test_standbys_take_over_one_at_a_time(url, opened, leading, monkeypatch):
    monkeypatch.setattr("evenhand.store.etcd.backend._WATCH_SECONDS", 600)
    leader = await leading(url, lease_seconds=600)
    standbys = {opened(url, lease_seconds=600) for _ in range(3)}
    campaigns = [await stand_by(store, f"standby:{number}", "first:1") for number, store in enumerate(standbys)]
    while standbys:
        await leader.close()
        (leader,) = await eventually(lambda: [store for store in standbys if store.is_leading])
        standbys.remove(leader)
        await eventually(lambda leader=leader: all(store.leader == leader.leader for store in standbys))
    await asyncio.gather(*campaigns)


async def test_close_ends_a_standbys_wait(url, opened, leading):
    await leading(url)
    standby = opened(url)
    campaign = await stand_by(standby, "second:2", "first:1")
    await standby.close()
    with refused(ErrorCode.NOT_LEADER):
        await campaign


async def test_a_frozen_leader_knows_on_waking_that_it_has_fallen(url, leading, spawn):
    child = await spawn("obey", url)
    assert await ask(child, "before 1") == "STORED True"
    child.send_signal(signal.SIGSTOP)
    heir = await leading(url)
    child.stdin.write(b"after 1\n")
    child.send_signal(signal.SIGCONT)
    assert await child.stdout.readline() == b"NOT_LEADER False\n"
    assert set(await heir.read()) == {"before"}


@pytest.mark.parametrize("turn_seconds", [2, 0.002], ids=["in one long turn", "in many short turns"])
async def test_the_lead_outlasts_a_busy_event_loop(url, leading, turn_seconds):
    store = await leading(url, lease_seconds=2)
    for _ in range(round(2 / turn_seconds)):
        turn_ends = time.monotonic() + turn_seconds
        while time.monotonic() < turn_ends:
            assert store.is_leading
        await asyncio.sleep(0)
    await store.write({"key": b""})


async def test_a_renewal_counts_from_when_it_was_sent(url, leading, monkeypatch):
    clock, call, renewals = [0.0], Endpoint.call, []

    def answer_late(endpoint, method, request, timeout_seconds):
        if method is messages.RENEW:
            renewals.append(clock[0])
            if len(renewals) > 1:
                wait_until(lambda: clock[0] > 2)
            clock[0] += 2
        return call(endpoint, method, request, timeout_seconds)

    monkeypatch.setattr(lease, "now", lambda: clock[0])
    monkeypatch.setattr("evenhand.store.etcd.backend.now", lambda: clock[0])
    monkeypatch.setattr(Endpoint, "call", answer_late)
    store = await leading(url, lease_seconds=3)
    await eventually(lambda: len(renewals) == 2)
    assert store.is_leading
    clock[0] = 2.99
    assert not store.is_leading
    await store.deposed()


async def test_a_leader_notices_that_its_key_is_gone(shared_etcd, url, leading):
    store = await leading(url)
    RawEtcd(shared_etcd, url).delete("leader")
    await eventually(lambda: not store.is_leading)
    await store.lead("first:1", wait=False)
    await store.write({"key": b""})


async def test_a_frozen_etcd_deposes_the_leader_which_can_lead_again(own_etcd, leading):
    store = await leading(own_etcd.url(), lease_seconds=1)
    await store.write({"kept": b""})
    own_etcd.freeze()
    assert await codes([store.write({"unknown": b""})]) == [ErrorCode.NOT_LEADER]
    await store.deposed()
    assert (store.is_leading, store.leader) == (False, "")
    own_etcd.thaw()
    await store.lead("first:1")
    assert "kept" in await store.read()


async def test_a_standby_rides_out_an_outage_and_logs_it_once(own_etcd, opened, leading, caplog):
    caplog.set_level(logging.INFO, "evenhand.store")
    leader, standby = await leading(own_etcd.url(), lease_seconds=1), opened(own_etcd.url(), lease_seconds=1)
    await leader.write({"key": b""})
    campaign = await stand_by(standby, "second:2", "first:1")
    own_etcd.stop()
    hasty = asyncio.create_task(opened(own_etcd.url(), lease_seconds=1).lead("third:3", wait=False))
    # Each read gives up after as long as one of the standby's tries.
    for call in (standby.read(), hasty, standby.read()):
        with refused(ErrorCode.UNAVAILABLE, own_etcd.url(), "Connection refused"):
            await call
    await eventually(lambda: "Waiting for etcd" in caplog.text)
    await leader.deposed()
    own_etcd.start()
    await campaign
    assert await standby.read() == {"key": b""}
    assert (caplog.text.count("Waiting for etcd"), caplog.text.count("works again")) == (1, 1)


async def test_a_standby_waits_for_a_full_etcd_to_have_room(own_etcd, opened, caplog):
    raw, store = RawEtcd(own_etcd, own_etcd.url()), opened(own_etcd.url())
    raw.set_full(True)
    with refused(ErrorCode.NOT_STORED, "is full"):
        await store.lead("first:1", wait=False)
    campaign = asyncio.create_task(store.lead("first:1"))
    await eventually(lambda: "is full" in caplog.text)
    raw.set_full(False)
    await campaign


@pytest.mark.parametrize("fault", ["stop", "freeze"])
async def test_losing_one_member_of_three_costs_neither_a_write_nor_the_lead(three_members, opened, leading, fault):
    victim = three_members.raft_leader()
    three_members.members.sort(key=lambda member: member is not victim)
    leader, standby = await leading(three_members.url(), lease_seconds=10), opened(three_members.url())
    campaign = await stand_by(standby, "second:2", "first:1")
    writes = [leader.write({key: value}) for key, value in many(3000, b"v").items()]
    await writes[0]
    getattr(victim, fault)()
    await asyncio.gather(*writes)
    await leader.write({"key/0": b"v"})
    assert leader.is_leading
    await leader.close()
    await campaign
    assert await standby.read() == many(3000, b"v")
