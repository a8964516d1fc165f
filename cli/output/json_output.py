"""What `--json` prints. Scripts rely on these keys, so add to them but never rename or remove one."""

import json
from collections.abc import Callable, Mapping, Sequence

from evenhand.model import (
    AgentStatus,
    ClusterEvent,
    ClusterStatus,
    Demand,
    DemandStatus,
    Explanation,
    FrameworkStatus,
    HoldStatus,
    OfferStatus,
    Principal,
    Reason,
    Resources,
    RoleDemand,
    RolePolicy,
    RoleStatus,
    ShardStatus,
    TaskReason,
    TaskStatus,
    TokenStatus,
    Waiting,
)
from evenhand.model.amounts import display_order
from evenhand.model.roles import parent_role

JsonObject = dict[str, object]


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def policy_json(policy: RolePolicy) -> JsonObject:
    return {"weight": policy.weight, "guarantee": amounts_json(policy.guarantee), "limit": amounts_json(policy.limit)}


def roles_json(roles: Sequence[RoleStatus], *, awaits_agents: bool) -> list[JsonObject]:
    """In tree order. While agents are awaited, the roles under a limit get no offers."""
    ordered, limited = sorted(roles, key=lambda role: role.name.split("/")), set()
    for role in ordered:
        if role.policy.limit or parent_role(role.name) in limited:
            limited.add(role.name)
    return [role_json(role, agents_awaited=awaits_agents and role.name in limited) for role in ordered]


def cluster_json(cluster: ClusterStatus) -> JsonObject:
    return {
        "agents": cluster.agents,
        "frameworks": cluster.frameworks,
        "tasks": cluster.tasks,
        "total": amounts_json(cluster.total),
        "used": amounts_json(cluster.used),
        "offered": amounts_json(cluster.offered),
    }


def role_json(role: RoleStatus, *, agents_awaited: bool) -> JsonObject:
    return {
        "name": role.name,
        **policy_json(role.policy),
        "configured": role.configured,
        "used": amounts_json(role.used),
        "offered": amounts_json(role.offered),
        "reserved": amounts_json(role.reserved),
        "waiting": amounts_json(role.waiting),
        "waiting_tasks": role.waiting_tasks,
        "share": role.share,
        "entitlement": role.entitlement,
        "frameworks": role.frameworks,
        "agents_awaited": agents_awaited,
    }


def agent_json(agent: AgentStatus) -> JsonObject:
    return {
        "id": agent.spec.id,
        "hostname": agent.spec.hostname,
        "state": agent.state.value,
        "connected": agent.connected,
        "resources": resources_json(agent.spec.resources.flattened()),
        "reservations": _reservations(agent.spec.resources.reserved),
        "attributes": dict(sorted(agent.spec.attributes.items())),
        "used": amounts_json(agent.used),
        "offered": amounts_json(agent.offered),
        "tasks": agent.tasks,
        "drain_deadline": agent.drain_deadline,
        "shard": agent.shard or None,
        "problem": agent.problem or None,
    }


def framework_json(framework: FrameworkStatus) -> JsonObject:
    return {
        "id": framework.id,
        "name": framework.spec.name,
        "roles": list(framework.spec.roles),
        "connected": framework.connected,
        "used": amounts_json(framework.used),
        "offered": amounts_json(framework.offered),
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
        "reason": None if task.update.reason is TaskReason.NONE else task.update.reason.value,
        "message": task.update.message or None,
        "exit_code": task.update.exit_code,
        "signal": task.update.signal,
        "healthy": task.update.healthy,
        "command": list(task.command),
        "resources": resources_json(task.resources.flattened()),
        "launched_at": task.launched_at,
        "updated_at": task.update.time,
        "owner": task.owner,
        "preemptible": task.preemptible,
    }


def offer_json(status: OfferStatus) -> JsonObject:
    return {
        "id": status.offer.id,
        "framework_id": status.framework_id,
        "framework_name": status.framework_name,
        "role": status.offer.role,
        "agent_id": status.offer.agent_id,
        "hostname": status.offer.hostname,
        "resources": resources_json(status.offer.resources),
        "reservations": _reservations(status.offer.reservations),
        "entries": dict(sorted(status.offer.entries.items())),
        "made_at": status.made_at,
        "expires_at": status.expires_at,
        "preemptible": status.offer.preemptible,
    }


def shard_json(shard: ShardStatus) -> JsonObject:
    spec = shard.spec
    return {
        "name": spec.name,
        "version": shard.version,
        "agents": sorted(shard.agents),
        "agent_reasons": dict(sorted(shard.agents.items())),
        "shortfall": shard.shortfall,
        "roles": list(spec.roles),
        "frameworks": list(spec.frameworks),
        "utilization": list(spec.utilization),
        "prefer_warm": spec.prefer_warm,
        "min_agents": spec.min_agents,
        "max_agents": spec.max_agents,
        "mode": spec.mode.value,
    }


def hold_json(hold: HoldStatus) -> JsonObject:
    return {
        "framework_id": hold.framework_id,
        "framework_name": hold.framework_name,
        "role": hold.role,
        "agent_id": hold.agent_id,
        "cause": hold.cause.value,
        "demand": demand_json(hold.demand),
        "held": amounts_json(hold.held),
        "evicting": hold.evicting,
        "since": hold.since,
        "until": hold.until,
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


def explanation_json(explanation: Explanation, jobs_of: Callable[[Waiting], Sequence[str]]) -> JsonObject:
    return {
        "kind": explanation.kind.value,
        "id": explanation.id or None,
        "name": explanation.name or None,
        "summary": explanation.summary,
        "reasons": [reason_json(reason) for reason in explanation.reasons],
        "waiting": [waiting_json(waiting, jobs_of(waiting)) for waiting in explanation.waiting],
        "more": explanation.more,
    }


def event_json(event: ClusterEvent) -> JsonObject:
    return {
        "time": event.time,
        "kind": event.kind,
        "message": event.message,
        "cursor": event.cursor,
        "id": event.id or None,
        "count": event.count,
        "first_time": event.first_time,
        "actor": event.actor or None,
        "role": event.role or None,
        "framework_id": event.framework_id or None,
        "framework_name": event.framework_name or None,
        "agent_id": event.agent_id or None,
        "task_id": event.task_id or None,
        "launch_id": event.launch_id or None,
        "details": dict(sorted(event.details.items())),
    }


def waiting_json(waiting: Waiting, jobs: Sequence[str] = ()) -> JsonObject:
    miss = waiting.nearest_miss
    return {
        "framework_id": waiting.framework_id,
        "framework_name": waiting.framework_name,
        "jobs": list(jobs),
        "role": waiting.role,
        "demand": waiting.demand and demand_json(waiting.demand),
        "since": waiting.since,
        "summary": waiting.summary,
        "reasons": [reason_json(reason) for reason in waiting.reasons],
        "agents": waiting.agents,
        "agents_with_room": waiting.agents_with_room,
        "ruled_out": {kind.value: agents for kind, agents in waiting.ruled_out.items()},
        "nearest_miss": miss
        and {"agent_id": miss.agent_id, "hostname": miss.hostname, "lacks": amounts_json(miss.lacks)},
        "declined": waiting.declined or None,
    }


def reason_json(reason: Reason) -> JsonObject:
    return {
        "kind": reason.kind.value,
        "message": reason.message,
        "remedy": reason.remedy or None,
        "agents": reason.agents,
        "role": reason.role or None,
        "framework_id": reason.framework_id or None,
        "constraint": reason.constraint or None,
        "resource": reason.resource or None,
        "needed": _amount(reason.needed),
        "held": _amount(reason.held),
        "bound": _amount(reason.bound),
        "enough": None if reason.enough is None else _amount(reason.enough),
        "share": reason.share,
        "rival_share": reason.rival_share,
        "until": reason.until,
        "shard": reason.shard or None,
        "agent_id": reason.agent_id or None,
    }


def _role_demand(demand: RoleDemand) -> JsonObject:
    entries = None if demand.entries is None else [_entry(*entry) for entry in demand.entries]
    return {"role": demand.role, "suppressed": demand.suppressed, "entries": entries, "shard": demand.shard or None}


def _entry(demand: Demand, status: DemandStatus) -> JsonObject:
    return {**demand_json(demand), "count": status.count, "open": status.open, "fits_no_agent": status.fits_no_agent}


def demand_json(demand: Demand) -> JsonObject:
    return {
        "id": demand.id,
        "shape": None if demand.shape is None else resources_json(demand.shape),
        "ports": demand.ports,
        "constraints": [str(constraint) for constraint in demand.constraints],
        "count": demand.count,
        "preemptible": demand.preemptible,
    }


def amounts_json(amounts: Mapping[str, int]) -> JsonObject:
    return {name: _amount(amounts[name]) for name in sorted(amounts, key=display_order)}


def _amount(thousandths: int) -> float:
    # An amount has at most 15 digits, which a float prints back exactly.
    return thousandths / 1000 if thousandths % 1000 else thousandths // 1000


def resources_json(resources: Resources) -> JsonObject:
    return {
        **amounts_json(resources.scalars),
        **{name: ranges.spans for name, ranges in sorted(resources.ranges.items())},
        **{name: sorted(members) for name, members in sorted(resources.sets.items())},
    }


def _reservations(reserved: Mapping[str, Resources]) -> JsonObject:
    return {role: resources_json(reserved[role]) for role in sorted(reserved)}
