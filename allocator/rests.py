"""Spares an agent on which a hold has run out.

Each entry backs off by itself, but many entries would take turns, and keep the agent idle without a break.
"""

from dataclasses import dataclass

from evenhand.allocator.records import Agent, Hold
from evenhand.allocator.vectors import Vector, fits, lane_min

_MOST_DOUBLINGS = 4


@dataclass(slots=True)
class _Rest:
    since: float
    until: float
    # How many came before it in a row.
    repeats: int
    # The most that a hold could have gathered.
    room: Vector


class Rests:
    def __init__(self, hold_for_seconds: float) -> None:
        self._hold_for_seconds = hold_for_seconds
        self._latest: dict[Agent, _Rest] = {}

    @property
    def steps(self) -> int:
        """The most that `barred` costs, at about a microsecond each."""
        return sum(1 + len(agent.tasks) // 10 for agent in self._latest)

    def seconds(self, repeats: int) -> float:
        return self._hold_for_seconds * (1 << min(repeats, _MOST_DOUBLINGS))

    def note_expiry(self, hold: Hold, now: float) -> None:
        # The doubling starts afresh once an agent has had no rest for as long as the longest lasts.
        forgotten = now - self.seconds(_MOST_DOUBLINGS)
        self._latest = {agent: rest for agent, rest in self._latest.items() if rest.until > forgotten}
        last, room = self._latest.get(hold.agent), turned_over(hold.agent, hold.since)
        if last is not None and hold.since < last.until:
            # A longer rest would let small holds put off a large one's next try for ever.
            last.room = lane_min(last.room, room)
        else:
            repeats = last.repeats + 1 if last else 0
            self._latest[hold.agent] = _Rest(now, now + self.seconds(repeats), repeats, room)

    def barred(self, need: Vector, waiting_since: float, now: float) -> dict[Agent, float]:
        """The agents that are not to be held for such a task, and until when."""
        barred = {}
        for agent, rest in self._latest.items():
            if now >= rest.until or fits(need, rest.room):
                continue
            # The tasks that were in the way may be long gone. Older demand would try again at each change of them.
            is_new = waiting_since > rest.since
            if not (is_new and fits(need, turned_over(agent, now - self._hold_for_seconds))):
                barred[agent] = rest.until
        return barred


def turned_over(agent: Agent, since: float) -> Vector:
    """What a hold from then on could have by now."""
    return agent.total.total - sum(task.bundle.total for task in agent.tasks if task.started_at <= since)
