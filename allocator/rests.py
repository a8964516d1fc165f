"""Spares an agent on which a hold has run out.

Each entry backs off by itself, but many entries would take turns, and keep the agent idle without a break.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from evenhand.allocator.bundles import Bundle
from evenhand.allocator.placement import Placer
from evenhand.allocator.records import Agent, Entry, Hold
from evenhand.allocator.vectors import Vector, fits, lane_min

_MOST_DOUBLINGS = 4


@dataclass(slots=True)
class _Rest:
    since: float
    until: float
    # How many came before it in a row.
    repeats: int
    # The most that each hold that ran out could have gathered.
    rooms: list[Bundle]
    # The least that its old tasks left when they barred new demand.
    too_little: Vector | None = None


class Rests:
    """`steps` counts about a microsecond each."""

    def __init__(self, placer: Placer, hold_for_seconds: float) -> None:
        self._placer = placer
        self._hold_for_seconds = hold_for_seconds
        self._latest: dict[Agent, _Rest] = {}
        self.steps = 0

    def seconds(self, repeats: int) -> float:
        return self._hold_for_seconds * (1 << min(repeats, _MOST_DOUBLINGS))

    def note_expiry(self, hold: Hold, now: float) -> None:
        # The doubling starts afresh once an agent has had no rest for as long as the longest lasts.
        forgotten = now - self.seconds(_MOST_DOUBLINGS)
        self._latest = {agent: rest for agent, rest in self._latest.items() if rest.until > forgotten}
        last, room = self._latest.get(hold.agent), self._room_after(hold.agent, hold.since)
        if last is not None and hold.since < last.until:
            # A longer rest would let small holds put off a large one's next try for ever.
            last.rooms.append(room)
        else:
            repeats = last.repeats + 1 if last else 0
            self._latest[hold.agent] = _Rest(now, now + self.seconds(repeats), repeats, [room])

    def barred(self, agents: Iterable[Agent], entry: Entry, waiting_since: float, now: float) -> dict[Agent, float]:
        """Those of `agents` that are not to be held for the entry, and until when."""
        rests = ((agent, self._latest[agent]) for agent in agents if agent in self._latest)
        return {
            agent: rest.until
            for agent, rest in rests
            if now < rest.until and not self._is_worth_a_try(agent, rest, entry, waiting_since, now)
        }

    def take_easing(self, now: float) -> bool:
        """Whether an old task that barred new demand has ended since."""
        has_eased = False
        for agent, rest in self._latest.items():
            if rest.too_little is not None and now < rest.until:
                self.steps += 1 + len(agent.tasks) // 10
                if not fits(turned_over(agent, now - self._hold_for_seconds), rest.too_little):
                    has_eased, rest.too_little = True, None
        return has_eased

    def _is_worth_a_try(self, agent: Agent, rest: _Rest, entry: Entry, waiting_since: float, now: float) -> bool:
        self.steps += 5
        if all(self._placer.cut(entry, room) for room in rest.rooms):
            return True
        # The tasks that were in the way may be long gone. Older demand would try again at each change of them.
        if waiting_since <= rest.since:
            return False
        room = self._room_after(agent, now - self._hold_for_seconds)
        if self._placer.cut(entry, room):
            return True
        rest.too_little = room.total if rest.too_little is None else lane_min(rest.too_little, room.total)
        return False

    def _room_after(self, agent: Agent, since: float) -> Bundle:
        """Like `turned_over`, with whose reservations and which ports."""
        self.steps += 2 * len(agent.tasks)
        room = agent.total
        for task in agent.tasks:
            if task.started_at <= since:
                room -= task.bundle
        return room


def turned_over(agent: Agent, since: float) -> Vector:
    """What a hold from then on could have by now."""
    return agent.total.total - sum(task.bundle.total for task in agent.tasks if task.started_at <= since)
