"""The messages of operator.proto."""

from collections.abc import Mapping

from evenhand.model.access import Principal, TokenKind
from evenhand.model.amounts import MAX_NAMES
from evenhand.model.errors import invalid, quoted
from evenhand.model.holds import HoldCause, HoldStatus
from evenhand.model.roles import RoleChange, RolePolicy
from evenhand.model.status import (
    AgentState,
    AgentStatus,
    ClusterStatus,
    FrameworkStatus,
    OfferStatus,
    RoleDemand,
    RoleStatus,
    TaskStatus,
    TokenStatus,
)
from evenhand.v1 import operator_pb2 as pb
from evenhand.wire import values
from evenhand.wire.fields import EnumCodec, check_length, read_field, read_texts

_AGENT_STATES = EnumCodec(AgentState, pb.AgentState, "AGENT_STATE_", AgentState.OTHER)
_HOLD_CAUSES = EnumCodec(HoldCause, pb.HoldCause, "HOLD_CAUSE_", HoldCause.OTHER)
_TOKEN_KINDS = EnumCodec(TokenKind, pb.TokenKind, "TOKEN_KIND_")


def write_cluster(status: ClusterStatus) -> pb.GetClusterResponse:
    return pb.GetClusterResponse(
        version=status.version,
        agents=status.agents,
        frameworks=status.frameworks,
        tasks=status.tasks,
        offers=status.offers,
        total=status.total,
        used=status.used,
        offered=status.offered,
        awaited_agents=status.awaited_agents,
    )


def read_cluster(message: pb.GetClusterResponse) -> ClusterStatus:
    counts = (message.agents, message.frameworks, message.tasks, message.offers)
    amounts = (dict(message.total), dict(message.used), dict(message.offered))
    return ClusterStatus(message.version, *counts, *amounts, message.awaited_agents)


def write_role_change(change: RoleChange) -> pb.RoleChange:
    message = pb.RoleChange(name=change.name, weight=change.weight, check_names=change.check_names)
    if change.guarantee is not None:
        values.fill_amounts(message.guarantee, change.guarantee)
    if change.limit is not None:
        values.fill_amounts(message.limit, change.limit)
    _fill_amount_changes(message.guarantee_changes, change.guarantee_changes)
    _fill_amount_changes(message.limit_changes, change.limit_changes)
    return message


def read_role_change(message: pb.RoleChange) -> RoleChange:
    return RoleChange(
        message.name,
        message.weight if message.HasField("weight") else None,
        dict(message.guarantee.scalars) if message.HasField("guarantee") else None,
        dict(message.limit.scalars) if message.HasField("limit") else None,
        read_field("guarantee_changes", _read_amount_changes, message.guarantee_changes),
        read_field("limit_changes", _read_amount_changes, message.limit_changes),
        message.check_names,
    )


def _fill_amount_changes(message: pb.AmountChanges, changes: Mapping[str, int | None]) -> None:
    for name, amount in changes.items():
        if amount is None:
            message.lifted.append(name)
        else:
            message.amounts[name] = amount


def _read_amount_changes(message: pb.AmountChanges) -> dict[str, int | None]:
    check_length("amounts", message.amounts, MAX_NAMES)
    lifted = read_texts("lifted", message.lifted, MAX_NAMES)
    if both := [name for name in lifted if name in message.amounts]:
        raise invalid("lifted", f"{quoted(both[0])} is also given an amount")
    return {**message.amounts, **dict.fromkeys(lifted)}


def write_role(status: RoleStatus) -> pb.RoleStatus:
    return pb.RoleStatus(
        name=status.name,
        weight=status.policy.weight,
        guarantee=status.policy.guarantee,
        limit=status.policy.limit,
        configured=status.configured,
        used=status.used,
        offered=status.offered,
        reserved=status.reserved,
        waiting=status.waiting,
        waiting_tasks=status.waiting_tasks,
        share=status.share,
        entitlement=status.entitlement,
        frameworks=status.frameworks,
    )


def read_role(message: pb.RoleStatus) -> RoleStatus:
    return RoleStatus(
        name=message.name,
        policy=RolePolicy(message.weight, message.guarantee, message.limit),
        configured=message.configured,
        used=dict(message.used),
        offered=dict(message.offered),
        reserved=dict(message.reserved),
        waiting=dict(message.waiting),
        waiting_tasks=message.waiting_tasks,
        share=message.share,
        entitlement=message.entitlement,
        frameworks=message.frameworks,
    )


def write_agent(status: AgentStatus) -> pb.AgentStatus:
    message = pb.AgentStatus(
        state=_AGENT_STATES.number(status.state),
        connected=status.connected,
        used=status.used,
        offered=status.offered,
        tasks=status.tasks,
        drain_deadline=status.drain_deadline,
        shard=status.shard,
        problem=status.problem,
    )
    values.fill_agent_spec(message.spec, status.spec)
    return message


def read_agent(message: pb.AgentStatus) -> AgentStatus:
    return AgentStatus(
        spec=values.read_agent_spec(message.spec),
        state=_AGENT_STATES.member("state", message.state),
        connected=message.connected,
        used=dict(message.used),
        offered=dict(message.offered),
        tasks=message.tasks,
        drain_deadline=message.drain_deadline if message.HasField("drain_deadline") else None,
        shard=message.shard,
        problem=message.problem,
    )


def write_framework(status: FrameworkStatus) -> pb.FrameworkStatus:
    message = pb.FrameworkStatus(
        id=status.id,
        connected=status.connected,
        used=status.used,
        offered=status.offered,
        tasks=status.tasks,
        failover_deadline=status.failover_deadline,
        owner=status.owner,
    )
    values.fill_framework_spec(message.spec, status.spec)
    for role in status.demand:
        wanted = message.demand.add(role=role.role, suppressed=role.suppressed, requested=role.entries is not None)
        wanted.shard = role.shard
        for demand, standing in role.entries or ():
            entry = wanted.entries.add()
            values.fill_demand(entry.demand, demand)
            values.fill_demand_status(entry.status, standing)
    return message


def read_framework(message: pb.FrameworkStatus) -> FrameworkStatus:
    return FrameworkStatus(
        id=message.id,
        spec=values.read_framework_spec(message.spec),
        connected=message.connected,
        used=dict(message.used),
        offered=dict(message.offered),
        tasks=message.tasks,
        demand=[_read_role_demand(role) for role in message.demand],
        failover_deadline=message.failover_deadline if message.HasField("failover_deadline") else None,
        owner=message.owner,
    )


def _read_role_demand(message: pb.RoleDemand) -> RoleDemand:
    entries = [(values.read_demand(entry.demand), values.read_demand_status(entry.status)) for entry in message.entries]
    return RoleDemand(message.role, message.suppressed, entries if message.requested else None, message.shard)


def write_task(status: TaskStatus) -> pb.TaskStatus:
    message = pb.TaskStatus(
        framework_id=status.framework_id,
        framework_name=status.framework_name,
        role=status.role,
        command=status.command,
        launched_at=status.launched_at,
        preemptible=status.preemptible,
        owner=status.owner,
    )
    values.fill_update(message.update, status.update)
    values.fill_resources(message.resources, status.resources)
    return message


def read_task(message: pb.TaskStatus) -> TaskStatus:
    return TaskStatus(
        update=values.read_update(message.update),
        framework_id=message.framework_id,
        framework_name=message.framework_name,
        role=message.role,
        command=tuple(message.command),
        resources=values.read_resources(message.resources),
        launched_at=message.launched_at,
        preemptible=message.preemptible,
        owner=message.owner,
    )


def write_offer(status: OfferStatus) -> pb.OfferStatus:
    message = pb.OfferStatus(
        framework_id=status.framework_id,
        framework_name=status.framework_name,
        made_at=status.made_at,
        expires_at=status.expires_at,
    )
    values.fill_offer(message.offer, status.offer)
    return message


def read_offer(message: pb.OfferStatus) -> OfferStatus:
    offer = values.read_offer(message.offer)
    return OfferStatus(offer, message.framework_id, message.framework_name, message.made_at, message.expires_at)


def write_hold(status: HoldStatus) -> pb.HoldStatus:
    message = pb.HoldStatus(
        framework_id=status.framework_id,
        framework_name=status.framework_name,
        role=status.role,
        agent_id=status.agent_id,
        cause=_HOLD_CAUSES.number(status.cause),
        held=status.held,
        since=status.since,
        until=status.until,
        evicting=status.evicting,
    )
    values.fill_demand(message.demand, status.demand)
    return message


def read_hold(message: pb.HoldStatus) -> HoldStatus:
    return HoldStatus(
        framework_id=message.framework_id,
        framework_name=message.framework_name,
        role=message.role,
        demand=values.read_demand(message.demand),
        agent_id=message.agent_id,
        cause=_HOLD_CAUSES.member("cause", message.cause),
        held=dict(message.held),
        since=message.since,
        until=message.until,
        evicting=message.evicting,
    )


def write_principal(principal: Principal) -> pb.Principal:
    kind = _TOKEN_KINDS.number(principal.kind)
    return pb.Principal(
        name=principal.name, kind=kind, roles=principal.roles, user=principal.user, agent_id=principal.agent_id
    )


def read_principal(message: pb.Principal) -> Principal:
    kind = _TOKEN_KINDS.member("kind", message.kind)
    return Principal(message.name, kind, message.roles, message.user, message.agent_id)


def write_token_status(status: TokenStatus) -> pb.TokenStatus:
    return pb.TokenStatus(principal=write_principal(status.principal), created_at=status.created_at)


def read_token_status(message: pb.TokenStatus) -> TokenStatus:
    return TokenStatus(read_principal(message.principal), message.created_at)
