"""The Operator service."""

import functools
import importlib.metadata
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, cast

import grpc
from google.protobuf import message_factory

from evenhand.master.agent_service import LOG_CHUNK_BYTES, AgentStream
from evenhand.master.engine import Engine
from evenhand.master.paging import Pager
from evenhand.model.errors import ErrorCode, EvenhandError
from evenhand.model.status import TaskStatus
from evenhand.v1 import operator_pb2 as pb
from evenhand.wire import operator as wire
from evenhand.wire.fields import read_list
from evenhand.wire.rpc_errors import write_status
from evenhand.wire.values import LOG_STREAMS

_FOLLOW_WAIT_SECONDS = 10.0


class OperatorService:
    """Each method is named as its RPC is, and raises EvenhandError to refuse."""

    def __init__(self, engine: Engine) -> None:
        self._call = engine.call
        self._core = engine.core
        self._views = engine.core.views
        self._operations = engine.core.operations
        self._pager = Pager(engine)

    def handlers(self) -> "dict[str, grpc.RpcMethodHandler[Any, Any]]":
        handlers = {}
        for rpc in pb.DESCRIPTOR.services_by_name["OperatorService"].methods:
            parse = message_factory.GetMessageClass(rpc.input_type).FromString
            write = message_factory.GetMessageClass(rpc.output_type).SerializeToString
            method = getattr(self, rpc.name)
            handlers[rpc.name] = (
                grpc.unary_stream_rpc_method_handler(_streaming(method), parse, write)
                if rpc.server_streaming
                else grpc.unary_unary_rpc_method_handler(_unary(method), parse, write)
            )
        return handlers

    async def GetCluster(self, request: pb.GetClusterRequest) -> pb.GetClusterResponse:
        return wire.write_cluster(await self._call(lambda: self._views.cluster(_version())))

    async def ListRoles(self, request: pb.ListRolesRequest) -> pb.ListRolesResponse:
        roles, token = await self._pager.page(
            request.page_size, request.page_token, self._core.cluster.allocator.roles, wire.write_role
        )
        return pb.ListRolesResponse(roles=roles, next_page_token=token)

    async def UpdateRoles(self, request: pb.UpdateRolesRequest) -> pb.UpdateRolesResponse:
        changes = read_list("changes", wire.read_role_change, request.changes)
        changed, rescinded = await self._call(
            lambda: self._operations.update_roles(changes, replace_all=request.replace_all, force=request.force)
        )
        return pb.UpdateRolesResponse(changed=changed, rescinded_offers=rescinded)

    async def DeleteRole(self, request: pb.DeleteRoleRequest) -> pb.DeleteRoleResponse:
        await self._call(lambda: self._operations.delete_role(request.name))
        return pb.DeleteRoleResponse()

    async def ListAgents(self, request: pb.ListAgentsRequest) -> pb.ListAgentsResponse:
        agents, token = await self._pager.page(
            request.page_size, request.page_token, self._views.agents, wire.write_agent
        )
        return pb.ListAgentsResponse(agents=agents, next_page_token=token)

    async def DrainAgent(self, request: pb.DrainAgentRequest) -> pb.DrainAgentResponse:
        seconds = request.deadline_seconds if request.HasField("deadline_seconds") else None
        agent = await self._call(lambda: self._operations.drain_agent(request.agent, seconds))
        return pb.DrainAgentResponse(agent=wire.write_agent(agent))

    async def ActivateAgent(self, request: pb.ActivateAgentRequest) -> pb.ActivateAgentResponse:
        agent = await self._call(lambda: self._operations.activate_agent(request.agent))
        return pb.ActivateAgentResponse(agent=wire.write_agent(agent))

    async def RemoveAgent(self, request: pb.RemoveAgentRequest) -> pb.RemoveAgentResponse:
        await self._call(lambda: self._operations.remove_agent(request.agent, force=request.force))
        return pb.RemoveAgentResponse()

    async def ListFrameworks(self, request: pb.ListFrameworksRequest) -> pb.ListFrameworksResponse:
        frameworks, token = await self._pager.page(
            request.page_size, request.page_token, self._views.frameworks, wire.write_framework
        )
        return pb.ListFrameworksResponse(frameworks=frameworks, next_page_token=token)

    async def TeardownFramework(self, request: pb.TeardownFrameworkRequest) -> pb.TeardownFrameworkResponse:
        await self._call(lambda: self._operations.teardown_framework(request.framework))
        return pb.TeardownFrameworkResponse()

    async def ListTasks(self, request: pb.ListTasksRequest) -> pb.ListTasksResponse:
        start = functools.partial(
            self._views.tasks, request.framework, request.role, request.agent, request.include_ended
        )
        tasks, token = await self._pager.page(request.page_size, request.page_token, start, wire.write_task)
        return pb.ListTasksResponse(tasks=tasks, next_page_token=token)

    async def KillTask(self, request: pb.KillTaskRequest) -> pb.KillTaskResponse:
        seconds = request.grace_seconds if request.HasField("grace_seconds") else None
        task = await self._call(lambda: self._operations.kill_task(request.task, seconds))
        return pb.KillTaskResponse(task=wire.write_task(task))

    async def ListOffers(self, request: pb.ListOffersRequest) -> pb.ListOffersResponse:
        offers, token = await self._pager.page(
            request.page_size, request.page_token, self._views.offers, wire.write_offer
        )
        return pb.ListOffersResponse(offers=offers, next_page_token=token)

    async def ReadLog(self, request: pb.ReadLogRequest) -> AsyncIterator[pb.ReadLogResponse]:
        """Asks the agent for a chunk only when the last one is sent, so a slow reader buffers nothing here."""
        task = await self._call(lambda: self._views.find_task(request.task))
        output, offset = LOG_STREAMS.member("stream", request.stream), request.offset
        wait_seconds = _FOLLOW_WAIT_SECONDS if request.follow else 0.0
        while True:
            chunk = await self._stream_of(task).read_log(task.update.launch_id, output, offset, wait_seconds)
            if chunk.data:
                yield pb.ReadLogResponse(data=chunk.data, offset=chunk.offset)
            if chunk.complete or (not request.follow and len(chunk.data) < LOG_CHUNK_BYTES):
                return
            offset = chunk.offset + len(chunk.data)

    def _stream_of(self, task: TaskStatus) -> AgentStream:
        agent_id = task.update.agent_id
        agent = self._core.cluster.agents.get(agent_id)
        if agent is None:
            raise EvenhandError(ErrorCode.NOT_FOUND, f"agent {agent_id}, which has the task's output, has left")
        if agent.link is None:
            raise EvenhandError(ErrorCode.UNAVAILABLE, f"agent {agent_id}, which has the task's output, is away")
        return cast(AgentStream, agent.link.peer)


def _unary(method: Callable[[Any], Awaitable[Any]]) -> Callable[..., Any]:
    async def handle(request: Any, context: grpc.aio.ServicerContext[Any, Any]) -> Any:
        try:
            return await method(request)
        except EvenhandError as error:
            await context.abort(*write_status(error))

    return handle


def _streaming(method: Callable[[Any], AsyncIterator[Any]]) -> Callable[..., Any]:
    async def handle(request: Any, context: grpc.aio.ServicerContext[Any, Any]) -> AsyncIterator[Any]:
        try:
            async for response in method(request):
                yield response
        except EvenhandError as error:
            await context.abort(*write_status(error))

    return handle


@functools.cache
def _version() -> str:
    return importlib.metadata.version("evenhand")
