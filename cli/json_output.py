"""What `--json` prints. Scripts rely on these keys, so add to them but never rename or remove one."""

import json
from collections.abc import Mapping

from evenhand.model import (
    AgentStatus,
    Demand,
    DemandStatus,
    FrameworkStatus,
    OfferStatus,
    Principal,
    Resources,
    RoleDemand,
    RolePolicy,
    RoleStatus,
    TaskStatus,
    TokenStatus,
)
from evenhand.model.amounts import display_order

JsonObject = dict[str, object]


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def policy_json(policy: RolePolicy) -> JsonObject:
    return {"weight": policy.weight, "guarantee": _amounts(policy.guarantee), "limit": _amounts(policy.limit)}


def role_json(role: RoleStatus, *, on_hold: bool) -> JsonObject:
    return {
        "name": role.name,
        **policy_json(role.policy),
        "configured": role.configured,
        "used": _amounts(role.used),
        "offered": _amounts(role.offered),
        "reserved": _amounts(role.reserved),
        "waiting": _amounts(role.waiting),
        "waiting_tasks": role.waiting_tasks,
        "share": role.share,
        "entitlement": role.entitlement,
        "frameworks": role.frameworks,
        "on_hold": on_hold,
    }


def agent_json(agent: AgentStatus) -> JsonObject:
    return {
        "id": agent.spec.id,
        "hostname": agent.spec.hostname,
        "state": agent.state.value,
        "connected": agent.connected,
        "resources": _resources(agent.spec.resources.flattened()),
        "reservations": _reservations(agent.spec.resources.reserved),
        "attributes": dict(sorted(agent.spec.attributes.items())),
        "used": _amounts(agent.used),
        "offered": _amounts(agent.offered),
        "tasks": agent.tasks,
        "drain_deadline": agent.drain_deadline,
    }


def framework_json(framework: FrameworkStatus) -> JsonObject:
    return {
        "id": framework.id,
        "name": framework.spec.name,
        "roles": list(framework.spec.roles),
        "connected": framework.connected,
        "used": _amounts(framework.used),
        "offered": _amounts(framework.offered),
        "tasks": framework.tasks,
        "demand": [_role_demand(demand) for demand in framework.demand],
        "failover_seconds": framework.spec.failover_seconds,
        "failover_deadline": framework.failover_deadline,
        "owner": framework.owner,
    }


def task_json(task: TaskStatus) -> JsonObject:
    return {
        "id": task.update.task_id,
        "launch_id": task.update.launch_id,
        "framework_id": task.framework_id,
        "framework_name": task.framework_name,
        "role": task.role,
        "agent_id": task.update.agent_id,
        "state": task.update.state.value,
        "reason": task.update.reason.value,
        "message": task.update.message,
        "exit_code": task.update.exit_code,
        "signal": task.update.signal,
        "command": list(task.command),
        "resources": _resources(task.resources.flattened()),
        "launched_at": task.launched_at,
        "updated_at": task.update.time,
        "owner": task.owner,
    }


def offer_json(status: OfferStatus) -> JsonObject:
    return {
        "id": status.offer.id,
        "framework_id": status.framework_id,
        "framework_name": status.framework_name,
        "role": status.offer.role,
        "agent_id": status.offer.agent_id,
        "hostname": status.offer.hostname,
        "resources": _resources(status.offer.resources),
        "reservations": _reservations(status.offer.reserved),
        "entries": dict(sorted(status.offer.entries.items())),
        "made_at": status.made_at,
        "expires_at": status.expires_at,
    }


def principal_json(principal: Principal) -> JsonObject:
    return {
        "name": principal.name,
        "kind": principal.kind.value,
        "roles": list(principal.roles),
        "user": principal.user or None,
        "agent_id": principal.agent_id or None,
    }


def token_json(token: TokenStatus) -> JsonObject:
    return {**principal_json(token.principal), "created_at": token.created_at}


def _role_demand(demand: RoleDemand) -> JsonObject:
    entries = None if demand.entries is None else [_entry(*entry) for entry in demand.entries]
    return {"role": demand.role, "suppressed": demand.suppressed, "entries": entries}


def _entry(demand: Demand, status: DemandStatus) -> JsonObject:
    return {
        "id": demand.id,
        "shape": None if demand.shape is None else _resources(demand.shape),
        "ports": demand.ports,
        "constraints": [str(constraint) for constraint in demand.constraints],
        "count": status.count,
        "open": status.open,
        "fits_no_agent": status.fits_no_agent,
    }


def _amounts(amounts: Mapping[str, int]) -> JsonObject:
    # An amount has at most 15 digits, which a float prints back exactly.
    ordered = ((name, amounts[name]) for name in sorted(amounts, key=display_order))
    return {name: amount / 1000 if amount % 1000 else amount // 1000 for name, amount in ordered}


def _resources(resources: Resources) -> JsonObject:
    return {
        **_amounts(resources.scalars),
        **{name: ranges.spans for name, ranges in sorted(resources.ranges.items())},
        **{name: sorted(members) for name, members in sorted(resources.sets.items())},
    }


def _reservations(reserved: Mapping[str, Resources]) -> JsonObject:
    return {role: _resources(reserved[role]) for role in sorted(reserved)}
