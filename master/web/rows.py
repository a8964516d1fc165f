"""The cluster as the dashboard gets it in JSON. Amounts are thousandths by name, and times are Unix seconds."""

import itertools
import math
import shlex
from collections.abc import Mapping

from evenhand.master.core.wording import wish
from evenhand.master.web.claims import Amounts
from evenhand.master.web.indexes import dominant_share, marks_of, state_in_words
from evenhand.model.amounts import display_order, format_amount
from evenhand.model.holds import HoldStatus
from evenhand.model.reasons import Explanation, Reason, Waiting
from evenhand.model.shards import ShardStatus
from evenhand.model.status import AgentStatus, FrameworkStatus, RoleStatus, TaskStatus
from evenhand.v1 import operator_pb2 as pb

Row = dict[str, object]

_MOST_LISTED = 8
_GIBIBYTE = 1024 * 1000


def cluster_row(cluster: pb.GetClusterResponse) -> Row:
    counts = {name: getattr(cluster, name) for name in ("agents", "frameworks", "tasks", "offers", "awaited_agents")}
    return counts | {name: in_order(getattr(cluster, name)) for name in ("total", "used", "offered")}


def claims_row(amounts: Amounts) -> Row:
    return {"held": dict(+amounts.held), "preemptible": dict(amounts.preemptible)}


def role_row(role: RoleStatus) -> Row:
    policy = role.policy
    return {
        "name": role.name,
        "share": role.share,
        "entitlement": role.entitlement,
        "used": dict(role.used),
        "offered": dict(role.offered),
        "guarantee": dict(policy.guarantee),
        "limit": dict(policy.limit),
        "waiting_tasks": role.waiting_tasks,
        "settings": {
            "weight": f"{policy.weight:.12g}",
            "guarantee": _exact_text(policy.guarantee),
            "limit": _exact_text(policy.limit),
        },
    }


def agent_row(agent: AgentStatus, shard_reason: str) -> Row:
    spec, total = agent.spec, agent.spec.resources.flattened().scalars
    return {
        "id": spec.id,
        "hostname": spec.hostname,
        "attributes": [f"{name}={value}" for name, value in itertools.islice(spec.attributes.items(), _MOST_LISTED)],
        "state": state_in_words(agent),
        "problem": agent.problem,
        "shard": agent.shard,
        "shard_reason": shard_reason,
        "tasks": agent.tasks,
        "utilisation": dominant_share(agent.used, total),
        "total": in_order(total),
        "used": dict(agent.used),
        "offered": dict(agent.offered),
    }


def shard_row(shard: ShardStatus) -> Row:
    spec = shard.spec
    return {
        **{name: getattr(spec, name) for name in ("name", "utilization", "prefer_warm", "min_agents", "max_agents")},
        "mode": spec.mode.value,
        "roles": spec.roles[:_MOST_LISTED],
        "more_roles": len(spec.roles[_MOST_LISTED:]),
        "frameworks": spec.frameworks[:_MOST_LISTED],
        "more_frameworks": len(spec.frameworks[_MOST_LISTED:]),
        "version": shard.version,
        "agents": len(shard.agents),
        "shortfall": shard.shortfall,
    }


def hold_row(number: int, hold: HoldStatus) -> Row:
    shape = hold.demand.shape
    return {
        **{name: getattr(hold, name) for name in ("framework_id", "role", "agent_id", "since", "until", "evicting")},
        "number": number,
        "framework": hold.framework_name,
        "cause": hold.cause.value,
        "needed": in_order(shape.flattened().scalars if shape else {}),
        "held": dict(hold.held),
    }


def framework_row(framework: FrameworkStatus, waiting_tasks: float) -> Row:
    return {
        "id": framework.id,
        "name": framework.spec.name,
        "owner": framework.owner,
        "roles": list(framework.spec.roles[:_MOST_LISTED]),
        "more_roles": max(0, len(framework.spec.roles) - _MOST_LISTED),
        "state": "connected" if framework.connected else "disconnected",
        "tasks": framework.tasks,
        "waiting_tasks": 0 if waiting_tasks == math.inf else int(waiting_tasks),
        "wants_all": waiting_tasks == math.inf,
        "used": in_order(framework.used),
        "offered": in_order(framework.offered),
    }


def task_row(task: TaskStatus) -> Row:
    update = task.update
    return {
        "id": update.task_id,
        "launch_id": update.launch_id,
        "state": update.state.value,
        "marks": marks_of(task),
        "message": update.message,
        "agent_id": update.agent_id,
        "framework": task.framework_name,
        "role": task.role,
        "owner": task.owner,
        "command": shlex.join(task.command),
        "resources": in_order(task.resources.flattened().scalars),
        "launched_at": task.launched_at,
    }


def explanation_row(explanation: Explanation) -> Row:
    return {
        "kind": explanation.kind.value,
        "id": explanation.id,
        "name": explanation.name,
        "summary": explanation.summary,
        "reasons": list(map(_reason_row, explanation.reasons)),
        "waiting": list(map(waiting_row, explanation.waiting)),
        "more": explanation.more,
    }


def event_row(event: pb.ClusterEvent) -> Row:
    return {name: getattr(event, name) for name in ("id", "kind", "message", "time", "count", "first_time")}


def waiting_row(waiting: Waiting) -> Row:
    demand = waiting.demand
    return {
        "framework_id": waiting.framework_id,
        "framework": waiting.framework_name,
        "role": waiting.role,
        "entry": demand.id if demand else "",
        "count": demand.count if demand else None,
        "wish": wish(demand),
        "since": waiting.since,
        "summary": waiting.summary,
        "reasons": list(map(_reason_row, waiting.reasons)),
        "agents": waiting.agents,
        "agents_with_room": waiting.agents_with_room,
        "ruled_out": {kind.value: agents for kind, agents in waiting.ruled_out.items()},
    }


def _reason_row(reason: Reason) -> Row:
    return {"kind": reason.kind.value, "message": reason.message, "remedy": reason.remedy}


def in_order(amounts: Mapping[str, int]) -> dict[str, int]:
    return {name: amounts[name] for name in sorted(amounts, key=display_order)}


def _exact_text(amounts: Mapping[str, int]) -> str:
    """Never rounded, since it is edited and sent back."""

    def text(name: str, amount: int) -> str:
        is_whole_size = name in ("mem", "disk") and amount and not amount % _GIBIBYTE
        return f"{amount // _GIBIBYTE}Gi" if is_whole_size else format_amount(amount)

    return ";".join(f"{name}:{text(name, amount)}" for name, amount in in_order(amounts).items())
