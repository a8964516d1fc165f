"""A real HTTP service is updated under requests, beside a greedy framework, while the jobs process is killed."""

import asyncio
import contextlib
import dataclasses
import itertools
import socket
import sys
import time

import pytest

from evenhand.client import Framework
from evenhand.frameworks.jobs import JobKind, Jobs, JobSpec, UpdatePolicy, UpdateState
from evenhand.local import LocalCluster
from evenhand.model import Demand, HealthCheck, Offer, Resources, TaskSpec
from tests.cli.shell import Shell
from tests.waiting import eventually

INSTANCES, MINIMUM = 4, 3
SHAPE = Resources.of(cpus=1, mem=64)
SERVER = """
import os, socket, sys, time
time.sleep(0.2)
if sys.argv[1] == "broken":
    sys.exit(1)
with socket.create_server(("127.0.0.1", int(os.environ["PORT0"]))) as server:
    while True:
        with server.accept()[0] as client:
            try:
                client.recv(4096)
                client.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + sys.argv[1].encode())
            except OSError:
                pass
"""
WEB = JobSpec(
    "web",
    ["version"],
    kind=JobKind.SERVICE,
    role="eng",
    instances=INSTANCES,
    resources=SHAPE,
    ports=1,
    health=HealthCheck(port_index=0, path="/", interval_seconds=0.2, timeout_seconds=30),
    update=UpdatePolicy(batch_size=INSTANCES, watch_seconds=0.2, min_available="75%"),
)


def version(name):
    return dataclasses.replace(WEB, command=[sys.executable, "-I", "-S", "-c", SERVER, name])


@pytest.fixture
def ports():
    """Bound, though not listening, until the test ends, so that no other test gets one while its instance is down."""
    with contextlib.ExitStack() as stack:
        reservations = [stack.enter_context(socket.socket()) for _ in range(INSTANCES)]
        for reservation in reservations:
            reservation.bind(("127.0.0.1", 0))
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield sorted(reservation.getsockname()[1] for reservation in reservations)


class Caller:
    """Sends one instance request after request. An outage lasts from its first failure to the start of its last."""

    def __init__(self, port):
        self.port, self.answer, self.outages = port, None, []

    async def run(self):
        while True:
            asked_at, was_up = time.monotonic(), self.answer is not None
            self.answer = await self._ask()
            if self.answer is None and was_up:
                self.outages.append([time.monotonic()] * 2)
            elif self.answer is None and self.outages:
                self.outages[-1][1] = asked_at
            await asyncio.sleep(0.01)

    async def _ask(self):
        with contextlib.suppress(OSError):
            reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
            with contextlib.closing(writer):
                writer.write(b"GET / HTTP/1.0\r\n\r\n")
                return (await reader.read()).partition(b"\r\n\r\n")[2].decode() or None


async def grab_everything(config, grabbed):
    async with Framework("greedy", roles=["rival"], master=config) as framework:
        await framework.request([Demand("all", SHAPE)])
        async for event in framework:
            if isinstance(event, Offer):
                tasks = [TaskSpec(f"{event.id}-{number}", "exec sleep 600") for number in range(event.entries["all"])]
                grabbed += await framework.accept(event, tasks)


@pytest.fixture
def shell(tmp_path):
    with contextlib.closing(Shell(tmp_path)) as shell:
        yield shell


async def test_the_minimum_answers_throughout_an_update_and_a_rollback(ports, shell):
    grabbed = []
    callers = [Caller(port) for port in ports]
    resources = f"cpus:{INSTANCES + 1};mem:4096;ports:[{','.join(map(str, ports))}]"

    def answers():
        return [caller.answer for caller in callers]

    async def outcome():
        update = (await jobs.get("web")).status.update
        return update.state.is_terminal and update.state

    async with LocalCluster(resources=resources) as cluster, Jobs(cluster.config) as jobs, asyncio.TaskGroup() as group:
        shell.env["EVENHAND_CONFIG"] = str(cluster.config_path)
        process = await asyncio.to_thread(shell.jobs)
        await jobs.apply(version("one"))
        assert await eventually(outcome) is UpdateState.ROLLED_FORWARD
        background = [group.create_task(caller.run()) for caller in callers]
        background.append(group.create_task(grab_everything(cluster.config, grabbed)))
        await eventually(lambda: grabbed and answers() == ["one"] * INSTANCES)

        await jobs.apply(version("two"))
        await eventually(lambda: answers()[:2] == ["two", None])
        process.kill()
        assert "one" in answers()
        process = await asyncio.to_thread(shell.jobs)
        assert await eventually(outcome) is UpdateState.ROLLED_FORWARD
        await eventually(lambda: answers() == ["two"] * INSTANCES)

        await jobs.apply(version("broken"))
        assert await eventually(outcome) is UpdateState.ROLLED_BACK
        await eventually(lambda: answers() == ["two"] * INSTANCES)
        for task in background:
            task.cancel()
        process.kill()

    assert len(grabbed) == 1
    assert [len(caller.outages) for caller in callers] == [2, 1, 1, 1]
    outages = sorted(outage for caller in callers for outage in caller.outages)
    assert INSTANCES - MINIMUM == 1 and all(one[1] < other[0] for one, other in itertools.pairwise(outages))
