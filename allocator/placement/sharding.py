"""Which shard owns each agent: one pure function of the shards, the agents' load and their present owners.

Agents move only for the causes below, which are listed by precedence. Each improves the assignment without undoing
an earlier one, so while loads stay as they are, moves stop.

1. A shard is above its maximum.
2. A shard is below its minimum, or meets it with an agent outside its range while one inside can be had.
3. An agent is well outside its shard's range.
4. A shard that prefers warm agents can have another.
5. A shard has room for an agent of the shared pool that is in its range.
"""

import enum
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from evenhand.model.shards import ShardSpec

HYSTERESIS_POINTS = 5
# So that a surge of load does not take a large shard apart in one step.
MAX_LEAVING = 250
_PAUSE_SECONDS = 1.0
_MAX_ROUNDS = 8
_PERCENTS = range(101)


class ShardReason(enum.Enum):
    """Why an agent is where it is. The value is a phrase for people."""

    IN_RANGE = "its load is in the range"
    WARM = "it is warm, and its load is in the range"
    NEAR_RANGE = f"its load is within {HYSTERESIS_POINTS} points of the range"
    BORROWED = "its load is outside the range, but the minimum needs it"
    DWELLING = "its load is outside the range, and it leaves after the dwell time"
    OUT_OF_SERVICE = "it is out of service, and counts for no minimum"
    NO_RANGE = "its load is in no shard's range"
    SHARDS_FULL = "every shard whose range it is in has its maximum"


class ShardCandidate(NamedTuple):
    """`shard` is the present owner ("" for the shared pool) and `since` when it got it. `cpus_used` counts tasks."""

    id: str
    cpus_used: int
    cpus_total: int
    warm: bool
    in_service: bool
    shard: str
    since: float


@dataclass(frozen=True, slots=True)
class Assignment:
    """`shortfalls` names only shards below their minimum. `next_due` is infinity unless a move is being held back."""

    owners: Mapping[str, str]
    reasons: Mapping[str, ShardReason]
    shortfalls: Mapping[str, int]
    next_due: float


def assign(
    shards: Sequence[ShardSpec],
    agents: Sequence[ShardCandidate],
    now: float,
    *,
    dwell_seconds: float = 30.0,
    changed: Collection[str] = (),
) -> Assignment:
    """Give every agent one owner. The order of `agents` does not matter, and that of `shards` settles ties.

    `changed` names the shards whose spec is new since the last call. They get no hysteresis, and no dwell time
    holds back the moves that follow.
    """
    board = _Board(shards, agents, changed)
    if not changed:
        board.pin(now, dwell_seconds)
    # One round's moves can make another possible, as when a shard that has grown now has an agent to spare.
    is_settled = any(not board.play_round() for _ in range(_MAX_ROUNDS))
    owners, reasons = board.outcome()
    shortfalls = {shard.name: shard.need for shard in board.shards if shard.need > 0}
    return Assignment(owners, reasons, shortfalls, board.first_held_move() if is_settled else now + _PAUSE_SECONDS)


def percent_used(used: int, total: int) -> int:
    """Halves go up, where `round` would send them to even. An agent without CPUs is idle."""
    return min(100, (200 * used + total) // (2 * total)) if total else 0


def percent_range(spec: ShardSpec) -> tuple[int, int]:
    low, high = (percent_used(round(end * 1_000_000), 1_000_000) for end in spec.utilization)
    return low, high


class _Shard:
    """A shard while agents are assigned. Agents are numbers, in the order of their ids."""

    def __init__(self, spec: ShardSpec, slack: int) -> None:
        self.name = spec.name
        self.prefers_warm = spec.prefer_warm
        self.least = spec.min_agents
        self.most = math.inf if spec.max_agents is None else spec.max_agents
        self.slack = slack
        low, high = percent_range(spec)
        self.distance = [max(low - percent, percent - high, 0) for percent in _PERCENTS]
        # A packed pool wants the busiest. Any other wants the idlest, which its own launches push out last.
        self.direction = -1 if low > 0 and high == 100 else 1
        self.inside = range(low, high + 1)[:: self.direction]
        self.members: set[int] = set()
        self.out_of_service: list[int] = []

    @property
    def need(self) -> int:
        return self.least - len(self.members)


class _Board:
    """Who owns each agent in service, and the moves that improve on that."""

    def __init__(self, specs: Sequence[ShardSpec], agents: Sequence[ShardCandidate], changed: Collection[str]) -> None:
        self.shards = [_Shard(spec, 0 if spec.name in changed else HYSTERESIS_POINTS) for spec in specs]
        self._agents = sorted(agents, key=lambda agent: agent.id)
        self._load = [percent_used(agent.cpus_used, agent.cpus_total) for agent in self._agents]
        self._warm = [agent.warm for agent in self._agents]
        self._owner: list[_Shard | None] = [None] * len(agents)
        self._shared: list[set[int]] = [set() for _ in _PERCENTS]
        # Until when an agent may leave its shard only for a minimum or a maximum.
        self._pinned: dict[int, float] = {}
        by_name = {shard.name: shard for shard in self.shards}
        for number, agent in enumerate(self._agents):
            shard = by_name.get(agent.shard)
            if not agent.in_service:
                if shard:
                    shard.out_of_service.append(number)
            elif shard:
                shard.members.add(number)
                self._owner[number] = shard
            else:
                self._shared[self._load[number]].add(number)

    def pin(self, now: float, dwell_seconds: float) -> None:
        for shard in self.shards:
            for agent in shard.members:
                if (until := self._agents[agent].since + dwell_seconds) > now:
                    self._pinned[agent] = until
            for agent in self._strays(shard)[:-MAX_LEAVING]:
                self._pinned[agent] = now + _PAUSE_SECONDS

    def play_round(self) -> bool:
        """Whether any agent has a new owner."""
        before = self._owner.copy()
        for shard in self.shards:
            if len(shard.members) > shard.most:
                self._release(self._best_first(shard, shard.members)[int(shard.most) :])
        strays = {shard: self._strays(shard) for shard in self.shards}
        for agents in strays.values():
            self._release(agents)
        self._fill_minimums(strays)
        for shard in self.shards:
            if shard.prefers_warm:
                self._gather_warm(shard)
        for shard in self.shards:
            self._fill(shard, shard.most, self._shared_in_range(shard))
        return self._owner != before

    def outcome(self) -> tuple[dict[str, str], dict[str, ShardReason]]:
        wanted = {percent for shard in self.shards for percent in shard.inside}
        names = [shard.name if shard else "" for shard in self._owner]
        reasons = [ShardReason.OUT_OF_SERVICE] * len(names)
        for percent, agents in enumerate(self._shared):
            reason = ShardReason.SHARDS_FULL if percent in wanted else ShardReason.NO_RANGE
            for agent in agents:
                reasons[agent] = reason
        for shard in self.shards:
            for agent in shard.members:
                reasons[agent] = self._reason(shard, agent)
            # These keep a place that nobody needs, so that an agent's restart changes nothing.
            for place, agent in enumerate(shard.out_of_service, len(shard.members)):
                if place < shard.most:
                    names[agent] = shard.name
        ids = [agent.id for agent in self._agents]
        return dict(zip(ids, names, strict=True)), dict(zip(ids, reasons, strict=True))

    def first_held_move(self) -> float:
        """Found by making the moves that pins held back, so the board is of no use afterwards."""
        pinned, self._pinned = self._pinned, {}
        before = self._owner.copy()
        if not pinned or not self.play_round():
            return math.inf
        moved = [until for agent, until in pinned.items() if self._owner[agent] is not before[agent]]
        return min(moved or pinned.values())

    def _fill_minimums(self, strays: Mapping[_Shard, Sequence[int]]) -> None:
        short = [shard for shard in self.shards if shard.need > 0]
        is_warmth_wanted = any(shard.prefers_warm for shard in self.shards)
        # Those with the least choice go first.
        for shard in sorted(short, key=lambda shard: (not shard.prefers_warm, len(shard.inside))):
            if is_warmth_wanted:
                suited = (agent for agent in self._shared_in_range(shard) if self._warm[agent] == shard.prefers_warm)
                self._fill(shard, shard.least, suited)
            self._fill(shard, shard.least, self._shared_in_range(shard))
        for shard in short:
            self._fill(shard, shard.least, self._spare_in_range(shard, self.shards))
        # A nearer agent that is still outside the range is not worth a move.
        for shard in short:
            self._fill(shard, shard.least, (agent for agent in strays[shard] if self._owner[agent] is None))
        for shard in short:
            self._fill(shard, shard.least, self._nearest_shared(shard))
        for shard in short:
            self._fill(shard, shard.least, self._nearest_spare(shard))

    def _gather_warm(self, shard: _Shard) -> None:
        indifferent = [other for other in self.shards if not other.prefers_warm]
        cold: list[int] | None = None
        for source in (self._shared_in_range(shard), self._spare_in_range(shard, indifferent, only_warm=True)):
            for agent in source:
                if not self._warm[agent]:
                    continue
                if len(shard.members) >= shard.most:
                    if cold is None:
                        movable = shard.members - self._pinned.keys()
                        cold = self._best_first(shard, (each for each in movable if not self._warm[each]))
                    if not cold:
                        return
                    self._move(cold.pop(), None)
                self._move(agent, shard)

    def _strays(self, shard: _Shard) -> list[int]:
        """The members that are free to leave for their load, nearest to the range first."""
        distance, load = shard.distance, self._load
        outside = (agent for agent in shard.members if distance[load[agent]] > shard.slack)
        return self._best_first(shard, (agent for agent in outside if agent not in self._pinned))

    def _shared_in_range(self, shard: _Shard) -> Iterator[int]:
        for percent in shard.inside:
            yield from sorted(self._shared[percent])

    def _nearest_shared(self, shard: _Shard) -> Iterator[int]:
        for percent in sorted(_PERCENTS, key=shard.distance.__getitem__):
            yield from self._best_first(shard, self._shared[percent])

    def _spare_in_range(self, shard: _Shard, donors: Iterable[_Shard], *, only_warm: bool = False) -> Iterator[int]:
        distance, load, warm = shard.distance, self._load, self._warm
        suited = [
            agent
            for donor in donors
            if donor.need < 0
            for agent in donor.members
            if not distance[load[agent]] and (warm[agent] or not only_warm) and agent not in self._pinned
        ]
        yield from self._while_spare(self._best_first(shard, suited))

    def _nearest_spare(self, shard: _Shard) -> Iterator[int]:
        spare = (agent for donor in self.shards if donor.need < 0 for agent in donor.members)
        yield from self._while_spare(self._best_first(shard, spare))

    def _while_spare(self, agents: Iterable[int]) -> Iterator[int]:
        return (agent for agent in agents if (donor := self._owner[agent]) and donor.need < 0)

    def _best_first(self, shard: _Shard, agents: Iterable[int]) -> list[int]:
        """By distance from the range, then warmth if it is preferred, then load, then id."""

        def rank(agent: int) -> tuple[int, bool, int, int]:
            load = self._load[agent]
            return shard.distance[load], shard.prefers_warm and not self._warm[agent], shard.direction * load, agent

        return sorted(agents, key=rank)

    def _fill(self, shard: _Shard, size: float, agents: Iterator[int]) -> None:
        """`agents` is lazy, so a shard that has its size costs no search."""
        while len(shard.members) < size and (agent := next(agents, None)) is not None:
            self._move(agent, shard)

    def _release(self, agents: Iterable[int]) -> None:
        for agent in agents:
            self._move(agent, None)

    def _move(self, agent: int, shard: _Shard | None) -> None:
        shared, owner = self._shared[self._load[agent]], self._owner[agent]
        (owner.members if owner else shared).remove(agent)
        (shard.members if shard else shared).add(agent)
        self._owner[agent] = shard
        self._pinned.pop(agent, None)

    def _reason(self, shard: _Shard, agent: int) -> ShardReason:
        distance = shard.distance[self._load[agent]]
        if not distance:
            return ShardReason.WARM if shard.prefers_warm and self._warm[agent] else ShardReason.IN_RANGE
        if shard.need >= 0:
            return ShardReason.BORROWED
        return ShardReason.NEAR_RANGE if distance <= HYSTERESIS_POINTS else ShardReason.DWELLING
