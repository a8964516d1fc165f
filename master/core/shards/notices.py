"""What member frameworks and the history are told of shards."""

from collections.abc import Mapping

from evenhand.master.core.shards.map import Shard
from evenhand.master.core.shards.planning import Plan
from evenhand.master.core.state import Cluster, FrameworkRecord
from evenhand.model.events import ShardChanged
from evenhand.model.phrases import counted

# A larger handover would push everything else about shards out of the history.
_MOST_MOVES_RECORDED = 100


class ShardNotices:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._reported_short: set[str] = set()
        # By connected framework, the shards that it has been told it is a member of, and the latest version of each.
        self._told: dict[FrameworkRecord, dict[str, int]] = {}
        self._whole: dict[str, ShardChanged] = {}

    def review_membership(self, framework: FrameworkRecord) -> None:
        """Tells the framework all of each shard that it has joined, and of the end of each that it has left."""
        cluster, link = self._cluster, framework.link
        if link is None:
            return
        owners = (cluster.allocator.shard_of(framework.id, role) for role in framework.spec.roles)
        names = dict.fromkeys(filter(None, owners))
        told = self._told.setdefault(framework, {})
        for name in [name for name in told if name not in names]:
            cluster.links.tell_framework(link, ShardChanged(name, told.pop(name), (), (), complete=True))
        for name in names:
            if name not in told:
                told[name] = cluster.shards.by_name[name].version
                cluster.links.tell_framework(link, self._whole_of(name))

    def forget(self, framework: FrameworkRecord) -> None:
        self._told.pop(framework, None)

    def tell_of_moves(self, plan: Plan, before: Mapping[str, Shard]) -> None:
        """Tells members and the history of a plan whose shards the map has just been given."""
        cluster, changes = self._cluster, {}
        self._whole.clear()
        for name, shard in plan.shards.items():
            if name not in before or shard.version != before[name].version:
                added, removed = (tuple(sorted(ids.get(name, ()))) for ids in (plan.added, plan.removed))
                changes[name] = ShardChanged(name, shard.version, added, removed)
                if added or removed:
                    self._record_change(shard, changes[name])
        for framework in cluster.frameworks.values() if changes else ():
            told = self._told.get(framework, {})
            for name in filter(changes.get, told):
                told[name] = changes[name].version
                cluster.links.tell_framework(framework.link, changes[name])
        self._record_moves(plan)

    def record_configuration(self, before: Mapping[str, Shard], after: Mapping[str, Shard], actor: str) -> None:
        for name, shard in after.items():
            if name not in before or before[name].spec != shard.spec:
                deed = "changed" if name in before else "made"
                self._record("configured", name, f"{actor!r} {deed} shard {name!r}", actor=actor)
        for name in before:
            if name not in after:
                self._reported_short.discard(name)
                self._record("dropped", name, f"{actor!r} dropped shard {name!r}", actor=actor)

    def record_shortfalls(self) -> None:
        """Records each shortfall once when it begins, and once when it ends."""
        for name, shard in self._cluster.shards.by_name.items():
            minimum = f"its minimum of {counted(shard.spec.min_agents, 'agent')}"
            if shard.shortfall and name not in self._reported_short:
                self._reported_short.add(name)
                message = f"shard {name!r} is {shard.shortfall} short of {minimum}"
                self._record("short", name, message, shortfall=shard.shortfall)
            elif not shard.shortfall and name in self._reported_short:
                self._reported_short.remove(name)
                self._record("filled", name, f"shard {name!r} has {minimum}")

    def _whole_of(self, name: str) -> ShardChanged:
        if name not in self._whole:
            shard = self._cluster.shards.by_name[name]
            self._whole[name] = ShardChanged(name, shard.version, tuple(sorted(shard.agents)), (), complete=True)
        return self._whole[name]

    def _record_change(self, shard: Shard, change: ShardChanged) -> None:
        added, removed = len(change.added), len(change.removed)
        news = f"gained {counted(added, 'agent')} and lost {removed}, and has {len(shard.agents)}"
        message = f"shard {change.shard!r} {news} (version {change.version})"
        self._record("changed", change.shard, message, version=change.version, added=added, removed=removed)

    def _record_moves(self, plan: Plan) -> None:
        cluster = self._cluster
        old, new = ({each: name for name, ids in by.items() for each in ids} for by in (plan.removed, plan.added))
        moved = old | new
        cluster.stats.shard_moves += len(moved)
        for agent_id in moved if len(moved) <= _MOST_MOVES_RECORDED else ():
            if agent := cluster.agents.get(agent_id):
                source, target = old.get(agent_id, ""), new.get(agent_id, "")
                why = f": {plan.shards[target].agents[agent_id]}" if target else ""
                message = f"agent {agent_id!r} moved from {pool_in_words(source)} to {pool_in_words(target)}{why}"
                cluster.record("shard.agent_moved", message, agent, {"shard_before": source, "shard": target})

    def _record(self, kind: str, shard: str, message: str, actor: str = "", **figures: int) -> None:
        details = {"shard": shard} | {name: str(figure) for name, figure in figures.items()}
        self._cluster.record(f"shard.{kind}", message, None, details, actor=actor)


def pool_in_words(shard: str) -> str:
    return f"shard {shard!r}" if shard else "the shared pool"
