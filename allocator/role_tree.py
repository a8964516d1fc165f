"""Roles appear on first use and vanish when nothing refers to them."""

from evenhand.allocator.ranking import Ranking
from evenhand.allocator.records import Client, Framework, Role
from evenhand.model.roles import RolePolicy, parent_role


class RoleTree:
    def __init__(self, ranking: Ranking[Client]) -> None:
        self._ranking = ranking
        # A parent always comes before its children.
        self.by_name: dict[str, Role] = {}

    @property
    def policies(self) -> dict[str, RolePolicy]:
        return {name: role.policy for name, role in self.by_name.items() if role.policy is not None}

    def ensure(self, name: str) -> Role:
        role = self.by_name.get(name)
        if role is None:
            if parent_name := parent_role(name):
                parent = self.ensure(parent_name)
                role = Role(name, parent, self._ranking.add_role(parent.node), (name, *parent.lineage))
                role.limiters, role.guarantors, role.bounds = parent.limiters, parent.guarantors, parent.bounds
            else:
                role = Role(name, None, self._ranking.add_role(self._ranking.root), (name,))
            self.by_name[name] = role
        return role

    def set_policy(self, name: str, policy: RolePolicy | None) -> None:
        role = self.ensure(name)
        role.policy = policy
        self._ranking.set_weight(role.node, 1.0 if policy is None else policy.weight)
        self.prune(role)

    def add_client(self, framework: Framework, name: str) -> Client:
        role = self.ensure(name)
        if role.group is None:
            role.group = self._ranking.add_group(role.node)
        client = framework.clients[name] = Client(framework, role)
        client.node = self._ranking.add_leaf(role.group, client)
        role.clients[client] = None
        return client

    def remove_client(self, client: Client) -> None:
        role = client.role
        del role.clients[client], client.framework.clients[role.name]
        self._ranking.remove(client.node)
        if not role.clients and role.group is not None:
            self._ranking.remove(role.group)
            role.group = None
        self.prune(role)

    def prune(self, role: Role | None) -> None:
        while role is not None and role.policy is None and not role.reservation and not role.node.children:
            self._ranking.remove_role(role.node)
            del self.by_name[role.name]
            role.limiters = role.guarantors = role.bounds = ()
            role = role.parent
