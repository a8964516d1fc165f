"""The calls of the Access service that take a token."""

from typing import Any

from evenhand.client.leader import DEADLINE_SECONDS, Leader
from evenhand.model import AgentSpec
from evenhand.v1 import access_pb2 as pb
from evenhand.v1.access_pb2_grpc import AccessServiceStub
from evenhand.wire.config import ClientConfig
from evenhand.wire.dialing import Connection
from evenhand.wire.values import codec


async def create_sign_in_link(config: ClientConfig) -> str:
    return str((await _call(config, "CreateSignInLink", pb.CreateSignInLinkRequest())).url)


async def recall_agent(config: ClientConfig, agent_id: str, key: str) -> AgentSpec:
    """What the agent last registered with."""
    return codec.read(
        AgentSpec, (await _call(config, "RecallAgent", pb.RecallAgentRequest(agent_id=agent_id, key=key))).agent
    )


async def _call(config: ClientConfig, method: str, request: object) -> Any:
    def send(connection: Connection) -> Any:
        call = getattr(AccessServiceStub(connection.channel), method)
        return call(request, timeout=DEADLINE_SECONDS, metadata=connection.metadata)

    leader = Leader(config)
    try:
        return await leader.call(send, repeatable=True)
    finally:
        await leader.close()
