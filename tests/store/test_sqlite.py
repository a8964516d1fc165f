import asyncio
import contextlib
import os
import shutil
import signal
import sqlite3
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from evenhand.model.errors import ErrorCode, EvenhandError
from evenhand.store.backup import restore
from evenhand.store.sqlite.writing import Database
from tests.store.checks import ask, codes, kill, many, refused

RECORDS = {f"key/{number}": b"value %03d " % number * 3 for number in range(150)}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def sql(folder, statement):
    with contextlib.closing(sqlite3.connect(folder / "state.db", isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def flip(path, offset, bits=0x10):
    content = bytearray(path.read_bytes())
    content[offset] ^= bits
    path.write_bytes(content)


@pytest.fixture
async def closed(folder, leading):
    """A folder after a clean stop."""
    store = await leading(folder)
    await store.write(RECORDS)
    await store.close()
    return folder


@pytest.fixture
async def crashed(closed, leading, tmp_path):
    """A folder as kill -9 leaves it, with commits in the WAL."""
    store = await leading(closed)
    for number in range(5):
        await store.write({f"late/{number}": b"in the WAL"})
    # By another process, because closing a file drops all of this one's locks on it.
    subprocess.run(["cp", "-R", closed, tmp_path / "crashed"], check=True)
    return tmp_path / "crashed"


async def check_refused(store, folder, *phrases):
    before = contents(folder)
    with refused(ErrorCode.INVALID, folder / "state.db", *phrases):
        await store.read()
    with refused(ErrorCode.INVALID, folder / "state.db", *phrases):
        await store.lead("first:1")
    await store.close()
    assert contents(folder) == before


async def test_reading_creates_nothing(folder, opened):
    assert await opened(folder).read() == {}
    assert not folder.exists()
    folder.mkdir()
    assert await opened(folder).read() == {}
    assert contents(folder) == {}


async def test_reading_changes_nothing_after_a_stop(closed, opened):
    before = contents(closed)
    assert await opened(closed).read() == RECORDS
    assert contents(closed) == before


async def test_reading_changes_nothing_after_a_crash(crashed, opened):
    before = contents(crashed)
    assert len(await opened(crashed).read("late/")) == 5
    assert contents(crashed) == before


async def test_a_copy_without_the_wal_index_is_whole(crashed, opened):
    (crashed / "state.db-shm").unlink()
    assert len(await opened(crashed).read("late/")) == 5


async def test_the_files_are_private(folder, leading):
    await (await leading(folder)).write({"secret": b""})
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == dict.fromkeys(
        ["state.lock", "state.db", "state.db-wal", "state.db-shm", "state.db-mark"], 0o600
    )


async def test_a_second_process_is_refused_even_if_it_would_wait(folder, opened, spawn):
    await spawn("obey", folder)
    with refused(ErrorCode.CONFLICT, folder, "child:1", "use another folder"):
        await opened(folder).lead("second:2")


async def test_a_file_is_no_state_folder(folder, opened):
    folder.touch()
    with refused(ErrorCode.UNAVAILABLE, folder, "Not a directory"):
        await opened(folder).lead("first:1")


async def test_a_burst_shares_one_commit(folder, leading):
    store = await leading(folder)
    await asyncio.gather(*(store.write({f"key/{number}": b"v"}) for number in range(50_000)))
    assert sql(folder, "SELECT commits, (SELECT count(*) FROM records) FROM head") == [(1, 50_000)]


async def test_a_crash_during_the_first_start_leaves_nothing_in_the_way(folder, leading):
    child = subprocess.run([sys.executable, Path(__file__).with_name("child.py"), "die_at_rename", folder])
    assert child.returncode == -signal.SIGKILL
    store = await leading(folder)
    await store.write({"key": b""})
    assert await store.read() == {"key": b""}


async def test_an_unforeseen_error_ends_the_lead_instead_of_hanging(folder, leading, monkeypatch):
    store = await leading(folder)
    with monkeypatch.context() as patch:
        patch.setattr(Database, "commit", lambda *_: 1 / 0)
        assert await codes([store.write({"a": b""})]) == [ErrorCode.NOT_LEADER]
    await store.deposed()
    assert await codes([store.write({"b": b""})]) == [ErrorCode.NOT_LEADER]
    await store.lead("first:1")
    await store.write({"c": b""})
    assert await store.read() == {"c": b""}


async def test_a_newer_format_is_refused(closed, opened):
    sql(closed, "PRAGMA user_version = 2")
    await check_refused(opened(closed), closed, "format 2", "upgrade")


async def test_a_newer_format_that_is_only_in_the_wal_is_refused(crashed, opened):
    upgrade = "import os, sqlite3; c = sqlite3.connect('state.db'); c.execute('PRAGMA user_version = 2'); os._exit(0)"
    subprocess.run([sys.executable, "-c", upgrade], cwd=crashed, check=True)
    await check_refused(opened(crashed), crashed, "format 2")


async def test_another_programs_database_is_refused(closed, opened):
    (closed / "state.db").unlink()
    sql(closed, "CREATE TABLE recipes (name)")
    await check_refused(opened(closed), closed, "not an Evenhand database")


DAMAGE = {
    "text": lambda path: path.write_text("These are not the records that you are looking for.\n" * 100),
    "emptied": lambda path: os.truncate(path, 0),
    "cut in the header": lambda path: os.truncate(path, 50),
    "cut at a page": lambda path: os.truncate(path, 3 * 4096),
    "flipped value": lambda path: flip(path, path.read_bytes().rindex(b"value 020")),
    "flipped key": lambda path: flip(path, path.read_bytes().rindex(b"key/20") + 5, 0x01),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_damage_after_a_stop_is_refused(closed, opened, damage):
    DAMAGE[damage](closed / "state.db")
    await check_refused(opened(closed), closed, "evenhand restore")


@pytest.mark.parametrize("damage", DAMAGE)
async def test_damage_after_a_crash_is_refused(crashed, opened, damage):
    DAMAGE[damage](crashed / "state.db")
    await check_refused(opened(crashed), crashed, "evenhand restore")


LOSSES = {
    "database deleted": lambda folder: (folder / "state.db").unlink(),
    "WAL deleted": lambda folder: (folder / "state.db-wal").unlink(),
    "WAL cut": lambda folder: os.truncate(folder / "state.db-wal", 20_000),
    "WAL header flipped": lambda folder: flip(folder / "state.db-wal", 17),
    "last commit flipped": lambda folder: flip(folder / "state.db-wal", -100),
}


@pytest.mark.parametrize("loss", LOSSES)
async def test_the_loss_of_acknowledged_commits_is_refused(crashed, opened, loss):
    LOSSES[loss](crashed)
    await check_refused(opened(crashed), crashed, "damaged")


async def test_no_flipped_bit_changes_what_is_read(closed, opened):
    store, database = opened(closed), closed / "state.db"
    size = database.stat().st_size
    page_headers = [page + offset for page in range(4096, size, 4096) for offset in range(14)]
    for offset in [*range(112), *page_headers, *range(3800, size, 41)]:
        flip(database, offset, 1 << offset % 8)
        try:
            assert await store.read() == RECORDS, offset
        except EvenhandError as error:
            assert error.code is ErrorCode.INVALID, offset
        flip(database, offset, 1 << offset % 8)


async def test_the_cure_for_damage_works(crashed, opened):
    os.truncate(crashed / "state.db", 0)
    with refused(ErrorCode.INVALID, "move state.db* out"):
        await restore(opened(crashed), RECORDS, replace=True)
    for path in crashed.glob("state.db*"):
        path.unlink()
    await restore(opened(crashed), RECORDS)
    assert await opened(crashed).read() == RECORDS


@pytest.fixture
def small_disk(tmp_path):
    mounting = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=512k", "tmpfs", tmp_path], capture_output=True)
    if mounting.returncode:
        yield None
    else:
        yield tmp_path
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


async def test_a_full_disk_fails_only_what_does_not_fit(small_disk, folder, leading, spawn, opened):
    if small_disk is None:
        return await check_file_size_limit(folder, spawn, opened)
    store = await leading(folder)
    writes = [store.write({"a": b""}), store.write({"b": b"", "huge": bytes(2**20)}), store.write({"c": b""})]
    assert await codes(writes) == [None, ErrorCode.NOT_STORED, None]
    assert shutil.disk_usage(small_disk).free > 2**18
    with contextlib.suppress(OSError):
        (small_disk / "ballast").write_bytes(bytes(2**20))
    with refused(ErrorCode.NOT_STORED, "state.db", "full"):
        await store.write({"d": bytes(100_000)})
    for number in range(50):  # More than the WAL has room for, unless it is reused.
        await store.write({"a": b"%d" % number})
    (small_disk / "ballast").unlink()
    await store.write({"e": bytes(100_000)})
    await store.close()
    assert set(await store.read()) == {"a", "c", "e"}


async def test_a_limit_on_file_size_fails_only_what_does_not_fit(folder, spawn, opened):
    await check_file_size_limit(folder, spawn, opened)


async def check_file_size_limit(folder, spawn, opened):
    child = await spawn("obey", folder)
    await ask(child, "limit 200000")
    assert await ask(child, "a 10") == "STORED True"
    assert await ask(child, "b 300000") == "NOT_STORED True"
    assert await ask(child, "c 10") == "STORED True"
    await ask(child, "limit -1")
    assert await ask(child, "d 300000") == "STORED True"
    await kill(child)
    assert set(await opened(folder).read()) == {"a", "c", "d"}


@pytest.fixture
def failing_sync(tmp_path):
    """An environment in which syncs fail, and the file whose size says how many are still to."""
    if sys.platform != "linux" or shutil.which("cc") is None:
        pytest.skip("making fsync fail needs Linux and a C compiler")
    library, failures = tmp_path / "failing_sync.so", tmp_path / "failures"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("failing_sync.c")], check=True)
    return {**os.environ, "LD_PRELOAD": str(library), "SYNC_FAILURES": str(failures)}, failures


async def test_a_commit_whose_sync_failed_does_not_come_back_after_a_crash(folder, spawn, leading, failing_sync):
    environment, failures = failing_sync
    child = await spawn("obey", folder, env=environment)
    assert await ask(child, "kept 10") == "STORED True"
    failures.write_bytes(bytes(1))
    assert await ask(child, "refused 10") == "NOT_STORED True"
    await kill(child)
    assert set(await (await leading(folder)).read()) == {"kept"}


async def test_a_commit_that_cannot_be_undone_ends_the_lead(folder, spawn, failing_sync):
    environment, failures = failing_sync
    child = await spawn("obey", folder, env=environment)
    assert await ask(child, "kept 10") == "STORED True"
    failures.write_bytes(bytes(100))
    assert await ask(child, "unknown 10") == "NOT_LEADER True"
    assert await ask(child, "later 10") == "NOT_LEADER False"


async def test_reading_goes_on_while_leaders_come_and_go(closed, opened):
    async def come_and_go():
        for number in range(20):
            await store.lead("first:1")
            await store.write(many(150, b"%d" % number * 50))
            await store.close()

    store, reader = opened(closed), opened(closed)
    leaders = asyncio.create_task(come_and_go())
    while not leaders.done():
        records = await reader.read()
        assert records in (RECORDS, many(150, records["key/0"]))
    await leaders
