"""Clients that have a token but no fingerprint, with their master and with servers that pose as it."""

import asyncio
import contextlib
import dataclasses

import grpc
import pytest

from evenhand.client import ClientConfig, Framework, Operator
from evenhand.master import Master
from evenhand.model import ErrorCode, EvenhandError, Principal, TokenKind
from evenhand.v1.access_pb2 import ProveMasterRequest, ProveMasterResponse
from evenhand.wire import dialing
from evenhand.wire.channels import open_channel
from evenhand.wire.dialing import dial
from evenhand.wire.rpc_errors import ERROR_METADATA_KEY
from evenhand.wire.tokens import digest_of, handle_of, new_token
from evenhand.wire.trust import trusted_authority
from tests.etcd_server import EtcdServer
from tests.impostor import impostor_at, refusing
from tests.waiting import eventually

PROVE = "/evenhand.v1.AccessService/ProveMaster"


@pytest.fixture
async def master(tmp_path):
    async with Master(tmp_path, port=0) as master:
        yield master


async def name_of(config):
    async with Operator(config) as operator:
        return (await operator.authenticate()).name


async def failure_of(call):
    with pytest.raises(EvenhandError) as failure:
        await call
    return failure.value


def garbled_refusal(data, context):
    context.set_trailing_metadata([(ERROR_METADATA_KEY, b"\xff\xff")])
    context.abort(grpc.StatusCode.UNAUTHENTICATED, "")


ANSWERS = {
    "a dismissal": refusing(ErrorCode.REMOVED),
    "a refusal": refusing(ErrorCode.UNAUTHENTICATED),
    "a garbled refusal": garbled_refusal,
    "no proof": lambda *_: b"",
    "a wrong proof": lambda *_: ProveMasterResponse(proof="é" * 64).SerializeToString(),
    "no protobuf": lambda *_: b"\xff\xff",
    "a flood": lambda *_: bytes(2**20),
    "no such call": lambda _, context: context.abort(grpc.StatusCode.UNIMPLEMENTED, ""),
}


async def test_a_token_alone_is_enough_and_a_wrong_or_missing_one_is_named(master):
    assert await name_of(ClientConfig(master.address, master.config.token)) == "admin"
    wrong = await failure_of(name_of(ClientConfig(master.address, new_token())))
    assert wrong.code is ErrorCode.UNAUTHENTICATED and "wrong or was revoked" in wrong.message
    assert "there is no token for" in (await failure_of(name_of(ClientConfig(master.address)))).message
    async with Operator(ClientConfig(master.address)) as operator:
        assert await operator.version()


@pytest.mark.parametrize("answer", ANSWERS)
async def test_whatever_an_impostor_answers_it_gets_no_token_and_is_an_outage_to_an_agent(answer):
    with impostor_at(answer=ANSWERS[answer]) as impostor:
        config = ClientConfig(impostor.address, new_token())
        assert (await failure_of(dial(config))).code is ErrorCode.UNAVAILABLE
        for call in (name_of(config), Framework("f", master=config).__aenter__()):
            assert (await failure_of(call)).code is ErrorCode.UNAUTHENTICATED
    assert impostor.challenges == 3
    assert config.token not in str(impostor.heard) and digest_of(config.token) not in str(impostor.heard)


async def test_a_server_without_tls_gets_no_call_unless_the_config_says_insecure():
    with impostor_at(tls=False) as impostor:
        config = ClientConfig(impostor.address, new_token())
        assert "with TLS" in (await failure_of(name_of(config))).message
        assert impostor.heard == []
        await failure_of(name_of(dataclasses.replace(config, insecure=True)))
        assert config.token in str(impostor.heard)


async def test_the_masters_own_proof_is_of_no_use_to_a_relay(master):
    loop, proofs = asyncio.get_running_loop(), []
    async with open_channel(master.address, await trusted_authority(master.config, master.address)) as channel:

        async def ask_the_master(data):
            proofs.append(await channel.unary_unary(PROVE)(data))
            return proofs[-1]

        def relay(data, context):
            return asyncio.run_coroutine_threadsafe(ask_the_master(data), loop).result()

        with impostor_at(answer=relay) as impostor:
            error = await failure_of(name_of(ClientConfig(impostor.address, master.config.token)))
    assert ProveMasterResponse.FromString(*proofs).proof and error.code is ErrorCode.UNAUTHENTICATED
    assert master.config.token not in str(impostor.heard)


async def test_a_challenge_is_bounded_and_costs_its_token_nothing(master):
    holder = master._running[0].current_term().engine.core.tokens.named("admin")
    async with await dial(master.config) as connection:
        prove = connection.channel.unary_unary(PROVE)
        handle = handle_of(digest_of(master.config.token))
        assert await prove(ProveMasterRequest(handle=handle, nonce="n").SerializeToString())
        for data in (ProveMasterRequest(handle=handle, nonce="n" * 2000).SerializeToString(), b"\xff"):
            assert await prove(data).code() is grpc.StatusCode.INVALID_ARGUMENT
    assert holder._paid_until == 0


async def test_once_proved_the_ca_is_pinned_through_reconnections(tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        master = await stack.enter_async_context(Master(tmp_path, port=0))
        admin = await stack.enter_async_context(Operator(master.config))
        config = ClientConfig(master.address, await admin.create_token(Principal("second", TokenKind.ADMIN)))
        framework = await stack.enter_async_context(Framework("f", master=config))
        connection = await stack.enter_async_context(await dial(config))
        ask = connection.channel.unary_unary("/evenhand.v1.OperatorService/GetCluster")
        await ask(b"", metadata=connection.metadata)

        await master.stop()
        with impostor_at(master.address) as impostor:
            # gRPC connects again by itself, for as long as the call waits.
            waiting = ask(b"", metadata=connection.metadata, wait_for_ready=True, timeout=1)
            assert await waiting.code() is grpc.StatusCode.DEADLINE_EXCEEDED
            assert (await failure_of(name_of(config))).code is ErrorCode.UNAVAILABLE
        assert impostor.heard == [] and not framework.connected

        await master.start()
        await eventually(lambda: framework.connected)
        await admin.revoke_token("second")
        assert "unknown to this cluster, or was revoked" in (await failure_of(name_of(config))).message


async def test_the_leader_is_found_past_an_impostor_and_a_standby_and_stays_trusted(tmp_path, monkeypatch):
    with EtcdServer() as etcd, impostor_at() as impostor:
        async with (
            Master(tmp_path / "a", store=etcd.url(), port=0) as leader,
            Master(tmp_path / "b", store=etcd.url(), port=0) as standby,
        ):
            masters, token = f"{impostor.address},{standby.address},{leader.address}", leader.config.token
            assert (await failure_of(dial(ClientConfig(standby.address, token)))).code is ErrorCode.NOT_LEADER
            with monkeypatch.context() as patch:
                patch.setattr(dialing, "_ELECTION_SECONDS", 2)
                assert "wrong or was revoked" in (await failure_of(name_of(ClientConfig(masters, new_token())))).message
            assert await name_of(ClientConfig(masters, token)) == "admin"

            unproved = ClientConfig(masters, leader.agent_config.token)
            await leader.stop()
            assert await name_of(unproved) == "agent"
    assert impostor.challenges and "eh1_" not in str(impostor.heard)
