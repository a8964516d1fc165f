"""The operator client."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import grpc

from evenhand.client.config import find_master
from evenhand.model import (
    AgentStatus,
    ClusterStatus,
    ErrorCode,
    EvenhandError,
    FrameworkStatus,
    LogStream,
    OfferStatus,
    RoleChange,
    RoleStatus,
    TaskStatus,
    parse_amounts,
)
from evenhand.model.errors import invalid, quoted
from evenhand.v1 import operator_pb2 as pb
from evenhand.v1.operator_pb2_grpc import OperatorServiceStub
from evenhand.wire import operator as wire
from evenhand.wire.backoff import delays
from evenhand.wire.channels import open_channel
from evenhand.wire.rpc_errors import read_status
from evenhand.wire.values import LOG_STREAMS

if TYPE_CHECKING:
    from evenhand.v1.operator_pb2_grpc import OperatorServiceAsyncStub

_DEADLINE_SECONDS = 20.0
_FOLLOW_PATIENCE_SECONDS = 60.0
_LAUNCH_ID = re.compile(r"t-[0-9a-f]{8}-[0-9]+")


@dataclass(frozen=True, slots=True)
class RolesUpdated:
    """The roles whose settings now differ, and how many offers that took back."""

    changed: Sequence[str]
    rescinded_offers: int


class Operator:
    """Reads and changes a cluster, inside `async with`. Every failure is an EvenhandError.

    `master` is HOST:PORT, by default the one in the client configuration. Agents are named by id or hostname,
    frameworks by id or name, and tasks by launch id or task id.
    """

    def __init__(self, master: str | None = None) -> None:
        self._address = find_master(master)
        self._open_stub: OperatorServiceAsyncStub | None = None

    async def __aenter__(self) -> Self:
        self._channel = open_channel(self._address)
        self._open_stub = OperatorServiceStub(self._channel)
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._open_stub = None
        await self._channel.close()

    async def cluster(self) -> ClusterStatus:
        return wire.read_cluster(await self._call(self._stub.GetCluster, pb.GetClusterRequest))

    async def list_roles(self) -> list[RoleStatus]:
        """Parents come before their children."""
        pages = self._pages(self._stub.ListRoles, pb.ListRolesRequest)
        return [wire.read_role(role) async for page in pages for role in page.roles]

    async def update_roles(
        self, changes: Sequence[RoleChange], *, replace_all: bool = False, force: bool = False
    ) -> RolesUpdated:
        """All or nothing. With `replace_all`, every setting that is not in `changes` returns to its default."""
        messages = [wire.write_role_change(change) for change in changes]
        reply = await self._call(
            self._stub.UpdateRoles, pb.UpdateRolesRequest, changes=messages, replace_all=replace_all, force=force
        )
        return RolesUpdated(tuple(reply.changed), reply.rescinded_offers)

    async def set_role(
        self,
        name: str,
        *,
        weight: float | None = None,
        limit: str | Mapping[str, int] | None = None,
        guarantee: str | Mapping[str, int] | None = None,
        force: bool = False,
    ) -> RolesUpdated:
        """Amounts are text, as in "cpus:8;mem:16Gi", or thousandths by name. None keeps a setting; "" lifts it."""
        change = RoleChange(name, weight, _amounts("guarantee", guarantee), _amounts("limit", limit))
        return await self.update_roles([change], force=force)

    async def delete_role(self, name: str) -> None:
        await self._call(self._stub.DeleteRole, pb.DeleteRoleRequest, name=name)

    async def list_agents(self) -> list[AgentStatus]:
        pages = self._pages(self._stub.ListAgents, pb.ListAgentsRequest)
        return [wire.read_agent(agent) async for page in pages for agent in page.agents]

    async def drain_agent(self, agent: str, *, deadline_seconds: float | None = None) -> AgentStatus:
        """Stops the agent's offers, and kills what still runs at the deadline (by default after 600 s)."""
        reply = await self._call(
            self._stub.DrainAgent, pb.DrainAgentRequest, agent=agent, deadline_seconds=deadline_seconds
        )
        return wire.read_agent(reply.agent)

    async def activate_agent(self, agent: str) -> AgentStatus:
        reply = await self._call(self._stub.ActivateAgent, pb.ActivateAgentRequest, agent=agent)
        return wire.read_agent(reply.agent)

    async def remove_agent(self, agent: str, *, force: bool = False) -> None:
        """Refused while the agent has live tasks, unless forced."""
        await self._call(self._stub.RemoveAgent, pb.RemoveAgentRequest, agent=agent, force=force)

    async def list_frameworks(self) -> list[FrameworkStatus]:
        pages = self._pages(self._stub.ListFrameworks, pb.ListFrameworksRequest)
        return [wire.read_framework(framework) async for page in pages for framework in page.frameworks]

    async def teardown_framework(self, framework: str) -> None:
        await self._call(self._stub.TeardownFramework, pb.TeardownFrameworkRequest, framework=framework)

    async def list_tasks(
        self, *, framework: str = "", role: str = "", agent: str = "", include_ended: bool = False
    ) -> list[TaskStatus]:
        selection = {"framework": framework, "role": role, "agent": agent, "include_ended": include_ended}
        pages = self._pages(self._stub.ListTasks, pb.ListTasksRequest, **selection)
        return [wire.read_task(task) async for page in pages for task in page.tasks]

    async def kill_task(self, task: str, *, grace_seconds: float | None = None) -> TaskStatus:
        """Returns once the kill is under way."""
        reply = await self._call(self._stub.KillTask, pb.KillTaskRequest, task=task, grace_seconds=grace_seconds)
        return wire.read_task(reply.task)

    async def list_offers(self) -> list[OfferStatus]:
        pages = self._pages(self._stub.ListOffers, pb.ListOffersRequest)
        return [wire.read_offer(offer) async for page in pages for offer in page.offers]

    async def read_log(
        self,
        task: str,
        *,
        stream: LogStream = LogStream.STDOUT,
        offset: int = 0,
        follow: bool = False,
        wait_while: Callable[[], bool] | None = None,
    ) -> AsyncGenerator[bytes, None]:
        """A task's output from `offset`, which counts back from the end if negative.

        With `follow` it goes on until the task has ended. Once under way, it then waits up to a minute for a
        master or agent that is away, and resumes where it was. With `wait_while` it waits from the start, and
        the minute begins only when that returns false.
        """
        if not isinstance(stream, LogStream):
            raise invalid("stream", f"must be LogStream.STDOUT or LogStream.STDERR, not {quoted(stream)}")
        request = _request(pb.ReadLogRequest, task=task, stream=LOG_STREAMS.number(stream), offset=offset)
        if follow and not _LAUNCH_ID.fullmatch(request.task):
            request.task = await self._launch_of(request.task)
        under_way = wait_while is not None
        outage: _Outage | None = None
        while True:
            try:
                async with contextlib.aclosing(self._log_pieces(request)) as pieces:
                    async for data in pieces:
                        under_way, outage = True, None
                        yield data
            except EvenhandError as error:
                outage = outage or _Outage(wait_while)
                if not (follow and under_way and await outage.waited_out(error)):
                    raise
                request.follow = False
                continue
            if request.follow or not follow:
                return
            # Each follow comes after a plain read, whose end shows that even a silent task can be reached.
            under_way, outage = True, None
            request.follow = True
            request.offset = max(request.offset, 0)

    @property
    def _stub(self) -> "OperatorServiceAsyncStub":
        if self._open_stub is None:
            raise invalid("", "use an Operator inside `async with`")
        return self._open_stub

    async def _launch_of(self, name: str) -> str:
        """A task id may pass to another launch between two reads. Refusing an unclear name is left to the master."""
        tasks = await self.list_tasks(include_ended=True)
        if any(task.update.launch_id == name for task in tasks):
            return name
        named = [task for task in tasks if task.update.task_id == name]
        live = [task for task in named if not task.update.state.is_terminal]
        latest = {task.framework_id: task.update.launch_id for task in live or named}
        return latest.popitem()[1] if len(latest) == 1 else name

    async def _log_pieces(self, request: pb.ReadLogRequest) -> AsyncGenerator[bytes, None]:
        """Moves the request's offset along, so that sending it again resumes."""
        call = self._stub.ReadLog(request)
        replies = aiter(call)
        try:
            while True:
                async with asyncio.timeout(None if request.follow else _DEADLINE_SECONDS):
                    reply = await anext(replies, None)
                if reply is None:
                    return
                request.offset = reply.offset + len(reply.data)
                if reply.data:
                    yield reply.data
        except grpc.aio.AioRpcError as failure:
            raise read_status(failure, self._address) from None
        except TimeoutError:
            raise EvenhandError(ErrorCode.UNAVAILABLE, f"no output came from the master at {self._address}") from None
        finally:
            call.cancel()

    async def _call(self, method: Callable[..., Any], request_type: Callable[..., object], **fields: object) -> Any:
        try:
            return await method(_request(request_type, **fields), timeout=_DEADLINE_SECONDS)
        except grpc.aio.AioRpcError as failure:
            raise read_status(failure, self._address) from None

    async def _pages(
        self, method: Callable[..., Any], request_type: Callable[..., object], **fields: object
    ) -> AsyncIterator[Any]:
        token = ""
        while True:
            page = await self._call(method, request_type, page_token=token, **fields)
            yield page
            if not (token := page.next_page_token):
                return


class _Outage:
    def __init__(self, wait_while: Callable[[], bool] | None) -> None:
        self._wait_while = wait_while
        self._give_up_at = time.monotonic() + _FOLLOW_PATIENCE_SECONDS
        self._delays = delays()

    async def waited_out(self, error: EvenhandError) -> bool:
        """Pauses before another attempt, if one is worth making."""
        if self._wait_while and self._wait_while():
            self._give_up_at = time.monotonic() + _FOLLOW_PATIENCE_SECONDS
        elif time.monotonic() > self._give_up_at:
            return False
        # A restarted master does not know a task until its agent is back.
        if error.code not in (ErrorCode.UNAVAILABLE, ErrorCode.OVERLOADED, ErrorCode.NOT_FOUND):
            return False
        await asyncio.sleep(next(self._delays))
        return True


def _request(request_type: Callable[..., Any], **fields: object) -> Any:
    request = request_type()
    for name, value in fields.items():
        try:
            request.MergeFrom(request_type(**{name: value}))
        except (TypeError, ValueError, OverflowError) as error:
            raise invalid(name, f"cannot be sent: {error}") from None
    return request


def _amounts(field: str, amounts: str | Mapping[str, int] | None) -> Mapping[str, int] | None:
    try:
        return parse_amounts(amounts) if isinstance(amounts, str) else amounts
    except EvenhandError as error:
        raise error.within(field) from None
