"""What operators change. Each method refuses at once, or gives a change for the journal to run."""

import math
from collections.abc import Sequence

from evenhand.master.core.agents.drains import Drains
from evenhand.master.core.agents.gpus import Gpus
from evenhand.master.core.agents.membership import Agents
from evenhand.master.core.frameworks.membership import Frameworks
from evenhand.master.core.operator.kills import OperatorKills
from evenhand.master.core.operator.roles import RoleChanges
from evenhand.master.core.operator.views import Views
from evenhand.master.core.shards.rounds import Shards
from evenhand.master.core.state import AgentRecord, FrameworkRecord
from evenhand.master.core.stored.journal import Steps, StoredChange
from evenhand.model.access import Principal
from evenhand.model.checks import check_name, check_seconds
from evenhand.model.errors import invalid
from evenhand.model.gpus import MAX_GPUS
from evenhand.model.status import AgentStatus


class Operations:
    def __init__(
        self,
        roles: RoleChanges,
        frameworks: Frameworks,
        agents: Agents,
        drains: Drains,
        gpus: Gpus,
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
        self._gpus = gpus
        self._kills = kills
        self._views = views

    def drain_agent(self, name: str, deadline_seconds: float | None, reason: str = "", actor: str = "") -> StoredChange:
        if deadline_seconds is not None:
            check_seconds("deadline_seconds", deadline_seconds)
        if reason:
            check_name("reason", reason)
        agent, seconds = self._views.find_agent(name), math.inf if deadline_seconds is None else deadline_seconds
        return self._change_agent(agent, self._drains.change(agent, seconds, reason, actor))

    def activate_agent(self, name: str, actor: str = "") -> StoredChange:
        agent = self._views.find_agent(name)
        return self._change_agent(agent, self._drains.change(agent, None, "", actor))

    def disable_gpus(self, name: str, gpus: Sequence[str], reason: str = "", actor: str = "") -> StoredChange:
        _check_gpu_count(gpus)
        if reason:
            check_name("reason", reason)
        agent = self._views.find_agent(name)
        return self._change_agent(agent, self._gpus.disable(agent, gpus, reason, actor))

    def enable_gpus(self, name: str, gpus: Sequence[str], actor: str = "") -> StoredChange:
        _check_gpu_count(gpus)
        agent = self._views.find_agent(name)
        return self._change_agent(agent, self._gpus.enable(agent, gpus, actor))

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

    def _change_agent(self, agent: AgentRecord, steps: Steps[None]) -> StoredChange:
        def then_describe() -> Steps[AgentStatus]:
            yield from steps
            return self._views.agent(agent)

        return StoredChange(agent.key, then_describe())

    def _teardown(self, framework: FrameworkRecord, actor: str) -> Steps[None]:
        yield from self._frameworks.store_removal(framework, "was torn down by an operator")
        self._frameworks.remove(framework, actor)


def _check_gpu_count(gpus: Sequence[str]) -> None:
    if not 0 < len(gpus) <= MAX_GPUS:
        raise invalid("gpus", f"must name from 1 to {MAX_GPUS} devices, not {len(gpus)}")
