"""Whatever a client sends is answered, never as a fault of the master, and leaves a state that opens again."""

import asyncio
import logging
import tempfile

import grpc
import pytest
from google.protobuf import message_factory
from hypothesis import given, settings
from hypothesis import strategies as st

from evenhand.master import Master, agent_service
from evenhand.v1 import agent_pb2, agent_pb2_grpc, operator_pb2, operator_pb2_grpc, types_pb2
from evenhand.v1 import scheduler_pb2 as pb
from tests.master.mutations import spoiled
from tests.master.raw_clients import SUBSCRIBE, Scheduler, attach, open_channel

ONE_CPU = {"scalars": {"cpus": 1000}}
OPERATOR = operator_pb2.DESCRIPTOR.services_by_name["OperatorService"]
SOUND_REQUESTS = {
    "UpdateRoles": {"changes": [{"name": "a/b", "weight": 2, "limit": ONE_CPU, "guarantee": ONE_CPU}]},
    "PreviewRoles": {"changes": [{"name": "*", "weight": 2, "limit": ONE_CPU, "guarantee": ONE_CPU}]},
    "CreateToken": {"principal": {"name": "ann", "kind": "TOKEN_KIND_USER", "roles": ["a"], "user": "ann"}},
    "DrainAgent": {"agent": "a1", "deadline_seconds": 1, "reason": "fan"},
    "DisableGpus": {"agent": "a1", "gpus": ["0"], "reason": "fan"},
    "EnableGpus": {"agent": "a1", "gpus": ["0"]},
    "RemoveAgent": {"agent": "a1", "force": True},
    "KillTask": {"task": "t"},
    "TeardownFramework": {"framework": "raw"},
}


class Scene:
    """A framework with a launched task and an offer in hand."""

    async def set_up(self, channel):
        self.channel, self.operator = channel, operator_pb2_grpc.OperatorServiceStub(channel)
        self.agent, self.scheduler = await attach(channel, "a1"), Scheduler(channel)
        await self.scheduler.send(SUBSCRIBE)
        self.framework_id = (await self.scheduler.next("reply")).framework_id
        await self.scheduler.send(pb.Call(accept=self._accept((await self.scheduler.next("offer")).id, "t")))
        await self.scheduler.next("reply")
        self.offer_id = (await self.scheduler.next("offer")).id
        self.launch = (await self.agent.read()).orders[0].launch
        self.ids = [self.framework_id, self.offer_id, self.launch.launch_id]

    def _accept(self, offer_id, task_id):
        task = {"id": task_id, "shell": "true", "resources": ONE_CPU}
        return {"offer_ids": [offer_id], "tasks": [task], "refuse_seconds": 0}

    async def framework_calls(self, data):
        constraint = {"key": "hostname", "test": "CONSTRAINT_TEST_MATCHES", "values": ["a.*"]}
        sound = [
            {"accept": self._accept(self.offer_id, "u")},
            {"decline": {"offer_ids": [self.offer_id]}},
            {
                "request_resources": {
                    "entries": [{"id": "e", "shape": ONE_CPU, "count": 2, "constraints": [constraint]}]
                }
            },
            {
                "update_framework": {
                    "framework": {"name": "raw", "roles": ["a"], "min_offer": {"alternatives": [ONE_CPU]}}
                }
            },
            {"kill": {"task_id": "t"}},
            {"acknowledge": {"updates": [{"launch_id": self.launch.launch_id, "sequence": 1}]}},
            {"reconcile": {"task_ids": ["t"], "expected": [{"task_id": "t", "agent_id": "a1"}]}},
        ]
        await self._call(self.scheduler, spoiled(data, pb.Call(**data.draw(st.sampled_from(sound))), self.ids))

    async def another_subscribes(self, data):
        sound = pb.Call(subscribe={"framework": {"name": "other", "roles": ["a/b"]}, "instance": "i"})
        await self._call(Scheduler(self.channel), spoiled(data, sound, self.ids))

    async def agent_reports(self, data):
        update = {"launch_id": self.launch.launch_id, "sequence": 1, "state": "TASK_STATE_RUNNING"}
        spec = {"id": data.draw(st.sampled_from(["a1", "a2"])), "resources": {"scalars": {"cpus": 2000}}}
        tasks = [{"launch": self.launch, "updates": [update]}] * (spec["id"] == "a1")
        sound = agent_pb2.AttachRequest(reports=[{"register": {"agent": spec, "tasks": tasks}}, {"update": update}])
        async for response in agent_pb2_grpc.AgentServiceStub(self.channel).Attach(
            iter([spoiled(data, sound, self.ids)])
        ):
            assert all(order.closed.code != types_pb2.ERROR_CODE_INTERNAL for order in response.orders)

    async def operator_calls(self, data):
        # A log is read from the agent, and this one would not answer.
        name = data.draw(
            st.sampled_from([*SOUND_REQUESTS, *(rpc.name for rpc in OPERATOR.methods if not rpc.server_streaming)])
        )
        sound = message_factory.GetMessageClass(OPERATOR.methods_by_name[name].input_type)(
            **SOUND_REQUESTS.get(name, {})
        )
        try:
            await getattr(self.operator, name)(spoiled(data, sound, self.ids))
        except grpc.aio.AioRpcError as failure:
            expected = ["INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION"]
            # Sound input goes on to the agent too.
            assert failure.code().name in expected + ["UNAVAILABLE"] * (name == "WriteInput"), failure
            assert failure.details().isprintable()

    async def _call(self, scheduler, call):
        try:
            await scheduler.send(call)
        except (asyncio.InvalidStateError, grpc.aio.AioRpcError):
            return
        while isinstance(response := await scheduler.stream.read(), pb.ScheduleResponse):
            for event in response.events:
                assert types_pb2.ERROR_CODE_INTERNAL not in (event.reply.error.code, event.closed.code)
                if event.HasField("reply"):
                    assert event.reply.call_id == call.id
                    return


async def play(data, folder):
    async with Master(folder, port=0) as master, open_channel(master) as channel:
        scene = Scene()
        await scene.set_up(channel)
        moves = st.sampled_from(["framework_calls", "another_subscribes", "agent_reports", "operator_calls"])
        for move in data.draw(st.lists(moves, min_size=10, max_size=20)):
            await getattr(scene, move)(data)
        for listing in ("Agents", "Frameworks", "Tasks", "Offers", "Roles", "Tokens"):
            await getattr(scene.operator, f"List{listing}")(getattr(operator_pb2, f"List{listing}Request")())
    async with Master(folder, port=0) as master:
        assert master.is_leader


@pytest.fixture
def runner():
    with asyncio.Runner() as runner:
        yield runner


@pytest.mark.timeout(0 if settings().max_examples > 1000 else 120)
@settings(max_examples=settings().max_examples // 2)
@given(data=st.data())
def test_spoiled_calls(caplog, monkeypatch, runner, data):
    monkeypatch.setattr(agent_service, "_ANSWER_SECONDS", 0)
    caplog.clear()
    with tempfile.TemporaryDirectory() as folder:
        runner.run(play(data, folder))
    assert [record for record in caplog.records if record.levelno >= logging.ERROR and record.name != "asyncio"] == []
