"""Checks and applies a change of role policies, for the real books and for a dry run's copy alike."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import fields
from operator import attrgetter

from evenhand.allocator.resources.vectors import MAX_SUM
from evenhand.allocator.state.ledger import Ledger
from evenhand.model.amounts import format_amount
from evenhand.model.errors import ErrorCode, EvenhandError, needs_force
from evenhand.model.roles import DEFAULT_POLICY, RolePolicy, check_role, parent_role

Policies = Mapping[str, RolePolicy]
# None drops a role's policy.
Changes = Mapping[str, RolePolicy | None]

_BOUNDS = attrgetter(*(each.name for each in fields(RolePolicy) if each.name != "weight"))


def check(ledger: Ledger, changes: Changes, *, force: bool) -> None:
    before = ledger.roles.policies
    for name in changes:
        check_role("role", name)
    if not _changes_bounds(before, changes):
        return
    after = {name: policy for name, policy in {**before, **changes}.items() if policy is not None}
    check_tree(after)
    if not force:
        consumed, unpack = _consumption_without_offers(ledger), ledger.codec.lanes.unpack
        check_against_cluster(before, after, unpack(ledger.pool.total), lambda name: unpack(consumed[name]))


def apply(ledger: Ledger, changes: Changes) -> None:
    changes_bounds = _changes_bounds(ledger.roles.policies, changes)
    for name, policy in changes.items():
        ledger.roles.set_policy(name, policy)
    if changes_bounds:
        ledger.reread_policies()


def check_tree(policies: Policies) -> None:
    """Refuses policies that contradict each other."""
    below = _guaranteed_below(policies)
    for name, policy in policies.items():
        _check_guarantee_within_limits(name, policies)
        for resource, amount in below.get(name, {}).items():
            for kind, bound in (("guarantee", policy.guarantee), ("limit", policy.limit)):
                if amount > bound.get(resource, amount):
                    raise _conflict(
                        f"the guarantees under {name} add up to {_amount(amount, resource)}, "
                        f"more than its own {kind} of {format_amount(bound[resource])}"
                    )
    for resource, amount in below.get("", {}).items():
        if amount > MAX_SUM:
            raise _conflict(f"the guarantees add up to more than the maximum of {_amount(MAX_SUM, resource)}")


def check_against_cluster(
    before: Policies, after: Policies, total: Mapping[str, int], consumed_by: Callable[[str], Mapping[str, int]]
) -> None:
    """Refuses what only `force` allows. What was already so does not stand in the way of another change."""
    for name, policy in after.items():
        old_limit = before.get(name, DEFAULT_POLICY).limit
        lowered = [each for each, amount in policy.limit.items() if amount < old_limit.get(each, amount + 1)]
        consumed = consumed_by(name) if lowered else {}
        for resource in lowered:
            if consumed.get(resource, 0) > policy.limit[resource]:
                raise needs_force(
                    f"the limit of {_amount(policy.limit[resource], resource)} is below the "
                    f"{format_amount(consumed[resource])} that {name} consumes; forcing it kills nothing"
                )
    guaranteed_before = _guaranteed_below(before).get("", Counter())
    for resource, amount in _guaranteed_below(after).get("", {}).items():
        if amount > max(total.get(resource, 0), guaranteed_before[resource]):
            raise needs_force(
                f"the guarantees add up to {_amount(amount, resource)}, but the cluster has "
                f"{format_amount(total.get(resource, 0))}; force it if more agents are coming"
            )


def _changes_bounds(before: Policies, changes: Changes) -> bool:
    """Whether more than weights change."""
    return any(_bounds_of(before.get(name)) != _bounds_of(policy) for name, policy in changes.items())


def _bounds_of(policy: RolePolicy | None) -> tuple[object, ...]:
    return _BOUNDS(policy or DEFAULT_POLICY)


def _consumption_without_offers(ledger: Ledger) -> Counter[str]:
    """By role. Offers are left out because they can be rescinded."""
    consumed = Counter[str]()
    for role in reversed(ledger.roles.by_name.values()):
        consumed[role.name] += role.reservation + sum(client.used_unreserved for client in role.clients)
        if role.parent is not None:
            consumed[role.parent.name] += consumed[role.name]
    return consumed


def _check_guarantee_within_limits(name: str, policies: Policies) -> None:
    guarantee, above = policies[name].guarantee, name
    while guarantee and above:
        limit = policies.get(above, DEFAULT_POLICY).limit
        for resource, amount in guarantee.items():
            if amount > limit.get(resource, amount):
                raise _conflict(
                    f"the guarantee of {_amount(amount, resource)} for {name} is above "
                    f"the limit of {format_amount(limit[resource])} on {above}"
                )
        above = parent_role(above)


def _guaranteed_below(policies: Policies) -> dict[str, Counter[str]]:
    """By role ("" for the root), the sum of what its children are guaranteed, themselves or through theirs."""
    names = set()
    for name, policy in policies.items():
        while policy.guarantee and name and name not in names:
            names.add(name)
            name = parent_role(name)
    below: dict[str, Counter[str]] = {}
    for name in sorted(names, reverse=True):
        own = Counter(policies.get(name, DEFAULT_POLICY).guarantee)
        below.setdefault(parent_role(name), Counter()).update(own | below.get(name, Counter()))
    return below


def _amount(thousandths: int, resource: str) -> str:
    return f"{format_amount(thousandths)} {resource}"


def _conflict(message: str) -> EvenhandError:
    return EvenhandError(ErrorCode.CONFLICT, message)
