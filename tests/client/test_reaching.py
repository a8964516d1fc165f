"""Clients over TLS, and with several masters."""

import asyncio
import contextlib
import dataclasses

import grpc
import pytest

from evenhand.client import ClientConfig, ConnectionChanged, Framework, Operator, leader
from evenhand.master import Master
from evenhand.model import ErrorCode, EvenhandError, Resources, TaskSpec, TaskState, TaskUpdate
from evenhand.wire.rpc_errors import write_status
from tests.client.rig import events_until, running_agent, two_masters, wait_for_file


async def test_tls_needs_the_right_fingerprint(tmp_path):
    master = Master(tmp_path / "master", host="127.0.0.1", port=0, tls=True)
    await master.start()
    try:
        async with Framework("f", master=master.config), Operator(master.config) as operator:
            assert len(await operator.list_frameworks()) == 1
        wrong = dataclasses.replace(master.config, ca_fingerprint="sha256:" + "0" * 64)
        async with Operator(wrong) as operator, contextlib.AsyncExitStack() as stack:
            for call in (operator.cluster(), stack.enter_async_context(Framework("f", master=wrong))):
                with pytest.raises(EvenhandError, match="check the address and the fingerprint") as refusal:
                    await call
                assert refusal.value.code is ErrorCode.UNAUTHENTICATED
    finally:
        await master.stop()


async def test_a_first_subscription_asks_again_if_grpc_garbled_the_refusal():
    garbled, refusal = [(grpc.StatusCode.INTERNAL, "from Core")], EvenhandError(ErrorCode.FORBIDDEN, "the cause")

    async def refuse(requests, context):
        await context.abort(*(garbled.pop() if garbled else write_status(refusal)))

    server, handlers = grpc.aio.server(), {"Schedule": grpc.stream_stream_rpc_method_handler(refuse)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("evenhand.v1.SchedulerService", handlers)])
    config = ClientConfig(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}", insecure=True)
    await server.start()
    try:
        with pytest.raises(EvenhandError, match="the cause"):
            async with Framework("f", master=config):
                pass
    finally:
        await server.stop(None)


async def test_clients_follow_the_leader(tmp_path):
    async with (
        two_masters(tmp_path) as pair,
        running_agent(pair.agent_config, tmp_path / "agent"),
        Framework("f", master=pair.config) as framework,
        Operator(pair.config) as operator,
    ):
        task = TaskSpec("t", wait_for_file(tmp_path / "go"), Resources.of(cpus=1, mem=64))
        await framework.accept(await anext(framework), [task])
        await framework.suppress()
        await events_until(framework, lambda event: isinstance(event, TaskUpdate))
        await operator.set_role("eng", weight=2)
        await pair.stop_leader()
        assert "eng" in [role.name for role in await operator.list_roles()]
        (tmp_path / "go").touch()
        seen = await events_until(framework, lambda event: isinstance(event, TaskUpdate) and event.state.is_terminal)
        assert ConnectionChanged(True) in seen
        assert seen[-1].state is TaskState.FINISHED


async def test_a_lone_standby_is_asked_again_for_a_while(tmp_path, monkeypatch):
    async with two_masters(tmp_path) as pair, contextlib.AsyncExitStack() as stack:
        config = dataclasses.replace(pair.config, master=pair.standby.address)
        operator = await stack.enter_async_context(Operator(config))

        def calls():
            return operator.set_role("eng", weight=2), stack.enter_async_context(Framework("f", master=config))

        monkeypatch.setattr(leader, "_RETRY_SECONDS", 0.1)
        refusals = await asyncio.gather(*calls(), return_exceptions=True)
        assert [refusal.code for refusal in refusals] == [ErrorCode.NOT_LEADER] * 2
        monkeypatch.setattr(leader, "_RETRY_SECONDS", 30)
        updated, framework, _ = await asyncio.gather(*calls(), pair.stop_leader())
        assert (updated.changed, framework.connected) == (("eng",), True)
