"""Reading and following output."""

from dataclasses import replace

import pytest

from evenhand.agent.queries import MAX_CHUNK_BYTES
from evenhand.model import ErrorCode, LogStream, TaskState
from evenhand.model.agent_messages import Forget, Leave, LogChunk
from tests.agent.stand_in import FOREVER, launch_of
from tests.waiting import eventually

pytestmark = pytest.mark.usefixtures("agent")


@pytest.mark.parametrize(
    ("offset", "max_bytes", "expected"),
    [
        (0, 100, (b"0123456789", 0, True)),
        (0, 0, (b"0123456789", 0, True)),
        (2, 3, (b"234", 2, False)),
        (7, 3, (b"789", 7, True)),
        (-4, 100, (b"6789", 6, True)),
        (-(2**63), 2, (b"01", 0, False)),
        (2**63 - 1, 100, (b"", 2**63 - 1, True)),
    ],
)
async def test_offsets_and_sizes(master, offset, max_bytes, expected):
    await master.run("a", "printf 0123456789")
    chunk = await master.read("a", offset=offset, max_bytes=max_bytes, wait_seconds=FOREVER)
    assert (chunk.data, chunk.offset, chunk.complete) == expected


async def test_the_streams_are_apart_and_survive_being_reopened(master):
    await master.run("a", "echo 1; echo 2 >&2; echo 3 > /dev/stdout; echo 4 > /dev/stderr")
    assert await master.output("a") == "1\n3\n"
    assert await master.output("a", stream=LogStream.STDERR) == "2\n4\n"


async def test_a_follower_is_woken_by_output_and_by_the_end(master, tmp_path):
    gate = f"gate() {{ until [ -e {tmp_path}/$1 ]; do sleep 0.01; done; }}"
    first = master.query("a", wait_seconds=FOREVER)
    master.send(launch_of("a", f"{gate}; echo one; gate more; echo two; gate end"), first)
    assert await master.answer(first) == LogChunk(first.request_id, b"one\n", 0, False)
    for offset, file, data, complete in [(4, "more", b"two\n", False), (8, "end", b"", True)]:
        query = master.query("a", offset=offset, wait_seconds=FOREVER)
        master.send(query)
        assert not (await master.read("a", offset=offset, wait_seconds=0.02)).complete
        (tmp_path / file).touch()
        assert await master.answer(query) == LogChunk(query.request_id, data, offset, complete)


async def test_a_starting_task_has_no_output_yet(master):
    query = master.query("a")
    master.send(launch_of("a", f"sleep {FOREVER}"), query)
    assert await master.answer(query) == LogChunk(query.request_id)


async def test_a_refused_task_has_none_at_all(master):
    await master.run("a", "true", resources="gpus:3")
    chunk = await master.read("a", wait_seconds=FOREVER)
    assert (chunk.data, chunk.complete, chunk.error) == (b"", True, None)


async def test_long_output_arrives_whole_in_bounded_chunks(master):
    master.send(launch_of("a", "seq 500000"))
    data, complete = b"", False
    while not complete:
        chunk = await master.read("a", offset=len(data), max_bytes=2**32 - 1, wait_seconds=FOREVER)
        assert len(chunk.data) <= MAX_CHUNK_BYTES
        data, complete = data + chunk.data, chunk.complete
    assert data.split() == [b"%d" % number for number in range(1, 500_001)]


async def test_each_of_many_queries_gets_one_answer(master):
    await master.run("a", "echo hello")
    queries = [master.query("a") for _ in range(50)]
    master.send(*queries)
    assert {(await master.answer(query)).data for query in queries} == {b"hello\n"}
    assert len(master.received(LogChunk)) == 50


async def test_output_outlasts_forget_and_the_agent(master, agent, start_agent):
    await master.run("a", "echo kept")
    master.send(Forget("a"))
    assert await master.output("a") == "kept\n"
    agent.stop()
    await agent.running
    await start_agent().wait_registered()
    chunk = await master.read("a")
    assert (chunk.data, chunk.complete) == (b"kept\n", True)


async def test_a_reader_must_own_the_task_or_its_framework_however_long_ago_it_ran(master, agent, restart):
    async def answers(launch_id="a"):
        chunks = [await master.read(launch_id, reader=name) for name in ("ann", "jobs", "", "bob")]
        return [chunk.error.code if chunk.error else chunk.data for chunk in chunks]

    master.send(replace(launch_of("a", "echo kept"), owner="ann", framework_owner="jobs"))
    await master.ending("a")
    expected = [*[b"kept\n"] * 3, ErrorCode.NOT_FOUND]
    assert await answers() == expected
    master.send(Forget("a"))
    assert await answers() == expected
    await restart(agent)
    assert await answers() == expected
    assert await answers("../tasks/a") == await answers("unknown") == [ErrorCode.NOT_FOUND] * 4


@pytest.mark.parametrize("launch_id", ["unknown", "", "../tasks/a", "x" * 5000])
async def test_an_unknown_launch_is_not_found(master, launch_id):
    await master.run("a", "echo hello")
    assert (await master.read(launch_id, wait_seconds=FOREVER)).error.code is ErrorCode.NOT_FOUND


@pytest.mark.parametrize(
    "swap",
    [
        "ln -sf $OTHER/stdout stdout",
        "ln -f $OTHER/stdout stdout",
        "rm stdout; mkfifo stdout",
        "rm stdout; mkdir stdout",
        "cd ..; mv a moved; ln -s $OTHER a",
    ],
)
async def test_only_the_tasks_own_plain_file_is_read(master, tmp_path, swap):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/stdout").write_text("not the task's")
    await master.run("a", f"cd ..; {swap}", env={"OTHER": str(tmp_path / "other")})
    chunk = await master.read("a")
    assert chunk.data == b""
    assert "cannot read the task's files" in chunk.error.message


async def test_only_the_newest_output_is_kept_at_its_true_offsets(master, agent, restart, tmp_path):
    await restart(agent, max_log_bytes=4000)
    assert (await master.run("a", "seq 100000; echo spared >&2")).state is TaskState.FINISHED
    whole = b"".join(b"%d\n" % number for number in range(1, 100_001))
    chunk = await master.read("a", offset=10)
    start, data = chunk.offset, chunk.data
    while not chunk.complete:
        chunk = await master.read("a", offset=start + len(data))
        data += chunk.data
    assert data == whole[start:] and 3000 <= len(data) <= 4000
    assert sum(path.stat().st_size for path in (tmp_path / "work/tasks/a").glob("stdout*")) == len(data)
    assert await master.output("a", offset=-7) == "100000\n"
    assert await master.output("a", stream=LogStream.STDERR) == "spared\n"


async def test_a_follower_that_is_outrun_sees_gaps_but_no_wrong_byte(master, agent, restart):
    await restart(agent, max_log_bytes=40_000)
    master.send(launch_of("a", "seq 1000000"))
    whole = b"".join(b"%d\n" % number for number in range(1, 1_000_001))
    offset, complete = 0, False
    while not complete:
        chunk = await master.read("a", offset=offset, wait_seconds=FOREVER)
        assert chunk.offset >= offset and chunk.data == whole[chunk.offset : chunk.offset + len(chunk.data)]
        offset, complete = chunk.offset + len(chunk.data), chunk.complete
    assert offset == len(whole)


@pytest.fixture
def endless_linger(monkeypatch):
    monkeypatch.setattr("evenhand.agent.agent._QUIET_SECONDS", FOREVER)
    monkeypatch.setattr("evenhand.agent.agent._LONGEST_LINGER_SECONDS", FOREVER)


async def test_a_stopping_agent_stays_until_its_last_output_is_read(master, agent, endless_linger, monkeypatch):
    waiter = f"sh -c 'echo; exec sleep {FOREVER}'"
    master.send(launch_of("a", f"trap 'head -c 3000000 /dev/zero; exit' TERM; {waiter} & wait"))
    await master.lines("a", 1)
    agent.stop()
    await master.ending("a")
    size, complete = 0, False
    while not complete:
        chunk = await master.read("a", offset=size)
        size, complete = size + len(chunk.data), chunk.complete
    assert size == 3_000_001
    assert (await master.run("late", "true")).state is TaskState.DROPPED
    monkeypatch.setattr("evenhand.agent.agent._QUIET_SECONDS", 0)
    await eventually(lambda: master.received(Leave))


async def test_an_agent_that_ran_nothing_does_not_stay(master, agent, endless_linger):
    agent.stop()
    await eventually(lambda: master.received(Leave))


async def test_readers_cannot_keep_an_agent_for_ever(master, agent, endless_linger, monkeypatch):
    monkeypatch.setattr("evenhand.agent.agent._LONGEST_LINGER_SECONDS", 0.05)
    await master.run("a", "true")
    agent.stop()
    await eventually(lambda: master.received(Leave))
