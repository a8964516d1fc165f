"""Works out one round's moves, and the records that store them. It changes nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from evenhand.allocator.placement.sharding import Assignment, ShardCandidate, assign
from evenhand.master.core.shards.map import Shard
from evenhand.master.core.state import AgentRecord, Cluster
from evenhand.master.core.stored import PLACE, SHARD, SHARD_VERSION, Place, StoredShard, encode
from evenhand.master.core.stored.journal import Steps, in_slices
from evenhand.model.shards import ShardSpec

_AGENTS_PER_SLICE = 250


@dataclass(slots=True)
class Plan:
    """The outcome of a round. `moves` has each agent's new place, or None. `added` and `removed` are by shard."""

    shards: dict[str, Shard]
    moves: dict[str, Place | None] = field(default_factory=dict)
    added: dict[str, list[str]] = field(default_factory=dict)
    removed: dict[str, list[str]] = field(default_factory=dict)
    records: dict[str, bytes | None] = field(default_factory=dict)
    next_due: float = math.inf


class Planner:
    """Plans one round, for the shards that `specs` describes."""

    def __init__(self, cluster: Cluster, specs: Sequence[ShardSpec]) -> None:
        self._cluster = cluster
        self._map = shard_map = cluster.shards
        self._specs = specs
        self._is_reconfigured = list(specs) != shard_map.specs
        # Awaited agents' loads are not known, so moves would have to be taken back.
        self.is_frozen = bool(cluster.awaited) and not self._is_reconfigured
        self._plan = Plan({spec.name: Shard(spec, 1) for spec in specs})
        self._sizes = {name: len(shard.agents) for name, shard in shard_map.by_name.items()}

    def plan(self) -> Steps[Plan]:
        cluster, shard_map, plan = self._cluster, self._map, self._plan
        agents = list(cluster.agents.values()) if self._specs else []
        candidates: dict[str, ShardCandidate] = {}

        def describe(agent: AgentRecord) -> None:
            candidates[agent.spec.id] = self._candidate(agent)

        yield from in_slices(agents, _AGENTS_PER_SLICE, describe)
        before = set(shard_map.specs)
        assignment = assign(
            self._specs,
            list(candidates.values()),
            cluster.now,
            dwell_seconds=cluster.settings.shard_dwell_seconds,
            changed=[spec.name for spec in self._specs if spec not in before],
        )
        yield None
        yield from in_slices(
            list(candidates.values()), 4 * _AGENTS_PER_SLICE, lambda each: self._place(each, assignment)
        )
        gone = [agent_id for agent_id in shard_map.places if agent_id not in candidates]
        yield from in_slices(gone, 4 * _AGENTS_PER_SLICE, lambda agent_id: self._move(agent_id, None))
        self._describe_shards(assignment)
        return plan

    def _candidate(self, agent: AgentRecord) -> ShardCandidate:
        spec, place = agent.spec, self._map.places.get(agent.spec.id)
        shard = self._plan.shards.get(place.shard) if place else None
        total = spec.resources.flattened().scalars.get("cpus", 0)
        if agent.unreachable:
            used = 0
        elif shard and not agent.has_reported:
            used = round(total * sum(shard.spec.utilization) / 2)
        else:
            used = self._cluster.allocator.agent_usage(spec.id).used.get("cpus", 0)
        # One that is away for a moment goes on counting for its shard, but no shard would want to take it.
        in_service = _is_expected_to_serve(agent) and (agent.link is not None or shard is not None)
        owner, since = place if place and shard else ("", -math.inf)
        return ShardCandidate(spec.id, used, total, spec.attributes.get("warm") == "true", in_service, owner, since)

    def _place(self, candidate: ShardCandidate, assignment: Assignment) -> None:
        agent_id, shards = candidate.id, self._plan.shards
        place, owner, reason = self._map.places.get(agent_id), assignment.owners[agent_id], None
        if self.is_frozen and owner != candidate.shard:
            if place is not None or self._sizes[owner] == shards[owner].spec.max_agents:
                owner, reason = candidate.shard, "it stays until the master has heard from all agents"
            else:
                self._sizes[owner] += 1
        if owner:
            shards[owner].agents[agent_id] = reason or assignment.reasons[agent_id].value
        agent = self._cluster.agents.get(agent_id)
        if not (owner or candidate.in_service or (place and agent and _is_expected_to_serve(agent))):
            if place is not None:
                self._move(agent_id, None)
        elif place is None or place.shard != owner:
            self._move(agent_id, Place(owner, self._cluster.now))

    def _move(self, agent_id: str, place: Place | None) -> None:
        plan = self._plan
        plan.moves[agent_id] = place
        plan.records[PLACE + agent_id] = None if place is None else encode(place)
        if owner := self._map.owner_of(agent_id):
            plan.removed.setdefault(owner, []).append(agent_id)
        if place is not None and place.shard:
            plan.added.setdefault(place.shard, []).append(agent_id)

    def _describe_shards(self, assignment: Assignment) -> None:
        plan, present = self._plan, self._map.by_name
        for position, (name, shard) in enumerate(plan.shards.items()):
            if name in present:
                shard.version = present[name].version + (name in plan.added or name in plan.removed)
            if name not in present or shard.version != present[name].version:
                plan.records[SHARD_VERSION + name] = encode(shard.version)
            if self._is_reconfigured:
                plan.records[SHARD + name] = encode(StoredShard(position, shard.spec))
            lacking = max(0, shard.spec.min_agents - len(shard.agents))
            shard.shortfall = lacking if self.is_frozen else assignment.shortfalls.get(name, 0)
        for name in present.keys() - plan.shards.keys():
            plan.records[SHARD + name] = plan.records[SHARD_VERSION + name] = None
        if not self.is_frozen:
            plan.next_due = assignment.next_due


def _is_expected_to_serve(agent: AgentRecord) -> bool:
    return not agent.unreachable and agent.drain_deadline is None
