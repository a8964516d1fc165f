"""Says why an entry is not served, by the checks that allocating makes. Nothing here runs unless it is asked."""

import dataclasses
from collections.abc import Iterable, Iterator
from operator import itemgetter

from evenhand.allocator.census import Absence, Census, CensusTaker
from evenhand.allocator.ledger import Ledger
from evenhand.allocator.quota import room_under_limit
from evenhand.allocator.quota_reasons import guarantee_reasons, limit_reasons
from evenhand.allocator.ranking import Node
from evenhand.allocator.records import Agent, Client, Entry, Hold
from evenhand.allocator.vectors import Vector, excess, fits
from evenhand.model.demand import Demand
from evenhand.model.reasons import NearestMiss, Reason, ReasonKind, Waiting

# What rules out an agent, nearest to serving first.
_PASSING = (ReasonKind.FILTERED, ReasonKind.BACKED_OFF, ReasonKind.IN_OFFER, ReasonKind.HELD, ReasonKind.CLUSTER_FULL)
_ABSENT = (ReasonKind.AGENT_SICK, ReasonKind.DRAINING, ReasonKind.AGENT_AWAY)
_LASTING = (ReasonKind.OUTSIDE_SHARD, ReasonKind.RESERVED, ReasonKind.FITS_NO_AGENT, ReasonKind.CONSTRAINT)
_MOST_HOLDERS = 3

# Where a node stands, and a client under it that is waiting.
_Leader = tuple[float, Node[Client], Client]


class Explainer:
    """Good until the allocator next changes. `steps` grows by about one for each agent that it looks at."""

    def __init__(self, ledger: Ledger, absence: Absence, *, names_rivals: bool = True) -> None:
        self._ledger = ledger
        self._taker = CensusTaker(ledger, absence)
        self._leaders: dict[Node[Client], list[_Leader]] | None = None if names_rivals else {}

    @property
    def steps(self) -> int:
        return self._taker.steps

    def explain(self, entry: Entry, agent_id: str = "") -> Waiting:
        """With `agent_id`, as if that were the only agent."""
        client, pool = entry.client, self._ledger.pool
        census = self._taker.of_one(entry, pool.by_id[agent_id]) if agent_id else self._taker.of_all(entry)
        with_room = census.with_room
        on_agents = [] if with_room else list(self._agent_reasons(entry, census))
        # No limit matters to what could never run, and lack of room matters little to what a limit stops.
        could_ever_run = with_room or any(census.ruled_out[kind] for kind in (*_PASSING, *_ABSENT))
        own = list(self._standing(client))
        if hold := next(
            (each for each in client.holds if each.entry is entry and agent_id in ("", each.agent.spec.id)), None
        ):
            (on_agents if hold.is_idle else own).append(self._own_hold(hold))
            if hold.is_waiting:
                # What it has gathered counts against its limit already.
                rest = excess(self._ledger.placer.least_need(entry), hold.kept.total)
                own += limit_reasons(self._ledger, client.role, rest, False) if hold.is_capped else ()
                own += guarantee_reasons(self._ledger, client.role, rest, pool.free, has_room=False)
        elif (need := self._need_beyond_allowance(entry, census)) is not None:
            own += limit_reasons(self._ledger, client.role, need, entry.preemptible)
            if not (entry.preemptible and self._ledger.quota.usage_known):
                kept = guarantee_reasons(self._ledger, client.role, need, pool.free, has_room=bool(census.examples))
                (own if census.examples else on_agents).extend(kept)
        reasons = own + on_agents if could_ever_run else on_agents + own
        demand = entry.demand
        if demand is not None and demand.count is not None:
            demand = dataclasses.replace(demand, count=int(entry.count))
        return Waiting(
            client.framework.id,
            client.role.name,
            demand,
            reasons or [Reason(ReasonKind.READY)],
            1 if agent_id else len(pool.by_id),
            with_room,
            self._ruled_out(entry, census),
            None if with_room else self._nearest_miss(census),
        )

    def explain_unasked(self, client: Client, demand: Demand) -> Waiting:
        """As if the client had asked for that too."""
        with self._ledger.demand.imagined(client, demand) as entry:
            return self.explain(entry)

    def _standing(self, client: Client) -> Iterator[Reason]:
        if client.suppressed:
            yield Reason(ReasonKind.SUPPRESSED, role=client.role.name)
        if client.framework.paused:
            yield Reason(ReasonKind.BACKED_OFF)
        if self._ledger.quota.is_on_hold(client.role):
            yield Reason(ReasonKind.AGENTS_AWAITED, role=client.role.limiters[0].name)

    def _own_hold(self, hold: Hold) -> Reason:
        agent_id, lanes = hold.agent.spec.id, self._ledger.codec.lanes
        if not hold.is_waiting:
            return Reason(ReasonKind.EVICTING, agent_id=agent_id, until=hold.until)
        needed, held = lanes.unpack_all(self._ledger.placer.least_need(hold.entry)), lanes.unpack_all(hold.kept.total)
        resource = min(needed, key=lambda name: (round(held.get(name, 0) / needed[name], 2), name == "mem"))
        return Reason(
            ReasonKind.HOLDING,
            agent_id=agent_id,
            resource=resource,
            needed=needed[resource],
            held=held.get(resource, 0),
            until=hold.until,
        )

    def _need_beyond_allowance(self, entry: Entry, census: Census) -> Vector | None:
        """What to hold against limits and guarantees, unless they allow a grant."""
        placer, roomy = self._ledger.placer, census.examples
        if (allowance := placer.allowance(entry.client.role, entry.preemptible)) is None:
            return None
        self._taker.steps += 5 * len(roomy)
        if any(placer.cut(entry, agent.free, allowance) for agent in roomy):
            return None
        return self._unreserved_need(entry, roomy[0]) if roomy else placer.least_need(entry)

    def _unreserved_need(self, entry: Entry, agent: Agent) -> Vector:
        """The least that a grant on the agent would count against a limit."""
        lanes, usable = self._ledger.codec.lanes, agent.free.usable_by(entry.client.role.lineage)
        need = self._ledger.placer.least_need(entry)
        if entry.want.shape is None:
            need = next(each for each in entry.client.framework.minimum if fits(each, usable.total))
            # Without a minimum, a trace of anything would do.
            need = need or lanes.pack(dict.fromkeys(lanes.unpack(usable.vector), 1))
        return excess(need, usable.total - usable.vector)

    def _agent_reasons(self, entry: Entry, census: Census) -> Iterator[Reason]:
        counts = census.ruled_out
        if not self._ledger.pool.by_id:
            yield Reason(ReasonKind.NO_AGENTS)
        if counts[ReasonKind.FILTERED]:
            yield Reason(ReasonKind.FILTERED, counts[ReasonKind.FILTERED], until=census.filtered_until)
        if counts[ReasonKind.BACKED_OFF]:
            yield Reason(ReasonKind.BACKED_OFF, counts[ReasonKind.BACKED_OFF])
        for holder, agents in census.holders.most_common(_MOST_HOLDERS):
            yield Reason(ReasonKind.IN_OFFER, agents, framework_id=holder)
        if census.hold is not None:
            claimant = census.hold.entry.client
            whose = (claimant.role.name, claimant.framework.id, census.hold.agent.spec.id)
            yield Reason(ReasonKind.HELD, counts[ReasonKind.HELD], *whose, until=census.hold.until)
        if counts[ReasonKind.CLUSTER_FULL]:
            yield self._lack_of_room(entry, census)
            yield from self._rival(entry.client)
        yield from (Reason(kind, counts[kind], agent_id=census.absent[kind]) for kind in _ABSENT if counts[kind])
        if counts[ReasonKind.OUTSIDE_SHARD]:
            yield Reason(ReasonKind.OUTSIDE_SHARD, counts[ReasonKind.OUTSIDE_SHARD], shard=entry.client.shard)
        if not any(counts[kind] for kind in (*_PASSING, *_ABSENT)):
            yield from self._lasting_reasons(entry, census)

    def _lasting_reasons(self, entry: Entry, census: Census) -> Iterator[Reason]:
        counts = census.ruled_out
        if counts[ReasonKind.RESERVED]:
            yield Reason(ReasonKind.RESERVED, counts[ReasonKind.RESERVED], role=census.reserved_for)
        if counts[ReasonKind.FITS_NO_AGENT]:
            resource, needed, most = self._beyond_every_agent(entry, census)
            agents = counts[ReasonKind.FITS_NO_AGENT]
            yield Reason(ReasonKind.FITS_NO_AGENT, agents, resource=resource, needed=needed, bound=most)
        for constraint, agents in sorted(census.failures.items(), key=lambda failure: -failure[1]):
            yield Reason(ReasonKind.CONSTRAINT, agents, constraint=str(constraint))

    def _beyond_every_agent(self, entry: Entry, census: Census) -> tuple[str, int, int]:
        """A resource, how much is needed, and how much the nearest agent has."""
        lanes, shape = self._ledger.codec.lanes, entry.want.shape
        if entry.want.need is None and shape is not None:
            unknown = [(name, amount, 0) for name, amount in shape.scalars.items() if name not in lanes.scalar]
            return [*unknown, *((name, 0, 0) for name in (*shape.ranges, *shape.sets) if name not in lanes.counted)][0]
        if census.nearest is not None:
            need = lanes.unpack_all(self._ledger.placer.least_need(entry))
            lacks = lanes.unpack_all(census.nearest[1])
            resource = _to_name(lacks)
            return resource, need[resource], need[resource] - lacks[resource]
        return "", 0, 0

    def _lack_of_room(self, entry: Entry, census: Census) -> Reason:
        lanes, need = self._ledger.codec.lanes, self._ledger.placer.least_need(entry)
        needed, free = lanes.unpack_all(need), lanes.unpack_all(census.free)
        short = [name for name, amount in needed.items() if free.get(name, 0) < amount]
        resource = _to_name(short or (lanes.unpack_all(census.nearest[1]) if census.nearest else ()))
        kind, agents = self._kind_of_full(entry, census), census.ruled_out[ReasonKind.CLUSTER_FULL]
        return Reason(kind, agents, resource=resource, needed=needed.get(resource, 0), bound=free.get(resource, 0))

    def _kind_of_full(self, entry: Entry, census: Census) -> ReasonKind:
        """Fragmented: enough is free on the agents that would do, but not on any one of them."""
        is_enough = census.nearest is not None and fits(self._ledger.placer.least_need(entry), census.free)
        return ReasonKind.FRAGMENTED if is_enough else ReasonKind.CLUSTER_FULL

    def _ruled_out(self, entry: Entry, census: Census) -> dict[ReasonKind, int]:
        full = self._kind_of_full(entry, census)
        counts = ((kind, census.ruled_out[kind]) for kind in (*_PASSING, *_ABSENT, *_LASTING))
        return {full if kind is ReasonKind.CLUSTER_FULL else kind: count for kind, count in counts if count}

    def _nearest_miss(self, census: Census) -> NearestMiss | None:
        if census.nearest is None:
            return None
        agent, lacks = census.nearest
        return NearestMiss(agent.spec.id, agent.spec.hostname, self._ledger.codec.lanes.unpack_all(lacks))

    def _rival(self, client: Client) -> Iterator[Reason]:
        """Who is first for room that comes free, at the highest level of the tree at which the client is behind."""
        if self._leaders is None:
            self._leaders = self._rank_contenders()
        ranking, path, node = self._ledger.ranking, [], client.node
        while node.parent is not None:
            path.append((node.parent, node))
            node = node.parent
        for parent, own in reversed(path):
            for standing, other, rival in self._leaders.get(parent, ()):
                if other is not own and standing < ranking.standing(own):
                    share, rival_share = (ranking.shares.dominant(each.held) for each in (own, other))
                    whose = (rival.role.name, rival.framework.id)
                    yield Reason(ReasonKind.FAIR_SHARE, 0, *whose, share=share, rival_share=rival_share)
                    return

    def _rank_contenders(self) -> dict[Node[Client], list[_Leader]]:
        """By node, its first two children that have demand which only lack of room stops, each with one such client."""
        ledger = self._ledger
        contenders: dict[Node[Client], dict[Node[Client], Client]] = {}
        for role in ledger.roles.by_name.values():
            for client in role.clients:
                if client.enabled and self._contends(client):
                    node = client.node
                    while node.parent is not None and node not in contenders.setdefault(node.parent, {}):
                        contenders[node.parent][node] = client
                        node = node.parent
        return {
            parent: sorted(
                ((ledger.ranking.standing(node), node, client) for node, client in children.items()), key=itemgetter(0)
            )[:2]
            for parent, children in contenders.items()
        }

    def _contends(self, client: Client) -> bool:
        """By its first open entry alone, which keeps this to a step for each client."""
        placer, role = self._ledger.placer, client.role
        entry = next(filter(is_open, client.entries), None)
        if entry is None or not placer.fits_an_empty_agent(entry):
            return False
        return all(
            fits(placer.least_need(entry), room_under_limit(limiter, role, entry.preemptible))
            for limiter in role.limiters
        )


def is_open(entry: Entry) -> bool:
    return entry.offered < entry.count


def _to_name(lacking: Iterable[str]) -> str:
    """Memory comes last, since a default amount of it is short whenever the CPUs that it goes with are."""
    return min(lacking, key=lambda name: name == "mem", default="")
