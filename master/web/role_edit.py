"""Changes one role from the text of a form, and says which field a refusal is about.

With each changed field, the form sends the text that it began with. Only the values in which the two differ are
changed, and only if nobody else has changed them since.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from evenhand.allocator.state.role_changes import Policies
from evenhand.master.core.operator.operations import Operations
from evenhand.master.web.access import Call
from evenhand.master.web.cache import BriefCache
from evenhand.master.web.guard import refusal
from evenhand.master.web.inputs import fields_in
from evenhand.model.durations import format_duration
from evenhand.model.errors import ErrorCode, EvenhandError, invalid, quoted
from evenhand.model.phrases import short_amount
from evenhand.model.resource_text import parse_amount_changes
from evenhand.model.roles import DEFAULT_POLICY, TIME_SETTINGS, RoleChange, RolePolicy, parse_time_setting

_SETTINGS = tuple(DEFAULT_POLICY.as_texts())
_TEXTS = dict.fromkeys(("name", *_SETTINGS, *(f"{setting}_before" for setting in _SETTINGS)), str)


async def edit_role(cache: BriefCache, call: Call) -> web.Response:
    fields = await fields_in(call.request, **_TEXTS, force=bool)
    call.check_still_allowed()
    edits = [_edit_of(each, fields[each], fields.get(f"{each}_before")) for each in _SETTINGS if each in fields]
    form, engine = _Form(fields.get("name", ""), edits), call.term.engine
    force = fields.get("force", False) and not form.swapped_out()
    try:
        changes = [form.change()]
        changed, rescinded = await engine.change(
            lambda: engine.core.operations.update_roles(
                changes, force=force, actor=call.caller.name, precondition=form.check_unchanged
            )
        )
    except EvenhandError as error:
        if (setting := error.field.rpartition(".")[2].removesuffix("_seconds")) in TIME_SETTINGS:
            raise error.restated(error.message, setting) from None
        if error.code is not ErrorCode.CONFLICT or error.field:
            raise
        message = error.message
        return await engine.call(lambda: _conflict(engine.core.operations, form, message))
    cache.clear()
    return web.json_response({"changed": list(changed), "rescinded_offers": rescinded})


@dataclass(frozen=True, slots=True)
class _Edit:
    """The edit of one field. `values` has, by resource, the form's first amount and the typed one; None is none."""

    setting: str
    arguments: Mapping[str, Any]
    values: Mapping[str, tuple[Any, Any]]


@dataclass(frozen=True, slots=True)
class _Form:
    role: str
    edits: list[_Edit]

    def change(self) -> RoleChange:
        arguments = {key: value for edit in self.edits for key, value in edit.arguments.items()}
        return RoleChange(self.role, **arguments, check_names=True)

    def swapped_out(self) -> list[str]:
        """The resources that a field loses while it gains another. That is how a misspelling looks."""
        gaining = [edit for edit in self.edits if any(seen is None for seen, _ in edit.values.values())]
        return [name for edit in gaining for name, (_, typed) in edit.values.items() if typed is None]

    def check_unchanged(self, present: Policies) -> None:
        policy = present.get(self.role, DEFAULT_POLICY)
        for edit in self.edits:
            if clashes := ", and ".join(_clashes(edit, policy)):
                message = f"since you opened this form, someone else has changed {clashes}: cancel, and edit it again"
                raise EvenhandError(ErrorCode.CONFLICT, message, edit.setting)


def _edit_of(setting: str, text: str, before: str | None) -> _Edit:
    """Reads one field's edit. Without the text that it began with, it changes what `role set` would."""
    if setting == "weight":
        weight = _weight(text)
        return _Edit(setting, {setting: weight}, {} if before is None else {"": (_weight(before), weight)})
    if setting in TIME_SETTINGS:
        seconds = _seconds(setting, text)
        times = {} if before is None else {"": (_seconds(setting, before), seconds)}
        return _Edit(setting, {f"{setting}_seconds": seconds}, times)
    try:
        (clears, typed), (_, seen) = parse_amount_changes(text), parse_amount_changes(before or "")
    except EvenhandError as error:
        raise invalid(setting, str(error)) from None
    if before is None:
        return _Edit(setting, {setting: {} if clears else None, f"{setting}_changes": typed}, {})
    values = {name: (seen.get(name), typed.get(name)) for name in seen | typed if seen.get(name) != typed.get(name)}
    return _Edit(setting, {f"{setting}_changes": {name: typed.get(name) for name in values}}, values)


def _weight(text: str) -> float:
    try:
        return float(text.strip() or DEFAULT_POLICY.weight)
    except ValueError:
        raise invalid("weight", f"{quoted(text)} is not a number") from None


def _seconds(setting: str, text: str) -> float:
    try:
        return parse_time_setting(text.strip() or "none")
    except EvenhandError as error:
        raise error.within(setting) from None


def _clashes(edit: _Edit, policy: RolePolicy) -> Iterator[str]:
    for name, (seen, typed) in edit.values.items():
        if edit.setting == "weight":
            # The form shows twelve digits.
            if not any(math.isclose(policy.weight, each, rel_tol=1e-11) for each in (seen, typed)):
                yield f"the weight from {seen:.12g} to {policy.weight:.12g}"
        elif edit.setting in TIME_SETTINGS:
            if (seconds := getattr(policy, f"{edit.setting}_seconds")) not in (seen, typed):
                old, new = (format_duration(each) if each else "none" for each in (seen, seconds))
                yield f"it from {old} to {new}"
        elif (amount := policy.amounts[edit.setting].get(name)) not in (seen, typed):
            old, new = ("none" if each is None else short_amount(name, each) for each in (seen, amount))
            yield f"{name} from {old} to {new}"


def _conflict(operations: Operations, form: _Form, message: str) -> web.Response:
    def objection(edits: list[_Edit], force: bool) -> str:
        try:
            operations.check_roles([_Form(form.role, edits).change()], force=force)
        except EvenhandError as error:
            return error.message
        return ""

    at_fault = next((edit.setting for edit in form.edits if objection([edit], False) == message), "")
    can_force = not objection(form.edits, True)
    if can_force and (lost := form.swapped_out()):
        can_force, message = False, f"{message}. To force it, first put {', '.join(lost)} back in the field."
    return refusal(EvenhandError(ErrorCode.CONFLICT, message, at_fault), can_force=can_force)
