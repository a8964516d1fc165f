"""What operators change."""

from collections.abc import Sequence

from evenhand.master.core.agents import Agents
from evenhand.master.core.cluster import Cluster
from evenhand.master.core.frameworks import Frameworks
from evenhand.master.core.offers import Offers
from evenhand.master.core.tasks import Tasks
from evenhand.master.core.views import Views
from evenhand.model.amounts import format_amounts
from evenhand.model.checks import check_seconds
from evenhand.model.errors import ErrorCode, EvenhandError, invalid, quoted
from evenhand.model.roles import DEFAULT_POLICY, RoleChange, RolePolicy, check_role
from evenhand.model.status import AgentStatus, TaskStatus
from evenhand.model.tasks import TaskReason

DEFAULT_DRAIN_SECONDS = 600.0


class Operations:
    def __init__(
        self, cluster: Cluster, offers: Offers, tasks: Tasks, frameworks: Frameworks, agents: Agents, views: Views
    ) -> None:
        self._cluster = cluster
        self._offers = offers
        self._tasks = tasks
        self._frameworks = frameworks
        self._agents = agents
        self._views = views

    def update_roles(
        self, changes: Sequence[RoleChange], *, replace_all: bool = False, force: bool = False
    ) -> tuple[list[str], int]:
        """The roles that now differ, and how many offers were rescinded."""
        present = self._cluster.allocator.policies
        given: dict[str, RolePolicy] = {}
        for index, change in enumerate(changes):
            if change.name in given:
                raise invalid(f"changes[{index}].name", f"{quoted(change.name)} is listed twice")
            base = DEFAULT_POLICY if replace_all else present.get(change.name, DEFAULT_POLICY)
            given[change.name] = change.applied_to(base)
        wanted: dict[str, RolePolicy | None] = {**dict.fromkeys(present if replace_all else ()), **given}
        changed = {name: policy for name, policy in wanted.items() if policy != present.get(name)}
        return sorted(changed), self._set_policies(changed, force)

    def delete_role(self, name: str) -> None:
        check_role("name", name)
        if name not in self._cluster.allocator.policies:
            raise EvenhandError(ErrorCode.NOT_FOUND, f"role {quoted(name)} has no settings to delete")
        self._set_policies({name: None}, force=False)

    def drain_agent(self, name: str, deadline_seconds: float | None) -> AgentStatus:
        seconds = DEFAULT_DRAIN_SECONDS if deadline_seconds is None else deadline_seconds
        check_seconds("deadline_seconds", seconds)
        agent = self._views.find_agent(name)
        self._agents.drain(agent, seconds)
        return self._views.agent(agent)

    def activate_agent(self, name: str) -> AgentStatus:
        agent = self._views.find_agent(name)
        self._agents.activate(agent)
        return self._views.agent(agent)

    def remove_agent(self, name: str, *, force: bool = False) -> None:
        self._agents.remove(self._views.find_agent(name), force=force)

    def teardown_framework(self, name: str) -> None:
        self._frameworks.remove(self._views.find_framework(name), "was torn down by an operator")

    def kill_task(self, name: str, grace_seconds: float | None) -> TaskStatus:
        if grace_seconds is not None:
            check_seconds("grace_seconds", grace_seconds)
        status = self._views.find_task(name)
        if task := self._cluster.tasks.get(status.update.launch_id):
            self._tasks.kill(task, TaskReason.KILLED_BY_OPERATOR, grace_seconds)
        return status

    def _set_policies(self, changed: dict[str, RolePolicy | None], force: bool) -> int:
        allocator = self._cluster.allocator
        allocator.set_policies(changed, force=force)
        over = allocator.offers_over_quota() if changed else []
        self._offers.rescind(over, "a role's limit or guarantee changed")
        self._cluster.notes += (f"role {name!r} now has {_described(policy)}" for name, policy in changed.items())
        return len(over)


def _described(policy: RolePolicy | None) -> str:
    if policy is None:
        return "no settings"
    guarantee, limit = format_amounts(policy.guarantee), format_amounts(policy.limit)
    return f"weight {policy.weight:g}, guarantee {guarantee or 'none'}, limit {limit or 'none'}"
