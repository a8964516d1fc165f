"""The agents that cannot run tasks as one Unix user."""

import math

from evenhand.frameworks.attempts.template import TaskTemplate
from evenhand.model import DemandStatus
from evenhand.model.demand import MAX_CONSTRAINTS

# No event says that a machine has gained a user.
AGENT_MEMORY_SECONDS = 300.0


class RefusingAgents:
    """Demand rules them out. At `until` they are all tried again."""

    def __init__(self) -> None:
        self.until = -math.inf
        self.latest_reason = ""
        self._ids: set[str] = set()

    def ids(self, now: float) -> list[str]:
        return sorted(self._ids) if now < self.until else []

    def note(self, agent_id: str, reason: str, now: float) -> bool:
        """Whether it is news."""
        if now >= self.until:
            self._ids, self.until = set(), now + AGENT_MEMORY_SECONDS
        is_news, self.latest_reason = agent_id not in self._ids, f"on {agent_id}, {reason}"
        self._ids.add(agent_id)
        return is_news

    def forget(self) -> None:
        self.until = -math.inf

    def leave_no_agent(self, template: TaskTemplate, answer: DemandStatus, now: float) -> bool:
        """Whether no other agent will do, by the master's answer to the demand, or none can be asked for."""
        return now < self.until and (answer.fits_no_agent or len(template.constraints) == MAX_CONSTRAINTS)
