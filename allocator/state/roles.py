"""Roles, owners and clients appear on first use, and vanish when nothing refers to them."""

from evenhand.allocator.fairness.order import Order
from evenhand.allocator.fairness.usage import Usage
from evenhand.allocator.state.quota import Quota
from evenhand.allocator.state.records import Client, Framework, Member, Role, Subscription
from evenhand.model.roles import RolePolicy, parent_role


class RoleTree:
    def __init__(self, order: Order[Client], usage: Usage, quota: Quota) -> None:
        self._order = order
        self._usage = usage
        self._quota = quota
        # A parent always comes before its children.
        self.by_name: dict[str, Role] = {}

    @property
    def policies(self) -> dict[str, RolePolicy]:
        return {name: role.policy for name, role in self.by_name.items() if role.policy is not None}

    @property
    def all_clients(self) -> list[Client]:
        return [client for role in self.by_name.values() for client in role.clients]

    def ensure(self, name: str) -> Role:
        role = self.by_name.get(name)
        if role is None:
            parent = self.ensure(parent_name) if (parent_name := parent_role(name)) else None
            node = self._order.add_role(parent.node if parent else self._order.root, name)
            role = self.by_name[name] = Role(name, parent, node, (name, *(parent.lineage if parent else ())))
            self._quota.inherit(role)
        return role

    def set_policy(self, name: str, policy: RolePolicy | None) -> None:
        role = self.ensure(name)
        role.policy = policy
        self._order.set_weight(role.node, 1.0 if policy is None else policy.weight)
        self.prune(role)

    def subscription(self, framework: Framework, name: str) -> Subscription:
        """A new one is to be given a client at once."""
        if name not in framework.subscriptions:
            framework.subscriptions[name] = Subscription(framework, self.ensure(name))
        return framework.subscriptions[name]

    def client(self, subscription: Subscription, owner: str, now: float) -> Client:
        """The empty owner is the framework's own."""
        framework, role = subscription.framework, subscription.role
        owner = owner or framework.owner
        client = subscription.by_owner.get(owner)
        if client is None:
            if role.group is None:
                role.group = self._order.add(role.node, (role.name,))
            if owner not in role.members:
                node = self._order.add(role.group, (role.name, owner))
                role.members[owner] = Member(owner, node, self._usage.open(role.name, owner, now))
            client = subscription.by_owner[owner] = Client(subscription, framework, role, role.members[owner])
            client.node = self._order.add(client.member.node, client=client)
            role.clients[client] = None
            self._quota.enrol(client)
        return client

    def remove_if_unused(self, client: Client, now: float) -> None:
        subscription, role, member = client.subscription, client.role, client.member
        is_frameworks_own = subscription.subscribed and member.owner == client.framework.owner
        if is_frameworks_own or client.tasks or client.offers or client.entries or client not in role.clients:
            return
        del role.clients[client], subscription.by_owner[member.owner]
        self._quota.discharge(client)
        self._order.remove(client.node)
        if not subscription.by_owner:
            del client.framework.subscriptions[role.name]
        if not member.node.children:
            del role.members[member.owner]
            self._order.remove(member.node)
            self._usage.close(member.account, now)
        if not role.members and role.group is not None:
            self._order.remove(role.group)
            role.group = None
        self.prune(role)

    def prune(self, role: Role | None) -> None:
        while role is not None and role.policy is None and not role.reservation and not role.node.children:
            self._order.remove_role(role.node)
            del self.by_name[role.name]
            self._quota.forget(role)
            role = role.parent
