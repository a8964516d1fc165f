"""The schedule by which the master is told the framework's roles, and the demand in each.

Telling it costs in proportion to the length, so a long list is told less often. That holds for each role and for each
owner, so that one owner's many queues or roles make only that owner wait.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator

from evenhand.frameworks.jobs.core.demand.queues import DemandQueue, Queues
from evenhand.frameworks.jobs.core.demand.shortlist import Shortlist, choose, share_of
from evenhand.frameworks.jobs.core.effects import Request, TakeRoles
from evenhand.frameworks.jobs.core.rates import Cooldown, RateLimit, Turns
from evenhand.model import Offer
from evenhand.model.demand import MAX_COUNT
from evenhand.model.frameworks import count_levels

# For an entry or a role's level. It keeps each to a fifth of the calls that the master allows a token.
_SECONDS_PER_ITEM = 0.0005
# For a queue that is only ranked.
_SECONDS_PER_QUEUE = 0.00002
_BURST_SECONDS = 0.5
# In place of an owner: the role's last picks are to be stated again.
_NOBODY = ""


class Requests:
    """What is still to be told, and when. `roles` are those that the framework subscribes with."""

    def __init__(self, queues: Queues, rate_limit: RateLimit, roles: Collection[str]) -> None:
        self._queues = queues
        self._turns = Turns(rate_limit)
        self._wanted_roles = self._roles = frozenset(roles)
        self._roles_are_told = True
        # By role and owner.
        self._shortlists: dict[str, dict[str, Shortlist]] = {}
        self._due: dict[tuple[str, str], float] = {}
        self._crowded: dict[tuple[str, str], Shortlist] = {}
        self._roles_cooldown = _new_cooldown()
        self._role_cooldowns: defaultdict[str, Cooldown] = defaultdict(_new_cooldown)
        self._owner_cooldowns: defaultdict[str, Cooldown] = defaultdict(_new_cooldown)

    @property
    def wake_at(self) -> float:
        roles_at = math.inf if self._roles_are_told else self._roles_cooldown.ends_at
        return min([roles_at, self._turns.round_ends_at, *map(self._ready_at, self._due)])

    @property
    def leaves_queues_out(self) -> bool:
        return bool(self._crowded)

    def is_left_out(self, queue: DemandQueue, owner: str) -> bool:
        shortlist = self._crowded.get((queue.shape.role, owner))
        return shortlist is not None and queue not in shortlist.asked

    def set_roles(self, roles: Collection[str]) -> None:
        if self._wanted_roles != frozenset(roles):
            self._wanted_roles, self._roles_are_told = frozenset(roles), False

    def restate_roles(self) -> None:
        self._roles_are_told = False

    def restate(self, role: str) -> None:
        self._due[role, _NOBODY] = -math.inf

    def note_offer(self, offer: Offer, now: float, *, was_used: bool) -> None:
        self._turns.note_offer(offer.role, now, was_used=was_used)
        self.restate(offer.role)

    def mark_dirty(self, now: float, *, agents_changed: bool = False) -> None:
        """Room may have come for queues that are left out."""
        for key, shortlist in self._crowded.items():
            shortlist.mark_dirty(agents_changed=agents_changed)
            self._plan(key, shortlist.due_at(now))

    def take_due(self, now: float) -> Iterator[TakeRoles | Request]:
        self._take_changes()
        if not self._roles_are_told and self._roles_cooldown.ends_at <= now:
            for role in self._roles - self._wanted_roles:
                self._role_cooldowns.pop(role, None)
            self._roles, self._roles_are_told = self._wanted_roles, True
            self._roles_cooldown.add(now, _SECONDS_PER_ITEM * count_levels(list(self._roles)))
            yield TakeRoles(sorted(self._roles))
        for role in self._turns.advance(now):
            self.restate(role)
        roles: dict[str, None] = {}
        for key in list(self._due):
            if self._ready_at(key) <= now:
                del self._due[key]
                self._pick(*key, now)
                roles[key[0]] = None
        yield from (self._request(role, now) for role in roles if role in self._roles)

    def _take_changes(self) -> None:
        for owner, queue, step in self._queues.take_changes():
            role = queue.shape.role
            of_role = self._shortlists.setdefault(role, {})
            shortlist = of_role[owner] = of_role.get(owner) or Shortlist()
            shortlist.note(queue, step)
            self._due[role, owner] = -math.inf
            if not shortlist.queues:
                del of_role[owner]
                self._crowded.pop((role, owner), None)
                if not of_role:
                    del self._shortlists[role]

    def _ready_at(self, key: tuple[str, str]) -> float:
        role, owner = key
        if role not in self._roles:
            # It waits until the role is taken, or is dropped with it.
            return math.inf if role in self._wanted_roles else -math.inf
        return max(self._due[key], self._role_cooldowns[role].ends_at, self._owner_cooldowns[owner].ends_at)

    def _pick(self, role: str, owner: str, now: float) -> None:
        of_role = self._shortlists.get(role, {})
        if shortlist := of_role.get(owner):
            shortlist.pick(now, share_of(of_role.values()))
            seconds = _SECONDS_PER_ITEM * len(shortlist.picks) + _SECONDS_PER_QUEUE * len(shortlist.queues)
            self._owner_cooldowns[owner].add(now, seconds)

    def _request(self, role: str, now: float) -> Request:
        of_role = self._shortlists.get(role, {})
        queues = choose(of_role.values(), now)
        for owner, shortlist in of_role.items():
            self._crowded.pop((role, owner), None)
            if shortlist.is_crowded:
                self._crowded[role, owner] = shortlist
                self._plan((role, owner), shortlist.due_at(now))
        self._role_cooldowns[role].add(now, _SECONDS_PER_ITEM * len(queues))
        counts = (self._turns.to_ask_for(role, now, min(queue.total, MAX_COUNT)) for queue in queues)
        return Request(role, [queue.shape.entry(queue.id, count) for queue, count in zip(queues, counts, strict=True)])

    def _plan(self, key: tuple[str, str], time: float) -> None:
        if time < self._due.get(key, math.inf):
            self._due[key] = time


def _new_cooldown() -> Cooldown:
    return Cooldown(_BURST_SECONDS)
