"""When agents are assigned to shards, and how they are handed over.

A round is a stored change, so rounds and operators' changes run one after another. It pauses between slices of its
work. However many agents and loads change meanwhile, one more round follows.
"""

import math
from collections.abc import Sequence

from evenhand.master.core.offers.backoff import AgentBackoff
from evenhand.master.core.offers.lifecycle import Offers
from evenhand.master.core.shards.notices import ShardNotices
from evenhand.master.core.shards.planning import Plan, Planner
from evenhand.master.core.state import AgentRecord, Cluster, FrameworkRecord
from evenhand.master.core.stored import SHARD, Place
from evenhand.master.core.stored.journal import Steps, StoredChange, in_slices
from evenhand.model.errors import EvenhandError
from evenhand.model.shards import ShardSpec, ShardStatus, check_shards

_EVERY_SECONDS = 60.0
_AFTER_LOAD_SECONDS = 1.0
_STORE_AGAIN_SECONDS = 5.0
_REST_SECONDS = 0.2
# A round takes about 15 microseconds per agent, so this keeps rounds to a twentieth of the master's time.
_REST_SECONDS_PER_AGENT = 0.0003
_PER_SLICE = 100
_OUT_OF_REACH = "the agent is no longer in the framework's shard"


class Shards:
    def __init__(self, cluster: Cluster, offers: Offers, backoff: AgentBackoff) -> None:
        self._cluster = cluster
        self._map = cluster.shards
        self._offers = offers
        self._backoff = backoff
        self._notices = ShardNotices(cluster)
        self._is_queued = False
        self._rested_at = -math.inf
        # Moves that were made although the store refused them.
        self._unstored: dict[str, bytes | None] = {}
        # There are shards, and no round is on its way for the sake of load.
        self.watches_load = False
        if self._map.by_name:
            cluster.allocator.set_shards(self._map.specs)
            self.agents_changed()

    def set(self, specs: Sequence[ShardSpec], actor: str = "", *, keep_others: bool = False) -> StoredChange:
        check_shards(specs)
        return StoredChange(SHARD, self._configure(specs, actor, keep_others))

    def agents_changed(self) -> None:
        self._plan_round(self._cluster.now)

    def load_changed(self) -> None:
        self.watches_load = False
        self._plan_round(self._cluster.now + _AFTER_LOAD_SECONDS)

    def framework_changed(self, framework: FrameworkRecord, *, is_renamed: bool) -> None:
        allocator = self._cluster.allocator
        allocator.set_framework_name(framework.id, framework.spec.name)
        if self._map.by_name:
            self._notices.review_membership(framework)
            if is_renamed and framework.offers:
                self._offers.rescind(allocator.offers_out_of_reach(), _OUT_OF_REACH)

    def forget_subscription(self, framework: FrameworkRecord) -> None:
        self._notices.forget(framework)

    def _plan_round(self, time: float) -> None:
        if self._map.by_name:
            self._cluster.wake_by(max(time, self._rested_at), Shards._queue_round, self)

    def _queue_round(self) -> None:
        if not self._is_queued:
            self._is_queued = True
            self._cluster.journal.run(StoredChange(SHARD, self._reassign(), is_bulk=True))

    def _reassign(self) -> Steps[None]:
        yield None
        self._is_queued = False
        if not self._map.by_name:
            return
        self._begin_round()
        planner = Planner(self._cluster, self._map.specs)
        plan = yield from planner.plan()
        try:
            yield from self._store(plan)
        except EvenhandError:
            # A full disk must not keep a shard from its minimum, nor an agent that is back from all work.
            self._unstored |= plan.records
            self._plan_round(self._cluster.now + _STORE_AGAIN_SECONDS)
        self._publish(plan)
        yield from self._hand_over(plan, is_final=not planner.is_frozen)

    def _configure(self, specs: Sequence[ShardSpec], actor: str, keep_others: bool) -> Steps[list[ShardStatus]]:
        cluster, before = self._cluster, self._map.by_name
        if keep_others:
            specs = _with_others(specs, self._map.specs)
            check_shards(specs)
        planner = Planner(cluster, specs)
        plan = yield from planner.plan()
        yield from self._store(plan)
        self._notices.record_configuration(before, plan.shards, actor)
        cluster.allocator.set_shards(specs)
        self._publish(plan)
        self._begin_round()
        yield from in_slices(list(cluster.frameworks.values()), _PER_SLICE, self._notices.review_membership)
        yield from self._hand_over(plan, is_final=not planner.is_frozen)
        # Those that joined meanwhile are to wait for their round, and if no shard is left, none is to.
        unplaced = [agent for agent in cluster.agents.values() if agent.spec.id not in self._map.places]
        yield from in_slices(unplaced, _PER_SLICE, self._review)
        while out_of_reach := cluster.allocator.offers_out_of_reach():
            self._offers.rescind(out_of_reach[: 10 * _PER_SLICE], _OUT_OF_REACH)
            yield None
        # Agents and loads that changed during the planning were not being watched for.
        self._plan_round(cluster.now)
        return [shard.status() for shard in plan.shards.values()]

    def _begin_round(self) -> None:
        cluster = self._cluster
        self._rested_at = cluster.now + max(_REST_SECONDS, _REST_SECONDS_PER_AGENT * len(cluster.agents))
        self.watches_load = bool(self._map.by_name)
        cluster.cancel_wake(Shards._queue_round, self)
        self._plan_round(cluster.now + _EVERY_SECONDS)

    def _store(self, plan: Plan) -> Steps[None]:
        if records := self._unstored | plan.records:
            yield records
            self._unstored = {}

    def _publish(self, plan: Plan) -> None:
        before = self._map.by_name
        self._map.set_shards(plan.shards)
        self._notices.tell_of_moves(plan, before)

    def _hand_over(self, plan: Plan, *, is_final: bool) -> Steps[None]:
        yield from in_slices(list(plan.moves.items()), _PER_SLICE, lambda move: self._move(*move))
        if is_final:
            self._notices.record_shortfalls()
        self._plan_round(plan.next_due)

    def _move(self, agent_id: str, place: Place | None) -> None:
        cluster, earlier = self._cluster, self._map.move(agent_id, place)
        agent, owner = cluster.agents.get(agent_id), self._map.owner_of(agent_id)
        if agent is None or agent.unreachable:
            return
        if owner != (earlier.shard if earlier else ""):
            cluster.allocator.set_shard_of_agent(agent_id, owner)
            self._offers.rescind(cluster.allocator.offers_on(agent_id), "the agent has passed to another shard")
            self._backoff.clear(agent)
        self._review(agent)

    def _review(self, agent: AgentRecord) -> None:
        if not agent.removed:
            self._offers.review_agent(agent, "the agent has yet to be assigned to a shard")


def _with_others(specs: Sequence[ShardSpec], present: Sequence[ShardSpec]) -> list[ShardSpec]:
    """The order decides who grows first, so each other shard stays behind the one that it follows now."""
    merged, place = list(specs), 0
    given = {spec.name: spec for spec in specs}
    for spec in present:
        if spec.name in given:
            place = merged.index(given[spec.name])
        else:
            merged.insert(place, spec)
        place += 1
    return merged
