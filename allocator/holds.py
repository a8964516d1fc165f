"""Keeps what comes free on an agent for one task, and offers it once it is enough.

`large_tasks` and `reclaim` decide who gets a hold. What a hold has gathered is charged like an offer, so it counts in
the role's share and limits, and is out of everyone else's sight.
"""

import dataclasses
import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from evenhand.allocator.bundles import EMPTY, Bundle
from evenhand.allocator.ledger import Ledger
from evenhand.allocator.placement import cut_to
from evenhand.allocator.records import Agent, Allocation, Client, Entry, Grant, Hold
from evenhand.allocator.vectors import Vector, fits
from evenhand.model.holds import HoldCause, HoldStatus

_FIRST_PENALTY_SECONDS = 30.0
_LONGEST_PENALTY_SECONDS = 3600.0


class HoldOutcome(enum.Enum):
    SERVED = "served"
    WITHDRAWN = "withdrawn"
    UNQUALIFIED = "unqualified"
    EXPIRED = "expired"
    AGENT_GONE = "agent_gone"
    # By another hold for the same task, which will be served sooner.
    SUPERSEDED = "superseded"


@dataclass(frozen=True, slots=True)
class HoldBegan:
    hold: HoldStatus


@dataclass(frozen=True, slots=True)
class HoldEnded:
    hold: HoldStatus
    outcome: HoldOutcome


@dataclass(frozen=True, slots=True)
class Eviction:
    """The caller is to stop the task, and release `allocation` once it is gone. The rest is about the claimant."""

    allocation: Allocation
    cause: HoldCause
    framework_id: str
    role: str


Notice = HoldBegan | HoldEnded | Eviction


class Holds:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.all: dict[Hold, None] = {}
        self.notices: list[Notice] = []
        self._served: set[Entry] = set()

    def take_served(self) -> set[Entry]:
        served, self._served = self._served, set()
        return served

    def begin(
        self, entry: Entry, agent: Agent, cause: HoldCause, now: float, until: float, awaited: Sequence[Allocation] = ()
    ) -> Hold:
        """It gathers from the next cycle on, before anyone else is served."""
        hold = Hold(entry, agent, cause, now, until, awaited)
        self.all[hold] = entry.client.holds[hold] = None
        agent.holds += (hold,)
        self._ledger.pool.grown[agent] = None
        self.notices.append(HoldBegan(self.status(hold)))
        return hold

    def evict_for(self, hold: Hold, victims: Iterable[Allocation]) -> None:
        client = hold.entry.client
        for victim in victims:
            self._ledger.doomed_tasks[victim] = None
            victim.client.was_evicted |= hold.cause is not HoldCause.LARGE_TASK
            self.notices.append(Eviction(victim, hold.cause, client.framework.id, client.role.name))

    def end(self, hold: Hold, outcome: HoldOutcome) -> None:
        self.notices.append(HoldEnded(self.status(hold), outcome))
        self.let_go(hold)
        del self.all[hold], hold.entry.client.holds[hold]
        hold.agent.holds = tuple(each for each in hold.agent.holds if each is not hold)

    def end_unwanted(self, holds: Iterable[Hold]) -> None:
        """Those whose demand or agent is no longer there for them."""
        wanted: dict[Entry, int] = {}
        for hold in list(holds):
            entry, agent = hold.entry, hold.agent
            wanted[entry] = wanted.get(entry, 0) + 1
            if entry.position is None or not entry.client.enabled or entry.offered + wanted[entry] > entry.count:
                self.end(hold, HoldOutcome.WITHDRAWN)
            elif not agent.active or not self._is_in_reach(hold):
                self.end(hold, HoldOutcome.AGENT_GONE)

    def _is_in_reach(self, hold: Hold) -> bool:
        """A hold is served first, and only a guarantee comes before a soft shard's members."""
        if hold.cause is HoldCause.GUARANTEE:
            return self._ledger.reach.may_use(hold.entry.client, hold.agent)
        return hold.agent.shard == hold.entry.client.shard

    def gather(self, now: float) -> list[Grant]:
        """For the holds that something may have come free for. Returns the offers of those that are complete."""
        ledger, grants = self._ledger, []
        stirred = [hold for hold in self.all if hold.is_capped or hold.agent in ledger.pool.grown]
        agents = dict.fromkeys(hold.agent for hold in stirred)
        if any(not hold.is_waiting for hold in stirred):
            # Those that merely wait may be using up a limit that these need.
            agents.update((hold.agent, None) for hold in self.all if hold.is_waiting)
        self.end_unwanted([hold for agent in agents for hold in agent.holds])
        for hold in self._let_go_of([hold for agent in agents for hold in agent.holds]):
            entry, agent = hold.entry, hold.agent
            if entry.offered < entry.count and (whole := self._whole(hold)):
                self.end(hold, HoldOutcome.SERVED)
                grants.append(ledger.offer(entry, agent, whole))
                entry.client.offer_from_hold = grants[-1]
                self._served.add(entry)
                penalise(entry.client, now)
            else:
                self.take_part(hold)
        return grants

    def _whole(self, hold: Hold) -> Bundle | None:
        """A hold may not keep what is owed to a guarantee, but its task may borrow that once it makes up the rest."""
        placer, entry, free = self._ledger.placer, hold.entry, hold.agent.free
        whole = placer.cut(entry, free, self._room(hold))
        if whole or not entry.preemptible:
            return whole
        whole = placer.cut(entry, free, placer.allowance(entry.client.role, True))
        # Holds are served first, so it would take the room from under its owner, and be evicted for that.
        return whole if whole and not self._is_anyone_owed_waiting(entry) else None

    def _is_anyone_owed_waiting(self, beside: Entry) -> bool:
        ledger = self._ledger
        owed = (role for role in ledger.roles.by_name.values() if role.guarantors and ledger.quota.claim(role))
        clients = (client for role in owed if role is not beside.client.role for client in role.clients)
        return any(client.enabled and client.unfinished_entries for client in clients)

    def trim(self) -> None:
        """To new limits and guarantees."""
        for hold in self._let_go_of(self.all):
            self.take_part(hold)

    def _let_go_of(self, holds: Iterable[Hold]) -> list[Hold]:
        """Gives them in the order to gather in: what was evicted for one task must not go to one that merely waits."""
        in_order = sorted(holds, key=lambda hold: hold.is_waiting)
        for hold in in_order:
            self.let_go(hold)
        return in_order

    def take_part(self, hold: Hold) -> None:
        """As much of the shape as is free, and for a hold that merely waits, allowed.

        Any other may be short only of a limit that its victims elsewhere will free, and must not lose its agent's room
        meanwhile. It is offered nothing until the limit does allow it.
        """
        ledger, entry = self._ledger, hold.entry
        shape, lineage, room = entry.want.shape, entry.client.role.lineage, self._room(hold)
        assert shape is not None
        usable = hold.agent.free.usable_by(lineage)
        source = cut_to(usable, room if hold.is_waiting else None)
        there = ledger.codec.unpack(source).flattened()
        part = shape - (shape - there)
        need = ledger.codec.need(part, min(entry.want.ports, (there.ports - part.ports).size))
        hold.kept = (need and ledger.codec.draw(source, need, lineage)) or EMPTY
        hold.is_capped = room is not None and not fits(usable.vector, room)
        if hold.kept.total:
            ledger.take(entry.client, hold.agent, hold.kept)

    def let_go(self, hold: Hold) -> None:
        kept, hold.kept = hold.kept, EMPTY
        if kept.total:
            self._ledger.give_back(hold.entry.client, hold.agent, kept)

    def status(self, hold: Hold) -> HoldStatus:
        client, demand = hold.entry.client, hold.entry.demand
        assert demand is not None
        return HoldStatus(
            client.framework.id,
            client.role.name,
            dataclasses.replace(demand, count=1),
            hold.agent.spec.id,
            hold.cause,
            self._ledger.codec.lanes.unpack(hold.kept.total),
            hold.since,
            hold.until,
            len(hold.still_awaited),
            client.framework.name,
        )

    def _room(self, hold: Hold) -> Vector | None:
        """Held room cannot be evicted, so only an eviction's, which is brief, may borrow a guarantee."""
        borrows = hold.entry.preemptible and hold.cause is not HoldCause.LARGE_TASK
        return self._ledger.placer.allowance(hold.entry.client.role, borrows)


def penalise(client: Client, now: float) -> None:
    """Until it launches from a hold's offer, a client waits ever longer for its next hold, which costs others room."""
    if now >= client.no_holds_until:
        seconds = min(2 * client.penalty_seconds, _LONGEST_PENALTY_SECONDS) or _FIRST_PENALTY_SECONDS
        client.penalty_seconds, client.no_holds_until = seconds, now + seconds
