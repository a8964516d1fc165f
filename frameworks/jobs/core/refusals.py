"""The owners for whom the master refuses to launch, as when they have no token, and the agents that refuse an owner."""

from collections.abc import Collection, Iterable

from evenhand.frameworks.attempts import RefusingAgents
from evenhand.model import Principal
from evenhand.model.errors import quoted


class Refusals:
    """The refusals that stand. Refused jobs ask for no room until something may have changed.

    `delegate` is the framework's own principal.
    """

    def __init__(self, delegate: Principal) -> None:
        self._delegate = delegate
        # By owner and role, the master's words.
        self._reasons: dict[str, dict[str, str]] = {}
        # Tasks whose refusal may be older than the latest change.
        self._overtaken: set[str] = set()
        self._agents: dict[str, RefusingAgents] = {}

    def __bool__(self) -> bool:
        return bool(self._reasons or self._agents)

    def agents_of(self, owner: str, now: float) -> RefusingAgents | None:
        agents = self._agents.get(owner)
        return agents if agents and now < agents.until else None

    def note_agent(self, owner: str, agent_id: str, reason: str, now: float) -> bool:
        """Whether it is news."""
        return self._agents.setdefault(owner, RefusingAgents()).note(agent_id, reason, now)

    def lift_agent(self, agent_id: str, now: float) -> Collection[str]:
        """Returns the owners that it had refused, and those whose record has run out."""
        owners = [owner for owner, agents in self._agents.items() if agent_id in agents.ids(now) or now >= agents.until]
        for owner in owners:
            del self._agents[owner]
        return owners

    def of(self, owner: str, role: str) -> str:
        """Empty unless launches are refused."""
        return self.of_role(role) or self._reasons.get(owner, {}).get(role, "")

    def of_role(self, role: str) -> str:
        return "" if self._delegate.may_use(role) else f"the jobs framework's own token does not cover {quoted(role)}"

    def of_caller(self, caller: Principal) -> str:
        """What is known without asking the master."""
        if not self._delegate.roles or caller.user:
            return ""
        cause = "the jobs framework's token is confined to some roles, so it cannot launch as the agents' own user"
        return f"{cause}, as tasks of {quoted(caller.name)} would run: use a token that was made with --user"

    def note(self, owner: str, role: str, task_id: str, reason: str) -> bool:
        """Whether it is news."""
        if task_id in self._overtaken or self.of(owner, role):
            return False
        self._reasons.setdefault(owner, {})[role] = reason
        return True

    def lift(self, unanswered: Iterable[str]) -> Collection[str]:
        """Returns the owners that are to try again. `unanswered` are the tasks whose launches are on their way."""
        owners = [*self._reasons, *self._agents]
        self._reasons, self._agents, self._overtaken = {}, {}, set(unanswered)
        return owners

    def keep_only(self, owner: str, roles: Collection[str]) -> None:
        if kept := {role: reason for role, reason in self._reasons.pop(owner, {}).items() if role in roles}:
            self._reasons[owner] = kept
        if not roles:
            self._agents.pop(owner, None)
