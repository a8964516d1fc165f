"""What operators change. Each method refuses at once, or gives a change for the journal to run."""

from collections.abc import Sequence

from evenhand.master.core.agents import Agents
from evenhand.master.core.cluster import Cluster
from evenhand.master.core.frameworks import Frameworks
from evenhand.master.core.journal import Steps, StoredChange
from evenhand.master.core.offers import Offers
from evenhand.master.core.operator_kills import OperatorKills
from evenhand.master.core.records import AgentRecord, FrameworkRecord
from evenhand.master.core.stored import ROLE, encode_policy
from evenhand.master.core.views import Views
from evenhand.model.access import Principal
from evenhand.model.amounts import format_amounts
from evenhand.model.checks import check_seconds
from evenhand.model.errors import ErrorCode, EvenhandError, invalid, quoted
from evenhand.model.roles import DEFAULT_POLICY, RoleChange, RolePolicy, check_role
from evenhand.model.status import AgentStatus

DEFAULT_DRAIN_SECONDS = 600.0


class Operations:
    def __init__(
        self,
        cluster: Cluster,
        offers: Offers,
        frameworks: Frameworks,
        agents: Agents,
        kills: OperatorKills,
        views: Views,
    ) -> None:
        self._cluster = cluster
        self._offers = offers
        self._frameworks = frameworks
        self._agents = agents
        self._kills = kills
        self._views = views

    def update_roles(
        self, changes: Sequence[RoleChange], *, replace_all: bool = False, force: bool = False
    ) -> StoredChange:
        """Its result is the roles that now differ, and how many offers were rescinded."""
        return StoredChange(ROLE, self._update_roles(changes, replace_all, force))

    def delete_role(self, name: str) -> StoredChange:
        check_role("name", name)
        return StoredChange(ROLE, self._delete_role(name))

    def drain_agent(self, name: str, deadline_seconds: float | None) -> StoredChange:
        seconds = DEFAULT_DRAIN_SECONDS if deadline_seconds is None else deadline_seconds
        check_seconds("deadline_seconds", seconds)
        agent = self._views.find_agent(name)
        return StoredChange(agent.key, self._set_drain(agent, seconds))

    def activate_agent(self, name: str) -> StoredChange:
        agent = self._views.find_agent(name)
        return StoredChange(agent.key, self._set_drain(agent, None))

    def remove_agent(self, name: str, *, force: bool = False) -> StoredChange:
        agent = self._views.find_agent(name)
        return StoredChange(agent.key, self._agents.remove(agent, force=force))

    def teardown_framework(self, caller: Principal, name: str) -> StoredChange:
        framework = self._views.find_framework(caller, name)
        return StoredChange(framework.key, self._teardown(framework))

    def kill_task(self, caller: Principal, name: str, grace_seconds: float | None) -> StoredChange:
        if grace_seconds is not None:
            check_seconds("grace_seconds", grace_seconds)
        return self._kills.kill(self._views.find_task(caller, name), grace_seconds)

    def _update_roles(
        self, changes: Sequence[RoleChange], replace_all: bool, force: bool
    ) -> Steps[tuple[list[str], int]]:
        present = self._cluster.allocator.policies
        given: dict[str, RolePolicy] = {}
        for index, change in enumerate(changes):
            if change.name in given:
                raise invalid(f"changes[{index}].name", f"{quoted(change.name)} is listed twice")
            base = DEFAULT_POLICY if replace_all else present.get(change.name, DEFAULT_POLICY)
            given[change.name] = change.applied_to(base)
        wanted: dict[str, RolePolicy | None] = {**dict.fromkeys(present if replace_all else ()), **given}
        changed = {name: policy for name, policy in wanted.items() if policy != present.get(name)}
        return sorted(changed), (yield from self._set_policies(changed, force))

    def _delete_role(self, name: str) -> Steps[None]:
        if name not in self._cluster.allocator.policies:
            raise EvenhandError(ErrorCode.NOT_FOUND, f"role {quoted(name)} has no settings to delete")
        yield from self._set_policies({name: None}, force=False)

    def _set_drain(self, agent: AgentRecord, seconds: float | None) -> Steps[AgentStatus]:
        yield from self._agents.set_drain(agent, seconds)
        return self._views.agent(agent)

    def _teardown(self, framework: FrameworkRecord) -> Steps[None]:
        yield from self._frameworks.store_removal(framework, "was torn down by an operator")
        self._frameworks.remove(framework)

    def _set_policies(self, changed: dict[str, RolePolicy | None], force: bool) -> Steps[int]:
        if not changed:
            return 0
        allocator = self._cluster.allocator
        allocator.check_policies(changed, force=force)
        yield {ROLE + name: None if policy is None else encode_policy(policy) for name, policy in changed.items()}
        allocator.set_policies(changed, force=True)
        over = allocator.offers_over_quota()
        self._offers.rescind(over, "a role's limit or guarantee changed")
        self._cluster.notes += (f"role {name!r} now has {_described(policy)}" for name, policy in changed.items())
        return len(over)


def _described(policy: RolePolicy | None) -> str:
    if policy is None:
        return "no settings"
    guarantee, limit = format_amounts(policy.guarantee), format_amounts(policy.limit)
    return f"weight {policy.weight:g}, guarantee {guarantee or 'none'}, limit {limit or 'none'}"
