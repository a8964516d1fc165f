"""Mesos' v1 operator API, as far as roles go."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence

from aiohttp import web
from aiohttp.typedefs import Handler

from evenhand.allocator.state.role_changes import Policies
from evenhand.master.core.machine import MasterCore
from evenhand.master.core.stored.journal import StoredChange
from evenhand.master.mesos.access import Access, Call
from evenhand.master.mesos.bodies import json_response
from evenhand.master.mesos.reading import Fields
from evenhand.master.mesos.state_listings import list_roles, role_message
from evenhand.master.mesos.state_stream import Streamer, Text, json_array, json_object
from evenhand.master.web.steps import listed
from evenhand.model.errors import ErrorCode, EvenhandError, invalid, quoted
from evenhand.model.roles import DEFAULT_POLICY, RoleChange
from evenhand.wire.mesos_roles import RoleReader, check_listed_once, entries, read_role, write_config, write_scalars

_INSTEAD = {
    "GET_AGENTS": "GET /slaves",
    "GET_FRAMEWORKS": "GET /frameworks",
    "GET_TASKS": "GET /tasks",
    "GET_STATE": "GET /slaves and GET /frameworks",
    "GET_METRICS": "GET /metrics/snapshot",
    "DRAIN_AGENT": "`evenhand agent drain`",
    "REACTIVATE_AGENT": "`evenhand agent activate`",
    "MARK_AGENT_GONE": "`evenhand agent remove`",
    "TEARDOWN": "`evenhand framework teardown`",
    "SUBSCRIBE": "`evenhand events`",
}


def operator_routes(
    access: Access, streamer: Streamer, version_info: Mapping[str, object]
) -> Iterator[tuple[str, str, Handler]]:
    constants = {"GET_HEALTH": {"healthy": True}, "GET_VERSION": {"version_info": version_info}}

    async def serve(call: Call) -> web.StreamResponse:
        body = await call.body()
        kind = body.text("type")
        if kind in constants:
            return json_response({"type": kind, kind.lower(): constants[kind]})
        if kind in _READS:
            call.require("ListRoles")
            answer = {kind.lower(): _READS[kind](call.term.engine.core)}
            return await streamer.send(call, json_object({"type": kind}, **answer))
        if kind in _CHANGES:
            call.require("UpdateRoles")
            await _CHANGES[kind](call, body.child(kind.lower(), required=True))
            return web.Response()
        served = ", ".join(sorted((*constants, *_READS, *_CHANGES)))
        hint = f"use {_INSTEAD[kind]}" if kind in _INSTEAD else f"it serves {served}"
        text = f"Evenhand does not support the operator call {quoted(kind)}: {hint}\n"
        return web.Response(status=501, text=text)

    for path in ("/api/v1", "/api/v1/operator"):
        yield "POST", path, access.like("GetCluster", serve)
    for path in ("/quota", "/quota/{role:.+}", "/weights"):
        yield "*", path, _refuse_older_endpoint


async def _refuse_older_endpoint(_request: web.Request) -> web.Response:
    calls = "GET_QUOTA, UPDATE_QUOTA, GET_WEIGHTS or UPDATE_WEIGHTS"
    return web.Response(status=501, text=f"Evenhand does not support this endpoint: post {calls} to /api/v1\n")


def _get_quota(core: MasterCore) -> Text:
    policies = core.cluster.allocator.policies.items()
    quotas = [(role, policy) for role, policy in policies if policy.guarantee or policy.limit]
    infos = json_array({"role": role, "guarantee": write_scalars(policy.guarantee)} for role, policy in quotas)
    configs = json_array(write_config(*quota) for quota in quotas)
    yield from json_object({}, status=json_object({}, infos=infos, configs=configs))


def _get_weights(core: MasterCore) -> Text:
    infos = (
        None if policy.weight == DEFAULT_POLICY.weight else {"role": role, "weight": policy.weight}
        for role, policy in core.cluster.allocator.policies.items()
    )
    yield from json_object({}, weight_infos=json_array(infos))


def _get_roles(core: MasterCore) -> Text:
    return json_object({}, roles=list_roles(core, role_message))


async def _update_quota(call: Call, request: Fields) -> None:
    changes = await _read_each(call, request, "quota_configs", RoleReader().config)
    try:
        await _apply(call, changes, force=request.flag("force", False))
    except EvenhandError as error:
        # Mesos answers 400 where the older SET_QUOTA gets 409.
        raise (invalid(error.field, error.message) if error.code is ErrorCode.CONFLICT else error) from None


async def _set_quota(call: Call, request: Fields) -> None:
    quota = request.child("quota_request", required=True)
    change = await call.term.engine.call(lambda: RoleReader().old_quota(quota.path, request.raw("quota_request")))
    await _apply(call, [change], force=quota.flag("force", False), has_quota=False)


async def _remove_quota(call: Call, request: Fields) -> None:
    role = read_role(request.path, {"role": request.text("role")})
    await _apply(call, [RoleChange(role, guarantee={}, limit={})], has_quota=True)


async def _update_weights(call: Call, request: Fields) -> None:
    await _apply(call, await _read_each(call, request, "weight_infos", RoleReader().weight))


async def _read_each(
    call: Call, request: Fields, name: str, read: Callable[[str, object], RoleChange]
) -> list[RoleChange]:
    place = request.path_of(name)
    # A misspelt list would otherwise be a call that succeeds and does nothing.
    RoleReader().fields(request.path, {key: request.raw(key) for key in request}, name, "force")
    changes = await call.term.engine.in_steps(listed(read(*entry) for entry in entries(place, request.raw(name))))
    check_listed_once(place, changes)
    return changes


async def _apply(
    call: Call, changes: Sequence[RoleChange], *, force: bool = False, has_quota: bool | None = None
) -> None:
    """Applies the changes. `has_quota` is what the older calls require of their one role."""
    core = call.term.engine.core

    def check_quota(present: Policies) -> None:
        if has_quota is not None:
            policy = present.get(changes[0].name, DEFAULT_POLICY)
            if bool(policy.guarantee or policy.limit) != has_quota:
                cause = "has no quota to remove" if has_quota else "has a quota already: UPDATE_QUOTA changes it"
                raise invalid("", f"the role {quoted(changes[0].name)} {cause}")

    def begin() -> StoredChange:
        call.holder.check_not_revoked()
        return core.operations.update_roles(changes, force=force, actor=call.caller.name, precondition=check_quota)

    await call.term.engine.change(begin)


_READS: dict[str, Callable[[MasterCore], Text]] = {
    "GET_QUOTA": _get_quota,
    "GET_WEIGHTS": _get_weights,
    "GET_ROLES": _get_roles,
}
_CHANGES: dict[str, Callable[[Call, Fields], Awaitable[None]]] = {
    "UPDATE_QUOTA": _update_quota,
    "SET_QUOTA": _set_quota,
    "REMOVE_QUOTA": _remove_quota,
    "UPDATE_WEIGHTS": _update_weights,
}
