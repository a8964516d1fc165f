"""The shards, and where each agent is."""

from dataclasses import dataclass, field

from evenhand.master.core.stored import Place, StoredState
from evenhand.model.shards import ShardSpec, ShardStatus

_INHERITED = "an earlier master put it there"


@dataclass(slots=True, eq=False)
class Shard:
    spec: ShardSpec
    version: int
    # By id, why it has each.
    agents: dict[str, str] = field(default_factory=dict)
    shortfall: int = 0

    def status(self) -> ShardStatus:
        """The shard as operators see it. `agents` is replaced and never changed, so it need not be copied."""
        return ShardStatus(self.spec, self.version, self.agents, self.shortfall)


class ShardMap:
    """The shards by name, and each agent's place. In a handover `by_name` changes first, and `places` in slices."""

    def __init__(self, stored: StoredState, now: float) -> None:
        self.by_name = {spec.name: Shard(spec, stored.shard_versions.get(spec.name, 1)) for spec in stored.shard_specs}
        # An agent without a place is new, or was in the shared pool when it went out of service.
        self.places = {
            agent_id: Place(place.shard, min(place.since, now))
            for agent_id, place in stored.places.items()
            if not place.shard or place.shard in self.by_name
        }
        for agent_id, place in self.places.items():
            if shard := self.by_name.get(place.shard):
                shard.agents[agent_id] = _INHERITED
        for shard in self.by_name.values():
            shard.shortfall = max(0, shard.spec.min_agents - len(shard.agents))

    @property
    def specs(self) -> list[ShardSpec]:
        return [shard.spec for shard in self.by_name.values()]

    def owner_of(self, agent_id: str) -> str:
        """The name of the agent's shard, which is empty for the shared pool."""
        place = self.places.get(agent_id)
        return place.shard if place is not None and place.shard in self.by_name else ""

    def is_unassigned(self, agent_id: str) -> bool:
        """Whether the agent has yet to be given a place. Until then it is offered to nobody."""
        return bool(self.by_name) and agent_id not in self.places

    def set_shards(self, shards: dict[str, Shard]) -> None:
        self.by_name = shards

    def move(self, agent_id: str, place: Place | None) -> Place | None:
        """Gives the agent a new place, or none. Returns the one that it had."""
        earlier = self.places.pop(agent_id, None)
        if place is not None:
            self.places[agent_id] = place
        return earlier
