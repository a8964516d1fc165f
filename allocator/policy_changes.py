"""Checks and applies a change of role policies, for the real books and for a preview's copy alike."""

from collections.abc import Mapping

from evenhand.allocator import policy_checks, reports
from evenhand.allocator.ledger import Ledger
from evenhand.allocator.reviews import Reviews
from evenhand.model.roles import RolePolicy, check_role

# None drops a role's policy.
Changes = Mapping[str, RolePolicy | None]


def check(ledger: Ledger, changes: Changes, *, force: bool) -> None:
    before = ledger.roles.policies
    for name in changes:
        check_role("role", name)
    if not _changes_quota(before, changes):
        return
    after = {name: policy for name, policy in {**before, **changes}.items() if policy is not None}
    policy_checks.check_tree(after)
    if not force:
        consumed, unpack = reports.consumption_without_offers(ledger), ledger.codec.lanes.unpack
        total = unpack(ledger.pool.total)
        policy_checks.check_against_cluster(before, after, total, lambda name: unpack(consumed.get(name, 0)))


def apply(ledger: Ledger, reviews: Reviews, changes: Changes) -> None:
    quota_changed = _changes_quota(ledger.roles.policies, changes)
    for name, policy in changes.items():
        ledger.roles.set_policy(name, policy)
    if quota_changed:
        ledger.reread_policies()
        reviews.holds.trim()
    reviews.is_stirred = True
    reviews.holds.end_unwanted(reviews.holds.all)


def _changes_quota(before: Mapping[str, RolePolicy], changes: Changes) -> bool:
    return any(_quota_of(before.get(name)) != _quota_of(policy) for name, policy in changes.items())


def _quota_of(policy: RolePolicy | None) -> tuple[Mapping[str, int], Mapping[str, int]]:
    return ({}, {}) if policy is None else (policy.guarantee, policy.limit)
