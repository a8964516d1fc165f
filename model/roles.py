"""Role names, and what an operator sets on a role."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from evenhand.model.amounts import canonical_name, checked_amounts
from evenhand.model.checks import check_name, check_seconds
from evenhand.model.errors import EvenhandError, invalid, quoted
from evenhand.model.fields import Amounts
from evenhand.model.phrases import span
from evenhand.model.resource_text import parse_amount_changes

DEFAULT_ROLE = "*"
MAX_ROLE_DEPTH = 32
MIN_WEIGHT = 0.001
MAX_WEIGHT = 1_000_000


def check_role(field: str, role: str) -> None:
    check_name(field, role)
    if role == DEFAULT_ROLE:
        return
    parts = role.split("/")
    if len(parts) > MAX_ROLE_DEPTH:
        raise invalid(field, f"{quoted(role)} is {len(parts)} levels deep; the maximum is {MAX_ROLE_DEPTH}")
    for part in parts:
        if fault := _fault_in(part):
            raise invalid(field, f"{quoted(role)} is not a role: {fault}")


def parent_role(role: str) -> str:
    """The role above, or "" for a top-level one."""
    return role.rpartition("/")[0]


def lineage_of(role: str) -> Iterator[str]:
    """The role, and then each one above it."""
    while role:
        yield role
        role = parent_role(role)


def is_within(role: str, ancestor: str) -> bool:
    return role == ancestor or role.startswith(ancestor + "/")


@dataclass(frozen=True, slots=True)
class RolePolicy:
    """Amounts are thousandths by name (see `parse_amounts`). A limit of 0 forbids; an absent one is unlimited.

    `member_limit` bounds each owner in the role's subtree. A task without a time limit gets the nearest default on its
    role's path, and none may have more than any maximum there; 0 sets neither.
    """

    weight: float = 1.0
    guarantee: Amounts = field(default_factory=dict)
    limit: Amounts = field(default_factory=dict)
    member_limit: Amounts = field(default_factory=dict)
    default_time_limit_seconds: float = 0.0
    max_time_limit_seconds: float = 0.0

    def __post_init__(self) -> None:
        if not MIN_WEIGHT <= self.weight <= MAX_WEIGHT:
            raise invalid("weight", f"must be from {MIN_WEIGHT} to the maximum of {MAX_WEIGHT}, not {self.weight}")
        guarantee = {name: amount for name, amount in _checked("guarantee", self.guarantee).items() if amount}
        object.__setattr__(self, "guarantee", MappingProxyType(guarantee))
        object.__setattr__(self, "limit", MappingProxyType(_checked("limit", self.limit)))
        object.__setattr__(self, "member_limit", MappingProxyType(_checked("member_limit", self.member_limit)))
        check_seconds("default_time_limit_seconds", self.default_time_limit_seconds)
        check_seconds("max_time_limit_seconds", self.max_time_limit_seconds)
        if 0 < self.max_time_limit_seconds < self.default_time_limit_seconds:
            default, most = span(self.default_time_limit_seconds), span(self.max_time_limit_seconds)
            raise invalid("default_time_limit_seconds", f"{default} is above the role's maximum of {most}")


@dataclass(frozen=True, slots=True)
class RoleChange:
    """New settings for one role. None keeps the present one, and a given `guarantee` or `limit` replaces it whole.

    After that, `guarantee_changes` and `limit_changes` set only the resources that they name. None there lifts one.

    A new resource that no agent has may be a misspelling. It needs force if the role would lose another one by the same
    change, and with `check_names` always.
    """

    name: str
    weight: float | None = None
    guarantee: Mapping[str, int] | None = None
    limit: Mapping[str, int] | None = None
    guarantee_changes: Mapping[str, int | None] = field(default_factory=dict)
    limit_changes: Mapping[str, int | None] = field(default_factory=dict)
    check_names: bool = False

    def __post_init__(self) -> None:
        check_role("name", self.name)
        self.applied_to(DEFAULT_POLICY)

    def applied_to(self, policy: RolePolicy) -> RolePolicy:
        guarantee = policy.guarantee if self.guarantee is None else self.guarantee
        limit = policy.limit if self.limit is None else self.limit
        return RolePolicy(
            policy.weight if self.weight is None else self.weight,
            _changed("guarantee", guarantee, self.guarantee_changes),
            _changed("limit", limit, self.limit_changes),
        )


def parse_role_change(
    name: str, weight: float | None = None, guarantee: str | None = None, limit: str | None = None
) -> RoleChange:
    """From texts as `parse_amount_changes` reads them."""
    settings: dict[str, Any] = {}
    for setting, text in (("guarantee", guarantee), ("limit", limit)):
        if text is None:
            continue
        # In {"cpus": 8}, nothing would tell 8 CPUs from 8 thousandths.
        if not isinstance(text, str):
            raise invalid(setting, f'must be text, such as "cpus:8", not {quoted(text)}; RoleChange takes thousandths')
        try:
            clears, changes = parse_amount_changes(text)
        except EvenhandError as error:
            raise error.within(setting) from None
        settings |= {setting: {} if clears else None, f"{setting}_changes": changes}
    return RoleChange(name, weight, **settings)


def _changed(field: str, amounts: Mapping[str, int], changes: Mapping[str, int | None]) -> Mapping[str, int]:
    if not isinstance(changes, Mapping):
        raise invalid(f"{field}_changes", f"must be thousandths or None by name, not {quoted(changes)}")
    if not changes:
        return amounts
    given = _checked(field, {name: 0 if amount is None else amount for name, amount in changes.items()})
    lifted = {canonical_name(name) for name, amount in changes.items() if amount is None}
    return {name: amount for name, amount in (_checked(field, amounts) | given).items() if name not in lifted}


def _checked(field: str, amounts: Mapping[str, int]) -> dict[str, int]:
    if not isinstance(amounts, Mapping):
        raise invalid(field, f'must be thousandths by name, such as parse_amounts("cpus:8"), not {quoted(amounts)}')
    try:
        return checked_amounts(amounts)
    except EvenhandError as error:
        raise error.within(field) from None


def _fault_in(part: str) -> str | None:
    if not part:
        return "it has an empty part around a '/'"
    if part in (".", "..", "*"):
        return f"no part may be {part!r}"
    if part.startswith("-"):
        return "no part may start with '-'"
    if " " in part:
        return "it holds a space"
    return None


DEFAULT_POLICY = RolePolicy()
