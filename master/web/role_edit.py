"""Changes one role from the text of a form, and says which field a refusal is about."""

from collections.abc import Mapping
from typing import Any

from aiohttp import web

from evenhand.allocator import Allocator
from evenhand.master.web.access import Call
from evenhand.master.web.cache import BriefCache
from evenhand.master.web.guard import refusal
from evenhand.master.web.inputs import fields_in
from evenhand.model.errors import ErrorCode, EvenhandError, invalid, quoted
from evenhand.model.resource_text import parse_amounts
from evenhand.model.roles import DEFAULT_POLICY, RoleChange
from evenhand.v1 import operator_pb2 as pb
from evenhand.wire.operator import write_role_change


async def edit_role(cache: BriefCache, call: Call) -> web.Response:
    fields = await fields_in(call.request, name=str, weight=str, guarantee=str, limit=str, force=bool)
    call.check_still_allowed()
    name, force = fields.pop("name", ""), fields.pop("force", False)
    settings: dict[str, Any] = {setting: _parsed(setting, text) for setting, text in fields.items()}
    request = pb.UpdateRolesRequest(changes=[write_role_change(RoleChange(name, **settings))], force=force)
    try:
        updated = await call.reign.operator.UpdateRoles(call.caller, request)
    except EvenhandError as error:
        if error.code is not ErrorCode.CONFLICT:
            raise
        engine, message = call.reign.engine, error.message
        return await engine.call(lambda: _conflict(engine.core.cluster.allocator, name, settings, message))
    cache.clear()
    return web.json_response({"changed": list(updated.changed), "rescinded_offers": updated.rescinded_offers})


def _parsed(setting: str, text: str) -> float | Mapping[str, int]:
    try:
        if setting == "weight":
            return float(text.strip() or DEFAULT_POLICY.weight)
        return {} if text.strip().lower() == "none" else parse_amounts(text)
    except ValueError:
        raise invalid(setting, f"{quoted(text)} is not a number") from None
    except EvenhandError as error:
        raise invalid(setting, str(error)) from None


def _conflict(allocator: Allocator, name: str, settings: dict[str, Any], message: str) -> web.Response:
    def objection(tried: dict[str, Any], force: bool) -> str:
        try:
            allocator.check_policies({name: RoleChange(name, **tried).applied_to(allocator.policy(name))}, force=force)
        except EvenhandError as error:
            return error.message
        return ""

    at_fault = next((each for each in settings if objection({each: settings[each]}, False) == message), "")
    return refusal(EvenhandError(ErrorCode.CONFLICT, message, at_fault), can_force=not objection(settings, True))
