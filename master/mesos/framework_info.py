"""What a Mesos framework says about itself."""

import contextlib
import os
import pwd
from collections.abc import Sequence
from dataclasses import dataclass

from evenhand.master.core.rights import check_roles, forbidden
from evenhand.master.mesos.reading import Fields
from evenhand.model.access import Principal
from evenhand.model.checks import YEAR_SECONDS
from evenhand.model.errors import invalid, quoted
from evenhand.model.frameworks import FrameworkSpec
from evenhand.model.roles import DEFAULT_ROLE


@dataclass(frozen=True, slots=True)
class FrameworkInfo:
    id: str
    spec: FrameworkSpec
    suppressed_roles: Sequence[str]
    capabilities: frozenset[str]


def read_framework(call: Fields, caller: Principal) -> FrameworkInfo:
    """Reads the framework from the body of SUBSCRIBE or UPDATE_FRAMEWORK."""
    info = call.child("framework_info", required=True)
    for parent, field in ((info, "offer_filters"), (call.child("offer_constraints"), "role_constraints")):
        if parent.is_filled(field):
            raise invalid(parent.path_of(field), "Evenhand does not support this: say what you need with REQUEST")
    # Some clients send root when nobody chose a user. The token's is used all the same.
    if info.text("user", "") != "root":
        check_user(info, caller)
    name, roles = info.text("name") or "mesos", info.texts("roles") or [info.text("role", "") or DEFAULT_ROLE]
    failover_seconds = min(max(info.number("failover_timeout", 0), 0), YEAR_SECONDS)
    with info.blamed():
        spec = FrameworkSpec(name, roles, failover_seconds)
    check_roles(caller, spec.roles)
    capabilities = frozenset(each.text("type", "") for each in info.children("capabilities"))
    return FrameworkInfo(info.id("id", ""), spec, own_roles(call, "suppressed_roles", spec), capabilities)


def own_roles(parent: Fields, name: str, spec: FrameworkSpec) -> list[str]:
    roles = list(dict.fromkeys(parent.texts(name)))
    if strange := set(roles).difference(spec.roles):
        raise invalid(parent.path_of(name), f"{quoted(min(strange))} is not one of the framework's roles")
    return roles


def check_user(parent: Fields, caller: Principal) -> None:
    """The token decides whom tasks run as, so a `user` can only agree with it."""
    user = parent.text("user", "")
    if user and user not in ([caller.user] if caller.user else _usual_users_of_agents()):
        actual = quoted(caller.user) if caller.user else "the agent's own user"
        message = f"tasks of the token {quoted(caller.name)} run as {actual}, not {quoted(user)}"
        raise forbidden(f"{message}: leave it empty, or use a token for that user", parent.path_of("user"))


def _usual_users_of_agents() -> list[str]:
    """Agents do not report theirs."""
    with contextlib.suppress(KeyError):
        return ["root", pwd.getpwuid(os.getuid()).pw_name]
    return ["root"]
