"""`Framework`, the client with which a scheduler asks for resources and launches tasks."""

import asyncio
import contextlib
import dataclasses
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, TypeVar

from evenhand.client.config import find_config
from evenhand.client.framework_stream import FrameworkStream
from evenhand.client.session import Event, RoleCall, Session, TrackedCall
from evenhand.model import (
    Demand,
    DemandStatus,
    Endpoint,
    EvenhandError,
    FrameworkSpec,
    LaunchResult,
    Offer,
    Resources,
    TaskSpec,
    TaskUpdate,
    calls,
)
from evenhand.model.checks import check_name, check_seconds
from evenhand.model.errors import invalid, quoted
from evenhand.model.frameworks import DEFAULT_FAILOVER_SECONDS
from evenhand.model.roles import DEFAULT_ROLE
from evenhand.wire.backoff import delays
from evenhand.wire.config import ClientConfig

_LEAVE_SECONDS = 3.0

_Item = TypeVar("_Item")


class Framework:
    """A framework's subscription: enter it with `async with`, and read its events with `async for`.

    One that calls `request` before it reads its first event is offered only what it asks for; any other gets
    classic offers. Leaving tears the framework down and kills its tasks. With `keep_tasks` they run on for
    `failover_seconds`, within which another process can take over by passing this one's `id` as `framework_id`.
    If that also passes the last update that was recorded of each task as `known_tasks`, it is told for certain what
    became of them, even of those that the master no longer knows. `endpoint` publishes a gRPC service of its
    own, for `Operator.find_service`. With `ends_with_token`, revoking or replacing its token tears it down.

    A call returns when the master has answered, and raises EvenhandError if it was refused. While the master is
    away, `accept`, `replace` and `decline` return at once and the other calls wait. Cancelling a call does not
    withdraw it.
    """

    def __init__(
        self,
        name: str,
        *,
        roles: Iterable[str] = (DEFAULT_ROLE,),
        master: str | ClientConfig | None = None,
        failover_seconds: float = DEFAULT_FAILOVER_SECONDS,
        framework_id: str | None = None,
        known_tasks: Iterable[TaskUpdate] = (),
        min_offer: Iterable[Resources] | None = None,
        keep_tasks: bool = False,
        endpoint: Endpoint | None = None,
        ends_with_token: bool = False,
    ) -> None:
        roles = _listed("roles", roles, str)
        spec = FrameworkSpec(name, roles, failover_seconds, _minimum(min_offer), endpoint, ends_with_token)
        if framework_id:
            check_name("framework_id", framework_id)
        self._config = find_config(master)
        self._session = Session(spec, framework_id or "", secrets.token_hex(16), time.time)
        for index, last in enumerate(_listed("known_tasks", known_tasks, TaskUpdate)):
            if not framework_id:
                raise invalid("known_tasks", "are a predecessor's, so they need its framework_id")
            check_name(f"known_tasks[{index}].task_id", last.task_id)
            if not last.state.is_terminal:
                check_name(f"known_tasks[{index}].agent_id", last.agent_id)
            self._session.inherit(last)
        self._keep_tasks = keep_tasks
        self._open_stream: FrameworkStream | None = None

    @property
    def id(self) -> str:
        """The framework's id, which the master gives it on entering."""
        return self._session.framework_id

    @property
    def connected(self) -> bool:
        return self._session.connected

    async def __aenter__(self) -> Self:
        if self._open_stream is not None:
            raise invalid("", "a Framework can be entered only once")
        stream = self._open_stream = FrameworkStream(self._config, self._session)
        try:
            await stream.until(lambda: self._session.connected)
            self._session.check_open()
        except BaseException:
            await stream.close()
            raise
        return self

    async def __aexit__(self, exception_type: type[BaseException] | None, *details: object) -> None:
        session, stream = self._session, self._stream
        try:
            if session.ended:
                return
            if exception_type is None:
                session.mark_handled()
            stream.send_soon()
            # A master that does not hear of it removes the framework at its failover timeout.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LEAVE_SECONDS):
                    await (stream.until(lambda: session.all_answered) if self._keep_tasks else self._retry_teardown())
        finally:
            await stream.close()

    async def _retry_teardown(self) -> None:
        """Asks until the master agrees, since it may be too busy or unable to store it."""
        pauses = delays()
        while not self._session.ended:
            try:
                await self._stream.result(self._session.teardown())
            except EvenhandError:
                await asyncio.sleep(0 if self._session.ended else next(pauses))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        """Acknowledges the previous event. Safe to cancel. Ends after a teardown, and raises if removed or replaced."""
        session, stream = self._session, self._stream
        event: Event | None = None

        def take_event() -> bool:
            nonlocal event
            event = session.next_event()
            stream.send_soon()
            return event is not None

        await stream.until(take_event)
        if event is None:
            raise session.error or StopAsyncIteration
        return event

    def defer(self, update: TaskUpdate) -> None:
        """Puts off acknowledging this update, and later ones of its launch, for work that outlasts the loop's body."""
        self._session.hold(update.launch_id)

    def acknowledge(self, update: TaskUpdate) -> None:
        """Undoes `defer` for the update's launch, so that the updates read so far are acknowledged."""
        self._session.release(update.launch_id)
        self._stream.send_soon()

    async def request(self, entries: Iterable[Demand], *, role: str | None = None) -> list[DemandStatus]:
        """Replaces the demand in a role, which may be left out if there is only one, and unsuppresses it."""
        demand = _listed("entries", entries, Demand)
        return list(await self._call(lambda: self._session.request(role, demand)))

    async def accept(
        self, offers: Offer | Iterable[Offer], tasks: Iterable[TaskSpec], *, refuse_seconds: float | None = None
    ) -> list[LaunchResult]:
        """Launches tasks from one or more offers of one agent and role, and returns the rest of the offers.

        A gang's offer takes exactly its tasks, in the order of their ranks, and launches all of them or none.

        Every task ends with a terminal update, even one that was not booked. A result has neither a launch id
        nor an error if the stream broke before the reply.
        """
        _check_optional_seconds("refuse_seconds", refuse_seconds)
        spent, launched = _offers(offers), _listed("tasks", tasks, TaskSpec)
        return list(await self._call(lambda: self._session.accept(spent, launched, refuse_seconds)))

    async def replace(self, old: TaskUpdate, task: TaskSpec, offers: Offer | Iterable[Offer] = ()) -> LaunchResult:
        """Launches `task`, under a new id, with the resources of the launch that `old` is about, ports included.

        The agent kills the old task, and starts the new one when that is gone. Only what the new one needs beyond
        the old comes from `offers`, which are for the same agent and role. A refusal leaves the old task as it was.
        The result and the updates are as for `accept`.
        """
        for field, value, kind in (("old", old, TaskUpdate), ("task", task, TaskSpec)):
            if not isinstance(value, kind):
                raise invalid(field, f"must be of type {kind.__name__}, not {quoted(value)}")
        check_name("old.launch_id", old.launch_id)
        check_name("old.agent_id", old.agent_id)
        spent = _offers(offers)
        results: list[LaunchResult] = await self._call(lambda: self._session.replace(old, task, spent))
        return results[0]

    async def decline(
        self, offers: Offer | Iterable[Offer], *, refuse_seconds: float | None = None, reason: str = ""
    ) -> None:
        """Returns offers, and filters the like of them for `refuse_seconds` (by default 5).

        `reason` is for people: `evenhand why` and `evenhand events` show it.
        """
        if not isinstance(reason, str):
            raise invalid("reason", f"must be text, not {quoted(reason)}")
        _check_optional_seconds("refuse_seconds", refuse_seconds)
        await self._call(lambda: self._session.decline(_offers(offers), refuse_seconds, reason))

    async def suppress(self, roles: Iterable[str] | None = None) -> None:
        """Stops offers, by default in all roles. Filters stay."""
        await self._call_for_roles(calls.Suppress, roles)

    async def unsuppress(self, roles: Iterable[str] | None = None) -> None:
        """Resumes offers, by default in all roles. Filters stay."""
        await self._call_for_roles(calls.Unsuppress, roles)

    async def clear_filters(self, roles: Iterable[str] | None = None) -> None:
        """Drops filters, by default in all roles. Suppression stays."""
        await self._call_for_roles(calls.ClearFilters, roles)

    async def revive(self, roles: Iterable[str] | None = None) -> None:
        """Resumes offers and drops filters, by default in all roles."""
        await self._call_for_roles(calls.Revive, roles)

    async def kill(self, task_id: str, *, grace_seconds: float | None = None) -> None:
        """Returns once the kill is under way; the task's end comes as an update."""
        check_name("task_id", task_id)
        _check_optional_seconds("grace_seconds", grace_seconds)
        await self._call(lambda: self._session.kill(calls.Kill(task_id, grace_seconds)))

    def abandon(self, task_id: str) -> None:
        """Gives up a task, such as one that stays UNREACHABLE: it ends as GONE, and is killed should it reappear.

        It needs no master, and does nothing to a task that has ended.
        """
        check_name("task_id", task_id)
        stream = self._stream
        self._session.abandon(task_id)
        stream.catch_up()

    async def reconcile(self, task_ids: Iterable[str] | None = None) -> list[TaskUpdate]:
        """The master's view of these tasks, by default all. What is news in it also comes as events."""
        asked = () if task_ids is None else _listed("task_ids", task_ids, str)
        if task_ids is not None and not asked:
            return []
        answers: dict[str, TaskUpdate] = await self._call(lambda: self._session.reconcile(asked))
        if asked:
            return [answers[task_id] for task_id in asked]
        return [answer for answer in answers.values() if answer.launch_id]

    async def update(
        self,
        *,
        name: str | None = None,
        roles: Iterable[str] | None = None,
        failover_seconds: float | None = None,
        min_offer: Iterable[Resources] | None = None,
    ) -> None:
        """Changes the settings that are given. A role that is left loses its offers and demand, but not its tasks."""
        changes: dict[str, Any] = {
            "name": name,
            "roles": None if roles is None else _listed("roles", roles, str),
            "failover_seconds": failover_seconds,
            "min_offer": _minimum(min_offer),
        }
        spec = dataclasses.replace(self._session.spec, **{key: new for key, new in changes.items() if new is not None})
        await self._call(lambda: self._session.update(spec))

    async def teardown(self) -> None:
        """Leaves the cluster for good. The master kills the remaining tasks, and no more events come."""
        await self._call(self._session.teardown)

    @property
    def _stream(self) -> FrameworkStream:
        if self._open_stream is None:
            raise invalid("", "use a Framework inside `async with`")
        return self._open_stream

    async def _call(self, submit: Callable[[], TrackedCall]) -> Any:
        stream = self._stream
        self._session.check_open()
        return await stream.result(submit())

    async def _call_for_roles(self, kind: type[RoleCall], roles: Iterable[str] | None) -> None:
        selected = () if roles is None else _listed("roles", roles, str)
        # On the wire no roles means all of them, which is not what an empty list says.
        if roles is None or selected:
            await self._call(lambda: self._session.select_roles(kind(selected)))


def _listed(field: str, items: Iterable[_Item], kind: type[_Item]) -> tuple[_Item, ...]:
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise invalid(field, f"must be a list of {kind.__name__}, not {quoted(items)}")
    listed = tuple(items)
    for index, item in enumerate(listed):
        if not isinstance(item, kind):
            raise invalid(f"{field}[{index}]", f"must be of type {kind.__name__}, not {quoted(item)}")
    return listed


def _offers(offers: Offer | Iterable[Offer]) -> tuple[Offer, ...]:
    return (offers,) if isinstance(offers, Offer) else _listed("offers", offers, Offer)


def _minimum(min_offer: Iterable[Resources] | None) -> list[Mapping[str, int]] | None:
    if min_offer is None:
        return None
    alternatives = _listed("min_offer", min_offer, Resources)
    if any(alternative.ranges or alternative.sets or alternative.reserved for alternative in alternatives):
        raise invalid("min_offer", "can hold only plain amounts: no ranges, sets or reservations")
    return [alternative.scalars for alternative in alternatives]


def _check_optional_seconds(field: str, seconds: float | None) -> None:
    if seconds is not None:
        check_seconds(field, seconds)
