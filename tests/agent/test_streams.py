"""Whole and streamed output, and input."""

import hashlib
import os
from dataclasses import replace

import pytest

from evenhand.model import ErrorCode, OutputMode, TaskState
from evenhand.model.agent_messages import Condition, InputTaken, WriteInput
from tests.agent.stand_in import FOREVER, gate, launch_of
from tests.disks import fill, small_disk
from tests.waiting import eventually

NUMBERS = b"".join(b"%d\n" % number for number in range(1, 200_001))
STREAMED = {"output": OutputMode.STREAMED}


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "work") as folder:
        yield folder


async def read_all(master, launch_id, offset=0, *, releasing=False, until_held=False):
    """What is left of the output, with each byte that is gone as a NUL."""
    data, released = b"", offset if releasing else None
    while True:
        query = replace(master.query(launch_id, offset + len(data), wait_seconds=FOREVER), released=released)
        master.send(query)
        chunk = await master.answer(query)
        data += bytes(chunk.offset - query.offset) + chunk.data
        if chunk.complete or (chunk.held and until_held):
            return data
        released = offset + len(data) if chunk.held else released


async def feed(master, launch_id, offset, data, end=False, wait_seconds=FOREVER):
    query = WriteInput(master.query("").request_id, launch_id, offset, data, end, wait_seconds)
    master.send(query)
    return await eventually(
        lambda: next((each for each in master.received(InputTaken) if each.request_id == query.request_id), None)
    )


async def test_output_is_kept_whole_while_there_is_room_unless_only_the_newest_is_wanted(disk, master, agent):
    await master.run("batch", "seq 200000")
    await master.run("service", "seq 200000", output=OutputMode.NEWEST)
    assert await read_all(master, "batch") == NUMBERS
    newest = (await read_all(master, "service")).lstrip(b"\0")
    assert NUMBERS.endswith(newest) and 48 * 1024 <= len(newest) <= 64 * 1024


async def test_a_task_that_prints_without_end_keeps_its_start_and_its_end_and_leaves_room(disk, master, agent):
    await master.run("flood", "seq 1000000; seq 1000000 >&2")
    whole, data = b"".join(b"%d\n" % number for number in range(1, 1_000_001)), await read_all(master, "flood")
    head, *_, tail = data.split(b"\0")
    assert len(data) == len(whole) and whole.startswith(head) and whole.endswith(tail)
    assert len(head) > 3 * 2**20 and len(tail) >= 48 * 1024
    assert (await master.run("next", "true")).state is TaskState.FINISHED and not master.received(Condition)


async def test_a_streamed_task_waits_for_its_reader_even_across_a_restart(master, agent, restart, tmp_path):
    agent = await restart(agent, max_log_bytes=40_000)
    master.send(launch_of("a", "seq 200000", **STREAMED))
    start = await read_all(master, "a", releasing=True, until_held=True)
    assert len(start) == 40_000
    await restart(agent)
    assert not (await master.read("a", offset=len(start))).held
    assert [update.state for update in master.history("a")] == [TaskState.RUNNING]
    assert start + await read_all(master, "a", len(start), releasing=True) == NUMBERS
    assert sum(path.stat().st_size for path in (tmp_path / "work/tasks/a").glob("stdout*")) < 200_000


async def test_a_streamed_output_is_whole_even_on_a_full_disk(disk, master, agent, tmp_path):
    master.send(launch_of("a", f"{gate(tmp_path / 'go')}; seq 50000", **STREAMED))
    await eventually(lambda: master.updates("a"))
    fill(disk)
    (tmp_path / "go").touch()
    assert await read_all(master, "a", releasing=True) == NUMBERS[: NUMBERS.index(b"\n50001\n") + 1]
    assert (await master.ending("a")).state is TaskState.FINISHED


async def test_a_task_that_is_held_up_can_still_say_its_last(master, agent, restart):
    await restart(agent, max_log_bytes=4000)
    master.send(launch_of("a", "trap 'seq 200000; exit 3' TERM; yes & wait", **STREAMED))
    await read_all(master, "a", releasing=True, until_held=True)
    master.kill("a")
    assert (await master.ending("a")).exit_code == 3
    data = await read_all(master, "a")
    assert b"\0" not in data and data.endswith(NUMBERS[-1000:])


async def test_input_arrives_once_and_at_the_tasks_own_pace_even_across_a_restart(master, agent, restart, tmp_path):
    data = os.urandom(2**20 + 10)
    master.send(launch_of("a", f"{gate(tmp_path / 'go')}; sha256sum", takes_input=True))
    assert (await feed(master, "a", 0, data[:10])).offset == 10
    assert (await feed(master, "a", 10, data[10:], wait_seconds=0.05)).offset == 10
    await restart(agent)
    (tmp_path / "go").touch()
    assert (await feed(master, "a", 10, data[10:])).offset == len(data)
    assert (await feed(master, "a", len(data) + 1, b"x")).error.field == "offset"
    assert (await feed(master, "a", len(data) - 5, data[-5:], end=True)).closed
    await master.ending("a")
    assert (await master.output("a")).split()[0] == hashlib.sha256(data).hexdigest()


async def test_a_task_that_takes_no_more_input_says_so(master, agent):
    master.send(
        launch_of("closes", f"exec sleep {FOREVER} <&-", takes_input=True), launch_of("deaf", f"sleep {FOREVER}")
    )
    assert (await feed(master, "closes", 0, bytes(2**20))).closed
    assert (await feed(master, "deaf", 0, b"x")).error.code is ErrorCode.INVALID
    assert (await feed(master, "unknown", 0, b"x")).closed
