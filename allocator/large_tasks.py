"""Holds an agent's freed room for a task that the gaps between smaller ones never fit. docs/holds.md has the rules."""

import functools
import math
from collections.abc import Iterable, Sequence

from evenhand.allocator.holds import HoldOutcome, Holds
from evenhand.allocator.ledger import Ledger
from evenhand.allocator.records import Agent, Allocation, Client, Entry, Grant, Hold, Role, Want
from evenhand.allocator.reports import kept_by
from evenhand.allocator.shares import is_below
from evenhand.allocator.vectors import closest_to, excess, fits, lane_max, overlap
from evenhand.model.holds import HoldCause

_AGENTS_PER_HOLD = 10
_MOST_HOLDS = 16
_MOST_DOUBLINGS = 4
_LOANS_PER_REVIEW = 64


class LargeTasks:
    def __init__(self, ledger: Ledger, holds: Holds, after_seconds: float, for_seconds: float) -> None:
        self._ledger = ledger
        self._holds = holds
        self._after_seconds = after_seconds
        self._for_seconds = for_seconds
        # Open entries that have fitted no agent since they were first seen, with when each is due a hold.
        self.watched: dict[Want, dict[Entry, float]] = {}
        # For those whose hold ran out: how often, and on which agent last.
        self._expired: dict[Entry, tuple[int, Agent]] = {}
        # Preemptible demand that the next cycle is to try on held room.
        self.borrowers: list[Entry] = []
        self.steps = 0

    def review(self, now: float, entries: Sequence[Entry]) -> float:
        """`entries` is the open shaped demand. Returns when time alone could change something."""
        served = self._holds.take_served()
        if not self._for_seconds:
            return math.inf
        before, self.watched, self.steps = self.watched, {}, 0
        for entry in served:
            before.get(entry.want, {}).pop(entry, None)
            self._expired.pop(entry, None)
        for entry in entries:
            due = before.get(entry.want, {}).get(entry, now + self._after_seconds)
            self.watched.setdefault(entry.want, {})[entry] = due
        self._expired = {
            entry: past for entry, past in self._expired.items() if entry in self.watched.get(entry.want, ())
        }
        lines: dict[Role, list[Entry]] = {}
        for entry in entries:
            lines.setdefault(entry.client.role, []).append(entry)
        for hold in self._own_holds():
            self._end_if_over(hold, now, lines.get(hold.entry.client.role, ()))
        dues = {entry: max(self.watched[entry.want][entry], entry.client.no_holds_until) for entry in entries}
        self._begin_holds(sorted((entry for entry in entries if dues[entry] <= now), key=dues.__getitem__), lines, now)
        own = self._own_holds()
        self.borrowers = [entry for entry in entries if entry.preemptible] if own else []
        dues |= {entry: self.watched[entry.want][entry] for entry in entries if dues[entry] <= now}
        return min((time for time in (*dues.values(), *(hold.until for hold in own)) if time > now), default=math.inf)

    def note_growth(self, now: float) -> list[Grant]:
        """Demand that fits for a moment is not starved by its size, even if someone who is ahead gets that room."""
        most = functools.reduce(lane_max, {agent.free.total for agent in self._ledger.pool.grown}, 0)
        grants = []
        for want in [want for want in self.watched if want.need and fits(want.need.vector, most)]:
            for entry in list(self.watched[want]):
                if entry.position is not None and (agent := self._ledger.placer.present_fit(entry)):
                    if hold := hold_for_size(entry):
                        grants += self._move(hold, agent, now)
                    else:
                        del self.watched[want][entry]
            if not self.watched[want]:
                del self.watched[want]
        return grants

    def lend(self) -> list[Grant]:
        """Offers held room to preemptible demand, unless evicting the borrowers would complete the hold already."""
        borrowers, self.borrowers, grants = self.borrowers, [], []
        for hold in self._own_holds():
            need, lent = hold.entry.want.need, sum(task.bundle.total for task in borrowers_of(hold))
            if hold.kept.total and need and not hold.awaited and not fits(need.vector, hold.kept.total + lent):
                self._holds.let_go(hold)
                grants += self._lend_on(hold.agent, [entry for entry in borrowers if entry is not hold.entry])
                self._holds.take_part(hold)
        return grants

    def _lend_on(self, agent: Agent, entries: list[Entry]) -> list[Grant]:
        ledger, grants = self._ledger, list[Grant]()
        entries = [each for each in entries if each.position is not None and each.client.enabled]
        entries = [each for each in entries if each.scope.admits(agent.slot)]
        while entries and len(grants) < _LOANS_PER_REVIEW:
            entries = [each for each in entries if fits(ledger.placer.least_need(each), agent.free.total)]
            if (entry := min(entries, key=self._standing, default=None)) is None:
                break
            role = entry.client.role
            bundle = ledger.placer.cut(entry, agent.free, ledger.placer.allowance(role, True))
            # A task that goes towards a guarantee could not be evicted again.
            if bundle and entry.offered < entry.count and not overlap(ledger.quota.claim(role), bundle.vector):
                grants.append(ledger.offer(entry, agent, bundle))
            else:
                entries.remove(entry)
        return grants

    def _standing(self, entry: Entry) -> tuple[float, float]:
        ranking, client = self._ledger.ranking, entry.client
        share = ranking.shares.dominant
        return share(client.role.node.held) / (ranking.entitlement(client.role.node) or 1), share(client.node.held)

    def _own_holds(self) -> list[Hold]:
        return [hold for hold in self._holds.all if hold.cause is HoldCause.LARGE_TASK]

    def _end_if_over(self, hold: Hold, now: float, line: Iterable[Entry]) -> None:
        entry = hold.entry
        if now >= hold.until:
            # Its agent's tasks may never end, and then a hold only idles room that smaller tasks could use.
            times = self._expired.get(entry, (0, hold.agent))[0]
            self._expired[entry] = (times + 1, hold.agent)
            self._holds.end(hold, HoldOutcome.EXPIRED)
            if entry in self.watched.get(entry.want, ()):
                self.watched[entry.want][entry] = now + self._for_seconds * 2 ** min(times, _MOST_DOUBLINGS)
        elif not hold.awaited and not (self._is_allowed(entry) and self._qualifies(entry, line)):
            self._holds.end(hold, HoldOutcome.UNQUALIFIED)

    def _begin_holds(self, due: Iterable[Entry], lines: dict[Role, list[Entry]], now: float) -> None:
        ledger, roles = self._ledger, {hold.entry.client.role for hold in self._own_holds()}
        most = min(max(1, len(ledger.pool.by_id) // _AGENTS_PER_HOLD), _MOST_HOLDS)
        for entry in due:
            client = entry.client
            if len(roles) >= most:
                return
            if client.role in roles or any(hold.entry is entry for hold in client.holds):
                continue
            self.steps += 20
            if ledger.placer.present_fit(entry) or not self._is_allowed(entry):
                self.watched[entry.want][entry] = now + self._after_seconds
            elif ledger.placer.fits_an_empty_agent(entry) and self._qualifies(entry, lines[client.role]):
                if agent := self._nearest_agent(entry):
                    self._holds.begin(entry, agent, HoldCause.LARGE_TASK, now, now + self._for_seconds)
                    roles.add(client.role)
                else:
                    self.watched[entry.want][entry] = now + self._after_seconds

    def _is_allowed(self, entry: Entry) -> bool:
        """By the limits. Guarantees only slow a hold down, since it gathers nothing that is owed to others."""
        ledger, role, hold = self._ledger, entry.client.role, hold_for_size(entry)
        room, need = ledger.quota.allowance(role, 0, preemptible=True), ledger.placer.least_need(entry)
        if room is None:
            return True
        reserved = sum(ledger.roles.by_name[name].reservation for name in role.lineage)
        return fits(excess(need, reserved + (hold.kept.vector if hold else 0)), room)

    def _qualifies(self, entry: Entry, line: Iterable[Entry]) -> bool:
        ranking, role = self._ledger.ranking, entry.client.role
        share = ranking.shares.dominant
        kept = kept_by(hold for hold in self._own_holds() if role.name in hold.entry.client.role.lineage)
        if is_below(share(role.node.held - kept), ranking.entitlement(role.node)):
            return True
        own_share = self._share_without_holds(entry.client)
        ahead = (
            other
            for other in line
            if (other.client is entry.client and (other.position or 0) < (entry.position or 0))
            or (other.client is not entry.client and is_below(self._share_without_holds(other.client), own_share))
        )
        return not any(self._ledger.placer.fits_an_empty_agent(other) and self._is_allowed(other) for other in ahead)

    def _share_without_holds(self, client: Client) -> float:
        self.steps += 2
        return self._ledger.ranking.shares.dominant(client.node.held - kept_by(client.holds))

    def _nearest_agent(self, entry: Entry) -> Agent | None:
        """Of those that would fit it when empty, the one that lacks least. After an expiry, another if there is one."""
        placer, lineage = self._ledger.placer, entry.client.role.lineage
        self.steps += 2 * len(self._ledger.pool.by_id)
        fits_total = functools.cache(lambda total: bool(placer.cut(entry, total)))
        agents = [
            agent
            for agent in self._ledger.pool.by_slot.values()
            if agent.active and not agent.holds and fits_total(agent.total) and entry.scope.admits(agent.slot)
        ]
        if len(agents) > 1 and entry in self._expired and self._expired[entry][1] in agents:
            agents.remove(self._expired[entry][1])
        free = [agent.free.usable_by(lineage).total if agent.free.reserved else agent.free.total for agent in agents]
        return agents[closest_to(placer.least_need(entry), free)] if agents else None

    def _move(self, hold: Hold, agent: Agent, now: float) -> list[Grant]:
        """It has waited for its turn, and what it holds may be all that keeps its role's limit from allowing this."""
        entry = hold.entry
        if agent is hold.agent or hold.awaited or not entry.scope.admits(agent.slot):
            return []
        self._holds.end(hold, HoldOutcome.SUPERSEDED)
        self._holds.begin(entry, agent, HoldCause.LARGE_TASK, now, hold.until)
        return self._holds.gather_on(agent, now)


def hold_for_size(entry: Entry) -> Hold | None:
    return next(
        (hold for hold in entry.client.holds if hold.entry is entry and hold.cause is HoldCause.LARGE_TASK), None
    )


def borrowers_of(hold: Hold) -> list[Allocation]:
    """A hold gathers all that it lacks, so what has started on its agent since is either borrowed or no use to it."""
    return [task for task in hold.agent.tasks if task.preemptible and task.started_at >= hold.since]
