"""What operators change. Each method refuses at once, or gives a change for the journal to run."""

from evenhand.master.core.agents.drains import Drains
from evenhand.master.core.agents.membership import Agents
from evenhand.master.core.frameworks.membership import Frameworks
from evenhand.master.core.operator.kills import OperatorKills
from evenhand.master.core.operator.roles import RoleChanges
from evenhand.master.core.operator.views import Views
from evenhand.master.core.shards.rounds import Shards
from evenhand.master.core.state import AgentRecord, FrameworkRecord
from evenhand.master.core.stored.journal import Steps, StoredChange
from evenhand.model.access import Principal
from evenhand.model.checks import check_seconds
from evenhand.model.status import AgentStatus

DEFAULT_DRAIN_SECONDS = 600.0


class Operations:
    def __init__(
        self,
        roles: RoleChanges,
        frameworks: Frameworks,
        agents: Agents,
        drains: Drains,
        kills: OperatorKills,
        shards: Shards,
        views: Views,
    ) -> None:
        self.update_roles, self.preview_roles, self.delete_role = roles.update, roles.preview, roles.delete
        self.check_roles = roles.check
        self.set_shards = shards.set
        self._frameworks = frameworks
        self._agents = agents
        self._drains = drains
        self._kills = kills
        self._views = views

    def drain_agent(self, name: str, deadline_seconds: float | None, actor: str = "") -> StoredChange:
        seconds = DEFAULT_DRAIN_SECONDS if deadline_seconds is None else deadline_seconds
        check_seconds("deadline_seconds", seconds)
        agent = self._views.find_agent(name)
        return StoredChange(agent.key, self._set_drain(agent, seconds, actor))

    def activate_agent(self, name: str, actor: str = "") -> StoredChange:
        agent = self._views.find_agent(name)
        return StoredChange(agent.key, self._set_drain(agent, None, actor))

    def remove_agent(self, name: str, *, force: bool = False, actor: str = "") -> StoredChange:
        agent = self._views.find_agent(name)
        return StoredChange(agent.key, self._agents.remove(agent, actor, force=force))

    def teardown_framework(self, caller: Principal, name: str) -> StoredChange:
        framework = self._views.find_framework(caller, name)
        return StoredChange(framework.key, self._teardown(framework, caller.name))

    def kill_task(self, caller: Principal, name: str, grace_seconds: float | None) -> StoredChange:
        if grace_seconds is not None:
            check_seconds("grace_seconds", grace_seconds)
        return self._kills.kill(self._views.find_task(caller, name), grace_seconds, caller.name)

    def _set_drain(self, agent: AgentRecord, seconds: float | None, actor: str) -> Steps[AgentStatus]:
        yield from self._drains.change(agent, seconds, actor)
        return self._views.agent(agent)

    def _teardown(self, framework: FrameworkRecord, actor: str) -> Steps[None]:
        yield from self._frameworks.store_removal(framework, "was torn down by an operator")
        self._frameworks.remove(framework, actor)
