import asyncio
import itertools

import pytest

from evenhand.model.errors import ErrorCode
from evenhand.store.etcd import messages
from evenhand.store.etcd.endpoints import Endpoint, Full, NoAnswer
from tests.etcd_server import EtcdServer
from tests.store.checks import codes, many, refused
from tests.store.raw_etcd import RawEtcd
from tests.waiting import eventually

SILENCE = NoAnswer(ErrorCode.UNAVAILABLE, "no answer")


@pytest.fixture
def raw(shared_etcd, url):
    raw = RawEtcd(shared_etcd, url)
    yield raw
    raw.set_full(False)


@pytest.fixture
def intercept(monkeypatch):
    """Has `stand_in(send)` make the `nth` call from now on whose request satisfies `matches`."""

    def install(matches, stand_in, nth=1):
        call, count = Endpoint.call, itertools.count(1)

        def intercepted(endpoint, method, request, timeout_seconds):
            def send():
                return call(endpoint, method, request, timeout_seconds)

            return stand_in(send) if matches(method, request) and next(count) == nth else send()

        monkeypatch.setattr(Endpoint, "call", intercepted)

    return install


def is_write(method, request):
    return method is messages.TRANSACTION and any(step.HasField("request_put") for step in request.success)


def land_and_raise(error):
    def stand_in(send):
        send()
        raise error

    return stand_in


def hold_back(held):
    def stand_in(send):
        held.append(send)
        raise SILENCE

    return stand_in


async def test_a_burst_shares_transactions(url, leading, raw):
    store = await leading(url)
    before = raw.revision()
    await asyncio.gather(*(store.write({key: value}) for key, value in many(1270, b"v").items()))
    assert raw.revision() - before == 10


async def test_a_write_whose_answer_was_lost_lands_once(url, leading, raw, intercept):
    store = await leading(url)
    intercept(is_write, land_and_raise(SILENCE))
    await store.write({"key": b"1"})
    assert raw.entries()["records/key"]["version"] == "1"
    await store.write({"key": b"2"})


async def test_a_claim_whose_answer_was_lost_still_wins(url, opened, intercept):
    intercept(is_write, land_and_raise(SILENCE))
    store = opened(url)
    await store.lead("first:1", wait=False)
    await store.write({"key": b""})


async def test_a_delayed_attempt_cannot_undo_a_later_write(url, leading, intercept):
    store, held = await leading(url), []
    intercept(is_write, hold_back(held))
    await store.write({"key": b"old"})
    await store.write({"key": b"new"})
    held[0]()
    assert await store.read() == {"key": b"new"}


async def test_a_leader_that_has_not_noticed_its_fall_is_fenced(url, leading, raw):
    store = await leading(url, lease_seconds=600)
    raw.delete("leader")
    assert await codes([store.write({"key": b""})]) == [ErrorCode.NOT_LEADER]
    await store.deposed()
    assert await store.read() == {}


async def test_a_change_of_10000_records_leaves_only_records(url, leading, raw):
    store = await leading(url)
    await store.write(many(10_000, bytes(200)))
    assert await store.read() == many(10_000, bytes(200))
    await store.write({**many(10_000, None), "last": b""})
    assert set(raw.entries()) == {"format", "head", "leader", "records/last"}


OLD = many(300, b"old")
# Two chunks, the commit, three copying steps and the clearing up.
CHANGE = {**many(290, bytes(5000)), **dict.fromkeys(list(OLD)[290:])}
NEW = many(290, bytes(5000))


async def cut_off(store, raw, intercept, step):
    """Ends the lead just before that step of CHANGE."""

    def depose(send):
        raw.delete("leader")
        return send()

    await store.write(OLD)
    intercept(is_write, depose, step)
    (code,) = await codes([store.write(CHANGE)])
    await store.close()
    return code


@pytest.mark.parametrize("step", range(1, 8))
async def test_a_large_change_is_all_or_nothing_wherever_it_is_cut_off(url, opened, leading, raw, intercept, step):
    code = await cut_off(await leading(url), raw, intercept, step)
    expected_code, expected = (ErrorCode.NOT_LEADER, OLD) if step <= 3 else (None, NEW)
    assert code is expected_code
    assert await opened(url).read() == expected
    assert await opened(url).read("key/29") == {key: expected[key] for key in expected if key.startswith("key/29")}
    heir = await leading(url)
    assert set(raw.entries()) == {"format", "head", "leader", *(f"records/{key}" for key in expected)}
    await heir.write({"key/289": b"newest"})
    assert await heir.read() == {**expected, "key/289": b"newest"}


@pytest.mark.parametrize("compacts", [False, True])
async def test_a_read_is_of_one_revision(url, leading, raw, intercept, compacts):
    store, loop = await leading(url), asyncio.get_running_loop()

    async def overwrite():
        await store.write(many(100, b"new"))

    def overtake(send):
        asyncio.run_coroutine_threadsafe(overwrite(), loop).result()
        if compacts:
            raw.compact()
        return send()

    await store.write(many(100, b"old"))
    intercept(lambda method, request: method is messages.RANGE and request.revision, overtake, 2)
    assert await store.read() == many(100, b"new" if compacts else b"old")


async def test_a_full_etcd_refuses_changes_until_it_has_room(opened, leading):
    with EtcdServer(flags=[f"--quota-backend-bytes={2**20}"]) as etcd:
        store = await leading(etcd.url())
        with refused(ErrorCode.NOT_STORED, "is full", "defragment"):
            await store.write({"huge": bytes(2**20)})
        assert await codes([store.write({"small": b""}), store.write(OLD)]) == [ErrorCode.NOT_STORED] * 2
        RawEtcd(etcd, etcd.url()).set_full(False)
        await store.write({"later": b""})
        assert await store.read() == {"later": b""}
        await store.close()


async def test_a_write_that_lands_as_etcd_fills_is_acknowledged(url, leading, intercept):
    store = await leading(url)
    intercept(is_write, land_and_raise(Full(ErrorCode.NOT_STORED, "full")))
    await store.write({"a": b""})
    await store.write({"b": b""})
    assert set(await store.read()) == {"a", "b"}


async def test_a_write_that_may_yet_land_is_not_called_refused(url, leading, raw, intercept, caplog):
    store = await leading(url)
    intercept(is_write, hold_back([]))
    raw.set_full(True)
    write = store.write({"key": b""})
    await eventually(lambda: "is full" in caplog.text or write.done())
    raw.set_full(False)
    await write


@pytest.mark.parametrize(("step", "code", "expected"), [(2, ErrorCode.NOT_STORED, OLD), (5, None, NEW)])
async def test_etcd_may_fill_during_a_large_change(url, leading, raw, intercept, step, code, expected):
    def fill(send):
        raw.set_full(True)
        return send()

    store = await leading(url)
    await store.write(OLD)
    intercept(is_write, fill, step)
    assert await codes([store.write(CHANGE), store.write({"refused": b""})]) == [code, ErrorCode.NOT_STORED]
    assert await store.read() == expected
    raw.set_full(False)
    await store.write({"key/289": b"newest"})
    assert await store.read() == {**expected, "key/289": b"newest"}
    assert not [name for name in raw.entries() if name.startswith("staged/")]


async def check_refused(store, raw, *phrases):
    before = raw.revision()
    with refused(ErrorCode.INVALID, *phrases):
        await store.read()
    with refused(ErrorCode.INVALID, *phrases):
        await store.lead("first:1")
    assert raw.revision() == before


DAMAGE = {
    "newer": (lambda raw: raw.put("format", b"Evenhand store 2"), "upgrade"),
    "format garbled": (lambda raw: raw.put("format", b""), "not an Evenhand store"),
    "format deleted": (lambda raw: raw.delete("format"), "not an Evenhand store"),
    "value changed": (lambda raw: raw.put("records/a", raw.get("records/a") + b"!"), "'a' fails its checksum"),
    "value emptied": (lambda raw: raw.put("records/a", b""), "etcdctl del --prefix"),
    "value moved": (lambda raw: raw.put("records/b", raw.get("records/a")), "'b' fails its checksum"),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_damage_is_refused_and_nothing_is_written(url, leading, raw, damage):
    store = await leading(url)
    await store.write({"a": b"value"})
    await store.close()
    tamper, phrase = DAMAGE[damage]
    tamper(raw)
    await check_refused(store, raw, url, phrase)


async def test_another_programs_keys_are_refused(url, opened, raw):
    raw.put("recipes", b"soup")
    await check_refused(opened(url), raw, url, "new prefix")


async def test_a_staged_change_that_lacks_a_chunk_is_refused(url, opened, leading, raw, intercept):
    await cut_off(await leading(url), raw, intercept, 5)
    raw.delete("staged/00000001")
    await check_refused(opened(url), raw, url, "staged change")


async def test_reading_writes_nothing(url, opened, raw):
    assert await opened(url).read() == {}
    assert raw.entries() == {}


async def test_prefixes_are_separate_stores(url, leading):
    first, second = await leading(url), await leading(f"{url}2")
    await second.write({"key": b""})
    assert await first.read() == {}
