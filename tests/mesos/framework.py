"""A small Mesos framework on plain HTTP, which knows nothing of Evenhand.

async with MesosFramework(cluster.mesos_url, token, role="ads") as framework:
    states = await framework.run({"a": "sleep 1", "b": "true"}, cpus=0.5)
"""

import asyncio
import base64
import json

import aiohttp

ENDINGS = {f"TASK_{name}" for name in ("FINISHED", "FAILED", "KILLED", "ERROR", "LOST", "DROPPED", "GONE")}
TIMEOUT_SECONDS = 30


def basic(token):
    return {"Authorization": "Basic " + base64.b64encode(f"anyone:{token}".encode()).decode()} if token else {}


def scalars(**amounts):
    return [{"name": name, "type": "SCALAR", "scalar": {"value": value}} for name, value in amounts.items()]


def amount(offer, name):
    return sum(each["scalar"]["value"] for each in offer["resources"] if each["name"] == name)


def task_info(task_id, command, cpus=0.1, mem=32, **more):
    command = {"value": command} if isinstance(command, str) else command
    resources = scalars(cpus=cpus, mem=mem)
    return {"name": task_id, "task_id": {"value": task_id}, "command": command, "resources": resources, **more}


class MesosFramework:
    """`info` has further fields of FrameworkInfo, and `subscribe` of the call."""

    def __init__(self, url, token, subscribe=None, **info):
        self.url, self.headers = f"{url}/api/v1/scheduler", basic(token)
        self._subscribe = {"framework_info": {"name": "mesos-test", "user": "", **info}, **(subscribe or {})}
        self._unread = []
        self.id = None

    async def __aenter__(self):
        self._http = aiohttp.ClientSession()
        try:
            body = {"type": "SUBSCRIBE", "subscribe": self._subscribe}
            self.response = await self._http.post(self.url, json=body, headers=self.headers)
            if self.response.status == 200:
                self.headers["Mesos-Stream-Id"] = self.response.headers["Mesos-Stream-Id"]
                self.first = await self.read()
                self.id = self.first.get("subscribed", {}).get("framework_id")
        except BaseException:
            await self._http.close()
            raise
        return self

    async def __aexit__(self, *_):
        self.response.close()
        await self._http.close()

    async def read(self):
        """The next event, or None at the end of the stream."""
        async with asyncio.timeout(TIMEOUT_SECONDS):
            size = await self.response.content.readline()
            return json.loads(await self.response.content.readexactly(int(size))) if size else None

    async def next(self, *kinds):
        """The body of the first event of these types. Others are kept for later."""
        async with asyncio.timeout(TIMEOUT_SECONDS):
            while not (found := [event for event in self._unread if event["type"] in kinds]):
                event = await self.read()
                assert event is not None, f"the stream ended after {self._unread}"
                self._unread.append(event)
        self._unread.remove(found[0])
        return found[0].get(found[0]["type"].lower())

    async def post(self, kind, **body):
        """Returns the status and the text."""
        call = {"type": kind, "framework_id": self.id, kind.lower(): body}
        async with self._http.post(self.url, json=call, headers=self.headers) as response:
            return response.status, await response.text()

    async def call(self, kind, **body):
        status, text = await self.post(kind, **body)
        assert status == 202, text

    async def offer(self):
        """For a cluster of one agent."""
        return (await self.next("OFFERS"))["offers"][0]

    async def launch(self, offer, *tasks, refuse_seconds=0):
        launch = {"type": "LAUNCH", "launch": {"task_infos": [{"agent_id": offer["agent_id"]} | t for t in tasks]}}
        filters = {"refuse_seconds": refuse_seconds}
        await self.call("ACCEPT", offer_ids=[offer["id"]], operations=[launch], filters=filters)

    async def acknowledge(self, status):
        if "uuid" in status:
            await self.call("ACKNOWLEDGE", **{name: status[name] for name in ("agent_id", "task_id", "uuid")})

    async def update(self):
        status = (await self.next("UPDATE"))["status"]
        await self.acknowledge(status)
        return status

    async def endings(self, count):
        """The last status of so many tasks, by id."""
        ended = {}
        while len(ended) < count:
            if (status := await self.update())["state"] in ENDINGS:
                ended[status["task_id"]["value"]] = status
        return ended

    async def run(self, commands, cpus=0.1, mem=32):
        """Launches as many at a time as are offered, and returns each task's last state by its id."""
        waiting, states = [task_info(name, command, cpus, mem) for name, command in commands.items()], {}
        while len(states) < len(commands):
            event = await self.next("OFFERS", "UPDATE")
            for offer in event.get("offers", ()):
                fit = int(min(amount(offer, "cpus") / cpus, amount(offer, "mem") / mem) + 1e-6)
                tasks, waiting = waiting[:fit], waiting[fit:]
                if not waiting:
                    await self.call("SUPPRESS")
                await self.launch(offer, *tasks, refuse_seconds=1)
            if status := event.get("status"):
                await self.acknowledge(status)
                name = status["task_id"]["value"]
                if status.get("reason") == "REASON_INVALID_OFFERS":
                    waiting.append(task_info(name, commands[name], cpus, mem))
                    await self.call("REVIVE")
                elif status["state"] in ENDINGS:
                    states[name] = status["state"]
        return states
