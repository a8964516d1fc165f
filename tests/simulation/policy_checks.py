"""What must hold of evictions, time limits and shards, and counts of how often holds, loans and moves are reached."""

from evenhand.master.core.stored import decode_state
from evenhand.model import ShardMode
from evenhand.model.roles import is_within


class PolicyChecks:
    def __init__(self, world, store):
        self._world, self._store = world, store
        # By task id, what the frameworks asked for.
        self.jobs = {}
        self._time_limits = {}
        self._leader_at_start = {}
        # By master, its shards as last seen: the version and agents of each.
        self._shards = {}
        self._stored_versions = {}

    def event_recorded(self, master, event):
        if event.kind in ("hold.began", "hold.ended", "task.evicted"):
            self._world.seen[f"{event.kind} {event.details.get('outcome') or event.details['cause']}"] += 1
        if event.kind == "hold.began" and "." in event.details["demand_id"]:
            self._world.seen["hold for a gang"] += 1

    def offers_made(self, master, offers):
        cluster, seen = master.core.cluster, self._world.seen
        for offer in offers:
            grant = offer.grant
            seen["loan of held room"] += grant.lent_by is not None
            if owner := cluster.shards.owner_of(grant.agent_id):
                is_member = owner == _home_of(cluster.shards.specs, offer.framework, grant.role)
                seen["offer in its own shard" if is_member else "offer in another's shard"] += 1

    # Only what is preemptible is evicted

    def task_started(self, launch):
        job = self.jobs[launch.task.id]
        assert launch.preemptible == job.preemptible, f"{job.id} is of the wrong kind"
        assert launch.owner == (job.entry.owner or launch.framework_owner), f"{job.id} has the wrong owner"
        self._check_time_limit(job, launch)
        self._leader_at_start[launch.launch_id] = self._store.leader

    def eviction_ordered(self, process):
        launch, seen = process.launch, self._world.seen
        assert self.jobs[launch.task.id].preemptible, f"{launch.task.id} is being evicted, but is not preemptible"
        seen["eviction under a later master"] += self._leader_at_start[launch.launch_id] is not self._store.leader
        seen["eviction under a restarted agent"] += process.was_adopted

    # A task has the time limit that is due to it, which no replacement prolongs

    def _check_time_limit(self, job, launch):
        limit = launch.task.time_limit_seconds
        if not launch.task.replaces:
            due = job.time_limit or job.entry.time_limit
            if not due and is_within(launch.role, "team"):
                policy = decode_state(self._store.records).roles["team"]
                due = policy.max_time_limit_seconds if job.entry.endless else policy.default_time_limit_seconds
            assert limit == due, f"{job.id} has a time limit of {limit}, not {due}"
        elif earlier := self._time_limits.get(launch.group_id):
            self._world.seen["replacement under a time limit"] += 1
            assert 0 < limit <= earlier, f"{job.id} has a time limit of {limit}, in a room that had {earlier}"
        self._time_limits[launch.group_id] = limit

    # Each agent has one owner, whose rules its offers keep to

    def master_stepped(self, master):
        cluster = master.core.cluster
        owners = {}
        for name, shard in cluster.shards.by_name.items():
            for agent_id in shard.agents:
                assert owners.setdefault(agent_id, name) == name, f"{agent_id} has two owners"
        self._check_versions(master)
        # A handover takes several slices.
        if cluster.shards.by_name and not master.core.has_slow_work:
            for agent_id in cluster.agents:
                assert cluster.shards.owner_of(agent_id) == owners.get(agent_id, ""), f"{agent_id} has two owners"
            for framework in cluster.frameworks.values():
                for grant in (
                    each for offer in framework.offers.values() for each in offer.grant.gang or [offer.grant]
                ):
                    owner = owners.get(grant.agent_id, "")
                    is_soft = owner and cluster.shards.by_name[owner].spec.mode is ShardMode.SOFT
                    home = _home_of(cluster.shards.specs, framework, grant.role)
                    assert is_soft or owner == home, f"{grant} is out of reach"

    # A version never falls, and rises exactly when the agents change

    def _check_versions(self, master):
        shards = {name: (each.version, set(each.agents)) for name, each in master.core.cluster.shards.by_name.items()}
        before, self._shards[master] = self._shards.get(master, {}), shards
        for name, (version, agents) in shards.items():
            if name in before and before[name] != (version, agents):
                old_version, old_agents = before[name]
                assert version > old_version and agents != old_agents, f"the version of {name} is wrong: {version}"
                self._world.seen["shard move"] += 1
                # Agents are handed over even if the store is full, and then the next master starts from further back.
                if master is self._store.leader and not master.was_refused_a_write:
                    stored = decode_state(self._store.records).shard_versions[name]
                    assert stored == version, f"the version of {name} was not stored first"

    def store_changed(self, state):
        before, self._stored_versions = self._stored_versions, state.shard_versions
        for name, version in state.shard_versions.items():
            assert version >= before.get(name, 0), f"the stored version of {name} fell"


def _home_of(specs, framework, role):
    listed = [spec.name for spec in specs if {framework.id, framework.spec.name} & set(spec.frameworks)]
    above = [(len(each), spec.name) for spec in specs for each in spec.roles if is_within(role, each)]
    return listed[0] if listed else max(above, default=(0, ""))[1]
