"""A real cluster whose master can be restarted, and a proxy that can lose a client's traffic."""

import asyncio
import contextlib

import pytest

from evenhand.agent import Agent
from evenhand.client import Operator
from evenhand.master import Master, MasterSettings
from tests.waiting import PATIENCE_SECONDS, eventually


class Proxy:
    """Forwards loopback connections. While a direction is `lost`, its bytes are thrown away."""

    def __init__(self, port):
        self._port = port
        self._writers = set()
        self.refusing = False
        self.lost = set()

    async def start(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    def cut(self, *, refuse=False):
        self.refusing = refuse
        for writer in self._writers:
            writer.transport.abort()
        self._writers.clear()
        self.lost.clear()

    def close(self):
        self._server.close()
        self.cut(refuse=True)

    async def _serve(self, client_reader, client_writer):
        with contextlib.closing(client_writer), contextlib.suppress(OSError, asyncio.CancelledError):
            master_reader, master_writer = await asyncio.open_connection("127.0.0.1", self._port)
            with contextlib.closing(master_writer):
                if not self.refusing:
                    self._writers |= {client_writer, master_writer}
                    await asyncio.gather(
                        self._forward("calls", client_reader, master_writer),
                        self._forward("events", master_reader, client_writer),
                    )

    async def _forward(self, direction, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(2**16):
                if direction not in self.lost and not writer.is_closing():
                    writer.write(data)
                    await writer.drain()


class Rig:
    """Clients may go through `proxy`; agents go through `agent_proxy` unless given another `master`."""

    def __init__(self, folder):
        self.folder = folder
        self._port = 0
        self._master = None
        self._agents = []

    async def start(self):
        await self.start_master()
        self.proxy, self.agent_proxy = Proxy(self._port), Proxy(self._port)
        await self.proxy.start()
        await self.agent_proxy.start()

    async def start_master(self):
        settings = MasterSettings(offer_timeout_seconds=60, rescind_after_seconds=60)
        self._master = Master(host="127.0.0.1", port=self._port, settings=settings)
        await self._master.start()
        self.address = self._master.address
        self._port = int(self.address.rpartition(":")[2])

    async def stop_master(self):
        master, self._master = self._master, None
        await master.stop()

    async def restart_master(self):
        await self.stop_master()
        await self.start_master()

    async def add_agent(self, resources="cpus:4;mem:4096", master=None, **attributes):
        name = f"agent-{len(self._agents) + 1}"
        agent = Agent(
            master or self.agent_proxy.address,
            self.folder / name,
            resources=resources,
            attributes=attributes,
            agent_id=name,
            gpu_devices=[],
        )
        self._agents.append((agent, asyncio.create_task(agent.run())))
        await agent.wait_registered()
        return agent

    async def ask(self, method, *arguments, **options):
        """One operator call, on a connection of its own so that a restart of the master does not affect it."""
        async with Operator(self.address) as operator:
            return await getattr(operator, method)(*arguments, **options)

    async def running_tasks(self, count=1):
        async def running():
            tasks = [task for task in await self.ask("list_tasks") if task.update.state.value == "running"]
            return len(tasks) == count and tasks

        return await eventually(running)

    async def wait_until_idle(self):
        async def idle():
            cluster = await self.ask("cluster")
            return not cluster.frameworks and not cluster.tasks

        return await eventually(idle)

    async def close(self):
        self.agent_proxy.refusing = False
        for agent, _ in self._agents:
            agent.stop()
        await asyncio.gather(*(run for _, run in self._agents), return_exceptions=True)
        self.proxy.close()
        self.agent_proxy.close()
        if self._master:
            await self.stop_master()


@pytest.fixture
async def rig(tmp_path):
    """It has no agent yet."""
    rig = Rig(tmp_path)
    await rig.start()
    yield rig
    await rig.close()


async def events_until(framework, condition):
    """Every event up to the first that meets the condition."""
    seen = []
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not seen or not condition(seen[-1]):
            seen.append(await anext(framework))
    return seen


def wait_for_file(path):
    """A shell command that ends once the test creates the file."""
    return f"while [ ! -e {path} ]; do sleep 0.02; done"
