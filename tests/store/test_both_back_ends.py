import asyncio

import pytest

from evenhand.model.errors import ErrorCode
from evenhand.store import MAX_KEY_BYTES, MAX_VALUE_BYTES
from evenhand.store.backup import restore
from tests.store.checks import codes, kill, many, refused


async def test_records_outlast_the_store_that_wrote_them(location, opened, leading):
    records = {"": b"empty key", "empty value": b"", "nul\0key": b"\0\xff", "rôle/\U0010ffff": b"v"}
    store = await leading(location)
    await store.write({**records, "deleted": b"1"})
    await store.write({"deleted": None, "never there": None})
    await store.close()
    assert await opened(location).read() == records


async def test_read_takes_a_literal_prefix(location, leading):
    store = await leading(location)
    await store.write(dict.fromkeys(["a", "a/", "a/b", "a/\U0010ffff", "a0", "A/b", "a%", "b"], b""))
    assert list(await store.read("a/")) == ["a/", "a/b", "a/\U0010ffff"]
    assert set(await store.read("a%")) == {"a%"}


async def test_a_burst_is_applied_and_answered_in_order(location, leading):
    store = await leading(location)
    expected, answered, writes = {}, [], []
    for number in range(5000):
        change = {f"key/{number % 300}": b"%d" % number, f"key/{number * 7 % 301}": None}
        expected.update(change)
        writes.append(store.write(change))
        writes[-1].add_done_callback(lambda _, number=number: answered.append(number))
    await asyncio.gather(*writes)
    assert answered == list(range(5000))
    assert await store.read() == {key: value for key, value in expected.items() if value is not None}


async def test_a_change_is_taken_as_it_was_at_the_call(location, leading):
    store = await leading(location)
    change = {"key": b"before"}
    write = store.write(change)
    change["key"] = b"after"
    await write
    assert await store.read() == {"key": b"before"}


async def test_a_cancelled_wait_disturbs_no_write(location, leading):
    store = await leading(location)
    store.write({"a": b"1"}).cancel()
    await store.write({})
    assert await store.read() == {"a": b"1"}


async def test_the_largest_records_fit(location, leading):
    store = await leading(location)
    records = {letter * MAX_KEY_BYTES: letter.encode() * MAX_VALUE_BYTES for letter in "abc"}
    await asyncio.gather(*(store.write({key: b"y" * MAX_VALUE_BYTES}) for key in records))
    await store.write(records)
    assert await store.read() == records


@pytest.mark.parametrize(
    "misfit",
    [{"é" * (MAX_KEY_BYTES // 2 + 1): b""}, {"big": bytes(MAX_VALUE_BYTES + 1)}, {"\ud800": b""}],
    ids=["long key", "large value", "not Unicode"],
)
async def test_a_change_past_the_limits_fails_alone(location, leading, misfit):
    store = await leading(location)
    writes = [store.write({"a": b""}), store.write({"b": b"", **misfit}), store.write({"c": b""})]
    assert await codes(writes) == [None, ErrorCode.NOT_STORED, None]
    assert set(await store.read()) == {"a", "c"}


async def test_a_reader_never_sees_part_of_a_change(location, opened, leading):
    store, reader = await leading(location), opened(location)
    await store.write(many(1000, b"0"))
    for value in (b"1", b"2", b"3"):
        write = store.write(many(1000, value))
        while not write.done():
            records = await reader.read()
            assert (len(records), len(set(records.values()))) == (1000, 1)
    assert await reader.read() == many(1000, b"3")


async def test_only_the_leader_writes(location, opened, leading):
    first, second = await leading(location), opened(location)
    with refused(ErrorCode.CONFLICT, location, "first:1", "stop"):
        await second.lead("second:2", wait=False)
    with refused(ErrorCode.NOT_LEADER):
        await second.write({"key": b""})
    assert (first.is_leading, second.is_leading) == (True, False)
    assert first.leader == second.leader == "first:1"
    assert await first.read() == {}


async def test_close_finishes_the_writes_and_frees_the_lead(location, opened, leading):
    first = await leading(location, lease_seconds=600)
    deposed = asyncio.create_task(first.deposed())
    await first.write({})
    assert not deposed.done()
    writes = [first.write({key: value}) for key, value in many(500, b"v").items()]
    await first.close()
    assert all(write.result() is None for write in writes)
    await deposed
    assert (first.is_leading, first.leader) == (False, "")
    with refused(ErrorCode.NOT_LEADER):
        await first.write({"late": b""})
    second = opened(location)
    await second.lead("second:2", wait=False)
    assert await second.read() == many(500, b"v")


async def test_a_cancelled_lead_is_not_kept(location, opened):
    store = opened(location, lease_seconds=600)
    for delay_seconds in (0, 0.002, 0.005):
        campaign = asyncio.create_task(store.lead("first:1"))
        await asyncio.sleep(delay_seconds)
        if not campaign.cancel():
            await store.close()
        await asyncio.wait([campaign])
        other = opened(location)
        await other.lead("second:2", wait=False)
        await other.close()


@pytest.mark.parametrize("width", [5, 400], ids=["small changes", "large changes"])
async def test_kill_9_loses_no_acknowledged_change_and_halves_none(location, opened, spawn, width):
    child = await spawn("count", location, width)
    said = [await child.stdout.readline() for _ in range(10)]
    assert len(set((await opened(location).read("shared/")).values())) == 1
    acknowledged = max(map(int, said + (await kill(child)).split()))
    store = opened(location)
    await store.lead("heir:1")
    records = await store.read()
    last = int(records["shared/0"])
    assert last >= acknowledged
    assert records == {
        **{f"shared/{index}": b"%d" % last for index in range(width)},
        **{f"own/{number}": b"" for number in range(last + 1)},
    }


async def test_restore_replaces_records_only_when_told_to(location, opened):
    store = opened(location)
    await restore(store, many(300, b"old"))
    with refused(ErrorCode.CONFLICT, "already has records"):
        await restore(store, {"key/0": b"new"})
    assert await store.read() == many(300, b"old")
    await restore(store, {"key/0": b"new"}, replace=True)
    assert await store.read() == {"key/0": b"new"}


async def test_restore_does_not_wait_for_a_running_master(location, opened, leading):
    await leading(location)
    with refused(ErrorCode.CONFLICT, "first:1"):
        await restore(opened(location), {"key": b""}, replace=True)
