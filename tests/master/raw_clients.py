"""A framework and an agent made of the generated stubs alone."""

import functools

import grpc

from evenhand.v1 import agent_pb2, agent_pb2_grpc, scheduler_pb2_grpc
from evenhand.v1 import scheduler_pb2 as pb
from evenhand.wire.tls import MASTER_NAME
from evenhand.wire.tokens import write_token


def open_channel(master, token=None, options=()):
    """Its calls carry `token`, by default the admin's."""
    credentials = grpc.ssl_channel_credentials(master._authority.root_pem.encode())
    options = [*options, ("grpc.ssl_target_name_override", MASTER_NAME)]
    channel = grpc.aio.secure_channel(master.address, credentials, options)
    return _WithToken(channel, master.config.token if token is None else token)


class _WithToken:
    def __init__(self, channel, token):
        self._channel, self._metadata = channel, write_token(token)

    def __getattr__(self, shape):
        def method(*arguments, **options):
            return functools.partial(getattr(self._channel, shape)(*arguments, **options), metadata=self._metadata)

        return method

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self._channel.close()


SUBSCRIBE = pb.Call(id=1, subscribe={"framework": {"name": "raw"}})


class Scheduler:
    def __init__(self, channel):
        self.stream = scheduler_pb2_grpc.SchedulerServiceStub(channel).Schedule()
        self.events = []

    async def send(self, *calls):
        await self.stream.write(pb.ScheduleRequest(calls=calls))

    async def next(self, kind):
        while True:
            for index, event in enumerate(self.events):
                if event.WhichOneof("kind") == kind:
                    return getattr(self.events.pop(index), kind)
            self.events += (await self.stream.read()).events


async def attach(channel, agent_id, **attributes):
    stream = agent_pb2_grpc.AgentServiceStub(channel).Attach()
    spec = {"id": agent_id, "resources": {"scalars": {"cpus": 2000, "mem": 1_024_000}}, "attributes": attributes}
    await stream.write(agent_pb2.AttachRequest(reports=[{"register": {"agent": spec}}]))
    assert (await stream.read()).orders[0].HasField("registered")
    return stream
