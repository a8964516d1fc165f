"""What a file for `role apply` turned out to say."""

from collections.abc import Sequence
from dataclasses import dataclass

from evenhand.model import RoleChange


@dataclass(frozen=True, slots=True)
class RoleFile:
    """The changes that a file asks for, what in it has no equivalent here, and notes on how it was read.

    `dialect` is empty for our own, which has all of a role's settings. The others set weights or quota.
    """

    changes: Sequence[RoleChange]
    dialect: str = ""
    sets_weights: bool = False
    dropped: Sequence[str] = ()
    notes: Sequence[str] = ()
