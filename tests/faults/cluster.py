"""Masters and agents as real processes on loopback."""

import contextlib
import re

import psutil

from benchmarks.servers import reserved_port
from evenhand.client import ClientConfig, Operator
from evenhand.model import ErrorCode, EvenhandError
from evenhand.wire.dialing import dial
from tests.faults.processes import Served, end_tasks_under
from tests.waiting import eventually

_AGENT_RESOURCES = "cpus:4;mem:1024"


class Master(Served):
    def __init__(self, folder, log_file, port, flags):
        super().__init__("master", folder, log_file, [f"--port={port}", "--http-port=0", *flags])
        self.port = port
        self.address = f"127.0.0.1:{port}"

    def is_listening(self):
        return self.has_socket(lambda socket: socket.status == psutil.CONN_LISTEN and socket.laddr.port == self.port)


class Cluster:
    """Everything lives under `folder`. `close` leaves no process."""

    def __init__(self, folder):
        self.folder = folder
        self.masters = []
        self.agents = {}
        self._ports = contextlib.ExitStack()

    @property
    def processes(self):
        return [*self.masters, *self.agents.values()]

    async def start(self, *, masters=1, agents=1, flags=(), state_in=None, first_task_port=None):
        """`flags` are the masters'. Their folders go in `state_in`, if that is given.

        For tasks that listen, each agent gets ten ports of its own from `first_task_port` on.
        """
        for number in range(masters):
            name, port = f"master{number}", self._ports.enter_context(reserved_port())
            self.masters.append(Master((state_in or self.folder) / name, self.folder / f"{name}.log", port, flags))
        # The first sets the cluster up, and so has the tokens.
        first, *others = self.masters
        first.start()
        await eventually(first.is_listening)
        fingerprint = (await eventually(lambda: re.search(r"sha256:\w{64}", first.log)))[0] if "--tls" in flags else ""
        addresses = ",".join(master.address for master in self.masters)
        self.config = ClientConfig(addresses, (first.folder / "admin.token").read_text(), fingerprint)
        for number in range(agents):
            port = first_task_port and first_task_port + 10 * number
            resources = f"{_AGENT_RESOURCES};ports:[{port}-{port + 9}]" if port else _AGENT_RESOURCES
            self._add_agent(f"agent{number}", (first.folder / "agent.token").read_text().strip(), resources)
        for process in [*others, *self.agents.values()]:
            process.start()
        await self.until(lambda: all(master.is_listening() for master in others))
        await self.until(self.all_agents_are_connected)

    async def until(self, condition):
        """Fails at once if a process has exited by itself."""

        def checked():
            for process in self.processes:
                process.check()
            return condition()

        return await eventually(checked)

    async def leader(self):
        async def find():
            async with await dial(self.config) as connection:
                return next(master for master in self.masters if master.address == connection.address)

        return await self.until(lambda: _unless_leaderless(find()))

    async def ask(self, question):
        """What `question(operator)` gives, as soon as a master leads."""

        async def attempt():
            async with Operator(self.config) as operator:
                return [await question(operator)]

        return (await self.until(lambda: _unless_leaderless(attempt())))[0]

    async def all_agents_are_connected(self):
        return {agent.spec.id for agent in await self.ask(Operator.list_agents) if agent.connected} == set(self.agents)

    def check_for_crashes(self):
        for process in self.processes:
            process.check()
            assert "Traceback" not in process.log, process.log

    def close(self):
        with self._ports:
            for process in self.processes:
                process.end()
            end_tasks_under(self.folder)

    def _add_agent(self, name, token, resources):
        flags = [f"--master={self.config.master}", f"--id={name}", f"--resources={resources}"]
        if self.config.ca_fingerprint:
            flags.append(f"--ca-fingerprint={self.config.ca_fingerprint}")
        log_file = self.folder / f"{name}.log"
        self.agents[name] = Served("agent", self.folder / name, log_file, flags, {"EVENHAND_TOKEN": token})


async def _unless_leaderless(call):
    try:
        return await call
    except EvenhandError as error:
        if error.code not in (ErrorCode.UNAVAILABLE, ErrorCode.NOT_LEADER):
            raise
        return None
