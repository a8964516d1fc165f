"""Keeps a stream to the master open for a session, and carries its calls and events."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grpc

from evenhand.client.operator import Operator
from evenhand.client.session import Session, Ticket
from evenhand.model import ErrorCode, EvenhandError, calls
from evenhand.model.errors import invalid
from evenhand.model.events import Reconciled, Reply
from evenhand.v1.scheduler_pb2 import ScheduleRequest, ScheduleResponse
from evenhand.v1.scheduler_pb2_grpc import SchedulerServiceStub
from evenhand.wire.backoff import delays
from evenhand.wire.channels import MAX_MESSAGE_BYTES
from evenhand.wire.config import ClientConfig
from evenhand.wire.dialing import dial
from evenhand.wire.rpc_errors import read_status
from evenhand.wire.scheduler import read_events, write_calls

_SUBSCRIBE_SECONDS = 10.0
_LONGEST_POLL_SECONDS = 30.0


class Link:
    def __init__(self, config: ClientConfig, session: Session) -> None:
        self._config = config
        self._address = config.master
        self._session = session
        self._callers: dict[Ticket, asyncio.Future[None]] = {}
        self._changed = asyncio.Event()
        self._sendable = asyncio.Event()
        self._unsettled = asyncio.Event()
        self._task = asyncio.create_task(self._stay_connected(), name="evenhand framework link")

    async def close(self) -> None:
        self._session.end()
        self.catch_up()
        self._task.cancel()
        await asyncio.wait([self._task])

    async def result(self, ticket: Ticket) -> Any:
        answered = self._callers[ticket] = asyncio.get_running_loop().create_future()
        self.catch_up()
        await answered
        if ticket.error is not None:
            raise ticket.error
        return ticket.result

    async def until(self, condition: Callable[[], object]) -> None:
        """Waits for the condition to hold, or for the session to end."""
        while not self._session.ended and not condition():
            self._changed.clear()
            await self._changed.wait()

    def catch_up(self) -> None:
        """Acts on whatever the session has produced."""
        for ticket in self._session.take_finished():
            caller = self._callers.pop(ticket, None)
            if caller is not None and not caller.done():
                caller.set_result(None)
        self.send_soon()
        self._changed.set()

    def abandon(self, task_id: str) -> None:
        self._session.abandon(task_id)
        self._unsettled.set()
        self.catch_up()

    def send_soon(self) -> None:
        if self._session.has_outgoing:
            self._sendable.set()

    async def _stay_connected(self) -> None:
        session = self._session
        pauses: Iterator[float] | None = None
        try:
            while not session.ended:
                try:
                    await self._use_one_stream()
                except EvenhandError as error:
                    if session.connected:
                        pauses = delays()
                    if pauses is None:
                        session.end(error)
                    else:
                        session.stream_lost()
                        self.catch_up()
                        await asyncio.sleep(next(pauses))
        except Exception as fault:
            failure = EvenhandError(ErrorCode.INTERNAL, f"the connection to the master failed: {fault!r}")
            failure.__cause__ = fault
            session.end(failure)
        finally:
            session.end()
            self.catch_up()

    async def _use_one_stream(self) -> None:
        """Returns when the session has ended, and raises EvenhandError if the stream ends first."""
        # A new channel each time, so that gRPC's own back-off does not add to ours.
        async with await dial(self._config) as connection:
            stream = SchedulerServiceStub(connection.channel).Schedule(metadata=connection.metadata)
            self._session.stream_opened()
            self.send_soon()
            helpers = [asyncio.create_task(self._send(stream)), asyncio.create_task(self._settle_missing_tasks())]
            try:
                await self._receive(stream)
            except grpc.aio.AioRpcError as failure:
                raise self._failure(failure) from None
            except TimeoutError:
                raise self._unreachable() from None
            finally:
                for helper in helpers:
                    helper.cancel()
                await asyncio.wait(helpers)

    async def _receive(self, stream: "grpc.aio.StreamStreamCall[ScheduleRequest, ScheduleResponse]") -> None:
        async with asyncio.timeout(_SUBSCRIBE_SECONDS) as deadline:
            async for response in stream:
                for event in read_events(response):
                    self._session.receive(event)
                    if isinstance(event, Reconciled):
                        self._unsettled.set()
                self.catch_up()
                if self._session.ended:
                    return
                if self._session.connected:
                    deadline.reschedule(None)
        raise self._unreachable()

    async def _send(self, stream: "grpc.aio.StreamStreamCall[ScheduleRequest, ScheduleResponse]") -> None:
        # Whatever breaks the stream also reaches the receiver, which reports it.
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                await self._sendable.wait()
                self._sendable.clear()
                for batch in self._batches(self._session.take_outgoing()):
                    await stream.write(batch)

    def _batches(self, numbered: Sequence[tuple[int, calls.Call]]) -> Iterator[ScheduleRequest]:
        """One message if it can be; otherwise halves, until a call that cannot be sent is alone and is refused."""
        if not numbered:
            return
        try:
            batch = write_calls(numbered)
            size = batch.ByteSize()
        except (TypeError, ValueError, AttributeError, OverflowError) as error:
            fault = str(error)
        else:
            if size <= MAX_MESSAGE_BYTES:
                yield batch
                return
            fault = f"it takes {size} bytes, and the maximum is {MAX_MESSAGE_BYTES}"
        if len(numbered) == 1:
            self._session.receive(Reply(numbered[0][0], invalid("", f"the call cannot be sent: {fault}")))
            self.catch_up()
        else:
            yield from self._batches(numbered[: len(numbered) // 2])
            yield from self._batches(numbered[len(numbered) // 2 :])

    async def _settle_missing_tasks(self) -> None:
        """UNKNOWN means that a task does not exist only if its agent is connected, so this asks which are."""
        while True:
            await self._unsettled.wait()
            self._unsettled.clear()
            pauses = delays(_LONGEST_POLL_SECONDS)
            while self._session.has_missing_tasks() or self._session.abandoned_tasks():
                with contextlib.suppress(EvenhandError):
                    async with Operator(self._config) as operator:
                        connected = {agent.spec.id for agent in await operator.list_agents() if agent.connected}
                        self._session.agents_connected(connected)
                        self.send_soon()
                        await self._kill_abandoned(operator, connected)
                await asyncio.sleep(next(pauses))

    async def _kill_abandoned(self, operator: Operator, connected: set[str]) -> None:
        """By launch id, which KILL does not take: the task id may belong to another launch by now."""
        session = self._session
        if abandoned := [task for task in session.abandoned_tasks() if task.agent_id in connected]:
            live = [task.update for task in await operator.list_tasks(framework=session.framework_id)]
            for launch_id in session.launches_to_kill(abandoned, live):
                await operator.kill_task(launch_id)

    def _failure(self, failure: grpc.aio.AioRpcError) -> EvenhandError:
        error = read_status(failure, self._address)
        if error.code in (ErrorCode.REPLACED, ErrorCode.REMOVED):
            self._session.end(error)
        return error

    def _unreachable(self) -> EvenhandError:
        return EvenhandError(ErrorCode.UNAVAILABLE, f"no master answers at {self._address}")
