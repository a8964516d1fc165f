"""The services over real gRPC, through the generated stubs alone."""

import asyncio
import gc
import subprocess
import sys
from collections import Counter

import grpc
import pytest
from google.protobuf import descriptor_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from evenhand.master import Master, streams
from evenhand.model import AgentSpec, EvenhandError, Resources, TaskSpec
from evenhand.model.agent_messages import Launch, Register, ReportedTask
from evenhand.v1 import agent_pb2, agent_pb2_grpc, operator_pb2, types_pb2
from evenhand.v1 import scheduler_pb2 as pb
from evenhand.wire.agent import write_reports
from tests.cli.shell import without_cgroup_warning
from tests.master.raw_clients import SUBSCRIBE, Scheduler, attach, open_channel
from tests.waiting import eventually

SERVICES = [f"evenhand.v1.{name}Service" for name in ("Scheduler", "Agent", "Operator")]


async def frameworks_of(operator):
    return (await operator.ListFrameworks(operator_pb2.ListFrameworksRequest())).frameworks


async def test_it_listens_on_loopback_and_refuses_a_taken_port(master, tmp_path):
    host, port = master.address.split(":")
    assert host == "127.0.0.1"
    with pytest.raises(EvenhandError, match="Address already in use"):
        await Master(tmp_path / "second", port=int(port)).start()


@pytest.mark.parametrize("service", ["", *SERVICES])
async def test_health(channel, service):
    response = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
    assert response.status == health_pb2.HealthCheckResponse.SERVING


async def test_reflection_lists_and_describes_the_services(channel):
    requests = [reflection_pb2.ServerReflectionRequest(list_services="")]
    requests += [reflection_pb2.ServerReflectionRequest(file_containing_symbol=name) for name in SERVICES]
    listed, *described = [
        each async for each in reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(iter(requests))
    ]
    assert {service.name for service in listed.list_services_response.service} >= set(SERVICES)
    files = [
        descriptor_pb2.FileDescriptorProto.FromString(each.file_descriptor_response.file_descriptor_proto[0])
        for each in described
    ]
    assert [f"{file.package}.{file.service[0].name}" for file in files] == SERVICES


async def test_a_task_from_request_to_acknowledgement(channel, operator):
    agent, scheduler = await attach(channel, "a1"), Scheduler(channel)
    demand = {"entries": [{"id": "work", "shape": {"scalars": {"cpu": 500}}, "count": 1}]}
    subscribe = pb.Call(id=1, subscribe={"framework": {"name": "raw"}, "suppressed_roles": ["*"]})
    await scheduler.send(subscribe, pb.Call(id=2, request_resources=demand))
    offer = await scheduler.next("offer")
    assert (dict(offer.resources.scalars), dict(offer.entries)) == ({"cpus": 500, "mem": 256_000}, {"work": 1})

    await scheduler.send(pb.Call(id=3, accept={"offer_ids": [offer.id], "tasks": [{"id": "t", "shell": "true"}]}))
    launch = (await agent.read()).orders[0].launch
    finished = {"launch_id": launch.launch_id, "sequence": 1, "state": "TASK_STATE_FINISHED", "exit_code": 0}
    await agent.write(agent_pb2.AttachRequest(reports=[{"update": finished}]))
    update = await scheduler.next("update")
    assert (update.task_id, update.agent_id, update.HasField("exit_code")) == ("t", "a1", True)

    await scheduler.send(pb.Call(id=4, acknowledge={"updates": [{"launch_id": launch.launch_id, "sequence": 1}]}))
    replies = [await scheduler.next("reply") for _ in range(4)]
    assert [(reply.call_id, reply.HasField("error")) for reply in replies] == [(n, False) for n in (1, 2, 3, 4)]
    assert (replies[2].demand[0].count, replies[2].launches[0].launch_id) == (0, launch.launch_id)
    assert (await operator.GetCluster(operator_pb2.GetClusterRequest())).tasks == 0


def request_of(**entry):
    return {"request_resources": {"entries": [{"id": "fine"}, {"id": "bad", **entry}]}}


def accept_of(**task):
    return {"accept": {"offer_ids": ["o-0-0"], "tasks": [{"id": "t", "shell": "true", **task}]}}


@pytest.mark.parametrize(
    ("call", "field", "words"),
    [
        ({}, "kind", "empty"),
        (request_of(shape={"scalars": {"mem": -1}}), "entries[1].shape.mem", "negative"),
        (request_of(shape={"scalars": {"mem": 2**63 - 1}}), "entries[1].shape.mem", "maximum is 1000000000000 MiB"),
        (request_of(shape={"scalars": {"gpus": 1500}}), "entries[1].shape.gpus", "whole"),
        (request_of(shape={"scalars": {"a b": 1}}), "entries[1].shape", "not a resource name"),
        (request_of(shape={}), "entries[1].shape", "must hold"),
        (request_of(count=3), "entries[1].shape", "needed with a count"),
        (request_of(constraints=[{"key": "k", "test": 4, "values": ["("]}]), "entries[1].constraints[0].values", "RE2"),
        (request_of(constraints=[{"key": "k", "test": 99}]), "entries[1].constraints[0].test", "99"),
        ({"request_resources": {"entries": [{}] * 10_001}}, "entries", "maximum is 10000"),
        ({"update_framework": {"framework": {"name": "f", "roles": ["a/../b"]}}}, "framework.roles[0]", "'..'"),
        ({"decline": {"offer_ids": ["<script>"]}}, "offer_ids[0]", "not an offer id"),
        (accept_of(id=""), "tasks[0].id", "empty"),
        (accept_of(argv=["true"]), "tasks[0].shell", "either"),
        (accept_of(env={"A=B": "c"}), "tasks[0].env", "cannot name"),
        (accept_of(resources={"ranges": {"ports": {"spans": [{"first": 9}]}}}), "tasks[0].resources.ports", "9-0"),
        (accept_of(grace_seconds=float("inf")), "tasks[0].grace_seconds", "a year"),
    ],
)
async def test_a_malformed_call_gets_a_typed_error_and_the_stream_goes_on(channel, call, field, words):
    scheduler = Scheduler(channel)
    await scheduler.send(SUBSCRIBE, pb.Call(id=2, **call), pb.Call(id=3, revive={}))
    _, refused, next_reply = [await scheduler.next("reply") for _ in range(3)]
    assert (refused.call_id, refused.error.code, refused.error.field) == (2, types_pb2.ERROR_CODE_INVALID, field)
    assert words in refused.error.message
    assert (next_reply.call_id, next_reply.HasField("error")) == (3, False)


async def test_bytes_that_are_not_protobuf_close_only_that_stream(channel, operator):
    stream = channel.stream_stream("/evenhand.v1.SchedulerService/Schedule")()
    await stream.write(b"\xff\xff\xff")
    [event] = pb.ScheduleResponse.FromString(await stream.read()).events
    assert event.closed.code == types_pb2.ERROR_CODE_INVALID
    assert await stream.read() is grpc.aio.EOF
    assert await frameworks_of(operator) == []


async def test_a_malformed_registration_is_refused_with_its_field(channel):
    stream = agent_pb2_grpc.AgentServiceStub(channel).Attach()
    spec = {"id": "a1", "resources": {"scalars": {"cpus": -4}}}
    await stream.write(agent_pb2.AttachRequest(reports=[{"register": {"agent": spec}}]))
    assert (await stream.read()).orders[0].closed.field == "agent.resources.cpus"


async def test_a_client_that_closes_its_side_still_gets_its_answers(channel, operator):
    scheduler = Scheduler(channel)
    await scheduler.send(SUBSCRIBE, pb.Call(id=2, reconcile={"task_ids": [f"t{n}" for n in range(10_000)]}))
    await scheduler.stream.done_writing()
    kinds = [event.WhichOneof("kind") async for response in scheduler.stream for event in response.events]
    assert kinds == ["reply", "reply", *["update"] * 10_000, "reconciled"]
    assert [each.connected for each in await frameworks_of(operator)] == [False]


async def test_a_new_stream_ends_the_old_one(channel):
    old, new = Scheduler(channel), Scheduler(channel)
    await old.send(SUBSCRIBE)
    framework_id = (await old.next("reply")).framework_id
    await new.send(pb.Call(id=1, subscribe={"framework": {"name": "raw"}, "framework_id": framework_id}))
    assert (await old.next("closed")).code == types_pb2.ERROR_CODE_REPLACED
    assert await old.stream.read() is grpc.aio.EOF
    assert (await new.next("reply")).framework_id == framework_id


async def test_a_flood_of_calls_is_answered_in_order_while_others_are_served(channel, operator):
    scheduler, count = Scheduler(channel), 50_000
    await scheduler.send(SUBSCRIBE, *(pb.Call(id=number, unsuppress={}) for number in range(2, count + 1)))
    assert len(await eventually(lambda: frameworks_of(operator))) == 1
    ids = []
    while len(ids) < count:
        ids += [event.reply.call_id for event in (await scheduler.stream.read()).events]
    assert ids == list(range(1, count + 1))


@pytest.mark.parametrize("reconciled", range(4000, 14_001, 2500))
async def test_calls_that_paused_beside_a_reconciliation_are_resumed(channel, reconciled):
    scheduler, kills = Scheduler(channel), [pb.Call(id=3, kill={"task_id": "none"})] * 12_000
    await scheduler.send(SUBSCRIBE, pb.Call(id=2, reconcile={"task_ids": ["none"] * reconciled}), *kills)
    kinds = Counter()
    while kinds.total() < 3 + reconciled + 2 * len(kills):
        kinds.update(event.WhichOneof("kind") for event in (await scheduler.stream.read()).events)
    assert kinds == {"reply": 2 + len(kills), "update": reconciled + len(kills), "reconciled": 1}


async def test_an_agent_with_many_large_tasks_can_register(channel, operator):
    size = Resources.of(cpus=0.01)
    launches = []
    for number in range(450):
        task = TaskSpec(f"t{number}", "x" * 50_000, size)
        launches.append(ReportedTask(Launch(f"t-old-{number}", "f-old-1", "f", 60, "*", task, size), []))
    stream = agent_pb2_grpc.AgentServiceStub(channel).Attach()
    for request in write_reports([Register(AgentSpec("a1", Resources.of(cpus=8)), launches)]):
        await stream.write(request)
    assert (await stream.read()).orders[0].HasField("registered")
    cluster = await operator.GetCluster(operator_pb2.GetClusterRequest())
    assert cluster.used["cpus"] == 4500


async def test_a_framework_that_stops_reading_is_dropped(master, channel, operator, monkeypatch):
    monkeypatch.setattr(streams, "_UNSENT_TO_DROP", 50)
    options = [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]
    async with open_channel(master, options=options) as own_channel:
        deaf = Scheduler(own_channel)
        await deaf.send(SUBSCRIBE)
        await deaf.next("reply")
        attributes = {f"key{number}": "x" * 250 for number in range(100)}
        agents = [await attach(channel, f"a{number}", **attributes) for number in range(120)]

        async def dropped():
            return not (await frameworks_of(operator))[0].connected

        await eventually(dropped)
        cluster = await operator.GetCluster(operator_pb2.GetClusterRequest())
        assert (cluster.offers, cluster.agents) == (0, len(agents))


async def test_large_batches_are_split_to_fit_a_default_client(channel):
    attributes = {f"key{number}": "x" * 250 for number in range(120)}
    agents = [await attach(channel, f"a{number}", **attributes) for number in range(200)]
    scheduler = Scheduler(channel)
    await scheduler.send(SUBSCRIBE)
    assert len({(await scheduler.next("offer")).agent_id for _ in agents}) == len(agents)


async def test_listings_come_in_pages_that_skip_and_repeat_nothing(channel, operator):
    agents = {f"a{number}": await attach(channel, f"a{number}") for number in range(7)}
    seen, token = [], ""
    while True:
        page = await operator.ListAgents(operator_pb2.ListAgentsRequest(page_size=3, page_token=token))
        assert len(page.agents) <= 3
        seen += [agent.spec.id for agent in page.agents]
        if not (token := page.next_page_token):
            break
        await operator.RemoveAgent(operator_pb2.RemoveAgentRequest(agent=seen[-1]))
    assert seen == list(agents)


@pytest.mark.parametrize(
    ("method", "fields", "code", "field"),
    [
        ("UpdateRoles", {"changes": [{"name": "a", "weight": 0}]}, "INVALID_ARGUMENT", "changes[0].weight"),
        ("UpdateRoles", {"changes": [{"name": "-a"}]}, "INVALID_ARGUMENT", "changes[0].name"),
        ("UpdateRoles", {"changes": [{"name": "a", "guarantee": {"scalars": {"cpus": 1}}}]}, "FAILED_PRECONDITION", ""),
        ("DrainAgent", {"agent": "é" * 100_000}, "NOT_FOUND", ""),
        ("KillTask", {"task": "t", "grace_seconds": -1}, "INVALID_ARGUMENT", "grace_seconds"),
        ("ListTasks", {"page_token": "made up"}, "INVALID_ARGUMENT", "page_token"),
        ("TeardownFramework", {"framework": ""}, "NOT_FOUND", ""),
    ],
)
async def test_operator_refusals_have_a_status_code_and_a_typed_error(operator, method, fields, code, field):
    with pytest.raises(grpc.aio.AioRpcError) as failure:
        await getattr(operator, method)(getattr(operator_pb2, f"{method}Request")(**fields))
    assert failure.value.code().name == code
    assert types_pb2.Error.FromString(failure.value.trailing_metadata()["evenhand-error-bin"]).field == field


async def test_reading_a_log_fails_when_its_agent_goes_away(channel, operator):
    agent, scheduler = await attach(channel, "a1"), Scheduler(channel)
    await scheduler.send(SUBSCRIBE)
    task = {"id": "t", "shell": "true", "resources": {"scalars": {"cpus": 1}}}
    await scheduler.send(pb.Call(accept={"offer_ids": [(await scheduler.next("offer")).id], "tasks": [task]}))
    await agent.read()
    reading = asyncio.ensure_future(operator.ReadLog(operator_pb2.ReadLogRequest(task="t", follow=True)).read())
    assert (await agent.read()).orders[0].HasField("log_query")
    agent.cancel()
    with pytest.raises(grpc.aio.AioRpcError) as failure:
        await reading
    assert failure.value.code() is grpc.StatusCode.UNAVAILABLE


def test_stopping_with_clients_connected_prints_nothing():
    program = """
import asyncio
from evenhand.client import Framework
from evenhand.local import LocalCluster

async def main():
    for _ in range(3):
        async with LocalCluster() as cluster:
            framework = await Framework("f", master=cluster.config).__aenter__()
            await anext(framework)
asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, without_cgroup_warning(done.stderr)) == (0, "")


async def test_what_the_master_drops_is_freed_without_the_garbage_collector(channel, operator):
    """A tuned master leaves old objects out of garbage collection."""

    async def come_and_go():
        agent, scheduler = await attach(channel, "a1"), Scheduler(channel)
        await operator.UpdateRoles(
            operator_pb2.UpdateRolesRequest(changes=[{"name": "a", "limit": {"scalars": {"x": 0}}}])
        )
        await scheduler.send(pb.Call(subscribe={"framework": {"name": "raw", "roles": ["a/b"]}}))
        task = {"id": "t", "shell": "true", "resources": {"scalars": {"cpus": 1}}}
        await scheduler.send(pb.Call(accept={"offer_ids": [(await scheduler.next("offer")).id], "tasks": [task]}))
        await scheduler.send(
            pb.Call(request_resources={"entries": [{"id": "e", "shape": task["resources"], "count": 1}]})
        )
        await agent.read()
        await operator.RemoveAgent(operator_pb2.RemoveAgentRequest(agent="a1", force=True))
        scheduler.stream.cancel()
        await operator.TeardownFramework(operator_pb2.TeardownFrameworkRequest(framework="raw"))
        await operator.DeleteRole(operator_pb2.DeleteRoleRequest(name="a"))

    def records():
        kinds = {
            "AgentStream",
            "SchedulerStream",
            "AgentRecord",
            "FrameworkRecord",
            "TaskRecord",
            "Entry",
            "Role",
            "Node",
        }
        return Counter(type(each).__name__ for each in gc.get_objects() if type(each).__name__ in kinds)

    gc.collect()
    gc.disable()
    try:
        before = records()
        for _ in range(20):
            await come_and_go()
        # Cancelled timers keep the latest few for a while.
        await eventually(lambda: max((records() - before).values(), default=0) < 10)
    finally:
        gc.enable()
    assert (await operator.GetCluster(operator_pb2.GetClusterRequest())).frameworks == 0
